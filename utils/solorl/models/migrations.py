"""Bringing a file of an earlier format up to today's, one version at a time."""

from collections.abc import Callable
from typing import Any

from solorl.flags.args import FORMAT_1
from solorl.flags.history import implied_flags

Contents = dict[str, Any]


def migrated(kind: str, contents: Contents) -> Contents:
    for version, steps in STEPS.items():
        if contents["format_version"] == version:
            contents = steps[kind](contents) | {"format_version": version + 1}
    has_args = isinstance(contents.get("args"), dict)
    return contents | {"args": contents["args"] | implied_flags(contents)} if has_args else contents


def _config_from_1(config: Contents) -> Contents:
    return config | {"modules_sha256": {}, "obs_form": FORMAT_1}


def _model_from_1(model: Contents) -> Contents:
    env = dict(model["env"])
    is_team, pixels = env.pop("team"), env.pop("pixels")
    env |= (pixels or {}) | {"adapter": "teams" if is_team else "pixels" if pixels else "", "obs_form": FORMAT_1}
    return model | {"env": env, "longest_episode": 0}


def _checkpoint_from_1(checkpoint: Contents) -> Contents:
    _separate_replay_parts(checkpoint["parts"])
    return checkpoint | {"phases": {}, "longest_episode": 0, "ending": {}}


def _separate_replay_parts(state: Any) -> None:
    """Frames and priorities lay among a replay's fields. A script may have kept its replay inside a part of its own."""
    if isinstance(state, dict) and state.keys() >= {"added", "fields", "first_frames"}:
        for old, new in {"frames": "frames", "age": "ages", "priority": "priorities"}.items():
            if old in state["fields"]:
                state[new] = state["fields"].pop(old)
    elif isinstance(state, dict | list | tuple):
        for inner in state.values() if isinstance(state, dict) else state:
            _separate_replay_parts(inner)


def _config_from_2(config: Contents) -> Contents:
    return config | {"read_as": []}


def _checkpoint_from_2(checkpoint: Contents) -> Contents:
    """Rewards were taken as they came, or only divided. The old part stays, for the script in the run's folder."""
    parts = checkpoint["parts"]
    states = [parts.get(name) for name in ("scale_rewards", "scale")]
    old = next((state for state in states if isinstance(state, dict) and state.get("returns.count")), None)
    return checkpoint | {"parts": {"reward_normalizer": _dividing_as(old) if old else {}} | parts}


def _dividing_as(old: Contents) -> Contents:
    """The statistics of a `RewardNormalizer` with no offset and the old scale: those of one-step episodes."""
    floor = old["largest"] / 5 if "largest" in old else old["returns.mean"].abs() / 10
    scale = old["returns.std"].maximum(floor)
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
    2: {"config": _config_from_2, "model": dict, "checkpoint": _checkpoint_from_2},
}
