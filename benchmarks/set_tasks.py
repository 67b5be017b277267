"""Tasks whose observations are sets and graphs. Each is 20 questions, with a reward of 1 for a right answer."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, Sequence


class Quiz(gym.Env):
    action_space = Discrete(2)

    def question(self) -> tuple[Any, bool]:
        raise NotImplementedError

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        obs, self.answer = self.question()
        return obs, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        reward = float(action == self.answer)
        obs, self.answer = self.question()
        return obs, reward, False, False, {}


class Parcels(Quiz):
    """Do 1 to 5 parcels weigh more than the van's limit? Ignoring the parcels gives about 12."""

    observation_space = Dict(limit=Box(1, 2, (1,)), parcels=Sequence(Box(0, 1, (1,))))

    def question(self) -> tuple[Any, bool]:
        limit = self.np_random.uniform(1, 2, 1).astype(np.float32)
        parcels = self.np_random.random((self.np_random.integers(1, 6), 1), np.float32)
        return {"limit": limit, "parcels": tuple(parcels)}, parcels.sum() > limit[0]


class Route(Quiz):
    """Is the customer within two one-way roads of the depot, among 5 to 8 places?

    Both answers are equally likely for any nodes, so a policy that ignores the edges gets 10.
    """

    observation_space = Graph(node_space=Discrete(3), edge_space=None)

    def __init__(self, shows_edges: bool = True) -> None:
        self.shows_edges = shows_edges

    def question(self) -> tuple[Any, bool]:
        count, answer = self.np_random.integers(5, 9), self.np_random.random() < 0.5
        nodes = self.np_random.permutation([1, 2, *[0] * (count - 2)])
        while True:
            links = self.np_random.integers(count, size=(2 * count, 2))
            near = links[nodes[links[:, 0]] == 1, 1].tolist()
            near += [target for source, target in links.tolist() if source in near]
            if (2 in nodes[near]) == answer:
                return GraphInstance(nodes, None, links if self.shows_edges else None), answer


gym.register("Parcels-v0", f"{__name__}:Parcels", max_episode_steps=20)
gym.register("Route-v0", f"{__name__}:Route", max_episode_steps=20)
