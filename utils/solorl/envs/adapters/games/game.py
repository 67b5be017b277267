"""A turn-based game as one gymnasium environment."""

from typing import Any

import gymnasium as gym

from solorl.envs.adapters.teams.parallel import agents_mask_method
from solorl.envs.guard import require_one_reward
from solorl.envs.infos import Info
from solorl.spaces.masks import KEY
from solorl.system.errors import UserError

OWN_TURN = "is_own_turn"


class Game(gym.Env):
    """Each step is a move by whoever is next, who gets the observation. One seat is our own, the next in each game.

    The reward and the endings are that seat's, whoever moved, and `limit` counts its moves.
    """

    def __init__(self, env: Any, limit: int | None) -> None:
        self.env = self.solorl_core = env
        self._limit, self.games = limit, 0
        self.metadata, self.render_mode = env.metadata, getattr(env, "render_mode", None)
        first, *others = env.possible_agents
        self.observation_space, self.action_space = env.observation_space(first), env.action_space(first)
        for other in others:
            if (env.observation_space(other), env.action_space(other)) != (self.observation_space, self.action_space):
                raise UserError(f"One policy plays every seat, so {first} and {other} need the same spaces.")
        self._mask_methods = {agent: agents_mask_method(env, agent) for agent in env.possible_agents}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        self.env.reset(seed=seed, options=options)
        self.seat = self.env.agents[self.games % len(self.env.agents)]
        self.games, self._moves, self._returns = self.games + 1, 0, dict.fromkeys(self.env.agents, 0.0)
        return self._view(self.env.agent_selection)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        env, before = self.env, self._returns[self.seat]
        self._moves += env.agent_selection == self.seat
        self._move(action)
        while not self._is_out(self.seat) and self._is_out(env.agent_selection):
            self._move(None)  # how PettingZoo takes a player out
        is_late = self._limit is not None and self._moves >= self._limit and env.agent_selection == self.seat
        terminated, truncated = bool(env.terminations[self.seat]), bool(env.truncations[self.seat] or is_late)
        obs, info = self._view(self.seat if terminated or truncated else env.agent_selection)
        if terminated or truncated:
            own = self._returns[self.seat]
            best = max((total for agent, total in self._returns.items() if agent != self.seat), default=0)
            info |= {"win": own > best, "draw": own == best, "loss": own < best}
        return obs, self._returns[self.seat] - before, terminated, truncated, info

    def _move(self, action: Any) -> None:
        self.env.step(action)
        for agent, reward in self.env.rewards.items():
            require_one_reward(reward)
            self._returns[agent] = self._returns.get(agent, 0.0) + float(reward)

    def _is_out(self, agent: Any) -> bool:
        return self.env.terminations[agent] or self.env.truncations[agent]

    def _view(self, agent: Any) -> tuple[Any, Info]:
        mask = {KEY: method()} if (method := self._mask_methods[agent]) else {}
        return self.env.observe(agent), {**mask, **self.env.infos[agent], OWN_TURN: agent == self.seat}

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()
