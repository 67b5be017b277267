"""Games for a script that searches: checking that a game allows it, and playing every seat."""

import gc
import pickle
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any, Literal, cast

import numpy as np

from solorl.envs.backend import BackendRequest
from solorl.envs.make import EnvConfig
from solorl.envs.vector import Envs
from solorl.errors import UserError
from solorl.integrations.games import GameArgs, GameConfig
from solorl.integrations.positions import Position, generators_in
from solorl.records import by_path
from solorl.schema import Reader, schema_of
from solorl.script import advice
from solorl.seeding import ForkedRng

GAMES, MOVES, LONGEST_GAME = 200, 1_000, 100  # of the check
OBJECTS_BETWEEN_COLLECTIONS = 100_000
DECLARED = "perfect_information"
HIDDEN = (
    "the same moves and observations led to different outcomes, so it has chance or hidden information, and a search "
    "would cheat by reading that from its copy"
)
CHANCE = "a move draws random numbers, and a search would cheat by foreseeing them in its copy"
UNKNOWN = (
    "no two of its starts were alike, so it may deal hidden information, which a search would read from its copy. "
    f'If each player sees everything and nothing is drawn after the start, set metadata["{DECLARED}"] to True'
)


@dataclass(kw_only=True)
class SearchArgs(GameArgs):
    """The flags of a script that searches a game of perfect information. A step is one move, by either player."""

    env_adapter = "search"

    env_backend: Literal["auto", "sync"] = "auto"
    """the games stay in this process, where the search copies them"""


@dataclass(frozen=True)
class SearchConfig(GameConfig):
    adapter = "search"

    def require_playable(self, policy: Any = None) -> None:
        """Evaluation may be in another game than training."""
        super().require_playable(policy)
        if getattr(policy, "simulations", 0):
            self.require_searchable()

    def require_searchable(self) -> None:
        if reason := why_unsearchable(self):
            raise UserError(f"Cannot search {self}: {reason}. {advice('GameArgs')}")


class SearchEnvs(Envs):
    """`Envs` in which the script makes every move. A step's reward is that of the seat whose `Position.sign` is 1."""

    def __init__(self, request: BackendRequest, *rest: Any) -> None:
        self._thresholds = ExitStack()
        super().__init__(request, *rest)
        self._read = Reader(request.example.schema, request.example.masks)
        with ExitStack() as on_error:
            on_error.callback(self.close)
            cast(SearchConfig, request.config).require_searchable()
            on_error.pop_all()
        # A tree holds thousands of copies of the game, which the garbage collector would otherwise keep scanning.
        self._thresholds.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)

    def close(self) -> None:
        with self._thresholds:
            super().close()

    def positions(self) -> list[Position]:
        """Where each game stands. They are valid until the next step."""
        return self.apply(lambda env: env.unwrapped.position(self._read))


def why_unsearchable(config: EnvConfig) -> str:
    """As far as random play shows. Games that start alike under different seeds get the same moves."""
    with ForkedRng(0), closing(config.make()) as env:
        game: Any = env.unwrapped
        if (players := len(game.env.possible_agents)) > 2:
            return f"it has {players} players, and the search is for two"

        def start(seed: int) -> Reader:
            game.games = 0  # the same seat is ours each time
            env.reset(seed=seed, options=config.options_of(0))
            return Reader(schema_of(env), None if config.action_mask else "ignored")

        alike, outcomes, moves = dict[Any, list[int]](), dict[int, Any](), 0
        for seed in range(0 if game.metadata.get(DECLARED) else GAMES):
            alike.setdefault(_seen(game.position(start(seed))), []).append(seed)
        pairs = [pair for seeds in alike.values() for pair in zip(seeds[::2], seeds[1::2], strict=False)]
        try:
            for number, pair in enumerate(pairs or [(0,)]):
                for seed in pair if moves < MOVES else ():
                    for history, outcome in _play(game, start(seed), number):
                        moves += 1
                        if outcomes.setdefault(history, outcome) != outcome:
                            return HIDDEN
        except UserError as error:
            return str(error)[0].lower() + str(error)[1:].rstrip(".")
    return UNKNOWN if alike and not pairs else ""


def _play(game: Any, read: Reader, seed: int) -> Iterator[tuple[int, Any]]:
    """For each move, a hash of all that its player has seen and done, and what followed."""
    generator, histories = np.random.default_rng(seed), {1: 1, -1: -1}
    for _ in range(LONGEST_GAME):
        before = _seen(position := game.position(read))
        move, other = (int(own) for own in generator.choice(position.moves, 2))
        histories[position.sign] = hash((histories[position.sign], before, move))
        copied = _seen(after := position.after(move))
        if _seen(game.position(read)) != before:
            raise UserError("a move in a copy changes the original too, so they share some state")
        if other != move and after.sign != position.sign and _diverge(after, position.after(other)):
            raise UserError(HIDDEN)
        draws = pickle.dumps(generators := generators_in(game))
        real = Position(game, read, game.step(read.schema.decode(np.array([[move]]))[0]))
        if pickle.dumps(generators) != draws:
            raise UserError(CHANCE)
        if _seen(real) != copied:
            raise UserError("a copy does not go on as the original does, so it has chance, or state that is not copied")
        yield histories[position.sign], copied
        if real.terminated or real.truncated:
            return


def _diverge(one: Position, other: Position) -> bool:
    """Whether two positions that look alike to the next player turn out differently after the same moves."""
    for count in range(LONGEST_GAME):
        if _seen(one) != _seen(other):
            return count > 0
        if one.terminated or one.truncated:
            break
        move = np.random.choice(one.moves)
        one, other = one.after(move), other.after(move)
    return False


def _seen(position: Position) -> tuple[Any, ...]:
    obs = hash(tuple(field.tobytes() for field in by_path({"obs": position.obs}).values()))
    return obs, position.moves.tobytes(), position.sign, position.reward, position.terminated


CONFIG, ENVS = SearchConfig, SearchEnvs
