"""Read a Stable-Baselines3 model as a list of layers plus its observation statistics."""

import glob
import pickle
import warnings
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, MultiBinary, Space, flatdim
from torch import Tensor, nn

from solorl.errors import UserError, import_extra, note
from solorl.nn.normalize import LIMIT

POLICIES = {"ActorCriticPolicy": "PPO", "DQNPolicy": "DQN", "SACPolicy": "SAC", "TD3Policy": "TD3"}
ACTIVATIONS = {nn.ReLU: "relu", nn.Tanh: "tanh"}
# Pickled functions fail to load in another Python version, and inference does not need these.
SCHEDULES = dict.fromkeys(("learning_rate", "lr_schedule", "clip_range", "clip_range_vf", "exploration_schedule"), 0.0)
Layer = tuple[Tensor, Tensor]  # weight and bias


@dataclass
class Source:
    """A loaded model. `activation` follows every layer but the last. With `convolutions`, ReLU follows the first."""

    algorithm: str
    policy: Any
    steps: int
    vec_normalize: Any
    convolutions: list[Layer] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    activation: str = "relu"
    log_std: Tensor | None = None
    """Set if it is a state-independent parameter. It and the mean are then in environment units."""
    value: Layer | None = None
    """Set if the critic is a single layer on the actor's last features."""

    @property
    def normalizes(self) -> bool:
        return bool(self.vec_normalize and self.vec_normalize.norm_obs)

    def predict(self, obs: Any) -> np.ndarray:
        return self.policy.predict(
            self.vec_normalize.normalize_obs(obs) if self.normalizes else obs, deterministic=True
        )[0]

    def statistics(self) -> tuple[np.ndarray, np.ndarray, float]:
        """Return the flattened observation's mean and variance, and the sample count."""
        space, stats, rows = self.policy.observation_space, self.vec_normalize.obs_rms, []
        parts = (
            {key: (part, stats.get(key)) for key, part in space.items()}
            if isinstance(space, Dict)
            else {"": (space, stats)}
        )
        for part, own in parts.values():
            size = flatdim(part)
            rows.append(
                [own.mean.ravel(), own.var.ravel() + self.vec_normalize.epsilon] if own else [[0] * size, [1] * size]
            )
        mean, variance = np.concatenate(rows, 1)
        return mean, variance, max(own.count for _, own in parts.values() if own)


def read(path: Path, vecnormalize: str | None) -> Source:
    """`vecnormalize` is a path, or "none" if observations were not normalised."""
    files = import_extra("stable_baselines3.common.save_util", "sb3", "solorl import-sb3")
    if not (zipfile.is_zipfile(path) and zipfile.Path(path, "policy.pth").exists()):
        raise UserError(
            f"{path} is not a model that Stable-Baselines3 saved{'' if path.exists() else ': there is no such file'}."
        )
    try:
        with warnings.catch_warnings(action="ignore"):
            data, parameters, _ = files.load_from_zip_file(path, custom_objects=SCHEDULES, device="cpu")
        kind, spaces = data["policy_class"], (data["observation_space"], data["action_space"])
        policy = kind(
            *spaces, lambda _: 0.0, **data["policy_kwargs"] | ({"use_sde": True} if data.get("use_sde") else {})
        )
        policy.load_state_dict(parameters["policy"])
    except Exception as error:  # unpickling can fail anywhere
        raise UserError(f"Stable-Baselines3 cannot load {path}: {error!r}") from error
    policy.set_training_mode(False)
    names = [own.__name__ for own in kind.__mro__]
    if not kind.__module__.startswith("stable_baselines3.") or not (found := POLICIES.keys() & names):
        raise UserError(
            f"{path} has a {kind.__name__} of {kind.__module__}. "
            "Only PPO, A2C, DQN, SAC, TD3 and DDPG can be converted."
        )
    algorithm = POLICIES[found.pop()]
    algorithm = "A2C" if algorithm == "PPO" and "n_epochs" not in data else algorithm
    algorithm = "DDPG" if algorithm == "TD3" and data["policy_kwargs"].get("n_critics") == 1 else algorithm

    if vecnormalize is None:
        _refuse_if_normalized(path, data, is_on_policy=algorithm in ("PPO", "A2C"))
    statistics = None if vecnormalize in (None, "none") else _read_statistics(Path(str(vecnormalize)), spaces[0])
    source = Source(algorithm, policy, data["num_timesteps"], statistics)
    if obstacles := _take_layers(source) + _obstacles_in_statistics(source):
        raise UserError(f"{path} cannot be converted. Unsupported: {'; '.join(obstacles)}.")
    return source


