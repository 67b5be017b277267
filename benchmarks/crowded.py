"""Time the default threads beside one thread, while other programs keep cores busy.

python benchmarks/crowded.py
"""

import os
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace

import tyro
from speed import race
from works import WORKS


def main(works: tuple[str, ...] = ("dqn_atari",), busy: int = 1, nice: int = 0, seconds: float = 8) -> None:
    """`busy` is the number of other programs, and `nice` lowers the runs' priority."""
    with ExitStack() as cleanup:
        for _ in range(busy):
            cleanup.callback(subprocess.Popen([sys.executable, "-c", "while True: pass"]).kill)
        if sys.platform != "win32":
            os.nice(nice)
        for work in (WORKS[name] for name in works):
            title, flags = next(iter(work.rows.items()))
            rows = {"default": f"{flags} --no-compile", "one": f"{flags} --no-compile --torch-threads 1"}
            default, one = (speeds.mean() for speeds, _ in race(replace(work, rows=rows, peers=()), seconds).values())
            print(f"{title}: {default / one:.2f} times one thread's speed", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
