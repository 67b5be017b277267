"""Device selection, transfers between NumPy and the device, and the interface to torchrun's processes."""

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
GPU_WIDTH, GPU_ROWS = 256, 256  # below both, kernel launches take longer than the work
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
        torch.cuda.init()  # before the environments start, so that they get their own CUDA generator
    return torch.device(name)


def fills_a_gpu(flags: dict[str, Any], has_images: bool) -> bool:
    """Whether a GPU is likely to pay off. The networks are not built yet, so this goes by the usual size flags.

    A script that has none of those flags is assumed to gain from a GPU.
    """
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
    """Move an array to `device`. This and `to_array` run many times per step, so they skip no-op calls on the CPU."""
    tensor = torch.from_numpy(array)
    if device == CPU:
        return tensor
    # A copy from pinned memory is asynchronous. torch keeps the buffer alive until it is done.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def to_remembering_tensor(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Like `to_tensor`, but until the tensor is modified, `to_array` returns `array` without a device sync."""
    with torch.inference_mode(False):  # inference tensors have no version counter
        tensor = to_tensor(array, device)
    _UPLOADED_FROM[tensor] = (array, tensor._version)
    return tensor


def to_array(tensor: torch.Tensor) -> np.ndarray:
    if tensor.is_cpu and not tensor.requires_grad:
        return tensor.numpy()
    array, version = _UPLOADED_FROM.get(tensor, (None, None))
    return array if array is not None and version == tensor._version else tensor.numpy(force=True)


def keep_freed_memory() -> None:
    """Free one large block. This raises glibc's mmap threshold, so that updates reuse memory, which is faster."""
    torch.empty(30_000_000, dtype=torch.uint8)


class ProcessGroup:
    """The processes that share a run. This is the single-process case; `integrations.torchrun.Ranks` has several."""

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
