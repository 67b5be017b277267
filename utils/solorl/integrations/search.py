"""Games for a script that searches: checking that a game allows it, and playing every seat."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from solorl.envs.backend import BackendRequest
from solorl.envs.make import EnvConfig
from solorl.envs.vector import Envs
from solorl.errors import UserError
from solorl.integrations.games import GameArgs, GameConfig
from solorl.integrations.positions import Position
from solorl.records import by_path
from solorl.schema import Reader, schema_of
from solorl.script import advice
from solorl.seeding import ForkedRng

GAMES, MOVES, LONGEST_GAME = 200, 2_000, 100  # of the check
DECLARED = "perfect_information"
HIDDEN = (
    "the same moves and observations led to different outcomes, so it has chance or hidden information, and a search "
    "would cheat by reading that from its copy"
)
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


class SearchEnvs(Envs):
    """`Envs` in which the script makes every move. A step's reward is that of the seat whose `Position.sign` is 1."""

    def __init__(self, request: BackendRequest, *rest: Any) -> None:
        super().__init__(request, *rest)
        self._read = Reader(request.example.schema, request.example.masks)
        if reason := why_unsearchable(request.config):
            self.close()
            raise UserError(f"Cannot search {request.config}: {reason}. {advice('GameArgs')}")

    def positions(self) -> list[Position]:
        """Where each game stands. They are valid until the next step."""
        return self.apply(lambda env: env.unwrapped.position(self._read))


def why_unsearchable(config: EnvConfig) -> str:
    """As far as random play shows. Two games in a row draw the same moves under different seeds."""
    outcomes, starts, moves = dict[int, Any](), list[Any](), 0
    with ForkedRng(0), closing(config.make()) as env:
        game: Any = env.unwrapped
        if (players := len(game.env.possible_agents)) > 2:
            return f"it has {players} players, and the search is for two"
        is_declared = game.metadata.get(DECLARED)
        while len(starts) < (1 if is_declared else GAMES):
            game.games = 0  # the same seat is ours each time
            env.reset(seed=len(starts), options=config.options_of(0))
            read = Reader(schema_of(env), None if config.action_mask else "ignored")
            starts.append(_seen(game.position(read)))
            try:
                for history, outcome in _play(game, read, (len(starts) - 1) // 2) if moves < MOVES else ():
                    moves += 1
                    if outcomes.setdefault(history, outcome) != outcome:
                        return HIDDEN
            except UserError as error:
                return str(error).rstrip(".")
    return "" if is_declared or len(set(starts)) < len(starts) else UNKNOWN


def _play(game: Any, read: Reader, seed: int) -> Iterator[tuple[int, Any]]:
    """For each move, a hash of all that its player has seen and done, and what followed."""
    generator, histories = np.random.default_rng(seed), {1: 1, -1: -1}
    for _ in range(LONGEST_GAME):
        before = _seen(position := game.position(read))
        move = int(generator.choice(position.moves))
        histories[position.sign] = hash((histories[position.sign], before, move))
        copied = _seen(position.after(move))
        if _seen(game.position(read)) != before:
            raise UserError("a move in a copy changes the original too, so they share some state")
        real = Position(game, read, game.step(read.schema.decode(np.array([[move]]))[0]))
        if _seen(real) != copied:
            raise UserError("a copy does not go on as the original does, so it has chance, or state that is not copied")
        yield histories[position.sign], copied
        if real.terminated or real.truncated:
            return


def _seen(position: Position) -> tuple[Any, ...]:
    obs = hash(tuple(field.tobytes() for field in by_path({"obs": position.obs}).values()))
    return obs, position.moves.tobytes(), position.sign, position.reward, position.terminated


CONFIG, ENVS = SearchConfig, SearchEnvs
