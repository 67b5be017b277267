"""Refusing at once a run whose sizes cannot work. It goes by the usual names of the flags, where a script has them."""

import math

import numpy as np

from solorl.args import Args, flag
from solorl.errors import UserError
from solorl.records import by_path
from solorl.spaces import Spaces
from solorl.system import memory_bytes

BYTES_PER_WEIGHT = 8  # itself, and its gradient or its noise


def check_memory(args: Args, spaces: Spaces, processes: int) -> None:
    """The system would promise too much memory, and kill the run once it is used. These are lower bounds."""
    fields = by_path({"obs": spaces.obs}).values()
    row_bytes = 2 * sum(math.prod(field.shape) * np.dtype(field.dtype).itemsize for field in fields)
    given = {name: value for name, value in vars(args).items() if isinstance(value, int)}
    needs: dict[tuple[str, ...], float] = {
        names: row_bytes * math.prod(given.get(name, 1) for name in names) / processes
        for names in (("num_envs", "num_steps"), ("batch_size", "n_step"))
    }
    copies = given.get("population_size", 1) * given.get("num_directions", 1)
    for width in ("hidden_size", "critic_hidden_size"):
        weights = given.get(width, 0) ** 2 * (given.get("num_layers", 1) - 1) * copies
        needs[width, "num_layers", "population_size", "num_directions"] = BYTES_PER_WEIGHT * weights
    for names, needed in needs.items():
        if needed > (memory := memory_bytes()):
            raise UserError(
                f"This run needs over {needed / 1e9:,.0f} GB of memory, and may use {memory / 1e9:,.1f}. "
                f"Lower {' or '.join(flag(name) for name in names if name in given)}."
            )


def check_replay_size(args: Args) -> None:
    if getattr(args, "buffer_size", math.inf) < getattr(args, "batch_size", 0):
        raise UserError("--buffer-size must be at least --batch-size, or a batch would only repeat its rows.")
