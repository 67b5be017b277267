"""--track: send metrics and videos to Weights & Biases."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

from solorl.errors import UserError, import_extra, note
from solorl.privacy import PRIVATE, shareable

# W&B advises 1,000 rows a minute at most.
ROWS_PER_SECOND, ROWS_AT_ONCE = 10, 300


class Tracker:
    """Limits the logging rate: points that arrive too fast are buffered, and sent as one row of their means."""

    def __init__(self, wandb: Any, run: Any) -> None:
        self._wandb, self._run = wandb, run
        self._tags_of_phases: set[str] = set()
        self._waiting: dict[str, list[Any]] = {}
        self._phase, self._step = "", 0
        self._allowance, self._counted_at = float(ROWS_AT_ONCE), time.monotonic()
        # Log the step as a field, because W&B's own step drops points that a resumed run sends again.
        run.define_metric("*", step_metric="global_step")

    def add(self, phase: str, step: int, values: Mapping[str, Any]) -> None:
        if phase != self._phase:
            self.flush()
        self._phase, self._step, now = phase, step, time.monotonic()
        self._allowance = min(ROWS_AT_ONCE, self._allowance + ROWS_PER_SECOND * (now - self._counted_at))
        self._counted_at = now
        for tag, value in values.items():
            self._waiting.setdefault(tag, []).append(value)
        if self._allowance >= 1 or any(tag.startswith("eval/") for tag in values):
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, {}
        if not (self._run and waiting):
            return
        prefix, axis = (f"{self._phase}/", f"{self._phase}/update") if self._phase else ("", "global_step")
        self._allowance -= 1
        try:
            row = {prefix + tag: self._converted(values) for tag, values in waiting.items()}
            for tag in row.keys() - self._tags_of_phases if self._phase else ():
                self._tags_of_phases.add(tag)
                self._run.define_metric(tag, step_metric=axis)
            self._run.log(row | {axis: self._step})
        except Exception as error:  # a W&B failure should not stop training
            note(f"Note: Weights & Biases failed ({error}). Metrics are now logged only to the run's folder.")
            self._run = None

    def _converted(self, values: list[Any]) -> Any:
        if isinstance(value := values[-1], Path):
            return self._wandb.Video(str(value), format="mp4")
        if not isinstance(value, dict):
            return fmean(values)
        return self._wandb.Histogram(np_histogram=(value["bucket"], [value["min"], *value["bucket_limit"]]))


def require_library() -> Any:
    return import_extra("wandb", "wandb", "--track")


@contextmanager
def tracking(folder: Path, config: dict[str, Any]) -> Iterator[Tracker]:
    wandb, args = require_library(), config["args"]
    try:
        run = wandb.init(
            project=args["wandb_project_name"],
            entity=args["wandb_entity"],
            name=folder.resolve().name,
            id=config["run_id"],
            resume="allow",
            reinit="create_new",  # the caller's own run stays open, and stays wandb.run
            dir=folder,
            config=shareable({name: args[name] for name in args if name not in PRIVATE}, args["share_env_kwargs"])
            | {"algorithm": config["algorithm"]},
            allow_val_change=True,
            # W&B's metadata includes the full command line, which may hold secrets.
            settings=wandb.Settings(console="off", x_disable_meta=not args["share_env_kwargs"]),
        )
    except wandb.Error as error:
        raise UserError(f"--track: {error} Run `wandb login`, or set WANDB_MODE=offline.") from error
    tracker, exit_code = Tracker(wandb, run), 1
    try:
        yield tracker
        exit_code = 0
    finally:
        try:
            tracker.flush()
            run.finish(exit_code)
        except Exception as error:
            note(f"Note: Weights & Biases failed to finish ({error}). The run's folder has all the metrics.")
