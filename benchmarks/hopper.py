"""Return against wall-clock time on Hopper-v5, for our PPO and the peers': the README's picture, and its table.

python benchmarks/hopper.py

Each run is tied to one core, and one runs on every core. Run again, it keeps the finished runs. Needs Linux.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import tyro
from speed import peer_command
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from works import Work

from solorl.tools.estimates import mean_curve
from solorl.tools.figures import Layout, draw_curves

NAMES = {"solorl": "solorl", "stable_baselines3": "Stable-Baselines3", "sbx": "SBX"}
WORK, BUDGET = Work("ppo_continuous", "Hopper-v5", {}, peer_kwargs={"normalize": True}), 1_000_000
SCORE, EPISODES = 2000, 20


def episodes_in(folder: Path) -> np.ndarray:
    """Rows of step, time of day and return: from our chart, or from the peer's monitor."""
    if (monitor := folder / "0.monitor.csv").exists():
        header, _, *lines = monitor.read_text().splitlines()
        returns, lengths, seconds = np.loadtxt(lines, delimiter=",").T
        return np.column_stack([lengths.cumsum(), json.loads(header[1:])["t_start"] + seconds, returns])
    points = EventAccumulator(str(folder / "run"), {"scalars": 0}).Reload().Scalars("charts/episodic_return")
    return np.array([(point.step, point.wall_time, point.value) for point in points])


def train(name: str, seed: int, seconds: float, out: Path, cores: SimpleQueue[int]) -> np.ndarray:
    """Rows of step, seconds since the launch and return."""
    if not (record := out / f"{name}__{seed}.csv").exists():
        ours = f"-m algos.{WORK.script} --env-id {WORK.env_id} --total-timesteps {BUDGET} --seed {seed} --run-dir run"
        words = ours.split() if name == "solorl" else peer_command(name, WORK, BUDGET, seed, 1)
        with tempfile.TemporaryDirectory() as folder:
            command, launched = ["taskset", "-c", str(core := cores.get()), sys.executable, *words], time.time()
            with suppress(subprocess.TimeoutExpired):
                subprocess.run(command, cwd=folder, timeout=seconds, stdout=subprocess.DEVNULL, check=True)
            cores.put(core)
            np.savetxt(record, episodes_in(Path(folder)) - (0, launched, 0), "%.2f", ",")
    return np.loadtxt(record, delimiter=",")


def first_to_score(episodes: np.ndarray) -> np.ndarray | None:
    means = np.convolve(episodes[:, 2], np.full(EPISODES, 1 / EPISODES), "valid")
    return next(iter(episodes[EPISODES - 1 :][means >= SCORE]), None)


def main(
    seeds: tuple[int, ...] = (1, 2, 3),
    seconds: float = 500,
    names: tuple[str, ...] = tuple(NAMES),
    out: Path = Path("runs/hopper"),
    picture: Path = Path("docs/hopper.png"),
) -> None:
    """A run ends after a million steps or `seconds`. It has scored once 20 training episodes in a row average 2,000."""
    if sys.platform != "linux":
        sys.exit("This benchmark needs Linux, to hold each run to one core.")
    out.mkdir(parents=True, exist_ok=True)
    cores: SimpleQueue[int] = SimpleQueue()
    for core in os.sched_getaffinity(0):
        cores.put(core)
    with ThreadPoolExecutor(cores.qsize()) as pool:
        pending = {
            (name, seed): pool.submit(train, name, seed, seconds, out, cores) for seed in seeds for name in names
        }
    runs = {NAMES[name]: [pending[name, seed].result() for seed in seeds] for name in names}

    print("| PPO | Seconds to 2,000, by seed | Thousands of steps to 2,000 | Steps/s | Last tenth's return |")
    print("|---|---|---|--:|---|")
    for name, own in runs.items():
        firsts = list(map(first_to_score, own))
        cells = (
            " / ".join(f"over {seconds:.0f}" if first is None else f"{first[1]:.0f}" for first in firsts),
            " / ".join("none" if first is None else f"{first[0] / 1000:.0f}" for first in firsts),
            f"{np.mean([run[-1, 0] / run[-1, 1] for run in own]):,.0f}",
            " / ".join(f"{run[run[:, 0] >= 0.9 * run[-1, 0], 2].mean():,.0f}" for run in own),
        )
        print(f"| {name} | {' | '.join(cells)} |")
    curves = {name: mean_curve([(run[:, 1], run[:, 2]) for run in own]) for name, own in runs.items()}
    picture.write_bytes(
        draw_curves({f"PPO on {WORK.env_id}, one core": curves}, Layout(list(runs)), against_time=True)["png"]
    )


if __name__ == "__main__":
    tyro.cli(main)
