"""A maze, and walks through it of which none covers more than half of the way to its goal."""

import warnings
from typing import Any

import gymnasium as gym
import minari
import numpy as np
from gymnasium.spaces import Discrete
from minari.data_collector import EpisodeBuffer

PLAN = """
S..#...
.#.#.#.
.#...#.
.#####.
...#...
##.#.##
...#..G
""".split()  # noqa: SIM905
CELLS = [(y, x) for y, row in enumerate(PLAN) for x, mark in enumerate(row) if mark != "#"]
START, GOAL = 0, len(CELLS) - 1
MOVES = [(-1, 0), (1, 0), (0, -1), (0, 1)]


def moved(cell: int, action: int) -> int:
    (y, x), (down, right) = CELLS[cell], MOVES[action]
    return CELLS.index(to) if (to := (y + down, x + right)) in CELLS else cell


class Maze(gym.Env):
    observation_space, action_space = Discrete(len(CELLS)), Discrete(len(MOVES))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        self.cell = START
        return self.cell, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self.cell = moved(self.cell, action)
        return self.cell, float(self.cell == GOAL), self.cell == GOAL, False, {}


def routes_from(start: int) -> dict[int, list[int]]:
    """The shortest list of actions to each cell."""
    routes: dict[int, list[int]] = {start: []}
    for cell in (queue := [start]):
        for action in range(len(MOVES)):
            if (to := moved(cell, action)) not in routes:
                routes[to] = [*routes[cell], action]
                queue.append(to)
    return routes


def record(dataset_id: str = "maze/walks-v0", episodes: int = 500) -> str:
    """Each walk goes between two random cells."""
    generator, longest, walks = np.random.default_rng(0), len(routes_from(START)[GOAL]) // 2, []
    for start in generator.integers(GOAL, size=episodes).tolist():
        routes = [route for route in routes_from(start).values() if 0 < len(route) <= longest]
        cells, actions = [start], routes[generator.integers(len(routes))]
        for action in actions:
            cells.append(moved(cells[-1], action))
        arrived = [cell == GOAL for cell in cells[1:]]
        endings = {"terminations": arrived, "truncations": [False] * len(actions)}
        walks.append(EpisodeBuffer(observations=cells, actions=actions, rewards=list(map(float, arrived)), **endings))
    with warnings.catch_warnings(action="ignore"):  # Minari asks for an author and a link
        spaces = {"observation_space": Maze.observation_space, "action_space": Maze.action_space}
        minari.create_dataset_from_buffers(dataset_id, walks, **spaces)
    return dataset_id


gym.register("Maze-v0", f"{__name__}:Maze", max_episode_steps=50)
