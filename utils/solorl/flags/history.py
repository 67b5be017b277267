"""Flags whose defaults are not what a run did before they existed."""

from typing import Any

VALUE_FAMILIES = {"dqn"}  # their stored weights give values, in the units that --norm-reward stood for
IN_EVERY_SCRIPT = {"precision": "fp32"}
# By flags that only some scripts have together, which renamed copies have too, or else by name. A later entry wins.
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
    ("policy_noise", "alpha"): {"beta": 0.0},
    ("q_lambda",): {"norm_reward": False},
    ("norm_value",): {"norm_reward": False},
    ("ppo",): {"gamma_warmup": 0},
    ("ppo_continuous",): {"gamma_warmup": 0},
}


def implied_flags(stored: dict[str, Any]) -> dict[str, Any]:
    """Those that the "args" of a stored config or model lack, with the values that keep the run what it was."""
    marks = {stored.get("algorithm", ""), *stored["args"]}
    own = {name: old for key, flags in BY_SCRIPT.items() if marks.issuperset(key) for name, old in flags.items()}
    return {name: value for name, value in (IN_EVERY_SCRIPT | own).items() if name not in stored["args"]}
