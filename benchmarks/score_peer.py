"""Train Stable-Baselines3 with its defaults, and print the mean return of its deterministic policy. For scores.py."""

from dataclasses import dataclass

import gymnasium as gym
import stable_baselines3
import torch
from stable_baselines3.common.evaluation import evaluate_policy

import solorl
from solorl.cli import parse
from solorl.envs.make import EnvConfig


@dataclass(kw_only=True)
class Args(solorl.Args):
    algorithm: str = "PPO"


def make_env(args: Args) -> gym.Env:
    """Its observations are flattened, as solorl's are."""
    return gym.wrappers.FlattenObservation(EnvConfig.of(args).make())


def main(args: Args) -> None:
    torch.set_num_threads(1)
    model = getattr(stable_baselines3, args.algorithm)("MlpPolicy", make_env(args), seed=args.seed, device="cpu")
    model.learn(args.total_timesteps)
    (env := make_env(args)).reset(seed=args.seed + 10_000)
    print(evaluate_policy(model, env, args.eval_episodes, warn=False)[0])


if __name__ == "__main__":
    main(parse(Args))
