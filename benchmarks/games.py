"""Play a model of ppo_selfplay.py or alphazero.py against random moves and a search, and print the results by seat.

python benchmarks/games.py --model-path RUN [--rival OTHER_RUN]

The search is minimax in tic-tac-toe, which picks among its best moves at random, and UCT in Connect Four. Against a
rival, the first two moves are random, so that games differ, and then both models play their best.
"""

import math
import random
from collections import Counter
from functools import cache, partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import tyro

import evals
import solorl


class Board(NamedTuple):
    """Each side's stones are bits, column by column, with a spare bit between columns."""

    mover: int
    other: int
    has_gravity: bool

    @staticmethod
    def of(planes: np.ndarray) -> "Board":
        columns = planes[::-1].transpose(2, 1, 0) if (has_gravity := len(planes) > 3) else planes.transpose(2, 0, 1)
        mover, other = (sum(1 << 7 * int(x) + int(y) for x, y in np.argwhere(side)) for side in columns)
        return Board(mover, other, has_gravity)

    def is_lost(self) -> bool:
        stones = self.other
        return any(
            stones & stones >> gap & stones >> 2 * gap & (stones >> 3 * gap if self.has_gravity else -1)
            for gap in (1, 6, 7, 8)
        )

    def children(self) -> dict[int, "Board"]:
        taken = self.mover | self.other
        if self.has_gravity:
            bits = {x: (taken + (1 << 7 * x)) & ~taken & 63 << 7 * x for x in range(7)}
        else:
            bits = {move: 1 << 7 * (move // 3) + move % 3 & ~taken for move in range(9)}
        free = {} if self.is_lost() else {move: bit for move, bit in bits.items() if bit}
        return {move: Board(self.other, self.mover | bit, self.has_gravity) for move, bit in free.items()}


def at_random(board: Board) -> int:
    return random.choice(list(board.children()))


@cache
def value(board: Board) -> int:
    return max((-value(child) for child in board.children().values()), default=-board.is_lost())


def minimax(board: Board) -> int:
    return random.choice([move for move, child in board.children().items() if -value(child) == value(board)])


def uct(root: Board, playouts: int) -> int:
    visits, gains = Counter[Board](), Counter[Board]()  # a gain is for whoever moved to that board

    def playout(board: Board, is_in_tree: bool) -> int:
        def promise(child: Board) -> float:
            return gains[child] / visits[child] + math.sqrt(2 * math.log(visits[board]) / visits[child])

        if not (children := list(board.children().values())):
            gain = int(board.is_lost())
        elif is_in_tree and visits[board]:
            untried = [child for child in children if not visits[child]]
            gain = -playout(random.choice(untried) if untried else max(children, key=promise), True)
        else:
            gain = -playout(random.choice(children), False)
        if is_in_tree:
            visits[board], gains[board] = visits[board] + 1, gains[board] + gain
        return gain

    for _ in range(playouts):
        playout(root, True)
    return max(root.children().items(), key=lambda entry: visits[entry[1]])[0]


def match(policy: Any, env: gym.Env, opponent: Any, games: int) -> str:
    """`opponent` is another policy, or a function of the board."""
    results, is_model = Counter[tuple[int, float]](), hasattr(opponent, "act")
    for game in range(2 * games):
        (obs, info), player, is_over = env.reset(seed=game), solorl.Player(policy, env), False
        while not is_over:
            board = Board.of(obs["observation"])
            if is_model and (board.mover | board.other).bit_count() < 2:
                move = at_random(board)
            elif info["is_own_turn"]:
                move = player(obs, info)
            else:
                move = solorl.Player(opponent, env)(obs, info) if is_model else opponent(board)
            obs, reward, is_over, _, info = env.step(move)
        results[game % 2, float(reward)] += 1
    return " | ".join(" / ".join(str(results[seat, reward]) for reward in (1, 0, -1)) for seat in range(2))


def main(
    model_path: str, games: int = 100, playouts: int = 100, simulations: int | None = None, rival: str | None = None
) -> None:
    """`games` are from each seat. `playouts` are UCT's, and `simulations` replace those of a model that searches."""
    random.seed(0)
    torch.set_num_threads(1)
    policy, has_gravity = evals.load_policy(model_path), len(evals.make_env(model_path).reset()[0]["observation"]) > 3
    if simulations is not None:
        policy.simulations = simulations
    opponents: dict[str, Any] = {"Random": at_random}
    opponents |= {f"UCT, {playouts} playouts": partial(uct, playouts=playouts)} if has_gravity else {"Minimax": minimax}
    print("| Opponent | Wins / draws / losses, moving first | Moving second |\n|---|---|---|")
    for name, opponent in ({rival: evals.load_policy(rival)} if rival else opponents).items():
        print(f"| {name} | {match(policy, evals.make_env(model_path), opponent, games)} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
