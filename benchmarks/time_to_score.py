"""How long flash_sac.py needs for SAC's million-step return, beside the time that SBX's SAC needs for those steps.

python benchmarks/time_to_score.py

Ours are seconds on the clock from launch, with one run on each core and an empty compiler cache. SBX's are a million
steps at its speed on the whole machine. Run again, it skips the runs that have ended.
"""

import json
import math
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import tyro
from speed import race
from works import Work

from solorl.events import read_events
from solorl.system import usable_cores

# On the v4 tasks, over ten seeds.
PUBLISHED = {"Hopper-v5": 2787, "Walker2d-v5": 4536, "HalfCheetah-v5": 11321, "Ant-v5": 5734, "Humanoid-v5": 4826}
PEERS_STEPS, EPISODES = 1_000_000, 20
TAG, SECONDS_BETWEEN_LOOKS = "charts/episodic_return", 20
WORK = Work("sac", "", {}, wide=True, peers=("sbx",))


class Point(NamedTuple):
    step: int
    seconds: float
    mean: float


def best_point(folder: Path, launched: float, score: float) -> Point:
    """The first at which EPISODES in a row average `score`, or else the nearest to it."""
    rows = (events := read_events(folder, [TAG])).points[TAG]
    spans = (rows[end - EPISODES : end] for end in range(EPISODES, len(rows) + 1))
    points = (Point(int(span[-1, 0]), events.began - launched + span[-1, 1], fmean(span[:, 2])) for span in spans)
    return max(points, key=lambda point: min(point.mean, score), default=Point(0, 0, -math.inf))


def train(env_id: str, seed: int, out: Path) -> Point:
    """Until the run has scored, or has spent its budget."""
    folder, score = out / f"{env_id}__{seed}", PUBLISHED[env_id]
    if not (result := folder / "point.json").exists():
        shutil.rmtree(folder, ignore_errors=True)  # a resumed run has no one clock
        flags = f"--env-id {env_id} --seed {seed} --torch-threads 1 --env-workers 1 --run-dir".split()
        command = [sys.executable, "-m", "algos.flash_sac", *flags, str(folder / "run")]
        env, launched = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(folder.resolve() / "cache")}, time.time()
        with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None and best_point(folder / "run", launched, score).mean < score:
                time.sleep(SECONDS_BETWEEN_LOOKS)
            if process.returncode:
                raise subprocess.CalledProcessError(process.returncode, command)
            process.terminate()
        result.write_text(json.dumps(best_point(folder / "run", launched, score)))
    return Point(*json.loads(result.read_bytes()))


def main(
    env_ids: tuple[str, ...] = tuple(PUBLISHED),
    seeds: tuple[int, ...] = (1, 2, 3),
    seconds: float = 12,
    out: Path = Path("runs/time_to_score"),
) -> None:
    """A run has scored once 20 training episodes in a row average SAC's return."""
    with ThreadPoolExecutor(usable_cores()) as pool:
        runs = {run: pool.submit(train, *run, out) for run in product(env_ids, seeds)}
    print("| Task | SAC's return | SBX's seconds | Our seconds to it, by seed | Thousands of steps |")
    print("|---|--:|--:|---|---|")
    for env_id in env_ids:
        peer_speeds, score = race(replace(WORK, env_id=env_id), seconds)["sbx"], PUBLISHED[env_id]
        points = [runs[env_id, seed].result() for seed in seeds]
        times = [f"{p.seconds:,.0f}" + f" to only {p.mean:,.0f}" * (p.mean < score) for p in points]
        cells = [env_id, f"{score:,}", f"{PEERS_STEPS / peer_speeds.mean():,.0f}", " / ".join(times)]
        print(f"| {' | '.join(cells)} | {' / '.join(f'{p.step / 1000:,.0f}' for p in points)} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
