"""Record a dataset in which a share of the steps are a trained policy's, and the rest are random play.

python benchmarks/mixed_data.py --env-id Hopper-v5
"""

import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import gymnasium as gym
import minari
import numpy as np
import torch
import tyro
from minari.data_collector import EpisodeBuffer

import evals
import solorl
from algos import ppo_continuous

HALF_TRAINED = {"Hopper-v5": 1500, "HalfCheetah-v5": 2500}  # training stops at the first evaluation above these


def dataset_id(env_id: str, skilled: float = 0.5) -> str:
    share = "" if skilled == 0.5 else f"-{round(100 * skilled)}"
    return f"mixed/{env_id.partition('-')[0].lower()}{share}-v0"


def episodes(env: gym.Env, player: Callable[[Any, dict], Any], steps: int) -> Iterator[EpisodeBuffer]:
    while steps > 0:
        obs, info = env.reset()
        rows: list[tuple] = []
        observations = [obs]
        while not rows or not any(rows[-1][2:]):
            action = player(obs, info)
            obs, reward, terminated, truncated, info = env.step(action)
            observations.append(obs)
            rows.append((action, reward, terminated, truncated))
        columns = zip(("actions", "rewards", "terminations", "truncations"), zip(*rows, strict=True), strict=True)
        yield EpisodeBuffer(observations=np.array(observations), **{key: np.array(x) for key, x in columns})
        steps -= len(rows)


def record(env_id: str, out: Path = Path("runs/scores"), steps: int = 100_000, skilled: float = 0.5) -> None:
    """Does nothing if the dataset is there."""
    if dataset_id(env_id, skilled) in minari.list_local_datasets():
        return
    teacher = str(out / f"teacher_{env_id}")
    args = ppo_continuous.Args(env_id=env_id, run_dir=teacher, auto_resume=True, seed=11, total_timesteps=300_000)
    if env_id in HALF_TRAINED:
        args.total_timesteps, args.eval_interval, args.stop_at_return = 1_000_000, 20_000, HALF_TRAINED[env_id]
    ppo_continuous.train(args)

    env = gym.make(env_id)
    env.reset(seed=0)
    env.action_space.seed(0)
    torch.manual_seed(0)
    player = solorl.Player(evals.load_policy(teacher), env, stochastic=True)
    taught = [*episodes(env, player, round(steps * skilled))]
    random = [*episodes(env, lambda *_: env.action_space.sample(), round(steps * (1 - skilled)))]
    with warnings.catch_warnings(action="ignore"):  # Minari asks for an author and a link
        minari.create_dataset_from_buffers(dataset_id(env_id, skilled), [*taught, *random], env)
    for name, part in {"The policy": taught, "Random play": random, "All": taught + random}.items():
        if part:
            print(f"{name}: {len(part)} episodes, with a mean return of {fmean(sum(e.rewards) for e in part):.0f}")


if __name__ == "__main__":
    tyro.cli(record)
