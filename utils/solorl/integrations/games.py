"""Turn-based PettingZoo games, as a single gymnasium environment in which an opponent replies to each move."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec
from torch import Tensor

from solorl.args import Args, Whole
from solorl.device import to_array
from solorl.envs.backend import Backend, BackendRequest, ResetResult, StepResult
from solorl.envs.infos import Info
from solorl.envs.make import EnvConfig, wrong_kind
from solorl.envs.vector import Envs
from solorl.envs.wrappers import require_one_reward
from solorl.errors import UserError
from solorl.evaluation import Player
from solorl.formats import from_stored
from solorl.integrations.pettingzoo import agents_mask_method, takes_turns
from solorl.integrations.positions import OWN_TURN, Position
from solorl.masks import MASK_KEY
from solorl.migrations import load_state
from solorl.model import matches_fingerprint, read_model
from solorl.records import Fields, map_fields, put_rows
from solorl.schema import Reader, schema_of
from solorl.seeding import generators_kept
from solorl.spaces import Spaces


class Game(gym.Env):
    """Each step is one move, by whichever player is next. The learner takes one seat, which rotates between games.

    The observation is the next player's. The reward, `terminated` and `truncated` are always the learner's, and `limit`
    counts the learner's moves.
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
            self._move(None)  # PettingZoo's way to remove a finished player
        is_late = self._limit is not None and self._moves >= self._limit and env.agent_selection == self.seat
        terminated, truncated = bool(env.terminations[self.seat]), bool(env.truncations[self.seat] or is_late)
        obs, info = self._view(self.seat if terminated or truncated else env.agent_selection)
        if terminated or truncated:
            own = self._returns[self.seat]
            best = max((total for agent, total in self._returns.items() if agent != self.seat), default=0)
            info |= {"win": own > best, "draw": own == best, "loss": own < best}
        return obs, self._returns[self.seat] - before, terminated, truncated, info

    def position(self, read: Reader) -> Position:
        """Return the current position for tree search. The game must not be over."""
        obs, info = self._view(self.env.agent_selection)
        return Position(self, read, (obs, 0.0, False, False, info))

    def require_zero_sum(self) -> None:
        returns = self._returns.values()
        if len(returns) > 1 and abs(sum(returns)) > 1e-6 * max(map(abs, returns)):
            raise UserError(f"Tree search needs a zero-sum game, but the players' returns were {self._returns}.")

    def _move(self, action: Any) -> None:
        self.env.step(action)
        for agent, reward in self.env.rewards.items():
            require_one_reward(reward)
            self._returns[agent] = self._returns.get(agent, 0.0) + float(reward)

    def _is_out(self, agent: Any) -> bool:
        return self.env.terminations[agent] or self.env.truncations[agent]

    def _view(self, agent: Any) -> tuple[Any, Info]:
        mask = {MASK_KEY: method()} if (method := self._mask_methods[agent]) else {}
        return self.env.observe(agent), {**mask, **self.env.infos[agent], OWN_TURN: agent == self.seat}

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


@dataclass(kw_only=True)
class GameArgs(Args):
    """Flags for a script that plays turn-based games. One step is the learner's move plus the opponents' replies."""

    env_adapter = "games"

    env_id: str = "tictactoe_v3"
    """a turn-based PettingZoo environment: its name, its module, or module:Class"""
    opponent: str = "random"
    """opponent in evaluations: random, self, or a model file or run folder of this script"""
    log_info: tuple[str, ...] = ("win", "draw", "loss")
    """keys of a game's last info to log and evaluate; solorl adds win, draw and loss to that info"""
    eval_episodes: Whole = 100
    """number of games in each evaluation; 0 turns evaluation off"""


@dataclass(frozen=True)
class GameConfig(EnvConfig):
    adapter = "games"
    opponent: str = "random"

    def adapt(self, env: Any, spec: EnvSpec, wrap: Callable[[Any], Any] | None) -> gym.Env:
        if not takes_turns(env):
            raise wrong_kind(self.env_id, env)
        return super().adapt(Game(wrap(env) if wrap else env, spec.max_episode_steps), spec, None)

    @generators_kept()
    def require_playable(self, policy: Any = None) -> None:
        if self.opponent not in ("random", "self"):
            spaces = self.example().spaces
            read_opponent(self.opponent, spaces) if policy is None else _policy_at(self.opponent, type(policy), spaces)

    def for_evaluation(self, env: gym.Env, policy: Any) -> gym.Env:
        """The opponent samples its moves. Otherwise every game from the same seat would be identical."""
        is_model = self.opponent not in ("random", "self")
        rival = _policy_at(self.opponent, type(policy), schema_of(env).spaces) if is_model else policy
        return Against(env, partial(Player, rival, env, True, float(self.opponent == "random"), self.action_mask))


