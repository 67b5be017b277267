"""All code that needs a third-party library. The core looks modules up here by role, and imports them on demand."""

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
    # Adapters, chosen by an `Args` class or a backend. ENVS is their `Envs` class, and CONFIG their `EnvConfig`.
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
# Each has `find(name, module, kwargs, adapter)`, which returns the spec for an id that it knows, or else None.
FINDERS = ("jax", "pool_tasks", "pixels", "multiagent")


def integration(role: str) -> Any:
    return importlib.import_module(f"solorl.{MODULES[role]}")
