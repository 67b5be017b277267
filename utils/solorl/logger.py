"""Sends a run's metrics, from `run.log` and finished episodes, to TensorBoard files, a tracker and the progress bar."""

import math
import os
import shutil
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from tqdm import tqdm

from solorl.budget import Clock
from solorl.envs.stats import Episode
from solorl.errors import CannotWrite, NonFiniteError, note, rounded

BINS = 64  # of a histogram
SECONDS_BETWEEN_LINES, SECONDS_BETWEEN_FRAMES = 10, 0.2


class PendingMetrics:
    """The values passed to `run.log` since the last write. GPU tensors stay on the device, so logging never syncs."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.histograms: dict[str, Tensor] = {}
        self._pending: dict[tuple[str, ...], list[tuple[int, Any]]] = defaultdict(list)

    def add(self, values: Mapping[str, Tensor | float]) -> None:
        step, tensors = self.clock.now, {}
        for tag, value in values.items():
            if isinstance(value, float) or not isinstance(value, Tensor):  # the first test is much faster
                self._pending[tag,].append((step, (value,)))
            elif value.is_cpu:  # keeping small tensors alive would fragment memory
                self._pending[tag,].append((step, (value.item(),)))
            else:
                tensors[tag] = value.reshape(()) if value.ndim else value
        if tensors:  # one operation copies them all, in case they are changed in place later
            self._pending[tuple(tensors)].append((step, torch.stack(tuple(tensors.values())).detach()))

    def take_means(self) -> dict[str, float]:
        """Each tag's mean since the last call."""
        pending, self._pending = self._pending, defaultdict(list)
        logged: dict[str, list[float]] = defaultdict(list)
        failures: list[tuple[int, int, str, float]] = []
        for tags, entries in pending.items():
            for step, row in entries:
                for tag, number in zip(tags, row.tolist() if isinstance(row, Tensor) else row, strict=True):
                    logged[tag].append(number)
                    if not math.isfinite(number):
                        failures.append((step, len(failures), tag, number))
        if failures:
            step, _, tag, number = min(failures)
            raise NonFiniteError(
                f"At step {step}, {tag} is {number}. A lower --learning-rate or smaller rewards may help."
            )
        return {tag: fmean(numbers) for tag, numbers in logged.items()}

    def take_histograms(self) -> dict[str, Any]:
        return {tag: histogram_of(tag, self.histograms.pop(tag)) for tag in list(self.histograms)}


def histogram_of(tag: str, tensor: Tensor) -> dict[str, Any]:
    values = tensor.cpu().double().numpy().ravel()
    if not np.isfinite(values).all():
        raise NonFiniteError(f"The histogram {tag} has values that are not finite.")
    # With float64's spacing, bins can be too narrow.
    counts, edges = np.histogram(values.astype(np.float32).astype(float), BINS)
    sums = {"num": len(values), "sum": values.sum(), "sum_squares": values @ values}
    return {"min": edges[0], "max": edges[-1], "bucket_limit": edges[1:].tolist(), "bucket": counts.tolist(), **sums}


class Logger:
    """Writes metrics against the run's steps, or against the updates of a `run.updates` phase, in that phase's folder.

    `tracker` gets a copy of every point, and the progress bar shows the mean of `returns`.
    """

    def __init__(self, folder: Path, steps: Clock, unit: str, returns: Collection[float], tracker: Any) -> None:
        self._folder, self._unit, self._returns, self._tracker = folder, unit, returns, tracker
        self._steps_writer, self._following = EventWriter(folder, steps.at_start), ExitStack()
        self.follow(steps, "")

    def follow(self, clock: Clock, phase: str) -> None:
        self._following.close()
        self._writer, self._phase = self._steps_writer, phase
        if phase:
            self._writer = self._following.enter_context(
                closing(EventWriter(self._folder / "phases" / phase, clock.now))
            )
        self._timed_step, self._timed_from = clock.now, time.monotonic()
        self._tags: set[str] = set()  # the tags already written at that step
        label = phase or ("update" if self._unit == "update" else "")
        self.progress = self._following.enter_context(closing(ProgressBar(clock, label, self._returns)))

    def add_episodes(self, episodes: Iterable[Episode]) -> None:
        for step, wall_time, metrics in episodes:
            self._steps_writer.add(step, metrics, wall_time)
            self._track("", step, metrics)

    def add_point(self, step: int, values: Mapping[str, Any]) -> None:
        """Write `values` and the speed since the last point. A tag that is already written at this step is skipped."""
        now = time.monotonic()
        if step > self._timed_step:
            values = {**values, "charts/SPS": (step - self._timed_step) / max(now - self._timed_from, 1e-9)}
            self._tags.clear()
        if new := {tag: value for tag, value in values.items() if tag not in self._tags}:
            self._writer.add(step, new)
            self._track(self._phase, step, new)
            self._writer.flush()
        self._tags.update(values)
        self._timed_step, self._timed_from = step, now

    def add_evaluation(self, step: int, values: Mapping[str, float], video: Path | None) -> None:
        self._steps_writer.add(step, values)
        self._track("", step, values)
        self._steps_writer.flush()
        if video:
            self._track("", step, {"eval/video": video})

    def _track(self, phase: str, step: int, values: Mapping[str, Any]) -> None:
        if self._tracker:
            self._tracker.add(phase, step, values)

    def skip(self, seconds: float) -> None:
        """Exclude time that was not spent training from the logged speed."""
        self._timed_from += seconds

    def flush_to_disk(self) -> None:
        for writer in {self._steps_writer, self._writer}:
            writer.flush(to_disk=True)

    def close(self) -> None:
        self._following.close()
        self._steps_writer.close()


