"""What `train` returns, and how it shows itself in a notebook."""

import base64
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from solorl.errors import UserError, near_match
from solorl.evaluation import Arena, Evaluation
from solorl.events import EVALUATION, RETURN, read_events, tags_in
from solorl.integrations import integration


@dataclass(frozen=True)
class Video:
    """A video file. A notebook plays it inline, and embeds it when saved."""

    path: Path

    def _repr_html_(self) -> str:
        data = base64.b64encode(self.path.read_bytes()).decode()
        return f'<video controls loop style="max-width: 100%" src="data:video/mp4;base64,{data}"></video>'


@dataclass(frozen=True, repr=False)
class Result:
    """What `train` returns. `policy` is on the CPU, in evaluation mode."""

    run_dir: Path
    policy: Any
    evaluation: Evaluation | None
    _arena: Arena | None = field(default=None, compare=False)

    @cached_property
    def history(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """For each logged metric, an array of steps and an array of values."""
        points = read_events(self.run_dir, tags_in(self.run_dir)).points
        return {tag: (rows[:, 0].astype(int), rows[:, 2]) for tag, rows in points.items()}

    def plot(self, *metrics: str) -> Any:
        """Return a matplotlib figure of these metrics. By default it shows the returns and the baselines."""
        for tag in (tag for tag in map(str, metrics) if tag not in self.history):
            raise UserError(f"The run has no metric {tag}.{near_match(tag, self.history)} See result.history.")
        panels = {tag: {"": self.history[tag]} for tag in metrics}
        returns = {"training": RETURN, "evaluation": EVALUATION}
        returned = {name: self.history[tag] for name, tag in returns.items() if tag in self.history}
        baselines = self.evaluation.baselines if self.evaluation and not metrics else None
        return integration("plots").draw_run(panels or {"Return": returned}, baselines or {})

    def video(self, episode: int = 0) -> Video:
        """Record a video of that episode of the final evaluation, in the run's videos/ folder."""
        if not self._arena:
            raise UserError("This result has no environment. Use evals.evaluate(result.run_dir, capture_video=True).")
        if episode < 0:
            raise UserError(f"Episodes count from 0, so there is none numbered {episode}.")
        integration("video").prepare_to_film()
        integration("video").require_frames(self._arena.config)
        with self._arena.opened(self.policy, render=True) as arena:
            arena.play(self.policy, episode, video=(path := self.run_dir / "videos" / f"episode-{episode}.mp4"))
        return Video(path)

    def __getstate__(self) -> dict[str, Any]:
        """Drop the environment, since one that was given in Python may not be picklable."""
        return vars(self) | {"_arena": None}

    def __repr__(self) -> str:
        return f"The run in {self.run_dir}\n{self.evaluation or 'It has no evaluation.'}"
