"""Train each script with its defaults on the benchmark tasks, and print the table in docs/benchmarks.md.

python benchmarks/scores.py

Run again, it keeps what is finished and resumes the rest, so delete its folder after changing a script.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from statistics import fmean

import tyro

# script, environment, steps, and the mean return that the defaults must reach
TASKS = [
    ("ppo_continuous", "Hopper-v5", 1_000_000, 2400),
    ("ppo_continuous", "Walker2d-v5", 1_000_000, 3000),
    ("ppo_continuous", "HalfCheetah-v5", 1_000_000, 4500),
    ("ppo", "CartPole-v1", 500_000, 490),
    ("ppo", "Acrobot-v1", 500_000, -90),
    ("ppo", "LunarLander-v3", 1_000_000, 230),
    ("dqn", "CartPole-v1", 500_000, 450),
    ("dqn", "Acrobot-v1", 500_000, -90),
    ("dqn", "LunarLander-v3", 500_000, 200),
]


def closing_score(script: str, env_id: str, steps: int, seed: int, out: Path) -> float:
    folder = out / f"{script}__{env_id}__{seed}"
    if not (folder / "eval.json").exists():
        flags = f"--env-id {env_id} --total-timesteps {steps} --seed {seed} --env-workers 1 --auto-resume"
        command = [sys.executable, "-m", f"algos.{script}", *flags.split(), "--run-dir", str(folder)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
    return float(json.loads((folder / "eval.json").read_bytes())["mean"])


def main(seeds: tuple[int, ...] = (1, 2, 3), scripts: tuple[str, ...] = (), out: Path = Path("runs/scores")) -> None:
    """One run per core at a time. The exit status is 1 if a mean misses its floor."""
    tasks = [task for task in TASKS if task[0] in scripts or not scripts]
    print("| Script | Environment | Steps | Mean | By seed | Floor |\n|---|---|--:|--:|---|--:|")
    missed = False
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        runs = {(task, seed): pool.submit(closing_score, *task[:3], seed, out) for task, seed in product(tasks, seeds)}
        for task in tasks:
            script, env_id, steps, floor = task
            scores = [runs[task, seed].result() for seed in seeds]
            missed |= fmean(scores) < floor
            by_seed = " / ".join(f"{score:,.0f}" for score in scores)
            print(
                f"| `{script}` | {env_id} | {steps:,} | **{fmean(scores):,.0f}** | {by_seed} | {floor:,} |", flush=True
            )
    sys.exit(missed)


if __name__ == "__main__":
    tyro.cli(main)
