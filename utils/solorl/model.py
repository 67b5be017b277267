"""model.pt: a policy's weights, what it was trained on, and a fingerprint of its outputs to detect changed code."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from solorl.envs.make import EnvConfig
from solorl.errors import UserError
from solorl.formats import load
from solorl.integrations import integration
from solorl.records import by_path, map_fields
from solorl.spaces import Spaces

ROWS = 8


class Experience(Protocol):
    """What a policy learns from: `Envs` or a `Dataset`."""

    @property
    def spaces(self) -> Spaces: ...
    @property
    def has_masks(self) -> bool: ...
    @property
    def example_obs(self) -> Any: ...
    @property
    def longest_episode(self) -> int: ...


def origin_of(config: dict[str, Any], env_config: EnvConfig, experience: Experience) -> dict[str, Any]:
    """The metadata stored with a policy. `config` is the run's, and `env_config` is the evaluation environment's."""
    return {
        **{key: config[key] for key in ("algorithm", "family", "is_copy", "args")},
        "env": env_config.to_stored(),
        "spaces": asdict(experience.spaces),
        "has_masks": experience.has_masks,
        "longest_episode": experience.longest_episode,
    }


def describe_model(
    policy: Any, step: int, config: dict[str, Any], env_config: EnvConfig, experience: Experience
) -> dict[str, Any]:
    """The contents of model.pt."""
    weights = {"policy": policy.state_dict(), "fingerprint": fingerprint(policy, experience.example_obs)}
    return origin_of(config, env_config, experience) | {"step": step} | weights


@torch.no_grad()
def fingerprint(policy: Any, seen: Any) -> dict[str, Any]:
    """The policy's outputs and actions for a few observations, and for noisy copies of them."""
    obs = map_fields(_varied, seen)
    return {"obs": obs, "outputs": policy(obs).clone(), "actions": policy.act(obs, None, None)[0].clone()}


def _varied(seen: np.ndarray | Tensor) -> Tensor:
    """Add noisy copies, since the observations may be identical, and different networks can agree at one point."""
    real = torch.as_tensor(seen[np.arange(ROWS) % len(seen)]).cpu()
    jitter = torch.randn(real.shape, generator=torch.Generator().manual_seed(0))
    return torch.cat([real, real + jitter if real.is_floating_point() else (real + 64 * jitter).clamp(0, 255).byte()])


def model_file(path: str | Path) -> Path:
    if re.match(r"hf:[/\\]", str(path)):  # a Path keeps only one of the slashes
        return integration("hub").download(str(path))
    path = Path(path)
    if not path.is_dir():
        return path
    if not (path / "model.pt").exists():
        raise UserError(f"There is no model.pt in {path}. Name a model file, or the folder of one run.")
    return path / "model.pt"


def read_model(path: str | Path) -> dict[str, Any]:
    model = load(model_file(path), "model")
    try:
        Spaces.from_stored(model["spaces"])
        source, fingerprint = EnvConfig.from_stored(model["env"]), model["fingerprint"]
        texts = (model["algorithm"], model["family"], source.env_id, *source.env_wrapper, *model["args"]["log_info"])
        tensors = by_path({name: fingerprint[name] for name in ("obs", "outputs", "actions")}).values()
        kinds = {str: texts, Tensor: tensors, dict: (model["policy"], source.env_kwargs)}
        if not all(isinstance(value, kind) for kind, values in kinds.items() for value in values):
            raise TypeError
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{model_file(path)} is not a solorl model file: its contents are malformed.") from error
    return model


@torch.no_grad()
def matches_fingerprint(policy: Any, fingerprint: dict[str, Tensor]) -> bool:
    obs = fingerprint["obs"]
    outputs = agreement(policy(obs), fingerprint["outputs"])
    actions = agreement(policy.act(obs, None, None)[0], fingerprint["actions"])
    # On another machine, rounding may break a near-tie between discrete actions the other way.
    return outputs == 1 and actions >= (1 if fingerprint["actions"].is_floating_point() else 0.75)


def agreement(values: Tensor, stored: Tensor) -> float:
    """The fraction of entries that are equal up to rounding."""
    if values.shape != stored.shape:
        return 0.0
    values, stored = values.double(), stored.double()
    scale = stored.nan_to_num(posinf=0, neginf=0).abs().max().item()
    return torch.isclose(values, stored, rtol=0, atol=1e-4 * scale + 1e-6).double().mean().item()