def _refuse_if_normalized(path: Path, data: dict[str, Any], is_on_policy: bool) -> None:
    """An on-policy model stores a raw observation only under VecNormalize. For off-policy ones there are only hints."""
    raw, last, space = data.get("_last_original_obs"), data.get("_last_obs", ()), data["observation_space"]
    if raw is None or getattr(space, "dtype", None) == np.uint8:
        return
    is_box = isinstance(space, Box) and isinstance(last, np.ndarray)
    looks_scaled = is_box and (raw.dtype != last.dtype or (space.contains(raw[0]) and not space.contains(last[0])))
    way_out = (
        "Pass its statistics file with --vecnormalize, or --vecnormalize none if observations were not normalised."
    )
    if is_on_policy or looks_scaled:
        raise UserError(f"{path} was trained under VecNormalize. {way_out}")
    for found in (
        file for pattern in ("*[nN]orm*.pkl", f"{glob.escape(path.stem)}/*.pkl") for file in path.parent.glob(pattern)
    ):
        raise UserError(f"{path} may have been trained under VecNormalize, as {found} lies beside it. {way_out}")
    note(
        f"Warning: {path} does not say whether VecNormalize was used. "
        "If it was, pass --vecnormalize, or the converted model will act wrongly."
    )


def _read_statistics(path: Path, space: Space) -> Any:
    try:
        wrapper = pickle.loads(path.read_bytes())
        own = vars(wrapper)["observation_space"] if "obs_rms" in vars(wrapper) or "ret_rms" in vars(wrapper) else None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception:  # unpickling can fail anywhere
        own = None
    if own is None or flatdim(own) != flatdim(space):
        raise UserError(f"{path} is not what VecNormalize.save wrote for observations in {space}.")
    return wrapper


def _obstacles_in_statistics(source: Source) -> list[str]:
    if not source.normalizes:
        return []
    wrapper, space = source.vec_normalize, source.policy.observation_space
    keys = [key for key, part in space.items() if isinstance(part, Box)] if isinstance(space, Dict) else []
    return [
        *[f"clip_obs={wrapper.clip_obs:g} in VecNormalize (only {LIMIT:g} is supported)"] * (wrapper.clip_obs != LIMIT),
        *["images under VecNormalize"] * bool(source.convolutions),
        *["norm_obs_keys that leave out a Box"] * any(key not in wrapper.obs_rms for key in keys),
    ]


def _take_layers(source: Source) -> list[str]:
    """Fill in the layers of `source`. Returns the unsupported features that prevent conversion."""
    policy, algorithm = source.policy, source.algorithm
    if getattr(getattr(policy, "actor", policy), "use_sde", False):
        return ["state-dependent exploration (use_sde)"]
    if algorithm in ("PPO", "A2C"):
        extractor, modules = policy.pi_features_extractor, [*policy.mlp_extractor.policy_net, policy.action_net]
        source.log_std = policy.log_std.detach() if hasattr(policy, "log_std") else None
        if policy.share_features_extractor and len(modules) == 1 and not len(policy.mlp_extractor.value_net):
            source.value = _layer(policy.value_net)
    elif algorithm == "DQN":
        extractor, modules = policy.q_net.features_extractor, [*policy.q_net.q_net]
    else:
        actor = policy.actor
        extractor, modules = (
            actor.features_extractor,
            [*actor.latent_pi, actor.mu] if algorithm == "SAC" else [*actor.mu][:-1],
        )
    source.layers = [_layer(module) for module in modules if isinstance(module, nn.Linear)]
    weight, bias = source.layers[-1]
    if algorithm == "SAC":
        source.layers[-1] = (
            torch.cat([weight, actor.log_std.weight.detach()]),
            torch.cat([bias, actor.log_std.bias.detach()]),
        )
    elif isinstance(policy.action_space, MultiBinary):  # a logit for off, and one for on
        source.layers[-1] = (
            torch.stack([0 * weight, weight], 1).flatten(0, 1),
            torch.stack([0 * bias, bias], 1).flatten(),
        )

    obstacles, kinds = [], {type(module) for module in modules} - {nn.Linear}
    for kind in kinds:
        source.activation = ACTIVATIONS.get(kind, "")
        obstacles += [f"the activation {kind.__name__}"] * (not source.activation)
    is_stock = type(extractor).__module__.startswith("stable_baselines3.")
    if is_stock and type(extractor).__name__ == "NatureCNN":
        source.convolutions = [_layer(module) for module in extractor.cnn if isinstance(module, nn.Conv2d)]
        source.layers.insert(0, _layer(extractor.linear[0]))
        obstacles += ["normalize_images=False"] * (not policy.normalize_images)
    elif not is_stock or any(True for _ in extractor.parameters()):
        obstacles.append(f"the features extractor {type(extractor).__name__}{' with images' * is_stock}")
    elif len(source.layers) == 1:
        obstacles.append("no hidden layer")
    return obstacles


def _layer(module: Any) -> Layer:
    return module.weight.detach(), module.bias.detach()
