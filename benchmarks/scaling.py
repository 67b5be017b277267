"""Time and peak memory for a small run, and at ten times its steps, environments or buffer.

python benchmarks/scaling.py

Needs Linux.
"""

import os
import subprocess
import sys
import tempfile

FILLED = "--buffer-size {0} --learning-starts {0} --total-timesteps {1}"
# What grows, the script, and its flags before and after.
CASES = [
    ("Steps", "ppo", "--total-timesteps 1e5", "--total-timesteps 1e6"),
    ("Environments", "ppo", "--total-timesteps 1e5", "--total-timesteps 1e5 --num-envs 160"),
    ("Buffer, filled by random play", "dqn", FILLED.format(100_000, 105_000), FILLED.format(1_000_000, 1_050_000)),
]


def cost(script: str, flags: str) -> tuple[float, float]:
    """Processor seconds, which other work on the machine hardly changes, and peak megabytes."""
    if sys.platform == "win32":
        sys.exit("This benchmark needs Linux or macOS.")
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", f"algos.{script}", "--env-workers", "1", *flags.split()]
        _, status, usage = os.wait4(subprocess.Popen(command, cwd=folder, stdout=sys.stderr).pid, 0)
    if status:
        sys.exit(f"{script} failed with {flags}.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


if __name__ == "__main__":
    costs = {run: cost(*run) for run in {(script, flags) for _, script, *sizes in CASES for flags in sizes}}
    print("| Ten times the | Script | Seconds | Peak MB |\n|---|---|--:|--:|")
    for name, script, *sizes in CASES:
        pairs = zip(*(costs[script, flags] for flags in sizes), strict=True)
        print(f"| {name} | `{script}` | {' | '.join(f'{usual:.0f} → {large:.0f}' for usual, large in pairs)} |")
