"""Saves and restores checkpoints. A checkpoint holds the parts passed to `run.keep`: all that training changes."""

import io
import pickle
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from solorl.errors import CannotWrite, NonFiniteError, UserError, command_line, is_out_of_memory
from solorl.folder import RunFolder
from solorl.formats import save
from solorl.migrations import load_state
from solorl.nn.normalize import Normalizer
from solorl.nn.rewards import RewardNormalizer, RewardScaler
from solorl.system import write_bytes


def check_storable(parts: dict[str, Any]) -> None:
    """Check that each part can be saved and loaded, so that a problem shows before training and not on resume."""
    for name, part in parts.items():
        try:
            torch.save(_state(part), file := io.BytesIO())
            torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        except (AttributeError, TypeError, pickle.PickleError) as error:
            raise UserError(
                f"run.keep cannot store {name}. It takes a tensor, or an object whose state_dict() holds only tensors "
                "and Python's plain values."
            ) from error


def unkept_among(variables: Mapping[str, Any], parts: Mapping[str, Any]) -> tuple[list[str], dict[str, nn.Module]]:
    """Find the script's variables that were not passed to `run.keep`.

    Returns the names of those that training certainly changes, and all unkept networks. A network of the same class as
    a kept one is never among the names, even if it is trained, as it may be a scratch copy.
    """
    kept = [found for part in parts.values() for found in _within(part, into_modules=False)]
    modules = [module for part in kept if isinstance(part, nn.Module) for module in part.modules()]
    saved = {id(x) for x in [*kept, *modules, *(p for module in modules for p in module.parameters(recurse=False))]}
    found = [(name, part) for name, value in variables.items() for part in _within(value) if id(part) not in saved]
    optimizers = [part for part in [*kept, *(part for _, part in found)] if isinstance(part, Optimizer)]
    trained = {id(p) for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]} - saved

    def changes(part: Any) -> bool:
        if isinstance(part, Normalizer | RewardNormalizer | RewardScaler | Optimizer | LRScheduler):
            return True
        weights = part.parameters() if isinstance(part, nn.Module) else [part]
        is_like_kept = type(part) in map(type, kept) and not type(part).__module__.startswith("torch")
        return not is_like_kept and not trained.isdisjoint(map(id, weights))

    others: dict[str, nn.Module] = {}
    for name in dict(found):
        networks = (part for own, part in found if own == name and isinstance(part, nn.Module) and part.state_dict())
        others |= {f"unkept {name} {i}": network for i, network in enumerate(networks)}
    return list(dict.fromkeys(name for name, part in found if changes(part))), others


def _within(value: Any, depth: int = 2, into_modules: bool = True) -> Iterator[Any]:
    """Find networks, tensors, optimisers and schedulers in `value`, also inside lists, dicts and users' objects."""
    if isinstance(value, nn.Module | Tensor | Optimizer | LRScheduler):
        yield value
        for module in value.modules() if into_modules and isinstance(value, nn.Module) else ():
            yield from (part for part in vars(module).values() if isinstance(part, Optimizer | LRScheduler))
    elif depth and not isinstance(value, type | ModuleType) and not type(value).__module__.startswith("solorl."):
        inner = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", ())
        for part in inner.values() if isinstance(inner, dict) else inner:
            yield from _within(part, depth - 1, into_modules)


def save_checkpoint(
    folder: RunFolder,
    header: dict[str, Any],
    parts: dict[str, Any],
    model: Callable[[], dict],
    flush: Callable[[], None],
) -> None:
    """Write the checkpoint, the model and each part's `files()`.

    Every file is attempted even after a failure, as the disk may have room for a model but not a checkpoint. `header`
    is the checkpoint's contents other than `parts`. `flush` writes the metrics to disk.
    """
    path, step = folder.path, header["step"]
    checkpoint = header | {"parts": _states_of(parts, step)}
    writes: list[tuple[str, Callable[[], None]]]  # only named writes are listed in an error message
    writes = [("", flush), ("checkpoint.pt", partial(save, path / "checkpoint.pt", "checkpoint", checkpoint))]
    if folder.saves_model:
        writes.append(("model.pt", lambda: save(path / "model.pt", "model", model())))
    for part in parts.values():
        files = part.files() if callable(getattr(part, "files", None)) else {}
        writes += [("", partial(write_bytes, path / name, contents)) for name, contents in files.items()]
    failures: dict[str, CannotWrite] = {}
    for name, write in writes:
        try:
            write()
        except CannotWrite as error:
            failures.setdefault(name, error)
    if failure := next(iter(failures.values()), None):
        failure.outcome = " ".join(_outcome(folder, name, name in failures, step) for name, _ in writes if name)
        raise failure


def _outcome(folder: RunFolder, name: str, has_failed: bool, step: int) -> str:
    if not has_failed:
        return f"{name} is saved, at {folder.unit} {step:,}."
    return f"{name} is from an earlier save." if (folder.path / name).exists() else f"There is no {name}."


def _states_of(parts: dict[str, Any], step: int) -> dict[str, Any]:
    for name, part in parts.items():
        # A finite loss can have an infinite gradient. Do not overwrite the last good checkpoint with the result.
        if isinstance(part, nn.Module) and not all(weights.isfinite().all() for weights in part.parameters()):
            raise NonFiniteError(f"By step {step}, the weights of {name} are not finite. Try a lower --learning-rate.")
    return {name: _state(part) for name, part in parts.items()}


def _state(part: Any) -> Any:
    return part.detach() if isinstance(part, Tensor) else part.state_dict()


def restore(checkpoint: dict[str, Any], parts: dict[str, Any], kept: dict[str, Any], folder: Path) -> None:
    """Load `parts` from the checkpoint. `kept` has all the parts kept so far, including these."""
    # Building a scheduler changes its optimiser's learning rates, so restore that optimiser again.
    scheduled = [part.optimizer for part in parts.values() if isinstance(part, LRScheduler)]
    again = {name: part for name, part in kept.items() if any(part is optimizer for optimizer in scheduled)}
    for name, part in (parts | again).items():
        try:
            if isinstance(part, Tensor):
                with torch.no_grad():
                    part.copy_(checkpoint["parts"][name])
            else:
                load_state(part, checkpoint["parts"][name])
        except (KeyError, RuntimeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            raise UserError(
                f"The checkpoint has no {name} that fits this script. Start a new run, or resume with the script.py in "
                f"the run's folder: {command_line('python', folder / 'script.py', '--resume', folder)}"
            ) from error
