"""Translates an RL Baselines3 Zoo hyperparameter file into a script's flags."""

import ast
import json
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

from solorl.args import flag
from solorl.errors import UserError, near_match, note

# Stable-Baselines3's defaults, for keys that a recipe does not set.
ON_POLICY = {"gamma": 0.99, "ent_coef": 0.0, "vf_coef": 0.5, "max_grad_norm": 0.5}
OFF_POLICY = {"gamma": 0.99, "buffer_size": 10**6, "learning_starts": 100, "gradient_steps": 1, "n_steps": 1}
ACTOR_CRITIC = OFF_POLICY | {"learning_rate": 1e-3, "batch_size": 256, "tau": 0.005, "train_freq": 1}
DEFAULTS: dict[str, dict[str, Any]] = {
    "PPO": ON_POLICY
    | {"learning_rate": 3e-4, "n_steps": 2048, "gae_lambda": 0.95, "normalize_advantage": True}
    | {"batch_size": 64, "n_epochs": 10, "clip_range": 0.2, "target_kl": None},
    "A2C": ON_POLICY
    | {"learning_rate": 7e-4, "n_steps": 5, "gae_lambda": 1.0, "normalize_advantage": False, "use_rms_prop": True},
    "DQN": OFF_POLICY
    | {"learning_rate": 1e-4, "batch_size": 32, "tau": 1.0, "train_freq": 4, "target_update_interval": 10_000}
    | {"exploration_fraction": 0.1, "exploration_initial_eps": 1.0, "exploration_final_eps": 0.05, "max_grad_norm": 10},
    "SAC": ACTOR_CRITIC | {"learning_rate": 3e-4, "ent_coef": "auto"},
    "TD3": ACTOR_CRITIC | {"policy_delay": 2, "target_policy_noise": 0.2, "target_noise_clip": 0.5},
    "DDPG": ACTOR_CRITIC,
}
NETWORKS = {"PPO": [64, 64], "A2C": [64, 64], "DQN": [64, 64], "SAC": [256, 256], "TD3": [400, 300], "DDPG": [400, 300]}
RENAMED = {
    **{"n_timesteps": "total_timesteps", "n_envs": "num_envs", "n_epochs": "update_epochs"},
    **{"normalize_advantage": "norm_adv", "target_update_interval": "target_network_frequency"},
    **{"exploration_initial_eps": "start_e", "exploration_final_eps": "end_e", "policy_delay": "policy_frequency"},
    **{"target_policy_noise": "policy_noise", "target_noise_clip": "noise_clip"},
}
SIZES = {"n_envs": "num_envs", "n_steps": "num_steps"}  # other flags are derived from these
# Values that turn off solorl's additions. A script that lacks one of these flags behaves as if it had this value.
PLAIN = {
    **{"norm_obs": False, "norm_reward": False, "anneal_lr": False, "anneal_clip": False, "gamma_warmup": 0},
    **{"double_q": False, "n_step": 1, "max_hold": 1, "layer_norm": False, "optimizer": "adam", "activation": "relu"},
    "anneal_steps": 1,
}
# Keys that do not affect learning when they have one of these values, or any value if the tuple is empty.
IDLE: dict[str, tuple[Any, ...]] = {
    **{"use_sde": (False,), "use_sde_at_warmup": (False,), "sde_sample_freq": (-1,), "clip_range_vf": (None,)},
    **{"target_entropy": ("auto",), "target_update_interval": (1,), "ortho_init": (True,), "n_critics": (2,)},
    **{"policy": ("MlpPolicy", "CnnPolicy", "MultiInputPolicy"), "optimize_memory_usage": (), "verbose": ()},
    **{"stats_window_size": (), "device": ()},
}


def is_zoo_file(values: dict[Any, Any]) -> bool:
    sections = [own for own in values.values() if own is not None]
    return all(isinstance(own, dict) for own in sections) and any({"policy", "n_timesteps"} & {*x} for x in sections)


