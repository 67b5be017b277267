"""Time solorl, Stable-Baselines3 and SBX in turn, and print the table in docs/benchmarks.md.

python benchmarks/speed.py

A shared machine's speed drifts by tens of percent from one minute to the next. So the contenders are started one by
one, then take turns of a quarter of a second with the others stopped, and each is timed on its own turns alone.
Needs Linux or macOS.
"""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import tyro
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from works import PEERS, WORKS, Work

from solorl.system import usable_cores

TURN_SECONDS = 0.25
WINDOWS = 3
# Slow steps need more marks than a run logs.
LOG_OFTEN = (
    "import solorl, sys, algos.{} as s; sys.modules[solorl.Run.__module__].STEPS_BETWEEN_POINTS = 100; "
    "solorl.main(s.train, s.Args)"
)
BUDGET = 5_000_000  # never reached: every contender is stopped when its time is up


def our_command(work: Work, title: str) -> list[str]:
    row, shared = work.rows[title], f"--env-id {work.env_id} --total-timesteps {BUDGET} --run-dir run"
    shared += f" --device {work.device}"
    launch = ["-c", LOG_OFTEN.format(work.script)] if work.wide else ["-m", f"algos.{work.script}"]
    return [*launch, *shared.split(), *row.split()]


def peer_command(library: str, work: Work, steps: int, seed: int, threads: int) -> list[str]:
    algorithm = work.script.partition("_")[0].upper()
    job = (
        library,
        algorithm,
        work.env_id,
        steps,
        seed,
        threads,
        json.dumps(work.peer_kwargs | {"device": work.device}),
    )
    return [str(Path(__file__).resolve().with_name("peer.py")), *map(str, job)]


class Contender:
    """A training process that runs only during its turns, and a clock that does the same."""

    def __init__(self, words: list[str], learning_starts: int, warm_up_steps: int, cleanup: ExitStack) -> None:
        self.learning_starts, self.warm_up_steps = learning_starts, warm_up_steps
        self.folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        self.seconds = 0.0
        self.clock = [(time.time(), 0.0)]
        with (self.folder / "out").open("w") as out, (self.folder / "err").open("w") as err:
            command = [sys.executable, *words]
            env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(self.folder / "cache")}  # compile from nothing
            env["PYTHONPATH"] = os.pathsep.join(
                [*env.get("PYTHONPATH", "").split(os.pathsep), str(Path(__file__).resolve().parent)]
            )
            self.process = subprocess.Popen(command, cwd=self.folder, env=env, stdout=out, stderr=err, process_group=0)
        cleanup.callback(self.process.wait)
        cleanup.callback(self.send, "SIGKILL")
        while not any(step >= learning_starts + warm_up_steps for step, _ in self.marks()):
            self.take_turn(1.0)

    def send(self, name: str) -> None:
        if sys.platform == "win32":
            sys.exit("Taking turns needs Linux or macOS.")
        if self.process.poll() is None:
            os.killpg(self.process.pid, getattr(signal, name))

    def take_turn(self, seconds: float) -> None:
        started = time.time()
        self.send("SIGCONT")
        time.sleep(seconds)
        self.send("SIGSTOP")
        stopped = time.time()
        self.clock += [(started, self.seconds), (stopped, self.seconds + stopped - started)]
        self.seconds += stopped - started
        if self.process.poll() is not None:
            sys.exit((self.folder / "err").read_text())

    def marks(self) -> list[tuple[float, float]]:
        """Step counts and when they were reached: from our metrics, or from what peer.py printed."""
        if not (self.folder / "run").exists():
            # RLtools prints its own progress between them.
            lines = re.findall(r"^(\d+) (\d+\.\d+)\n", (self.folder / "out").read_text(), re.MULTILINE)
            return [(float(step), float(when)) for step, when in lines]
        events = EventAccumulator(str(self.folder / "run")).Reload()
        points = events.Scalars("charts/SPS") if "charts/SPS" in events.Tags()["scalars"] else []
        return [(point.step, point.wall_time) for point in points]

    def measure(self) -> np.ndarray:
        """The speed in each of WINDOWS equal spans."""
        steps, wall_times = np.array([mark for mark in self.marks() if mark[0] > self.learning_starts]).T
        steps -= self.learning_starts  # the steps before it count as start-up
        times = np.interp(wall_times, *np.array(self.clock).T)
        warm = max(1, int(np.searchsorted(steps, self.warm_up_steps)))
        edges = np.linspace(times[warm], times[-1], WINDOWS + 1)
        return np.diff(np.interp(edges, times, steps)) / np.diff(edges)


def race(work: Work, seconds: float) -> dict[str, np.ndarray]:
    commands = {title: our_command(work, title) for title in work.rows}
    threads = usable_cores() if work.wide else 1
    commands |= {library: peer_command(library, work, BUDGET, 1, threads) for library in work.peers}
    with ExitStack() as cleanup:
        contenders = {
            name: Contender(words, work.learning_starts_of(name), work.warm_up_steps, cleanup)
            for name, words in commands.items()
        }
        for _ in range(round(seconds * work.time_factor / TURN_SECONDS)):
            for contender in contenders.values():
                contender.take_turn(TURN_SECONDS)
        return {name: contender.measure() for name, contender in contenders.items()}


def main(seconds: float = 12, works: tuple[str, ...] = tuple(WORKS), device: str = "cpu") -> None:
    """Each library runs for `seconds` after its warm-up. Ratios are to the faster of the others."""
    print("| Work | Steps/s: solorl | SB3 | SBX | Ratio (range) |\n|---|--:|--:|--:|--:|")
    for work in (replace(WORKS[name], device=device) for name in works):
        speeds = race(work, seconds)
        fastest = max((speeds[library] for library in work.peers), key=np.mean)
        for title in work.rows:
            ratios = speeds[title] / fastest
            ratio = f"**{speeds[title].mean() / fastest.mean():.2f}** ({ratios.min():.1f} to {ratios.max():.1f})"
            cells = [f"{speeds[name].mean():,.0f}" if name in speeds else "" for name in (title, *PEERS)]
            print(f"| {title} | {' | '.join(cells)} | {ratio} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
