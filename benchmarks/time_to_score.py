"""How long flash_sac.py needs for SAC's million-step return, beside the time that SBX's SAC needs for those steps.

python benchmarks/time_to_score.py

A seed decides the steps that are needed and the machine decides the speed, so the two are measured apart: the speed in
speed.py's turns, with the whole machine, and the steps in one run per core. Run again, it goes on where it stopped.
"""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean

import tyro
from speed import race
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from works import Work

from algos.flash_sac import Args
from solorl.system import usable_cores

# On the v4 tasks, over ten seeds.
PUBLISHED = {"Hopper-v5": 2787, "Walker2d-v5": 4536, "HalfCheetah-v5": 11321, "Ant-v5": 5734, "Humanoid-v5": 4826}
PEERS_STEPS, EPISODES = 1_000_000, 20
TAG, SECONDS_BETWEEN_LOOKS = "charts/episodic_return", 20
WORK = Work(
    "flash_sac",
    "",
    {"ours": "--precision auto"},
    peer_algorithm="SAC",
    wide=True,
    learning_starts=Args.learning_starts,
    peers=("sbx",),
)


def training_returns(folder: Path) -> list[tuple[int, float]]:
    """The step at which each episode ended, and the mean return of the EPISODES up to it."""
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0})
    has_episodes = folder.exists() and TAG in events.Reload().Tags()["scalars"]
    episodes = events.Scalars(TAG) if has_episodes else []
    spans = (episodes[end - EPISODES : end] for end in range(EPISODES, len(episodes) + 1))
    return [(span[-1].step, fmean(episode.value for episode in span)) for span in spans]


def steps_to_score(folder: Path, score: float) -> int | None:
    return next((step for step, mean in training_returns(folder) if mean >= score), None)


def train(env_id: str, seed: int, out: Path) -> Path:
    """Until the run has scored, or has spent its budget."""
    folder, score = out / f"{env_id}__{seed}", PUBLISHED[env_id]
    if not ((folder / "eval.json").exists() or steps_to_score(folder, score)):
        flags = f"--env-id {env_id} --seed {seed} --torch-threads 1 --env-workers 1 --auto-resume --run-dir".split()
        command = [sys.executable, "-m", "algos.flash_sac", *flags, str(folder)]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None and not steps_to_score(folder, score):
                time.sleep(SECONDS_BETWEEN_LOOKS)
            if process.returncode:
                raise subprocess.CalledProcessError(process.returncode, command)
            process.terminate()
    return folder


def main(
    env_ids: tuple[str, ...] = tuple(PUBLISHED),
    seeds: tuple[int, ...] = (1, 2, 3),
    seconds: float = 12,
    out: Path = Path("runs/time_to_score"),
) -> None:
    """A run has scored once 20 training episodes in a row average SAC's return."""
    with ThreadPoolExecutor(usable_cores()) as pool:
        runs = {run: pool.submit(train, *run, out) for run in product(env_ids, seeds)}
    print("| Task | SAC's return | SBX's seconds | Our seconds to it, by seed | Thousands of steps | Our steps/s |")
    print("|---|--:|--:|---|---|--:|")
    for env_id in env_ids:
        timings = race(replace(WORK, env_id=env_id), seconds)
        (speeds, start_up), (peer_speeds, _) = timings["ours"], timings["sbx"]
        times, counts = [], []
        for folder in (runs[env_id, seed].result() for seed in seeds):
            count, best = steps_to_score(folder, PUBLISHED[env_id]), max(mean for _, mean in training_returns(folder))
            times.append(f"{start_up + count / speeds.mean():,.0f}" if count else f"never (best {best:,.0f})")
            counts.append(f"{(count or Args.total_timesteps) / 1000:,.0f}")
        cells = [env_id, f"{PUBLISHED[env_id]:,}", f"{PEERS_STEPS / peer_speeds.mean():,.0f}"]
        print(f"| {' | '.join([*cells, ' / '.join(times), ' / '.join(counts)])} | {speeds.mean():,.0f} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
