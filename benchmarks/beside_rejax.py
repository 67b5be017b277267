"""Time PPO on gymnax's CartPole-v1 beside rejax, whose whole run is one compiled JAX program, from launch to exit.

pip install -e ".[gymnax]" rejax
python benchmarks/beside_rejax.py
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnax
import jax
import tyro
from rejax import PPO

TASK, NUM_ENVS = "CartPole-v1", 1024


class FiveValues:
    """rejax expects the one `done` of gymnax before 1.0."""

    def __init__(self, env: Any) -> None:
        self.reset, self._step = env.reset, env.step
        self.action_space, self.observation_space = env.action_space, env.observation_space
        self.default_params = env.default_params

    def step(self, *given: Any) -> tuple[Any, ...]:
        obs, state, reward, terminated, truncated, info = self._step(*given)
        return obs, state, reward, terminated | truncated, info

    def __deepcopy__(self, _: Any) -> "FiveValues":
        return self


def train_rejax(steps: int) -> None:
    """With the sizes of algos/ppo.py."""
    algorithm = PPO.create(
        env=FiveValues(gymnax.make(TASK)[0]),
        **{"num_envs": NUM_ENVS, "num_steps": 64, "num_minibatches": 4, "num_epochs": 5},
        **{"learning_rate": 1e-3, "max_grad_norm": 0.5, "normalize_observations": True, "normalize_rewards": True},
        **{"total_timesteps": steps, "eval_freq": steps, "skip_initial_evaluation": True},
        agent_kwargs={"activation": "tanh"},
    )
    _, (_, returns) = jax.jit(algorithm.train)(jax.random.PRNGKey(1))
    print(f"Mean return: {returns.mean():.0f}")


def seconds_of(*words: object) -> float:
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        subprocess.run([sys.executable, *map(str, words)], cwd=folder, check=True, stdout=sys.stderr)
        return time.perf_counter() - started


def main(steps: int = 5_000_000, repeats: int = 2, only_rejax: bool = False) -> None:
    if only_rejax:
        return train_rejax(steps)
    flags = f"--env-id gymnax/{TASK} --num-envs {NUM_ENVS} --total-timesteps {steps}".split()
    for _ in range(repeats):
        ours = seconds_of("-m", "algos.ppo", *flags)
        theirs = seconds_of(Path(__file__).resolve(), "--only-rejax", "--steps", steps)
        print(f"Seconds: solorl {ours:.0f}, rejax {theirs:.0f}. Ratio of speeds: {theirs / ours:.2f}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
