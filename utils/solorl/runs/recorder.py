"""All that a run writes to its folder and to the terminal."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from solorl.flags.args import BUDGET_FLAGS, GIVEN
from solorl.flags.ranges import flag
from solorl.flags.stored import CONSENT
from solorl.models import formats
from solorl.models.keeping import set_result_aside
from solorl.runs import folder
from solorl.runs.charts import Charts
from solorl.runs.parts import states_of
from solorl.runs.progress import Progress
from solorl.scripts.code import Code
from solorl.system.errors import CannotWrite, command_line, note
from solorl.system.files import write_bytes


class Recorder:
    """It knows nothing of environments. `charts` and `progress` are those of the latest `follow`."""

    def __init__(
        self, run_dir: Path, code: Code, config: dict[str, Any], step: int, is_over: bool, cleanup: ExitStack
    ) -> None:
        self.dir, self.code, self.config, self._tracker = run_dir, code, config, None
        if config["args"]["track"]:
            from solorl.runs.tracking import tracking

            self._tracker = cleanup.enter_context(tracking(run_dir, config))
        self._unit = unit = config.get("budget_unit", "step")
        doing = f"Resuming at {unit} {step:,}" if "resumes" in config else "Training"
        note(f"{doing} on {config['device']}: {run_dir}")
        self.config = folder.record(run_dir, code, config | {"ended_early": ""}, step)
        if step < config["args"]["total_timesteps"] and not is_over:
            set_result_aside(run_dir, step, bool(config.get("ended_early")))
        elif not is_over:
            note(f"Note: this run has spent its budget. A larger {BUDGET_FLAGS[unit]} trains it further.")
        self.charts = self._step_charts = cleanup.enter_context(closing(self._charts(run_dir, step, "")))
        self._following = cleanup.enter_context(ExitStack())
        self.follow(step, config["args"]["total_timesteps"])

    def follow(self, now: int, total: int, phase: str = "") -> None:
        """Go on along the run's steps, or along the updates of a `phase`, whose charts have a folder of their own."""
        self._following.close()
        self.charts, self._step_charts.timed_from = self._step_charts, time.monotonic()
        if phase:
            self.charts = self._following.enter_context(closing(self._charts(self.dir / "phases" / phase, now, phase)))
        label = phase or ("update" if self._unit == "update" else "")
        self.progress = self._following.enter_context(closing(Progress(now, total, label)))

    def _charts(self, home: Path, now: int, phase: str) -> Charts:
        home.mkdir(parents=True, exist_ok=True)
        return Charts(home, now, partial(self._tracker.add, phase) if self._tracker else None)

    def add_episode(self, step: int, charts: dict[str, float]) -> None:
        self._step_charts.add(step, charts)
        self.progress.add_return(charts["charts/episodic_return"])

    def add_video(self, step: int, path: Path) -> None:
        if self._tracker:
            self._tracker.add("", step, {"eval/video": path})

    def has_result(self) -> bool:
        return (self.dir / "eval.json").exists() and ((self.dir / "model.pt").exists() or not self.saves_model)

    @property
    def saves_model(self) -> bool:
        """A model that was left behind would pass for the result."""
        return self.config["args"]["save_model"] or (self.dir / "model.pt").exists()

    def save(self, position: dict[str, Any], parts: dict[str, Any], model: Callable[[], dict[str, Any]]) -> None:
        """Each file is tried, as a model may fit where a checkpoint does not. A part's `files()` are written too."""
        checkpoint = position | {"parts": states_of(parts, position["step"])}
        writes: list[tuple[str, Callable[[], None]]]
        writes = [("", partial(charts.flush, to_disk=True)) for charts in {self._step_charts, self.charts}]
        writes += [("checkpoint.pt", partial(formats.save, self.dir / "checkpoint.pt", "checkpoint", checkpoint))]
        writes += [("model.pt", lambda: formats.save(self.dir / "model.pt", "model", model()))] * self.saves_model
        for part in parts.values():
            files = part.files() if callable(getattr(part, "files", None)) else {}
            writes += [("", partial(write_bytes, self.dir / name, contents)) for name, contents in files.items()]
        failures: dict[str, CannotWrite] = {}
        for name, write in writes:
            try:
                write()
            except CannotWrite as error:
                failures.setdefault(name, error)
        for failure in failures.values():
            states = (self._state_of(name, name in failures, position["step"]) for name, _ in writes if name)
            failure.outcome = " ".join(states)
            raise failure

    def _state_of(self, name: str, has_failed: bool, step: int) -> str:
        if not has_failed:
            return f"{name} is saved, at {self._unit} {step:,}."
        return f"{name} is from an earlier save." if (self.dir / name).exists() else f"There is no {name}."

    def change_flags(self, values: dict[str, Any]) -> None:
        self.config["args"] = self.config["args"] | values
        formats.save(self.dir / "config.json", "config", self.config)

    def say_why_it_ended(self, step: int, reason: str) -> None:
        formats.save(self.dir / "config.json", "config", self.config | {"ended_early": reason})
        note(f"Ended at {self._unit} {step:,}: {reason}.")

    def say_how_to_resume(self, where: str) -> None:
        self.progress.close()
        code, processes = self.code, self.config["processes"]
        launcher = ["solorl", "torchrun", "--nproc-per-node", processes] if processes > 1 else ["python"]
        program = ["-m", code.module] if code.module else [code.shown_path()]
        consent = [name for name in CONSENT if self.config["args"][name]]
        command = command_line(*launcher, *program, "--resume", self.dir, *map(flag, consent))
        if (
            given := "".join(f", {name}=..." for name, value in self.config["args"].items() if value == GIVEN)
        ) or not code.path:
            command = f"train(Args(resume={str(self.dir)!r}{given}{''.join(f', {name}=True' for name in consent)}))"
        note(f"Stopped at {where} and saved. To go on:\n  {command}")
