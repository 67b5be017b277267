"""Load Stable-Baselines3 weights into one of our scripts' policies, and check that it takes the same actions."""

from contextlib import closing
from copy import deepcopy
from itertools import chain, count, islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import nn

from solorl.args import Args
from solorl.configs import words_for
from solorl.envs.make import EnvConfig
from solorl.errors import UserError, WrongScript, command_line
from solorl.formats import encoded, save, to_stored
from solorl.integrations.atari import PixelArgs
from solorl.integrations.sb3 import Layer, Source
from solorl.model import agreement, describe_model
from solorl.nn.distributions import ActionScaler
from solorl.nn.encoder import GAIN
from solorl.records import map_fields
from solorl.schema import AXES, Schema
from solorl.script import Entry, catalog
from solorl.seeding import ForkedRng
from solorl.spaces import Spaces, action_entries, layout_of
from solorl.tools.random_play import play

OBSERVATIONS = 200


def convert(source: Source, of_env: dict[str, Any], path: Path) -> str:
    """Write the converted model, and return instructions for using it. `of_env` holds the environment's flags."""
    settings, shape = dict(of_env), source.policy.observation_space.shape
    try:
        kind, config = Args, EnvConfig.of(Args(**settings), "images" if source.convolutions else "flat")
        settings["action_mask"] = (example := config.example()).masks != "given"  # the source acts without masks
        settings["read_as"] = tuple(config.default_read_as(example.env, example.obs))
        settings["read_as"] += () if source.convolutions else tuple(_images_as_vectors(config))
    except WrongScript:
        if not source.convolutions:
            raise
        kind, settings = PixelArgs, settings | {"frame_stack": shape[0], "frame_size": shape[1]}
    example = (config := EnvConfig.of(kind(**settings), "images")).example()
    _require_same_spaces(source, example.schema, config)

    entry = _script_for(source, kind.__name__, example.spaces)
    layers = _with_a_hidden_layer(source) if kind is Args else source.layers
    hidden = [len(bias) for _, bias in layers[bool(source.convolutions) and kind is Args : -1]]
    wanted: dict[str, Any] = {
        "hidden_size": max(hidden),
        "num_layers": len(hidden),
        "norm_obs": source.normalizes,
        "norm_reward": False,
    }
    wanted |= {"image_features": len(layers[0][1])} if source.convolutions else {}
    if "activation" not in entry.flags and source.activation != "relu":
        raise UserError(
            f"The model cannot be converted: {entry.name}.py does not support the activation {source.activation}."
        )
    wanted["activation"] = source.activation
    script = entry.module()
    args = script.Args(**settings, **{name: value for name, value in wanted.items() if name in entry.flags})
    with ForkedRng(0), torch.no_grad():
        policy = script.Policy(example.spaces, args).eval()
        _fill(policy, source, layers, example.spaces)
        seen = _require_same_actions(policy, source, config, example.schema)

    run = {"algorithm": entry.name, "family": entry.script.family, "is_copy": False, "args": to_stored(args)}
    experience: Any = SimpleNamespace(spaces=example.spaces, has_masks=False, example_obs=seen, longest_episode=0)
    save(path, "model", describe_model(policy, source.steps, run, config, experience))
    evaluate = ["-m", f"evals.{entry.script.family}_eval", "--model-path", path, *config.flags_that_run_code()]
    named = {name: value for name, value in settings.items() if value != getattr(kind(), name) or name == "env_id"}
    train = [word for name, value in named.items() for word in words_for(name, encoded(value, name))]
    return (
        f"Model: {path}\nIt took the same actions as the {source.algorithm} model on {OBSERVATIONS} observations.\n"
        f"Evaluate it with:\n  {command_line('python', *evaluate)}\n"
        f"Train it further with:\n  {command_line('python', '-m', f'algos.{entry.name}', '--init-from', path, *train)}"
    )


def _images_as_vectors(config: EnvConfig) -> list[str]:
    """An MLP policy flattens images, which our scripts would otherwise pass through a CNN."""
    return [f"{name}=vector" for name, how in config.example().schema.readings.items() if how in AXES]


