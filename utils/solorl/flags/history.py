"""Flags whose defaults are not what a run did before they existed."""

from typing import Any

IN_EVERY_SCRIPT = {"precision": "fp32"}
# By a flag that only the script has, which its renamed copies have too, or else by its name.
BY_SCRIPT: dict[str, dict[str, Any]] = {
    "renorm_starts": {"norm_obs": False},
    "double_q": {"max_hold": 1},
    "anneal_clip": {"anneal_steps": 1},
    "ppo_continuous": {"noise_correlation": 0.0},
}


def implied_flags(stored: dict[str, Any]) -> dict[str, Any]:
    """Those that the "args" of a stored config or model lack, with the values that keep the run what it was."""
    marks = {stored.get("algorithm", ""), *stored["args"]}
    earlier = IN_EVERY_SCRIPT | {name: old for mark in marks for name, old in BY_SCRIPT.get(mark, {}).items()}
    return {name: value for name, value in earlier.items() if name not in stored["args"]}
