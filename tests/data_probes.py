"""Datasets with known answers, written as a user would write them."""

import os
import warnings
from copy import deepcopy
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
from minari.data_collector import EpisodeBuffer

from solorl.spaces import assembled, leaves


def columns(space, values):
    parts = {leaf.keys: np.array([leaf.of(value) for value in values]) for leaf in leaves(space)}
    return assembled(space, parts)


def played(env, episodes, choose=None):
    """Episodes of random play, unless `choose` gives the action for an observation and its info."""
    env.action_space.seed(0)
    for seed in range(episodes):
        obs, info = env.reset(seed=seed)
        seen, infos, steps, ended = [deepcopy(obs)], [info], [], False
        while not ended:
            action = choose(obs, info) if choose else env.action_space.sample(info.get("action_mask"))
            action = np.asarray(action, env.action_space.dtype)[()] if env.action_space.dtype else action
            obs, reward, terminated, truncated, info = env.step(action)
            seen, infos, ended = [*seen, deepcopy(obs)], [*infos, info], terminated or truncated
            steps.append((action, reward, terminated, truncated))
        actions, rewards, terminations, truncations = zip(*steps, strict=True)
        yield {
            "observations": columns(env.observation_space, seen),
            "actions": columns(env.action_space, actions),
            "rewards": np.array(rewards, float),
            "terminations": np.array(terminations),
            "truncations": np.array(truncations),
            "infos": {"action_mask": np.array([i["action_mask"] for i in infos])} if "action_mask" in info else {},
        }


def write(name, episodes, env, names_env=True, **options):
    where = (
        {"env": env} if names_env else {"observation_space": env.observation_space, "action_space": env.action_space}
    )
    with warnings.catch_warnings(action="ignore"):  # about authors and links
        buffers = [EpisodeBuffer(**episode) for episode in episodes]
        minari.create_dataset_from_buffers(name, buffers, **where, jpeg_encoding=False, **options)
    return name


def record(env_id, episodes=4, choose=None, name="test/data-v0", names_env=True, options=None, **kwargs):
    env = gym.make(env_id, disable_env_checker=True, **kwargs)
    env.unwrapped.spec.entry_point = (
        entry if isinstance(entry := env.unwrapped.spec.entry_point, str) else None
    )  # for JSON
    return write(name, played(env, episodes, choose), env, names_env, **options or {})


def folder_of(name):
    return Path(os.environ["MINARI_DATASETS_PATH"], name)
