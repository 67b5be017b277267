"""Measure what docs/benchmarks.md says of populations and Ray.

python benchmarks/populations.py exchanges    # PBT's strategies against none
python benchmarks/populations.py ray          # how slow a step must be before workers pay
"""

import csv
import json
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import fmean, median
from typing import Any

import gymnasium as gym
import numpy as np
import tyro

import solorl
from solorl.envs.backend import BackendRequest, SubEnv
from solorl.envs.make import EnvConfig
from solorl.integrations import integration


def exchanges(
    env_id: str = "Pendulum-v1", steps: int = 400_000, seeds: tuple[int, ...] = (1, 2, 3), out: Path = Path("runs/pbt")
) -> None:
    """A seed gives the same first hyperparameters and weights under each strategy."""
    print("| Strategy | Model's score | By seed | Last round's median member | By seed |\n|---|--:|---|--:|---|")
    for strategy in ("cso", "truncation", "none"):
        scores, medians = [], []
        for seed in seeds:
            folder = out / f"{env_id}__{strategy}__{seed}"
            flags = f"--env-id {env_id} --total-timesteps {steps} --strategy {strategy} --seed {seed} --auto-resume"
            flags += " --eval-episodes 50 --env-workers 1 --torch-threads 1"
            command = [sys.executable, "-m", "algos.pbt_ppo", *flags.split(), "--run-dir", str(folder)]
            subprocess.run(command, capture_output=True, check=True)
            scores.append(json.loads((folder / "eval.json").read_bytes())["mean"])
            rows = list(csv.DictReader((folder / "lineage.csv").read_text().splitlines()))
            medians.append(median(float(row["return"]) for row in rows if row["round"] == rows[-1]["round"]))
        cells = [f"**{fmean(row):,.0f}** | {' / '.join(f'{x:,.0f}' for x in row)}" for row in (scores, medians)]
        print(f"| `{strategy}` | {' | '.join(cells)} |", flush=True)


class Busy(gym.Env):
    """Keeps a core busy for `cost` seconds of its own time in each step. The action's value is that cost."""

    observation_space, action_space = gym.spaces.Box(0, 1, (16,)), gym.spaces.Box(0, 1, ())

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        return np.zeros(16, np.float32), {}

    def step(self, cost: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        until = time.thread_time() + float(cost)
        while time.thread_time() < until:
            pass
        return np.zeros(16, np.float32), 0.0, False, False, {}


def ray(copies: int = 16, seconds: float = 0.4) -> None:
    """The backends take three turns each at every cost."""
    source, names = EnvConfig("populations:Busy"), ("sync", "async", "ray")
    print("| One step, ms | A vector step, ms: sync | async | ray | Ray's speed to sync's |\n|--:|--:|--:|--:|--:|")
    with ExitStack() as cleanup:
        setting = (BackendRequest(solorl.Args(), source, source.example()), list(map(SubEnv, range(copies))))
        backends = [cleanup.enter_context(closing(integration(name).start(*setting))) for name in names]
        for envs in backends:
            envs.reset()
        for cost in (0, 0.1, 0.3, 1, 3, 10):
            times: list[list[float]] = [[] for _ in names]
            for envs, own in [*zip(backends, times, strict=True)] * 3:
                until = time.perf_counter() + seconds
                while (started := time.perf_counter()) < until:
                    envs.step(np.full(copies, cost / 1000))
                    own.append(1000 * (time.perf_counter() - started))
            alone, *_, on_ray = cells = list(map(median, times))
            print(
                f"| {cost:g} | {' | '.join(f'{cell:.1f}' for cell in cells)} | **{alone / on_ray:.2f}** |", flush=True
            )


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({work.__name__: work for work in (exchanges, ray)})