class EventWriter:
    """Writes one TensorBoard event file. A call to torch's `SummaryWriter` takes longer than a short episode."""

    def __init__(self, folder: Path, step: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        # Readers sort files by name. A counter is used because clocks differ between a cluster's machines.
        attempt = len(list(folder.glob("events.out.tfevents.*")))
        self._file = (folder / f"events.out.tfevents.{attempt:05}").open("xb")
        self._writer, now = RecordWriter(self._file), time.time()
        self._writer.write(Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
        # Tells readers to drop what an earlier attempt logged after its last checkpoint.
        restart = Event(wall_time=now, step=step and step + 1, session_log=SessionLog(status=SessionLog.START))
        self._writer.write(restart.SerializeToString())

    def add(self, step: int, values: Mapping[str, Any], wall_time: float | None = None) -> None:
        """Each value is a number, or a dict with the fields of a histogram."""
        event = Event(wall_time=wall_time or time.time(), step=step)
        for tag, value in values.items():
            event.summary.value.add(tag=tag, **{"histo" if isinstance(value, dict) else "simple_value": value})
        try:
            self._writer.write(event.SerializeToString())
        except OSError as error:
            raise CannotWrite(error.errno, error.strerror, self._file.name) from error

    def flush(self, to_disk: bool = False) -> None:
        try:
            self._file.flush()
            if to_disk:
                os.fsync(self._file.fileno())
        except OSError as error:
            raise CannotWrite(error.errno, error.strerror, self._file.name) from error

    def close(self) -> None:
        with suppress(OSError):  # every checkpoint has flushed already, and reported any failure
            self._file.close()


class ProgressBar:
    """A bar in a terminal, and plain lines elsewhere. A thread draws it, so it moves during a long rollout too."""

    def __init__(self, clock: Clock, label: str, returns: Collection[float]) -> None:
        """Counts steps if `label` is empty, and otherwise the updates of that name."""
        self._clock, self._label, self._returns = clock, label, returns
        self._first, self._started, self._bar = clock.now, time.monotonic(), None
        if sys.stderr.isatty():
            layout = "{percentage:3.0f}%|{bar}| {desc}"
            width = min(shutil.get_terminal_size().columns - 3, 110)  # leaves room for an echoed ^C
            self._bar = tqdm(total=clock.total, initial=min(clock.now, clock.total), bar_format=layout, ncols=width)
        self._closed, self._thread = threading.Event(), threading.Thread(target=self._keep_showing, daemon=True)
        self._thread.start()

    def _keep_showing(self) -> None:
        shown_at = self._first
        with suppress(OSError):  # a closed pipe or a full disk, which the main thread will report
            while not self._closed.wait(SECONDS_BETWEEN_LINES if self._bar is None else SECONDS_BETWEEN_FRAMES):
                if (now := self._clock.now) != shown_at:  # or it would draw over a debugger's prompt
                    shown_at = now
                    self.show()

    def show(self) -> None:
        now, total, returns = self._clock.now, self._clock.total, tuple(self._returns)
        speed = (now - self._first) / max(time.monotonic() - self._started, 1e-9)
        left = tqdm.format_interval(max(0, min((total - now) / speed, self._clock.seconds_left))) if speed else "?"
        where = f"{self._label or 'step'} {now:,}/{total:,}"
        where += "" if self._label else f", return {rounded(fmean(returns), 1) if returns else '-'}"
        status = f"{where}, {speed:,.0f} {'updates' if self._label else 'steps'}/s, {left} left"
        if self._bar is None:
            note(status)
        else:
            self._bar.n = min(now, total)
            self._bar.set_description_str(status)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        if self._bar is not None:
            self._bar.close()
