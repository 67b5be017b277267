"""Progress in the terminal: a bar, or plain lines when the output is piped."""

import math
import shutil
import sys
import time
from collections import deque
from statistics import fmean

from tqdm import tqdm

from solorl.system.errors import note, rounded

SECONDS_BETWEEN_LINES = 10


class Progress:
    def __init__(self, step: int, total: int, phase: str = "") -> None:
        self._total, self._phase = total, phase
        self._first_step = step
        self._started = self._shown = time.monotonic()
        self._returns: deque[float] = deque(maxlen=20)
        self._bar = None
        self.time_limit_left = math.inf
        if sys.stderr.isatty():
            layout = "{percentage:3.0f}%|{bar}| {desc}"
            width = min(shutil.get_terminal_size().columns - 3, 110)  # leaves room for an echoed ^C
            self._bar = tqdm(total=total, initial=min(step, total), bar_format=layout, ncols=width)

    def add_return(self, episode_return: float) -> None:
        self._returns.append(episode_return)

    def show(self, step: int, force: bool = False) -> None:
        now = time.monotonic()
        if not force and now - self._shown < (SECONDS_BETWEEN_LINES if self._bar is None else 0.2):
            return
        self._shown = now
        speed = (step - self._first_step) / max(now - self._started, 1e-9)
        score = rounded(fmean(self._returns), 1) if self._returns else "-"
        left = tqdm.format_interval(max(0, min((self._total - step) / speed, self.time_limit_left))) if speed else "?"
        where = (
            f"{self._phase} {step:,}/{self._total:,}"
            if self._phase
            else f"step {step:,}/{self._total:,}, return {score}"
        )
        status = f"{where}, {speed:,.0f} {'updates' if self._phase else 'steps'}/s, {left} left"
        if self._bar is None:
            note(status)
        else:
            self._bar.n = min(step, self._total)
            self._bar.set_description_str(status)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
