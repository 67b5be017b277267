"""Find a PettingZoo environment, and convert it to the parallel API that `Team` uses."""

import importlib
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from solorl.envs.lookup import PETTINGZOO
from solorl.errors import WrongScript
from solorl.masks import MASK_KEY
from solorl.script import advice


def find(name: str, module: str, kwargs: dict[str, Any], adapter: str) -> EnvSpec | None:
    ids = {} if name in gym.registry else registry(name)
    creator = ids.get(name) or ids.get("-v".join(name.rsplit("_v", 1)))
    return EnvSpec(PETTINGZOO, creator) if creator else None


def registry(name: str) -> dict[str, Callable[..., Any]]:
    """Return PettingZoo's ids, including those of mpe2 if `name` looks like one of them."""
    with suppress(ModuleNotFoundError):
        import pettingzoo

        if name.startswith("mpe"):
            with suppress(ModuleNotFoundError):
                importlib.import_module("mpe2")  # it registers its ids when it is imported
        ids = {key: spec.make for key, spec in (pettingzoo.aec_registry | pettingzoo.parallel_registry).items()}
        return ids | {key.removeprefix("classic/"): make for key, make in ids.items()}
    return {}


def is_team(env: Any) -> bool:
    pettingzoo = sys.modules.get("pettingzoo")
    return pettingzoo is not None and isinstance(env, pettingzoo.AECEnv | pettingzoo.ParallelEnv)


def takes_turns(env: Any) -> bool:
    """PettingZoo also offers simultaneous-move games through its AEC API, but marks them `is_parallelizable`."""
    return is_team(env) and hasattr(env, "agent_iter") and not env.metadata.get("is_parallelizable")


def to_parallel(env: Any) -> Any:
    import pettingzoo

    if not isinstance(env, pettingzoo.AECEnv):
        return env
    if takes_turns(env):
        raise WrongScript(
            "This environment is turn-based: it changes after each agent's move, so its agents cannot act at once. "
            f"{advice('GameArgs')} "
            'If it only changes once all have moved, set metadata["is_parallelizable"] to True.'
        )
    return pettingzoo.utils.aec_to_parallel(env)


def agents_mask_method(env: Any, agent: Any) -> Callable[[], Any] | None:
    """Supports action_masks(agent), and action_masks() that returns a dict by agent or one row per agent."""
    method = getattr(env, "action_masks", None) or getattr(env.unwrapped, "action_masks", None)
    if not callable(method):
        return None
    if inspect.signature(method).parameters:
        return partial(method, agent)
    return partial(_own_mask, method, agent, env.possible_agents.index(agent))  # unlike a closure, it can be copied


def _own_mask(method: Callable[[], Any], agent: Any, row: int) -> Any:
    return masks.get(agent) if isinstance(masks := method(), dict) else masks[row]


def with_masks_in_infos(env: Any) -> Any:
    """Copy each agent's action mask from its observation into its info, as `MaskInInfo` does for one agent."""
    from pettingzoo.utils import BaseParallelWrapper

    def lifted(obs: dict, infos: dict) -> dict:
        masked = [agent for agent, own in obs.items() if isinstance(own, dict) and MASK_KEY in own]
        return infos | {agent: {MASK_KEY: obs[agent][MASK_KEY], **infos.get(agent, {})} for agent in masked}

    class MasksInInfos(BaseParallelWrapper):
        def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[dict, dict]:
            obs, infos = self.env.reset(seed=seed, options=options)
            return obs, lifted(obs, infos)

        def step(self, actions: dict) -> tuple[Any, ...]:
            obs, *rest, infos = self.env.step(actions)
            return obs, *rest, lifted(obs, infos)

    return MasksInInfos(env)