def _require_same_spaces(source: Source, schema: Schema, config: EnvConfig) -> None:
    theirs, ours = source.policy.observation_space, schema.observation_space
    is_transposed = source.convolutions and ours.shape == (*theirs.shape[1:], theirs.shape[0])
    has_same_actions = action_entries(source.policy.action_space) == action_entries(schema.action_space)
    if not (has_same_actions and (is_transposed or layout_of(theirs) == layout_of(ours))):
        raise UserError(
            f"The model needs observations in {layout_of(theirs)} and actions in {source.policy.action_space}, but "
            f"{config} has {schema.spaces}. Give the --env-id, --env-kwargs and --env-wrapper that it was trained with."
        )


def _script_for(source: Source, args_base: str, spaces: Spaces) -> Entry:
    """A2C has the same network as PPO, so it falls back to a PPO script."""
    for algorithm in (source.algorithm, source.algorithm.replace("A2C", "PPO")):
        for entry in catalog():
            if (entry.script.sb3, entry.args_base) == (algorithm, args_base) and entry.script.fits(spaces, False):
                return entry
    raise UserError(f"No script can hold a {source.algorithm} model for {spaces}.")


def _with_a_hidden_layer(source: Source) -> list[Layer]:
    """Our encoder scales its features and needs a hidden layer after it. An identity layer preserves ReLU outputs."""
    if not source.convolutions:
        return source.layers
    features, *rest = source.layers
    size = len(features[1])
    (weight, bias), *rest = [(torch.eye(size), torch.zeros(size))] * (len(rest) == 1) + rest
    return [features, (weight / GAIN, bias), *rest]


def _fill(policy: Any, source: Source, layers: list[Layer], spaces: Spaces) -> None:
    layers = [*source.convolutions, *layers]
    if source.convolutions and not spaces.frame_stack:  # our encoder flattens with the channels last
        weight, bias = layers[len(source.convolutions)]
        channels = len(source.convolutions[-1][1])
        layers[len(source.convolutions)] = weight.unflatten(1, (channels, -1)).transpose(1, 2).flatten(1), bias
    if source.log_std is not None:  # ours are in units where the bounds are -1 and 1
        scaler, (weight, bias) = ActionScaler(spaces), layers[-1]
        radius = scaler.radius.where(scaler.radius > 0, 1)
        layers[-1] = weight / radius[:, None], (bias - scaler.centre) / radius
        getattr(policy, "distribution", policy).log_std.copy_(source.log_std - radius.log())
    ours: list[Any] = [module for module in policy.modules() if isinstance(module, nn.Conv2d | nn.Linear)]
    # Our layer may be wider. Its extra units keep random input weights, so they can learn, and get zero output weights.
    for module, (weight, bias) in zip(ours, [*layers, *filter(None, [source.value])], strict=False):
        module.weight[: len(weight)] = 0
        module.weight[: len(weight), : weight.shape[1]], module.bias[: len(bias)] = weight, bias
    if source.normalizes:
        mean, variance, samples = source.statistics()
        for own, theirs in zip(
            policy.normalizer.statistics, (mean, variance, variance**0.5, mean, variance), strict=True
        ):
            own.copy_(torch.from_numpy(theirs))
        policy.normalizer.count.fill_(int(samples))


def _require_same_actions(policy: Any, source: Source, config: EnvConfig, schema: Schema) -> Any:
    """Returns the observations that it tested, encoded for the policy."""
    with closing(config.make()) as env:
        moments = chain.from_iterable(play(env, config, episode, episode) for episode in count())
        seen = [deepcopy(moment.seen[""][1]) for moment in islice(moments, OBSERVATIONS)]
    rows = map_fields(lambda *own: torch.from_numpy(np.stack(own)), *map(schema.encode, seen))
    ours = torch.from_numpy(schema.decode(policy.act(rows, None, None)[0].numpy()))
    theirs = torch.from_numpy(np.stack([source.predict(obs) for obs in seen]))
    # Rounding can flip a near-tie between discrete actions, so those need not all agree.
    if agreement(ours, theirs) < (1 if isinstance(schema.action_space, Box) else 0.98):
        raise UserError("The converted model takes different actions from the original, so nothing was written.")
    return rows
