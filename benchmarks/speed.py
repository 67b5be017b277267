"""Time solorl, Stable-Baselines3 and SBX in turn, and print the table in docs/benchmarks.md.

python benchmarks/speed.py
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import tyro
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

PEERS = ("stable_baselines3", "sbx")
WARM_UP_STEPS = 4096  # two of the peers' rollouts: by then everything that compiles has compiled

# The peers' defaults, in our flags.
PEER_PPO = (
    "--num-envs 1 --num-steps 2048 --num-minibatches 32 --update-epochs 10 --learning-rate 3e-4 --no-anneal-lr "
    "--gamma 0.99 --gae-lambda 0.95 --ent-coef 0 --hidden-size 64 --activation tanh --no-norm-obs --no-norm-reward"
)
PEER_DQN = (
    "--num-envs 1 --train-frequency 4 --batch-size 32 --learning-starts 100 --learning-rate 1e-4 --no-anneal-lr "
    "--target-network-frequency 10000 --end-e 0.05 --exploration-fraction 0.1 --hidden-size 64 --n-step 1 "
    "--no-double-q --no-norm-obs"
)


@dataclass(frozen=True)
class Work:
    """One job for the peers, and the rows of ours that are set against it as {title: (flags, steps)}."""

    script: str
    env_id: str
    peer_steps: int
    rows: dict[str, tuple[str, int]]
    peer_kwargs: dict[str, Any] = field(default_factory=dict)


WORKS = {
    "hopper": Work(
        "ppo_continuous",
        "Hopper-v5",
        peer_steps=20_480,
        rows={
            "PPO, Hopper-v5, each with its own defaults": ("", 150_000),
            "PPO, Hopper-v5, the peers' hyperparameters": (f"{PEER_PPO} --init-log-std 0", 30_720),
            "The same with `--compile`": (f"{PEER_PPO} --init-log-std 0 --compile", 30_720),
        },
    ),
    "cartpole-ppo": Work(
        "ppo", "CartPole-v1", 20_480, rows={"PPO, CartPole-v1, the peers' hyperparameters": (PEER_PPO, 40_960)}
    ),
    "cartpole-dqn": Work(
        "dqn",
        "CartPole-v1",
        peer_steps=20_000,
        rows={"DQN, CartPole-v1, Stable-Baselines3's hyperparameters": (PEER_DQN, 40_000)},
        peer_kwargs={"target_update_interval": 10_000, "policy_kwargs": {"net_arch": [64, 64]}},
    ),
}


@dataclass(frozen=True)
class Timing:
    speed: float
    start_up: float
    """Seconds by which the run lags one that had been at its steady speed since launch."""

    @staticmethod
    def of(launched: float, marks: list[tuple[int, float]]) -> "Timing":
        (first_step, first_time), *_, (last_step, last_time) = (mark for mark in marks if mark[0] >= WARM_UP_STEPS)
        speed = (last_step - first_step) / (last_time - first_time)
        return Timing(speed, first_time - launched - first_step / speed)


def python(*words: object, folder: str) -> str:
    done = subprocess.run([sys.executable, *map(str, words)], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def time_ours(work: Work, flags: str, steps: int) -> Timing:
    with tempfile.TemporaryDirectory() as folder:
        fixed = f"--env-id {work.env_id} --total-timesteps {steps} --device cpu --eval-episodes 0 --run-dir run"
        launched = time.time()
        python("-m", f"algos.{work.script}", *fixed.split(), *flags.split(), folder=folder)
        points = EventAccumulator(str(Path(folder, "run"))).Reload().Scalars("charts/SPS")
    return Timing.of(launched, [(point.step, point.wall_time) for point in points])


def time_peer(work: Work, library: str) -> Timing:
    algorithm = work.script.partition("_")[0].upper()
    job = (library, algorithm, work.env_id, work.peer_steps, json.dumps(work.peer_kwargs))
    with tempfile.TemporaryDirectory() as folder:
        launched = time.time()
        output = python(Path(__file__).resolve().with_name("peer.py"), *job, folder=folder)
    return Timing.of(launched, json.loads(output.splitlines()[-1]))


def main(rounds: int = 3, works: tuple[str, ...] = tuple(WORKS)) -> None:
    """Each round runs every contender once. A ratio is taken within a round, against the peer with the best median."""
    print("| Work | Steps/s: solorl | SB3 | SBX | Ratio (range) | Start-up, s: solorl (longest) | SB3 | SBX |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for work in (WORKS[name] for name in works):
        timings: dict[str, list[Timing]] = {name: [] for name in (*work.rows, *PEERS)}
        for _ in range(rounds):
            for title, (flags, steps) in work.rows.items():
                timings[title].append(time_ours(work, flags, steps))
            for library in PEERS:
                timings[library].append(time_peer(work, library))
        speed = {name: median(timing.speed for timing in runs) for name, runs in timings.items()}
        start_up = {name: median(timing.start_up for timing in runs) for name, runs in timings.items()}
        faster_peer = timings[max(PEERS, key=speed.__getitem__)]
        for title in work.rows:
            ratios = [ours.speed / peer.speed for ours, peer in zip(timings[title], faster_peer, strict=True)]
            cells = [
                title,
                *(f"{speed[name]:,.0f}" for name in (title, *PEERS)),
                f"**{median(ratios):.1f}** ({min(ratios):.1f} to {max(ratios):.1f})",
                f"{start_up[title]:.1f} ({max(timing.start_up for timing in timings[title]):.1f})",
                *(f"{start_up[name]:.1f}" for name in PEERS),
            ]
            print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache  # so that the first round compiles from nothing
        tyro.cli(main)
