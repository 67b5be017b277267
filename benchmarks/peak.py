"""The share of this machine's matrix-product speed that SAC's and TD3's updates use, at the peers' hyperparameters.

python benchmarks/peak.py

The peak is a large product's speed on the same threads. It is timed between updates, so that drift hits both alike.
"""

import contextlib
import io
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.utils.flop_counter import FlopCounterMode

import solorl
from algos import sac, td3

STEPS, CALLS_BETWEEN_PEAKS = 600, 25
LARGE = torch.randn(1024, 1024)


@dataclass
class EpisodeStatistics:
    flops: float = 0.0
    seconds: float = 0.0

    def run(self, function: Callable[..., Any], flops: float, *given: Any) -> Any:
        started = time.perf_counter()
        result = function(*given)
        self.seconds += time.perf_counter() - started
        self.flops += flops
        return result

    @property
    def gigaflops_per_second(self) -> float:
        return self.flops / self.seconds / 1e9


def measure(script: Any) -> tuple[float, float]:
    """GFLOP/s in the updates' matrix products, over the updates' whole time, and in the large product."""
    updates, peak = EpisodeStatistics(), EpisodeStatistics()

    def metered(run: solorl.Run, update: Callable[..., Any]) -> Callable[..., Any]:
        counter = FlopCounterMode(display=False)
        flops = 0

        def call(*given: Any) -> Any:
            nonlocal flops
            if not flops:
                with counter:
                    charts = update(*given)
                flops = counter.get_total_flops()
                return charts
            if run.step % CALLS_BETWEEN_PEAKS == 0:
                peak.run(torch.mm, 2 * len(LARGE) ** 3, LARGE, LARGE)
            return updates.run(update, flops, *given)

        return call

    settings = {"env_id": "Hopper-v5", "device": "cpu", "learning_starts": 100, "batch_size": 256}
    settings |= {"norm_obs": False, "norm_reward": False}
    settings |= {"layer_norm": False} if script is td3 else {}
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(solorl.Run, "compile", metered),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        script.train(script.Args(**settings, total_timesteps=STEPS, eval_episodes=0, run_dir=folder))
    return updates.gigaflops_per_second, peak.gigaflops_per_second


if __name__ == "__main__":
    rows = {"SAC": measure(sac), "TD3": measure(td3)}
    print("| Update | GFLOP/s | Peak | Share |\n|---|--:|--:|--:|")
    for name, (used, available) in rows.items():
        print(f"| {name} | {used:.0f} | {available:.0f} | **{used / available:.0%}** |")
