"""Keeping the learner and a user's environment, which share a process, out of each other's state."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from solorl.envs.contract import Backend, Outcome, Start
from solorl.system.errors import WorkerDied


class Insulation:
    """Within it, code has global random generators of its own, and gradients work as in a new process."""

    def __init__(self, seed: int) -> None:
        self._python, self._numpy = random.Random(seed).getstate(), np.random.MT19937(seed)
        self._torch = torch.Generator().manual_seed(seed).get_state()
        self._cuda = torch.Generator("cuda").manual_seed(seed).get_state() if torch.cuda.is_initialized() else None

    def __enter__(self) -> None:
        self._exchange()
        self._mode = torch.inference_mode(False)  # which turns gradients on too
        self._mode.__enter__()

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._mode.__exit__(kind, error, traceback)
        self._exchange()
        if isinstance(error, SystemExit):
            raise exited(error) from error

    def _exchange(self) -> None:
        outgoing: Any = random.getstate(), np.random.mtrand.get_bit_generator(), torch.get_rng_state()
        random.setstate(self._python)
        np.random.mtrand.set_bit_generator(self._numpy)
        torch.set_rng_state(self._torch)
        self._python, self._numpy, self._torch = outgoing
        if self._cuda is not None:
            self._cuda, incoming = torch.cuda.get_rng_state(), self._cuda
            torch.cuda.set_rng_state(incoming)


def exited(error: SystemExit) -> WorkerDied:
    """Left alone, it would end the run with no model, and often with the status of success."""
    return WorkerDied(f"The environment ended the program with sys.exit({error.code!r}), as when its window is closed.")


class Insulated(Backend):
    def __init__(self, start: Callable[[], Backend], seed: int) -> None:
        self._insulation = Insulation(seed)
        with self._insulation:
            self._backend = start()

    def reset(self) -> Start:
        with self._insulation:
            return self._backend.reset()

    def step(self, actions: np.ndarray, rows: np.ndarray | None = None) -> Outcome:
        with self._insulation:
            return self._backend.step(actions, rows)

    def send(self, actions: np.ndarray) -> Callable[[], Outcome]:
        finish = self._backend.send(actions)

        def insulated() -> Outcome:
            with self._insulation:
                return finish()

        return insulated

    def apply(self, function: Callable[[Any], Any]) -> list[Any] | None:
        with self._insulation:
            return self._backend.apply(function)

    def close(self) -> None:
        with self._insulation:
            self._backend.close()
