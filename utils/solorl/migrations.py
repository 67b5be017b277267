"""Migrates files from earlier formats to the current one. No other module knows about those formats."""

import json
from collections.abc import Callable, Iterator
from typing import Any

# Newer flags whose defaults differ from how runs behaved before the flag existed, with the old values.
IN_EVERY_SCRIPT = {"precision": "fp32"}
# Keyed by flags that identify a script, and so its renamed copies too, or else by its name. Later entries win.
BY_SCRIPT: dict[tuple[str, ...], dict[str, Any]] = {
    ("renorm_starts",): {"norm_obs": False, "norm_reward": False},
    ("double_q", "n_step"): {"max_hold": 1},
    ("anneal_clip",): {"anneal_steps": 1, "norm_reward": False},
    ("int_coef",): {"activation": "relu"},
    ("target_entropy_scale",): {"max_hold": 1},
    ("round_rollouts",): {"activation": "relu"},
    ("tau",): {"norm_reward": False},
    ("target_std",): {"norm_reward": True},
    ("ddpg",): {"layer_norm": False, "anneal_lr": False},
    ("td3",): {"layer_norm": False, "anneal_lr": False},
    ("policy_noise", "alpha"): {"beta": 0.0},
    ("q_lambda",): {"norm_reward": False},
    ("norm_value",): {"norm_reward": False},
    ("flash_sac",): {"gamma_warmup": 0, "anneal_std": False, "norm_first_layer": True, "optimizer": "adam"},
    ("ppo",): {"gamma_warmup": 0},
    ("ppo_continuous",): {"gamma_warmup": 0},
}
Contents = dict[str, Any]


def implied_flags(stored: dict[str, Any]) -> dict[str, Any]:
    """The flags that a stored config or model predates, with the values that preserve its behaviour."""
    marks = {stored.get("algorithm", ""), *stored["args"]}
    own = {name: old for key, flags in BY_SCRIPT.items() if marks.issuperset(key) for name, old in flags.items()}
    return {name: value for name, value in (IN_EVERY_SCRIPT | own).items() if name not in stored["args"]}


def migrated(kind: str, contents: Contents) -> Contents:
    for version, steps in STEPS.items():
        if contents["format_version"] == version:
            contents = steps[kind](contents) | {"format_version": version + 1}
    has_args = isinstance(contents.get("args"), dict)
    return contents | {"args": contents["args"] | implied_flags(contents)} if has_args else contents


def gives_values(model: Contents) -> bool:
    """Whether its outputs are Q-values, which depend on reward units. Format 2 has no reward normaliser to tell by."""
    return model["family"] == "dqn"


def is_stored_as(config: Contents, value: Any, stored: Any) -> bool:
    """Whether `stored` is how format 1, which had only plain JSON types, would have stored this flag's `value`."""
    return config["obs_form"] == "raw" and json.loads(json.dumps(value, default=str, skipkeys=True)) == stored


def load_state(part: Any, state: Contents) -> None:
    """`part.load_state_dict`, after the migrations that depend on the current structure of `part`."""
    state = dict(state) if hasattr(part, "named_modules") else state
    for prefix, module in part.named_modules() if hasattr(part, "named_modules") else ():
        prefix += "." * bool(prefix)
        if type(module).__name__ == "Memory":  # format 1 stored the bare recurrent layer here
            names = [name for name in module.rnn.state_dict() if prefix + name in state]
            state |= {f"{prefix}rnn.{name}": state.pop(prefix + name) for name in names}
        if hasattr(module, "exact_mean") and not module.enabled:  # a normaliser that was added to the script later
            state = {prefix + name: buffer for name, buffer in module.named_buffers(recurse=False)} | state
        if not hasattr(module, "exact_mean"):  # a user's module that the migration mistook for a `Normalizer`
            state = {name: x for name, x in state.items() if name not in (f"{prefix}exact_mean", f"{prefix}exact_var")}
    if type(part).__name__ == "StackedAdam":  # format 1 had one step count for all members
        state = {"steps": state["count"]} | state
    part.load_state_dict(state)


def _config_from_1(config: Contents) -> Contents:
    return config | {"modules_sha256": {}, "obs_form": "raw"}


def _model_from_1(model: Contents) -> Contents:
    env = dict(model["env"])
    is_team, pixels = env.pop("team"), env.pop("pixels")
    env |= (pixels or {}) | {"adapter": "teams" if is_team else "pixels" if pixels else "", "obs_form": "raw"}
    _add_exact_statistics(model["policy"])
    return model | {"env": env, "longest_episode": 0}


def _checkpoint_from_1(checkpoint: Contents) -> Contents:
    for state in _dicts_in(checkpoint["parts"]):
        _separate_replay_parts(state)
        _add_exact_statistics(state)
    return checkpoint | {"phases": {}, "longest_episode": 0, "ending": {}}


def _dicts_in(state: Any) -> Iterator[Contents]:
    """All nested dicts, since a script may have kept its replay buffer or normaliser inside an object of its own."""
    if isinstance(state, dict):
        yield state
    for inner in state.values() if isinstance(state, dict) else state if isinstance(state, list | tuple) else ():
        yield from _dicts_in(inner)


def _separate_replay_parts(state: Contents) -> None:
    """Format 1 stored frames and priorities among the replay buffer's fields."""
    if state.keys() >= {"added", "fields", "first_frames"}:
        for old, new in {"frames": "frames", "age": "ages", "priority": "priorities"}.items():
            if old in state["fields"]:
                state[new] = state["fields"].pop(old)


def _add_exact_statistics(state: Contents) -> None:
    """In format 1, a `Normalizer` had only float32 statistics."""
    for prefix in [name.removesuffix("std") for name in state if str(name).endswith("std")]:
        if all(prefix + name in state for name in ("count", "mean", "var")):
            state |= {f"{prefix}exact_{name}": state[prefix + name] for name in ("mean", "var")}


def _config_from_2(config: Contents) -> Contents:
    return config | {"read_as": [], "obs_form": _obs_form_from_2(config["obs_form"])}


def _model_from_2(model: Contents) -> Contents:
    return model | {"env": model["env"] | {"obs_form": _obs_form_from_2(model["env"]["obs_form"])}}


def _obs_form_from_2(form: str) -> str:
    return "raw" if form == "as in format 1" else form


def _checkpoint_from_2(checkpoint: Contents) -> Contents:
    """Add a reward normaliser: format 2 used raw or scaled rewards. The old part stays for the run's own script.py."""
    parts = checkpoint["parts"]
    was_scaled = isinstance(old := parts.get("scale_rewards"), dict) and old.get("returns.count")
    return checkpoint | {"parts": {"reward_normalizer": _dividing_as(old) if was_scaled else {}} | parts}


def _dividing_as(old: Contents) -> Contents:
    """The state of a `RewardNormalizer` with no offset and the old scale, as if every episode had one step."""
    scale = old["returns.std"].maximum(old["returns.mean"].abs() / 10)
    zero = scale.double().new_zeros(())
    variance = scale.double().mean().square()
    statistics = {"count": old["returns.count"], "mean": zero.new_tensor([0, 1]), "largest": 0 * scale.double()}
    return statistics | {
        "covariance": variance * zero.new_tensor([[1, 0], [0, 0]]),
        "offset": 0 * scale,
        "scale": scale,
    }


STEPS: dict[int, dict[str, Callable[[Contents], Contents]]] = {
    1: {"config": _config_from_1, "model": _model_from_1, "checkpoint": _checkpoint_from_1},
    2: {"config": _config_from_2, "model": _model_from_2, "checkpoint": _checkpoint_from_2},
}
