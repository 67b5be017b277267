"""The flags of a script that trains several agents, and the environment that they give."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from solorl.envs.adapters.teams.parallel import is_team, to_parallel, with_masks_in_infos
from solorl.envs.adapters.teams.team import ROSTER, Team
from solorl.envs.guard import Guard
from solorl.envs.infos import Info
from solorl.envs.mistakes import wrong_kind
from solorl.envs.source import EnvSource
from solorl.flags.args import Args


@dataclass(kw_only=True)
class TeamArgs(Args):
    """The flags of a script that trains several agents. Its observations and actions have an axis of agents."""

    env_adapter = "teams"

    env_id: str = "mpe2.simple_spread_v4"
    """a PettingZoo environment: its module, its registry id, or module:function"""


class Source(EnvSource):
    adapter = "teams"

    def adapt(self, env: Any, spec: EnvSpec, wrap: Callable[[Any], Any] | None) -> gym.Env:
        if not is_team(env):
            raise wrong_kind(self.env_id, env)
        env = to_parallel(env)
        return Guard(Team(wrap(with_masks_in_infos(env)) if wrap else env, self, spec.max_episode_steps))

    def default_read_as(self, env: Any, obs: Any) -> list[str]:
        return env.unwrapped.too_fine(self.read_as)

    def agent_returns(self, env: Any) -> dict[str, float]:
        return env.unwrapped.returns

    def last_infos(self, info: Info) -> Sequence[Info]:
        return info[ROSTER].last_infos
