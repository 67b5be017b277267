"""Detect partial observability: in random play, do earlier observations predict more than the latest one alone?"""

import time
from contextlib import closing
from itertools import count

import numpy as np
import torch
from torch import nn

from solorl.baselines import random_actions
from solorl.envs.make import EnvConfig
from solorl.nn.optim import Adam, minimize
from solorl.schema import Reader, schema_of
from solorl.seeding import ForkedRng
from solorl.threads import torch_threads

FEWEST_STEPS, MOST_STEPS, MOST_SECONDS, WIDEST = 2_000, 10_000, 3.0, 100
LOOK_BACK, WIDTH, UPDATES, BATCH = 8, 128, 600, 128
TELLING = 0.3  # the share of variance that history must explain


def gain_from_history(config: EnvConfig, seed: int) -> tuple[str, float]:
    """Return the target that history helps most to predict, and the extra share of its variance that is explained.

    The share is 0 if the test cannot be run on this environment.
    """
    spaces = config.example().spaces
    if config.adapter or spaces.obs_fields or spaces.obs_size + sum(spaces.action_choices) > WIDEST:
        return "", 0.0
    with ForkedRng(seed), torch_threads(1):
        if len((rows := _random_steps(config, seed))[0]) < FEWEST_STEPS:
            return "", 0.0
        gains = _gains(*(torch.from_numpy(np.array(part, np.float64)) for part in rows))
    return "the next observation" if gains.argmax() else "the reward", float(gains.max())


def _random_steps(config: EnvConfig, seed: int) -> tuple[list[np.ndarray], ...]:
    """Collect per step: the observation and action, the earlier ones, and the reward and change in observation."""
    present, past, outcomes = (list[np.ndarray]() for _ in range(3))
    generator, deadline = np.random.default_rng(seed), time.monotonic() + MOST_SECONDS
    with closing(config.make()) as env:
        schema = schema_of(env)
        read, choices = Reader(schema, None if config.action_mask else "ignored", env), schema.spaces.action_choices
        for episode in count():
            fields = read(*env.reset(seed=seed + episode, options=config.options_of(episode)))
            history, ended = list[np.ndarray](), False
            while not ended:
                if len(present) >= MOST_STEPS or time.monotonic() > deadline:
                    return present, past, outcomes
                (action,) = random_actions(schema.spaces, 1, fields.get("mask"), generator)
                obs, reward, terminated, truncated, info = env.step(schema.decode(action[None])[0])
                one_hots = [np.arange(size) == choice for size, choice in zip(choices, action, strict=False)]
                present.append(now := np.concatenate([fields["obs"], *one_hots, action[len(choices) :]]))
                history = history or [now] * LOOK_BACK
                change = now - history[-1]  # a velocity is a small difference between large positions
                past.append(np.concatenate([history[0], *history[-LOOK_BACK:], change]))
                before, fields, ended = fields, read(obs, info, terminated, truncated), terminated or truncated
                outcomes.append(np.concatenate([np.asarray(reward).ravel(), fields["obs"] - before["obs"]]))
                history.append(now)
    raise AssertionError


def _gains(present: torch.Tensor, past: torch.Tensor, outcomes: torch.Tensor) -> torch.Tensor:
    """One network predicts both with and without the past, so that capacity does not explain the difference."""
    present, past, outcomes = map(_standardized, (present, past, outcomes))
    inputs = present.shape[1] + past.shape[1] + 1
    layers = [
        nn.Linear(inputs, WIDTH),
        nn.ReLU(),
        nn.Linear(WIDTH, WIDTH),
        nn.ReLU(),
        nn.Linear(WIDTH, outcomes.shape[1]),
    ]
    optimizer, seen = Adam(network := nn.Sequential(*layers), lr=3e-3), len(present) * 3 // 4

    def errors(rows: torch.Tensor, shown: torch.Tensor) -> torch.Tensor:
        return (network(torch.cat([present[rows], past[rows] * shown, shown], 1)) - outcomes[rows]).square().mean(0)

    with torch.enable_grad():
        for _ in range(UPDATES):
            minimize(errors(torch.randint(seen, (BATCH,)), torch.randint(2, (BATCH, 1)).float()).mean(), optimizer)
    with torch.no_grad():
        unseen = torch.arange(seen, len(present))
        without, with_past = (errors(unseen, torch.full((len(unseen), 1), shown)) for shown in (0.0, 1.0))
    return without.clamp(max=1) - with_past


def _standardized(x: torch.Tensor) -> torch.Tensor:
    return ((x - x.mean(0)) / x.std(0)).nan_to_num(0, 0, 0).clamp(-5, 5).float()