class GameEnvs(Envs):
    """`Envs` for a script that uses `GameArgs`. A step's reward includes the rewards from the opponents' replies."""

    opponent: Callable[[Tensor, Tensor | None], Tensor]
    """Maps observations and masks to actions for all other seats. Set it before `reset`; you can change it later."""

    def __init__(self, request: BackendRequest, backend: Backend, *rest: Any) -> None:
        super().__init__(request, Answered(backend, self._answer), *rest)

    @torch.inference_mode()
    def _answer(self, fields: Fields) -> np.ndarray:
        fields = map_fields(self._to_tensor, fields)
        return self._schema.decode(to_array(self.opponent(fields["obs"], fields.get("mask"))))


class Answered(Backend):
    """Plays the opponents' moves, batched over games, until it is the learner's turn in every game."""

    def __init__(self, backend: Backend, answer: Callable[[Fields], np.ndarray]) -> None:
        self._backend, self._answer = backend, answer

    def reset(self) -> ResetResult:
        fields, infos = self._backend.reset()
        self._open(fields, infos := list(infos))
        return ResetResult(fields, infos)

    def step(self, actions: np.ndarray, rows: np.ndarray | None = None) -> StepResult:
        assert rows is None
        whole = self._backend.step(actions)
        infos, reset_infos = list(whole.info), list(whole.reset_info)
        while len(waiting := np.flatnonzero([not info[OWN_TURN] for info in infos])):  # a game's end counts as our turn
            reply = self._reply(whole.fields, waiting)
            put_rows(whole.final_fields, waiting, reply.final_fields)
            whole.reward[waiting] += reply.reward
            whole.terminated[waiting], whole.truncated[waiting] = reply.terminated, reply.truncated
            for row, info, reset_info in zip(waiting, reply.info, reply.reset_info, strict=True):
                infos[row], reset_infos[row] = info, reset_info
        self._open(whole.fields, reset_infos)
        return whole._replace(info=infos, reset_info=reset_infos)

    def _open(self, fields: Fields, infos: list[Info] | list[Info | None]) -> None:
        """Play the moves before the learner's first. Their rewards are dropped, and so is a game that they end."""
        while len(waiting := np.flatnonzero([info is not None and not info[OWN_TURN] for info in infos])):
            reply = self._reply(fields, waiting)
            for row, info, reset_info in zip(waiting, reply.info, reply.reset_info, strict=True):
                infos[row] = reset_info or info

    def _reply(self, fields: Fields, rows: np.ndarray) -> StepResult:
        reply = self._backend.step(self._answer(map_fields(itemgetter(rows), fields)), rows)
        put_rows(fields, rows, reply.fields)
        return reply

    def apply(self, function: Callable[[Any], Any]) -> list[Any] | None:
        return self._backend.apply(function)

    def when_free(self, job: Callable[[], None]) -> None:
        self._backend.when_free(job)

    def close(self) -> None:
        self._backend.close()


def read_opponent(path: str, spaces: Spaces) -> dict[str, Any]:
    if not (path.startswith("hf://") or Path(path).exists()):
        raise UserError(f"--opponent takes random, self or a model's path, and there is no {path}.")
    model = read_model(path)
    if Spaces.from_stored(model["spaces"]) != spaces:
        raise UserError(
            f"The opponent {path} was trained on {model['args']['env_id']}, which has other spaces. "
            "Choose a model of this game."
        )
    return model


def _policy_at(path: str, kind: Any, spaces: Spaces) -> Any:
    """Build the opponent with the evaluated policy's class, since a model file must not name code to run."""
    model = read_opponent(path, spaces)
    other_code = UserError(
        f"The opponent {path} comes from other code than the policy that plays it. "
        "Choose a model that the same script trained."
    )
    try:
        policy = kind(spaces, from_stored(sys.modules[kind.__module__].Args, model["args"])).eval()
        load_state(policy, model["policy"])
    except (RuntimeError, IndexError) as error:
        raise other_code from error
    if not matches_fingerprint(policy, model["fingerprint"]):
        raise other_code
    return policy


class Against(gym.Wrapper):
    """A game as a single-agent environment: each step includes the opponent's replies."""

    def __init__(self, env: gym.Env, new_opponent: Callable[[], Player]) -> None:
        super().__init__(env)
        self._new_opponent = new_opponent

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        obs, info = self.env.reset(seed=seed, options=options)
        self._opponent = self._new_opponent()
        self._opening = self._replies(obs, 0.0, False, False, info)
        # A game that ends before our first turn (a fold, say) still counts: it lasts one step, whose action is ignored.
        return (obs, info) if any(self._opening[2:4]) else (self._opening[0], self._opening[4])

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        opening, self._opening = self._opening, (None, 0.0, False, False, {})
        if any(opening[2:4]):
            return opening
        obs, reward, terminated, truncated, info = self.env.step(action)
        return self._replies(obs, opening[1] + float(reward), terminated, truncated, info)

    def _replies(
        self, obs: Any, total: float, terminated: bool, truncated: bool, info: Info
    ) -> tuple[Any, float, bool, bool, Info]:
        while not info[OWN_TURN]:
            obs, reward, terminated, truncated, info = self.env.step(self._opponent(obs, info))
            total += float(reward)
        return obs, total, terminated, truncated, info


CONFIG, ENVS = GameConfig, GameEnvs