def flags_of_recipe(
    path: Path, sections: dict[Any, Any], env_id: str, algorithm: str, known: Collection[str], given: dict[str, str]
) -> dict[str, Any]:
    """Translate the recipe for `env_id` into the `known` flags.

    Derived flags follow the command line's `given` ones.
    """
    if algorithm not in DEFAULTS:
        raise UserError(
            f"{path} is an RL Zoo file, which only the scripts for {', '.join(DEFAULTS)} and their sweeps can read."
        )
    if (stem := path.stem.upper()) != algorithm and stem in {*DEFAULTS, "TQC", "QRDQN", "TRPO", "CROSSQ", "PPO_LSTM"}:
        raise UserError(f"{path} has the Zoo's recipes for {stem}, and this script is {algorithm}.")
    names = (env_id, env_id.rpartition(":")[2], *["atari"] * ("frame_stack" in known), "default")
    hint = near_match(env_id, map(str, sections))
    if (name := next((name for name in names if name in sections), None)) is None:
        raise UserError(f"{path} has no section for {env_id}.{hint}")
    if name == "default":
        note(f"Note: {path} has no section for {env_id}, so its default one is used.{hint}")
    try:
        sizes = {key: int(float(given[own])) for key, own in SIZES.items() if own in given}
        recipe = Recipe((sections[name] or {}) | sizes, algorithm, known)
    except (AttributeError, IndexError, TypeError, ValueError, ZeroDivisionError) as error:
        raise UserError(f"The section {name} of {path} is not in the Zoo's form: {error}") from error
    if "env_wrapper" in given and "env_wrapper" in recipe.flags:
        recipe.approximated[f"its wrappers, which --env-wrapper replaces: {' '.join(recipe.flags['env_wrapper'])}"] = ""
    near = "".join(f"\n  {text}" for text, own in recipe.approximated.items() if own not in given)
    if recipe.refused:
        refused = "".join(f"\n  {text}" for text in recipe.refused)
        rest = f"\nWithout those, it would differ in:{near}" if near else ""
        raise UserError(
            f"This script does not support these settings of {name} in {path}. Remove them to continue:{refused}{rest}"
        )
    if near:
        note(f"Warning: this run differs from the recipe {name} of {path} in:{near}")
    return {name: value for name, value in recipe.flags.items() if name in known}


