"""A run's models/ folder: its best model, and others that model.pt no longer is."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from solorl.models.evaluation import Evaluation
from solorl.models.formats import save
from solorl.models.reading import load
from solorl.system.errors import UserError, note
from solorl.system.files import delete, write_bytes

BEST = "models/best.pt"


def keep_model(run_dir: Path, model: dict[str, Any], result: Evaluation, keeps_all: bool) -> None:
    model, path = model | {"score": result.mean, "cut_off_at": result.cut_off_at}, run_dir / BEST
    if keeps_all:
        save(_path_of(run_dir, model["step"]), "model", model)
    best = load(path, "model") if path.exists() else None
    if not best or result.mean >= best["score"] or result.outlasts(best.get("cut_off_at", 0)):
        save(path, "model", model)


def set_result_aside(run_dir: Path, step: int, ended_early: bool) -> None:
    """Before training goes on from `step`: a finished model, or one that the checkpoint lags, and its evaluation."""
    model, evaluation, kept = run_dir / "model.pt", run_dir / "eval.json", _path_of(run_dir, step)
    with suppress(UserError):  # there is none, or it is damaged and the checkpoint will replace it
        stored = load(model, "model")
        is_finished = ended_early or evaluation.exists() or stored["step"] >= stored["args"]["total_timesteps"]
        if is_finished or stored["step"] > step:
            write_bytes(kept := _path_of(run_dir, stored["step"]), model.read_bytes())
            note(f"Note: the model so far stays as {kept}.")
    if evaluation.exists():
        write_bytes(kept.with_suffix(".json"), evaluation.read_bytes())
        delete(evaluation)


def _path_of(run_dir: Path, step: int) -> Path:
    return run_dir / "models" / f"step-{step}.pt"
