"""Train d3rlpy at our hyperparameters, print its progress as peer.py does, and then its score over ten episodes.

python benchmarks/d3rlpy_peer.py SCRIPT DATASET UPDATES SEED THREADS

d3rlpy pins gymnasium 1.0, so this runs in a virtual environment of its own.
"""

import sys
import time
from statistics import fmean
from typing import Any

import d3rlpy
import minari
import torch
from d3rlpy.dataset import Episode, create_infinite_replay_buffer
from d3rlpy.preprocessing import ReturnBasedRewardScaler, StandardObservationScaler


def config(script: str, updates: int) -> Any:
    shared = {"batch_size": 256, "observation_scaler": StandardObservationScaler()}
    if script == "td3_bc":
        return d3rlpy.algos.TD3PlusBCConfig(**shared)
    cosine = d3rlpy.optimizers.AdamFactory(lr_scheduler_factory=d3rlpy.optimizers.CosineAnnealingLRFactory(updates))
    return d3rlpy.algos.IQLConfig(
        actor_optim_factory=cosine, reward_scaler=ReturnBasedRewardScaler(multiplier=1000), **shared
    )


def load(dataset: str) -> tuple[Any, Any]:
    """d3rlpy's get_minari keeps each episode's last observation, which puts later actions beside the wrong ones."""
    data = minari.load_dataset(dataset)
    episodes = [Episode(e.observations[:-1], e.actions, e.rewards[:, None], bool(e.terminations[-1])) for e in data]
    return create_infinite_replay_buffer(episodes), data.recover_environment()


def mark(_: object, __: int, update: int) -> None:
    if update % 100 == 0:
        print(update, time.time(), "nan", file=sys.__stdout__, flush=True)


def episode_return(learner: Any, env: Any, seed: int) -> float:
    (obs, _), total, ended = env.reset(seed=seed), 0.0, False
    while not ended:
        obs, reward, terminated, truncated, _ = env.step(learner.predict(obs[None])[0])
        total, ended = total + reward, terminated or truncated
    return total


def main(script: str, dataset: str, updates: str, seed: str, threads: str) -> None:
    sys.stdout = sys.stderr  # d3rlpy logs there
    torch.set_num_threads(int(threads))
    d3rlpy.seed(int(seed))
    data, env = load(dataset)
    learner = config(script, int(updates)).create(device="cpu:0")
    quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    learner.fit(data, int(updates), int(updates), callback=mark, **quiet)
    print(f"Mean return: {fmean(episode_return(learner, env, episode) for episode in range(10)):.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