class Recipe:
    """Translates one recipe. Each method removes the keys that it handles from `_left`, and the rest are `refused`."""

    def __init__(self, section: dict[str, Any], algorithm: str, known: Collection[str]) -> None:
        self._algorithm, self._known = algorithm, known
        self._left: dict[str, Any] = {"n_envs": 1} | DEFAULTS[algorithm] | section
        self.flags: dict[str, Any] = dict(PLAIN)
        self.approximated: dict[str, str] = {}
        """Maps each setting that is only approximated to the flag that overrides it, or to ""."""
        self._environment()
        self._network()
        self._schedule("learning_rate", "learning_rate", "anneal_lr")
        if algorithm in ("PPO", "A2C"):
            self._rollouts()
        else:
            self._replay()
        for key in self._left.keys() & {"n_timesteps", "n_envs", "env_kwargs", *DEFAULTS[algorithm]}:
            self.flags[RENAMED.get(key, key)] = self._left.pop(key)
        self.refused = [
            f"{key}: {value}"
            for key, value in self._left.items()
            if key not in IDLE or value not in (IDLE[key] or [value])
        ]
        for name, value in self.flags.items():
            if name not in known and value not in (PLAIN.get(name), None):
                self.refused.append(f"what {flag(name)} {value} would do")

    def _environment(self) -> None:
        if isinstance(wanted := _evaluated(self._left.pop("normalize", False)), dict):
            self.flags |= {name: wanted.pop(name, True) for name in ("norm_obs", "norm_reward")}
            self._left |= {f"normalize's {key}": value for key, value in wanted.items()}
        else:
            self.flags |= {"norm_obs": wanted, "norm_reward": wanted}
        wrappers, words = self._left.pop("env_wrapper", None) or [], []
        for wrapper in wrappers if isinstance(wrappers, list) else [wrappers]:
            ((name, kwargs),) = wrapper.items() if isinstance(wrapper, dict) else [(wrapper, None)]
            if not name.endswith(".AtariWrapper"):
                words += [":".join(name.rsplit(".", 1)), *[json.dumps(kwargs)] * bool(kwargs)]
            elif kwargs or "frame_stack" not in self._known:
                self._left["env_wrapper"] = wrapper
        if "frame_stack" in self._known:
            self.flags["frame_stack"] = self._left.pop("frame_stack", 1)
        elif size := self._left.pop("frame_stack", 0):
            words += [
                "gymnasium.wrappers:FrameStackObservation",
                json.dumps({"stack_size": size, "padding_type": "zero"}),
            ]
        self.flags |= {"env_wrapper": words} if words else {}

    def _network(self) -> None:
        if not isinstance(options := _evaluated(self._left.pop("policy_kwargs", None) or {}), dict):
            raise ValueError(f"policy_kwargs needs text such as dict(net_arch=[64, 64]), not {options!r}.")
        is_on_policy, has_frames = self._algorithm in ("PPO", "A2C"), "frame_stack" in self._known
        is_bare = self._left.get("policy") == "CnnPolicy" and self._algorithm in ("PPO", "A2C", "DQN")
        layers = options.pop("net_arch", [] if is_bare else NETWORKS[self._algorithm])
        activation = str(options.pop("activation_fn", "Tanh" if is_on_policy else "ReLU")).rpartition(".")[2].lower()
        shape = layers[0] if layers and isinstance(layers, list) and isinstance(layers[0], dict) else layers
        each = [[512] * has_frames + own for own in (shape.values() if isinstance(shape, dict) else [shape])]
        if each[0]:
            self.flags |= {"hidden_size": max(map(max, filter(None, each))), "num_layers": len(each[0])}
        if not each[0] or any(own != [self.flags["hidden_size"]] * len(each[0]) for own in each):
            instead = (
                f"{len(each[0])} layers of {self.flags['hidden_size']}" if each[0] else "the script's hidden layers"
            )
            self.approximated[f"net_arch: {layers}, for which it has {instead}"] = "hidden_size"
        if self._left.get("policy") == "CnnPolicy" and not has_frames:
            self.flags["image_features"] = 512
        if activation not in ("relu", "tanh"):
            options["activation_fn"] = activation
        elif layers:
            self.flags["activation"] = activation
        if "init_log_std" in self._known:
            self.flags["init_log_std"] = options.pop("log_std_init", 0.0)
        if is_on_policy and not options.pop("ortho_init", True):
            self.approximated["ortho_init: False, where its weights start orthogonal"] = ""
        self._left |= options

    def _schedule(self, key: str, name: str, switch: str) -> None:
        """Translate a value that may be a schedule: lin_X decays linearly from X to zero."""
        is_falling = str(value := self._left.pop(key)).startswith("lin_")
        self.flags[name] = float(str(value).removeprefix("lin_"))
        if is_falling and switch in self._known:
            self.flags[switch] = True
        elif is_falling:
            self.approximated[f"{key}: {value}, which it keeps at {self.flags[name]:g}"] = name

    def _rollouts(self) -> None:
        self.flags["num_steps"] = steps = self._left.pop("n_steps")
        if self._algorithm == "A2C":
            if self._left.pop("use_rms_prop"):
                self._left.pop("rms_prop_eps", None)
                self.approximated["use_rms_prop: True, for which it has Adam"] = ""
            return
        self._schedule("clip_range", "clip_coef", "anneal_clip")
        self.flags["num_minibatches"] = math.ceil(self._left["n_envs"] * steps / self._left.pop("batch_size"))
        limit = self._left.pop("target_kl")
        self.flags["target_kl"] = limit and 1.5 * limit  # where Stable-Baselines3 stops

    def _replay(self) -> None:
        left = self._left
        self.flags["n_step"] = left.pop("n_steps")
        count, unit = left["train_freq"] if isinstance(left["train_freq"], list) else (left["train_freq"], "step")
        self.flags["train_frequency"], asked = count * left["n_envs"], left.pop("train_freq")
        left |= {} if unit == "step" else {"train_freq in episodes": asked}
        if left["gradient_steps"] == -1:
            left["gradient_steps"] = self.flags["train_frequency"]
        if self._algorithm == "SAC":
            kind, _, start = str(left.pop("ent_coef")).partition("_")
            self.flags |= {"autotune": kind == "auto", "alpha": float(start or 1 if kind == "auto" else kind)}
        elif self._algorithm != "DQN":
            kind, self.flags["exploration_noise"] = left.pop("noise_type", "normal"), left.pop("noise_std", 0.0)
            left |= {} if kind == "normal" else {"noise_type": kind}


def _evaluated(value: Any) -> Any:
    """Parse text that the Zoo would run as Python, without running it. A name such as nn.ReLU stays a string."""

    def read(node: ast.expr) -> Any:
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict" and not node.args:
            return {keyword.arg: read(keyword.value) for keyword in node.keywords}
        if isinstance(node, ast.Dict):
            return {key and read(key): read(entry) for key, entry in zip(node.keys, node.values, strict=True)}
        if isinstance(node, ast.List | ast.Tuple):
            return list(map(read, node.elts))
        if isinstance(node, ast.BinOp) and isinstance(node.left, ast.List) and isinstance(node.op, ast.Mult):
            return read(node.left) * min(read(node.right), 1000)
        return ast.literal_eval(node) if isinstance(node, ast.Constant | ast.UnaryOp) else ast.unparse(node)

    if isinstance(value, str):
        if value.lower() in ("yes", "on", "no", "off"):  # the Zoo reads YAML 1.1
            return value.lower() in ("yes", "on")
        try:
            return read(ast.parse(value.strip(), mode="eval").body)
        except SyntaxError as error:
            raise ValueError(f"{value!r} is not Python ({error.msg}).") from error
    return dict(value) if isinstance(value, dict) else value
