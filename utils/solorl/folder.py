"""A run's folder: creating and locking it, recording the config and code, and keeping models from being overwritten."""

import itertools
import re
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from solorl.args import BUDGET_FLAGS, CONSENT, GIVEN, Args, flag
from solorl.errors import UserError, command_line, note
from solorl.evaluation import Evaluation
from solorl.formats import load, save
from solorl.provenance import Code, sha256, versions_with
from solorl.system import delete, write_bytes

RUN_FILES = (
    *("config.json", "script.py", "model.pt", "checkpoint.pt", "eval.json"),
    *("events.out.tfevents.*", "videos", "models/*.pt", "phases"),
)
BEST = "models/best.pt"


class RunFolder:
    """The files of a run that is training in `path`. `config` is the contents of its config.json."""

    def __init__(self, path: Path, code: Code, config: dict[str, Any], step: int, has_ended_early: bool) -> None:
        self.path, self.code, self.unit = path, code, config.get("budget_unit", "step")
        doing = f"Resuming at {self.unit} {step:,}" if "resumes" in config else "Training"
        note(f"{doing} on {config['device']}: {path}")
        self.config = self._record(config | {"ended_early": ""}, step)
        if step < config["args"]["total_timesteps"] and not has_ended_early:
            self._set_result_aside(step, bool(config.get("ended_early")))
        elif not has_ended_early:
            note(f"Note: this run has spent its budget. Raise {BUDGET_FLAGS[self.unit]} to train it further.")

    def _record(self, config: dict[str, Any], step: int) -> dict[str, Any]:
        """Write config.json and copy the code. A resume appends to the config, and renames old code with its hash."""
        code, versions = self.code, versions_with(*config.get("env_modules", ()))
        provenance: dict[str, Any]
        provenance = {"command": command_line(*sys.orig_argv), "versions": versions, "git_commit": code.git_commit()}
        config = config | {"script_package": (code.module or "").rpartition(".")[0]}
        if "resumes" in config:
            provenance = {"resumes": [*config["resumes"], {"step": step, **provenance, **code.hashes()}]}
        config |= {"resumes": []} | provenance | code.hashes()
        save(self.path / "config.json", "config", config)
        sources = {"script.helper.py" if name == "script.py" else name: text for name, text in code.helpers.items()}
        for name, source in (sources | {"script.py": code.source}).items():
            if (copy := self.path / name).exists() and (earlier := copy.read_bytes()) != source:
                copy.replace(copy.with_stem(f"{copy.stem}-{sha256(earlier)[:8]}"))
            if code.path:
                write_bytes(copy, source)
        return config

    def _set_result_aside(self, step: int, ended_early: bool) -> None:
        """Before resuming at `step`, archive eval.json, and model.pt if it is final or newer than the checkpoint."""
        model, evaluation, kept = self.path / "model.pt", self.path / "eval.json", self._model_of(step)
        with suppress(UserError):  # no model, or a damaged one that the next save replaces
            stored = load(model, "model")
            is_finished = ended_early or evaluation.exists() or stored["step"] >= stored["args"]["total_timesteps"]
            if is_finished or stored["step"] > step:
                write_bytes(kept := self._model_of(stored["step"]), model.read_bytes())
                note(f"Note: the previous model is kept as {kept}.")
        if evaluation.exists():
            write_bytes(kept.with_suffix(".json"), evaluation.read_bytes())
            delete(evaluation)

    def _model_of(self, step: int) -> Path:
        return self.path / "models" / f"step-{step}.pt"

    def change_config(self, **entries: Any) -> None:
        self.config |= entries
        save(self.path / "config.json", "config", self.config)

    @property
    def saves_model(self) -> bool:
        """True under --no-save-model too if model.pt exists, since a stale model would be mistaken for the result."""
        return self.config["args"]["save_model"] or (self.path / "model.pt").exists()

    def has_result(self) -> bool:
        return (self.path / "eval.json").exists() and ((self.path / "model.pt").exists() or not self.saves_model)

    def keep_model(self, model: dict[str, Any], result: Evaluation) -> None:
        """Save an evaluated model as best.pt if it is the best so far, and under its step with --keep-models."""
        model, path = model | result.standing | {"stochastic": result.stochastic}, self.path / BEST
        if self.config["args"]["keep_models"]:
            save(self._model_of(model["step"]), "model", model)
        if result.excess_cost is not None and not self.config.get("met_cost_limit"):
            self.change_config(met_cost_limit=not result.excess_cost)
        if not path.exists() or result.lead_over(load(path, "model")) >= 0:
            save(path, "model", model)

    def resume_command(self) -> str:
        code, args, processes = self.code, self.config["args"], self.config["processes"]
        consent = [name for name in CONSENT if args[name]]
        if (given := "".join(f", {name}=..." for name in args if args[name] == GIVEN)) or not code.path:
            return f"train(Args(resume={str(self.path)!r}{given}{''.join(f', {name}=True' for name in consent)}))"
        launcher = ["solorl", "torchrun", "--nproc-per-node", processes] if processes > 1 else ["python"]
        program = ["-m", code.module] if code.module else [code.shown_path()]
        return command_line(*launcher, *program, "--resume", self.path, *map(flag, consent))


def refuse_used(folder: Path) -> None:
    if any(any(folder.glob(pattern)) for pattern in RUN_FILES):
        raise UserError(
            f"{folder} already holds a run's files. Choose another --run-dir, "
            f"or resume that run with {command_line('--resume', folder)}."
        )


@contextmanager
def claim(args: Args, algorithm: str) -> Iterator[Path]:
    """Create and lock a new run's folder. If a UserError comes before the first checkpoint, a new folder is removed."""
    existed = bool(args.run_dir and Path(args.run_dir).exists())
    folder = _create(args, algorithm)
    with ExitStack() as afterwards, lock(folder):  # Windows cannot delete the lock's file while it is held
        refuse_used(folder)
        try:
            yield folder
        except UserError:
            if not existed and not (folder / "checkpoint.pt").exists():
                afterwards.callback(shutil.rmtree, folder, ignore_errors=True)
            raise


def _create(args: Args, algorithm: str) -> Path:
    """Create the folder that --run-dir names, or a new one under runs/."""
    try:
        if args.run_dir:
            Path(args.run_dir).mkdir(parents=True, exist_ok=True)
            return Path(args.run_dir)
        parts = (args.env_id, args.exp_name or algorithm, str(args.seed), time.strftime("%Y%m%d-%H%M%S"))
        name = "__".join(re.sub(r"[^\w-]", "-", part)[:60] for part in parts)
        Path("runs").mkdir(exist_ok=True)
        for attempt in itertools.count(1):
            with suppress(FileExistsError):
                (folder := Path("runs", name if attempt == 1 else f"{name}-{attempt}")).mkdir()
                break
        return folder
    except OSError as error:
        raise UserError(f"Cannot create {error.filename}: {error.strerror}. Choose another --run-dir.") from error


@contextmanager
def lock(folder: Path) -> Iterator[None]:
    """Lock the folder against other runs. The operating system releases the lock however the process dies."""
    held = FileLock(folder / ".lock")
    try:
        held.acquire(timeout=0)
    except Timeout:
        raise UserError(f"Another process is training in {folder}. Stop it, or choose another --run-dir.") from None
    except OSError as error:
        raise UserError(f"Cannot write in {folder}: {error.strerror}.") from error
    try:
        yield
    finally:
        held.release()
