"""model.pt: a policy, what it was trained on, and a fingerprint of the code that it was trained with."""

from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solorl.envs.source import EnvSource
from solorl.envs.vector import Envs
from solorl.spaces.fields import map_fields

ROWS = 8


def describe_model(
    policy: Any, config: dict[str, Any], source: EnvSource, envs: Envs, step: int, longest: int
) -> dict[str, Any]:
    return {
        **{key: config[key] for key in ("algorithm", "family", "is_copy", "args")},
        "env": source.to_stored(),
        "spaces": asdict(envs.spaces),
        "has_masks": envs.has_masks,
        "step": step,
        "longest_episode": longest,
        "policy": policy.state_dict(),
        "fingerprint": fingerprint(policy, envs.latest["obs"]),
    }


@torch.no_grad()
def fingerprint(policy: Any, seen: Any) -> dict[str, Any]:
    """The policy's answers to a few observations, and to noisy copies of them."""
    obs = map_fields(_varied, seen)
    return {"obs": obs, "outputs": policy(obs).clone(), "actions": policy.act(obs, None, None)[0].clone()}


def _varied(seen: np.ndarray | Tensor) -> Tensor:
    """Observations may all be alike, and at a single point different networks can agree."""
    real = torch.as_tensor(seen[np.arange(ROWS) % len(seen)]).cpu()
    jitter = torch.randn(real.shape, generator=torch.Generator().manual_seed(0))
    return torch.cat([real, real + jitter if real.is_floating_point() else (real + 64 * jitter).clamp(0, 255).byte()])
