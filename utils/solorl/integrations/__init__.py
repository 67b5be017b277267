"""Everything that needs an outside library, by its role. The core finds it here, and imports it only on use."""

import importlib
from typing import Any

MODULES = {
    # Backends, by their names in --env-backend. See envs/backend.py.
    "sync": "envs.sync",
    "async": "envs.subproc",
    "native": "envs.native",
    "envpool": "integrations.envpool",
    "ray": "integrations.ray",
    "jax": "integrations.jax",
    # Adapters, which an `Args` class or a backend names. ENVS is their `Envs`, and CONFIG their `EnvConfig`.
    "pixels": "integrations.atari",
    "teams": "integrations.teams",
    "games": "integrations.games",
    "search": "integrations.search",
    "jax_vector": "integrations.jax_vector",
    # The rest.
    "pool_tasks": "integrations.envpool_tasks",
    "multiagent": "integrations.pettingzoo",
    "datasets": "integrations.minari",
    "dataset_tasks": "integrations.minari_tasks",
    "hub": "integrations.hub",
    "tracking": "integrations.wandb",
    "distributed": "integrations.torchrun",
    "video": "integrations.video",
    "plots": "integrations.plots",
}
# Each has `find(name, module, kwargs, adapter)`, which gives the spec for an id of its own, and else None.
FINDERS = ("jax", "pool_tasks", "pixels", "multiagent")


def integration(role: str) -> Any:
    return importlib.import_module(f"solorl.{MODULES[role]}")
