"""torch on this machine: its device and compiler, and the processes that share a run."""

import os
import shutil
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from solorl.errors import UserError
from solorl.integrations import integration

CPU = torch.device("cpu")
GPU_WIDTH, GPU_ROWS = 256, 256  # with narrower layers and fewer environments, launching a kernel outlasts its work
_UPLOADED_FROM = WeakTensorKeyDictionary()


def pick_device(name: str, cuda: bool, compiles: bool) -> torch.device:
    available = {"cpu": True, "cuda": cuda and torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if name == "auto":
        name = "cuda" if available["cuda"] else "cpu"
    if not available[name]:
        raise UserError(f"--device {name}: torch {torch.__version__} finds no such device here. Use --device cpu.")
    if compiles and (lacking := what_compiling_lacks(name)):
        raise UserError(f"--compile needs {lacking}, or drop the flag.")
    if name == "cuda":
        torch.cuda.init()  # before the environments start, so that they get a CUDA generator apart from the learner's
    return torch.device(name)


def fills_a_gpu(flags: dict[str, Any], has_images: bool) -> bool:
    """The networks are not built yet, so this goes by the flags' usual names. Without them, it may."""
    widths = [flags[name] for name in ("hidden_size", "critic_hidden_size", "lstm_size") if name in flags]
    is_wide = not widths or any(not isinstance(width, int) or width >= GPU_WIDTH for width in widths)
    return has_images or is_wide or flags["num_envs"] >= GPU_ROWS


def what_compiling_lacks(device: str) -> str:
    if device == "mps":
        return "the CPU or CUDA. Use one of those"
    if device == "cuda" and torch.cuda.get_device_capability() < (7, 0):
        return "a GPU of compute capability 7.0 or more. Use --device cpu"
    if device == "cuda" and not find_spec("triton"):
        return "Triton on a GPU, and it was not found. Install it"
    if device == "cuda":  # Triton builds its launchers in C. Its Windows build brings a compiler.
        has_compiler = os.name == "nt" or any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
        return "" if has_compiler else "a C compiler on a GPU, and gcc was not found. Install it"
    compiler = os.environ.get("CXX", {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++"))
    return "" if shutil.which(compiler) else f"a C++ compiler, and {compiler} was not found. Install it"


def to_tensor(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """This and `to_array` run a dozen times in every step, so on the CPU they skip the calls that would do nothing."""
    tensor = torch.from_numpy(array)
    if device == CPU:
        return tensor
    # From pinned memory the copy is queued, and this process goes on. torch holds the buffer until it is done.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def to_remembering_tensor(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Until it is changed, `to_array` gives `array` back for it, without waiting for the device."""
    with torch.inference_mode(False):  # else it would not count its changes
        tensor = to_tensor(array, device)
    _UPLOADED_FROM[tensor] = (array, tensor._version)
    return tensor


def to_array(tensor: torch.Tensor) -> np.ndarray:
    if tensor.is_cpu and not tensor.requires_grad:
        return tensor.numpy()
    array, version = _UPLOADED_FROM.get(tensor, (None, None))
    return array if array is not None and version == tensor._version else tensor.numpy(force=True)


def keep_freed_memory() -> None:
    """Having freed one block this large, glibc stops handing each update's tensors back to the system at a cost."""
    torch.empty(30_000_000, dtype=torch.uint8)


class ProcessGroup:
    """The processes that share a run. This is the usual group of one, and `integrations.torchrun.Ranks` a larger."""

    rank, count = 0, 1

    def on_rank_0(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)

    def share(self, num_envs: int) -> range:
        return range(num_envs)

    def joined(self, device: torch.device) -> AbstractContextManager[None]:
        return nullcontext()

    def gather(self, value: Any) -> list[Any]:
        return [value]

    def agree(self, episodes: list[Any], signal: int | None, save_is_due: bool) -> tuple[list[Any], int | None, bool]:
        return episodes, signal, save_is_due

    def average(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return tensors

    def align(self, parts: Iterable[object], seed: int) -> None: ...
    def require_equal(self, policy: nn.Module) -> None: ...


def processes() -> ProcessGroup:
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["WORLD_SIZE"] == "1":
        return ProcessGroup()
    return integration("distributed").Ranks()
