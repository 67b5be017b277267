"""Refusing at once a new run that could only grind on, run out of memory, or learn nothing."""

import math

import numpy as np

from solorl.flags.args import Args
from solorl.flags.ranges import flag
from solorl.spaces.fields import by_path
from solorl.spaces.spaces import Spaces
from solorl.system.errors import UserError
from solorl.system.machine import memory_bytes

FLOAT32_MAX = 3e38
BYTES_PER_WEIGHT = 8  # itself, and its gradient or its noise
# By the flag's name, in whichever script has it.
LARGEST = {
    **dict.fromkeys(["torch_threads", "env_workers", "frame_size", "pool_size", "n_critics"], 1024),
    **dict.fromkeys(["num_layers", "frame_stack"], 256),
    **dict.fromkeys(["hidden_size", "critic_hidden_size", "lstm_size", "n_atoms", "n_quantiles", "noop_max"], 16_384),
    **dict.fromkeys(["n_step", "update_epochs", "updates_per_step", "population_size", "num_directions"], 10_000),
    **dict.fromkeys(["cg_steps", "line_search_steps"], 10_000),
    **dict.fromkeys(["num_envs", "gradient_steps", "eval_episodes"], 131_072),
    **dict.fromkeys(["num_steps", "batch_size", "max_hold"], 2**20),
}


def check_limits(args: Args, is_new: bool) -> None:
    """A stored run keeps the flags that it has."""
    given = {name: value for name, value in vars(args).items() if isinstance(value, int | float)}
    for name in LARGEST if is_new else ("torch_threads", "env_workers"):
        default = getattr(type(args), name, None)  # a copy may mean something else by the name
        if given.get(name, 0) > (most := max(LARGEST[name], 10 * default if isinstance(default, int) else 0)):
            raise UserError(f"{flag(name)} can be {most:,} at most.")
    for name in given.keys() - Args.__dataclass_fields__.keys() if is_new else ():
        if FLOAT32_MAX < abs(given[name]) < math.inf:
            raise UserError(f"{flag(name)} is too large for the 32-bit numbers that networks use.")
    if is_new and given.get("tau") == 0 and ("buffer_size" in given or args.budget_unit == "update"):
        raise UserError("With --tau 0 the target network would never move, and nothing would be learned. Raise it.")
    if is_new and given.get("buffer_size", math.inf) < given.get("batch_size", 0):
        raise UserError("--buffer-size must be at least --batch-size, or a batch would only repeat its rows.")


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
