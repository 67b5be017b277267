"""Train one peer and print when it passed each step count.

python benchmarks/peer.py LIBRARY ALGORITHM ENV_ID STEPS SEED THREADS KWARGS_JSON

With "envpool" among the arguments, it trains on "n_envs" environments of envpool, under VecNormalize.
"""

import importlib
import json
import sys
import time
from typing import Any

import numpy as np
import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize

ATARI_ENVS = {"PPO": 8, "DQN": 1}
STEPS_BETWEEN_LINES = 100


class Clock(BaseCallback):
    """Prints the step and the time between one update and the next rollout, so that spans hold whole cycles."""

    printed = 0

    def _on_rollout_start(self) -> None:
        if self.model.num_timesteps >= self.printed + STEPS_BETWEEN_LINES:
            self.printed = self.model.num_timesteps
            print(self.printed, time.time(), flush=True)

    def _on_step(self) -> bool:
        return True


class Pool(VecEnv):
    """envpool as a VecEnv, which resets within the step that ends an episode."""

    def __init__(self, env_id: str, copies: int) -> None:
        import envpool

        self.pool = envpool.make_gymnasium(env_id, num_envs=copies, post_constraint=False)  # as solorl sets it
        super().__init__(copies, self.pool.observation_space, self.pool.action_space)

    def reset(self) -> np.ndarray:
        return self.pool.reset()[0]

    def step_async(self, actions: np.ndarray) -> None:
        self.pool.send(actions)

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        obs, reward, terminated, truncated, _ = self.pool.recv()
        infos: list[dict[str, Any]] = [{} for _ in obs]
        for i in (ended := (terminated | truncated).nonzero()[0]):
            infos[i] = {"terminal_observation": obs[i].copy(), "TimeLimit.truncated": not terminated[i]}
        if len(ended):
            obs[ended] = self.pool.reset(ended)[0]
        return obs, reward, terminated | truncated, infos

    def close(self) -> None:
        self.pool.close()

    def get_attr(self, *_: Any, **__: Any) -> list[None]:
        return [None] * self.num_envs

    set_attr = env_method = env_is_wrapped = get_attr  # type: ignore[assignment]


def atari(env_id: str, algorithm: str) -> VecEnv:
    return VecFrameStack(make_atari_env(f"ale_py:{env_id}", ATARI_ENVS[algorithm], seed=1), 4)


def main(library: str, algorithm: str, env_id: str, steps: str, seed: str, threads: str, kwargs: str) -> None:
    torch.set_num_threads(int(threads))
    model_type = getattr(importlib.import_module(library), algorithm)
    policy, env = ("CnnPolicy", atari(env_id, algorithm)) if "NoFrameskip" in env_id else ("MlpPolicy", env_id)
    policy = "MultiInputPolicy" if "Reach" in env_id else policy
    copies, device = (settings := json.loads(kwargs)).pop("n_envs", 1), settings.pop("device", "cpu")
    if activation := settings.get("policy_kwargs", {}).get("activation_fn"):
        settings["policy_kwargs"]["activation_fn"] = getattr(torch.nn, activation)
    if settings.pop("hindsight", False):
        policy, settings["replay_buffer_class"] = "MultiInputPolicy", HerReplayBuffer
    if settings.pop("envpool", False):
        env = VecNormalize(Pool(env_id, copies))
    model = model_type(policy, env, seed=int(seed), device=device, **settings)
    model.learn(int(steps), Clock())


if __name__ == "__main__":
    main(*sys.argv[1:])
