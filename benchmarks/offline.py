"""Time the offline scripts beside d3rlpy, and the loading of large datasets.

python benchmarks/offline.py speed --peer-python VENV/bin/python
python benchmarks/offline.py loading
"""

import os
import subprocess
import sys
import tempfile
import warnings
from contextlib import ExitStack
from pathlib import Path

import gymnasium as gym
import minari
import mixed_data
import numpy as np
import tyro
from minari.data_collector import EpisodeBuffer
from speed import BUDGET, CHART_OFTEN, TURN_SECONDS, Contender

from solorl.system import usable_cores

EPISODE_STEPS = 1000
LOAD = """
import resource, time, solorl, minari
from algos import bc

def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3

Run, before, began = solorl.OfflineRun, peak(), time.perf_counter()
with Run(bc.Args(dataset="large-v0", eval_episodes=0, run_dir="run"), script=bc.SCRIPT):
    print(time.perf_counter() - began, peak() - before)
"""


def speed(peer_python: str, seconds: float = 12, threads: int | None = None) -> None:
    """In turns, as speed.py takes them."""
    threads = threads or usable_cores()
    mixed_data.record("Hopper-v5")
    dataset, peer = mixed_data.dataset_id("Hopper-v5"), str(Path(__file__).resolve().with_name("d3rlpy_peer.py"))
    print("| Script | Updates/s: solorl | d3rlpy | Ratio |\n|---|--:|--:|--:|")
    for script in ("iql", "td3_bc"):
        flags = f"--dataset {dataset} --total-updates {BUDGET} --torch-threads {threads} --run-dir run"
        with ExitStack() as cleanup:
            ours = Contender(["-c", CHART_OFTEN.format(script), *flags.split()], 0, 300, cleanup)
            theirs = Contender([peer, script, dataset, str(BUDGET), "1", str(threads)], 0, 300, cleanup, peer_python)
            for _ in range(round(seconds / TURN_SECONDS)):
                ours.take_turn(TURN_SECONDS)
                theirs.take_turn(TURN_SECONDS)
            our_speed, their_speed = (contender.measure()[0].mean() for contender in (ours, theirs))
        print(f"| `{script}` | {our_speed:.0f} | {their_speed:.0f} | **{our_speed / their_speed:.2f}** |", flush=True)


def loading(steps: tuple[int, ...] = (1_000_000, 10_000_000)) -> None:
    """Of data in HalfCheetah's shapes, in a fresh process that has imported all else. Needs Linux."""
    generator = np.random.default_rng(0)
    columns = {
        "observations": generator.random((EPISODE_STEPS + 1, 17), np.float32),
        "actions": generator.random((EPISODE_STEPS, 6), np.float32),
        "rewards": generator.random(EPISODE_STEPS, np.float32),
        "terminations": np.zeros(EPISODE_STEPS, bool),
        "truncations": np.arange(EPISODE_STEPS) == EPISODE_STEPS - 1,
    }
    spaces = {"observation_space": gym.spaces.Box(-1, 1, (17,)), "action_space": gym.spaces.Box(-1, 1, (6,))}
    print("| Steps | Arrays, MB | Seconds | Growth of peak memory, MB |\n|--:|--:|--:|--:|")
    for count in steps:
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            os.environ["MINARI_DATASETS_PATH"], episodes = folder, count // EPISODE_STEPS
            minari.create_dataset_from_buffers("large-v0", [EpisodeBuffer(**columns)] * episodes, **spaces)
            seconds, growth = map(float, subprocess.check_output([sys.executable, "-c", LOAD], cwd=folder).split()[-2:])
        size = episodes * sum(column.nbytes for column in columns.values()) / 1e6
        print(f"| {count:,} | {size:,.0f} | {seconds:.1f} | {growth:,.0f} |", flush=True)


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"speed": speed, "loading": loading})
