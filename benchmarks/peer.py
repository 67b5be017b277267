"""Train one peer and print when it passed each step count. speed.py runs this, in a process of its own.

python benchmarks/peer.py LIBRARY ALGORITHM ENV_ID STEPS KWARGS_JSON
"""

import importlib
import json
import sys
import time

import torch
from stable_baselines3.common.callbacks import BaseCallback


class Clock(BaseCallback):
    """Prints the step and the time between one update and the next rollout, so that spans hold whole cycles."""

    printed = 0

    def _on_rollout_start(self) -> None:
        if self.model.num_timesteps >= self.printed + 1000:
            self.printed = self.model.num_timesteps
            print(self.printed, time.time(), flush=True)

    def _on_step(self) -> bool:
        return True


def main(library: str, algorithm: str, env_id: str, steps: str, kwargs: str) -> None:
    torch.set_num_threads(1)  # as solorl does; it suits networks this small
    model_type = getattr(importlib.import_module(library), algorithm)
    model = model_type("MlpPolicy", env_id, seed=1, device="cpu", **json.loads(kwargs))
    model.learn(int(steps), Clock())


if __name__ == "__main__":
    main(*sys.argv[1:])
