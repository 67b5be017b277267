"""Time three scripts on a GPU beside Stable-Baselines3 on it: eager, compiled, and on the same machine's CPU.

python benchmarks/gpu.py

With --device cpu it checks itself on a machine with no GPU. Needs Linux.
"""

import sys
from dataclasses import replace
from typing import Literal

import torch
import tyro
from speed import print_table
from works import PEER_LEARNING_STARTS, PEER_PPO, PEERS, WORKS, Work, without_compiling

# SAC with FlashSAC's environments, batches and rate of updates.
FEW_UPDATES = {
    "n_envs": 16,
    "normalize": True,
    "batch_size": 128,
    "policy_kwargs": {"net_arch": {"pi": [128, 128], "qf": [256, 256]}},
}


def three_ways(work: Work, title: str, flags: str, device: str) -> Work:
    rows = {title: flags, "The same with `--compile`": f"{flags} --compile"}
    rows["The same with `--device cpu`"] = f"{flags} --device cpu"
    return replace(work, rows=rows, peers=PEERS[:1], device=device)


def main(device: Literal["cuda", "cpu"] = "cuda", seconds: float = 6, compiled: bool = True) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no CUDA device. --device cpu runs this without one.")
    print(torch.cuda.get_device_name() if device == "cuda" else "CPU", "with torch", torch.__version__, flush=True)

    flash_sac = Work("flash_sac", "Hopper-v5", {}, FEW_UPDATES, peer_algorithm="SAC", wide=True)
    jobs = [
        (WORKS["ppo_atari"], "PPO, Breakout, the paper's hyperparameters", ""),
        (WORKS["hopper"], "PPO, Hopper-v5, the peer's hyperparameters", f"{PEER_PPO} --init-log-std 0"),
        (flash_sac, "FlashSAC, Hopper-v5, beside SAC at its sizes", f"--learning-starts {PEER_LEARNING_STARTS}"),
    ]
    works = [three_ways(*job, device) for job in jobs]
    print_table(works if compiled else map(without_compiling, works), seconds)


if __name__ == "__main__":
    tyro.cli(main)
