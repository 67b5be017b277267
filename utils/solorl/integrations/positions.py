"""Positions of a turn-based game, from which a search can try moves without changing the game."""

import io
import pickle
import random
from types import FunctionType, ModuleType
from typing import Any, Self

import gymnasium as gym
import numpy as np
from gymnasium.utils import EzPickle

from solorl.errors import UserError
from solorl.schema import Reader

OWN_TURN = "is_own_turn"
SHARED = (type, FunctionType, ModuleType, gym.Space)  # no move changes these


def _shared(number: int) -> Any:
    """A name in the pickle, which `_Loader` replaces."""


def _set_state(target: Any, state: dict[str, Any]) -> None:
    vars(target).update(state)


def _blank(kind: type) -> Any:
    return object.__new__(kind)


class _Dumper(pickle.Pickler):
    shared: list[Any]

    def reducer_override(self, obj: Any) -> Any:
        if obj is _shared:
            return NotImplemented
        if isinstance(obj, SHARED) or (module := type(obj).__module__).startswith("pygame"):
            self.shared.append(obj)
            return _shared, (len(self.shared) - 1,)
        # EzPickle would give a new game, and PettingZoo's wrappers pass pickle's questions on to the game within.
        if isinstance(obj, EzPickle) or module.startswith("pettingzoo.utils.wrappers"):
            return _blank, (type(obj),), vars(obj), None, None, _set_state
        return NotImplemented


class _GeneratorFinder(_Dumper):
    generators: list[Any]

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, (np.random.Generator, np.random.RandomState, random.Random)):
            self.generators.append(obj)
        return super().reducer_override(obj)


def generators_in(game: Any) -> list[Any]:
    """The random generators that a copy of the game takes along, and whose draws a search could thus foresee."""
    finder = _GeneratorFinder(io.BytesIO())
    finder.shared, finder.generators = [], []
    finder.dump(game)
    return finder.generators


class _Loader(pickle.Unpickler):
    shared: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        return self.shared.__getitem__ if (module, name) == (__name__, "_shared") else super().find_class(module, name)


def copy_of(game: Any) -> Any:
    """deepcopy is several times slower, and silently gives a new game for all of PettingZoo's own."""
    dumper = _Dumper(file := io.BytesIO())
    dumper.shared = shared = list[Any]()
    try:
        dumper.dump(game)
    except (TypeError, NotImplementedError, pickle.PicklingError) as error:
        raise UserError(f"The game cannot be copied: {error}.") from error
    file.seek(0)
    loader = _Loader(file)
    loader.shared = shared
    return loader.load()


class Position:
    """A moment of a game. Rewards are those of one seat, and `sign` says whether that seat is to move."""

    obs: Any
    """What the player to move observes, as NumPy fields."""
    moves: np.ndarray
    """The legal moves, counted from 0."""
    sign: int
    """1 or -1, and 1 once the game has ended."""
    reward: float
    """That of the move which led here."""
    terminated: bool
    truncated: bool

    def __init__(self, game: Any, read: Reader, outcome: tuple[Any, ...]) -> None:
        """`outcome` is of the last step of a `Game`. The position is valid until that game moves on."""
        self._game, self._read = game, read
        obs, self.reward, self.terminated, self.truncated, info = outcome
        fields = read(obs, info, self.terminated, self.truncated)
        self.obs, self.sign = fields["obs"], 1 if info[OWN_TURN] else -1
        self.moves = fields["mask"].nonzero()[0] if "mask" in fields else np.arange(read.masks.size)

    def after(self, move: int) -> Self:
        game = copy_of(self._game)
        outcome = game.step(self._read.schema.decode(np.array([[move]]))[0])
        game.require_zero_sum()
        return type(self)(game, self._read, outcome)
