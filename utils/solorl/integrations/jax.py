"""Ids and backend for JAX simulators. Unlike the other jax_ modules, this one can be imported without JAX."""

import os
from collections.abc import Sequence
from contextlib import redirect_stdout
from io import StringIO
from typing import Any

from gymnasium.envs.registration import EnvSpec

from solorl.envs.backend import BackendRequest, SubEnv
from solorl.envs.lookup import JAX
from solorl.errors import import_extra

MODULES = {"gymnax": "gymnax", "brax": "brax.envs", "playground": "mujoco_playground"}  # by id prefix, or extra
ADAPTER = "jax_vector"


# By default JAX preallocates 75% of a GPU's memory, which leaves little for torch.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def find(name: str, module: str, kwargs: dict[str, Any], adapter: str) -> EnvSpec | None:
    """`module` is the user's module, if any, that registered `name` with its library."""
    library, _, task = name.partition("/")
    if not task or library not in MODULES:
        return None
    with redirect_stdout(StringIO()):  # MJX prints which of its optional parts are missing
        import_extra(MODULES[library], library, name)
    from solorl.integrations.jax_tasks import load

    naming = {"solorl_id": name, "solorl_module": module}
    limit = load(name, kwargs).time_limit
    return EnvSpec(JAX, "solorl.integrations.jax_tasks:JaxEnv", max_episode_steps=limit, kwargs=naming)


def unsupported_reason(request: BackendRequest) -> str:
    if request.config.spec().id != JAX:
        return f"{request.config.env_id} is not gymnax/NAME, brax/NAME or playground/NAME"
    if request.config.adapter:
        return "this script wraps each environment separately"
    if request.example.masks == "given" or request.example.spaces.action_fields:
        return "it supports neither action masks nor Dict or Tuple actions"
    return (needs := request.needs_each_env()) and f"{needs} cannot reach the environments inside a compiled step"


def start(request: BackendRequest, subenvs: Sequence[SubEnv]) -> Any:
    from solorl.integrations.jax_vector import Batch

    return Batch(request.example, request.config.spec().max_episode_steps or 2**31 - 1, subenvs, request.device)
