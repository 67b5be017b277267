"""Find problems in an environment, using random play and the checkers of gymnasium and PettingZoo."""

import io
import re
import time
import warnings
from collections.abc import Iterator
from contextlib import closing, redirect_stdout
from itertools import islice
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Tuple
from gymnasium.utils.env_checker import check_env, data_equivalence

from solorl.envs.check import SAME_STARTS, can_be_open_together, describe_reading, subenvs_repeat_each_other
from solorl.envs.make import EnvConfig
from solorl.integrations.games import Game
from solorl.integrations.teams import Team
from solorl.masks import WAY_OUT
from solorl.records import by_path
from solorl.seeding import Stream, derive_seed, seed_globals
from solorl.tools.random_play import Moment, play

Level = Literal["Problem", "Warning", "Note", "Harmless"]
LEVELS: tuple[Level, ...] = ("Problem", "Warning", "Note", "Harmless")
MOST_STEPS, MOST_SECONDS, REPLAYED_STEPS = 20_000, 20, 200
# The libraries' warnings that our own checks cover, or that do not matter to solorl.
COVERED = re.compile(
    r"observation space|dtype|numpy array|determinis|seed|NaN|inf value|infinity|same object|reus|shares? |render|"
    r"symmetric|Box (observation|action) space|out of date|deprecated|not all possible_agents",
    re.IGNORECASE,
)


class Findings:
    """The results of a check. Only the first finding of each kind is kept."""

    def __init__(self) -> None:
        self._found: dict[str, tuple[Level, str]] = {}
        self.has_begun = self.can_be_stepped = False

    def add(self, level: Level, kind: str, text: str) -> None:
        self._found.setdefault(kind, (level, text))

    def __repr__(self) -> str:
        return ", ".join(f"{level}: {len(self.of_level(level))}" for level in LEVELS)

    @property
    def problems(self) -> list[str]:
        return self.of_level("Problem")

    def of_level(self, level: Level) -> list[str]:
        return [text for found, text in self._found.values() if found == level]


def examine(config: EnvConfig, episodes: int, seed: int, findings: Findings) -> None:
    findings.has_begun = True
    example = config.example()
    spaces = example.spaces
    has_masks = example.masks == "given" and not spaces.agents
    print(f"{config} has {spaces}{', with action masks' if has_masks else ''}.")
    for line in describe_reading(example.schema):
        print(line)
    if has_masks and not spaces.action_choices:
        findings.add("Problem", "mask", f"It gives action masks, which cannot apply to continuous actions. {WAY_OUT}")
        return
    endings, rewards, steps, deadline = [], [], 0, time.monotonic() + MOST_SECONDS
    with closing(config.make()) as env:
        for episode in range(episodes):
            before = None
            for moment in play(env, config, episode, derive_seed(seed, Stream.EVALUATION, episode)):
                _examine_moment(moment, before, f"at step {moment.step} of episode {episode}", findings)
                before, steps = moment, steps + bool(moment.step)
                rewards.append(moment.rewards)
                if is_spent := moment.step >= MOST_STEPS or time.monotonic() > deadline:
                    break
            endings.append(moment)
            if is_spent or steps >= MOST_STEPS:
                break
    print(f"Played {steps:,} random steps in {len(endings)} episodes.\n")
    if not example.has_time_limit:
        _examine_endings(endings, findings)
    _examine_rewards(np.concatenate(rewards), findings)
    _examine_seeding(config, seed, findings)
    if can_be_open_together(config, config):
        _ask_the_library(config, has_masks, findings)  # this opens a second environment
    elif config.given is not None and not callable(config.given):
        findings.add(
            "Note",
            "alone",
            "An environment object cannot be copied. To train on several at once, pass a function that makes one.",
        )
    else:
        findings.add("Warning", "alone", "Only one environment can be open at a time. Train with --num-envs 1.")
    findings.can_be_stepped = True


def _leaves(space: gym.Space, value: Any, path: str) -> Iterator[tuple[gym.Space, Any, str]]:
    if isinstance(space, Dict) and isinstance(value, dict) and value.keys() >= space.spaces.keys():
        for key, part in space.spaces.items():
            yield from _leaves(part, value[key], f"{path}[{key!r}]")
    elif isinstance(space, Tuple) and isinstance(value, tuple | list) and len(value) == len(space):
        for i, part in enumerate(space.spaces):
            yield from _leaves(part, value[i], f"{path}[{i}]")
    else:
        yield space, value, path


def _observations(moment: Moment) -> dict[str, tuple[gym.Space, Any]]:
    return {
        path: (space, value)
        for who, (whole, obs) in moment.seen.items()
        for space, value, path in _leaves(whole, obs, f"{who}'s observation" if who else "The observation")
    }


def _examine_moment(moment: Moment, before: Moment | None, when: str, findings: Findings) -> None:
    earlier = _observations(before) if before else {}
    for name, (space, value) in _observations(moment).items():
        _examine_value(space, value, name, when, findings)
        if isinstance(value, np.ndarray) and name in earlier and np.shares_memory(value, earlier[name][1]):
            advice = "solorl copies it, but a wrapper that keeps observations would see them change. Return a copy."
            findings.add("Warning", "reused", f"{name} is the same array at each step. {advice}")
    if not np.isfinite(moment.rewards).all():
        findings.add("Problem", "reward", f"A reward is NaN or infinite {when}. Training would stop there.")
    if moment.state is not None and not all(np.isfinite(x).all() for x in by_path({"": moment.state}).values()):
        findings.add("Problem", "state", f"The global state has a NaN or an infinity {when}.")


def _examine_value(space: gym.Space, value: Any, name: str, when: str, findings: Findings) -> None:
    if getattr(space.dtype, "kind", "") == "U":  # text is ignored
        return
    if not isinstance(space, Box):
        if not space.contains(np.asarray(value, space.dtype) if space.shape else value):
            findings.add("Problem", "outside", f"{name} is {value!r} {when}, which is outside {space}.")
        return
    array = np.asarray(value)
    if array.dtype.kind not in "biuf" or array.size != space.low.size:
        return  # the conversion that follows reports this
    if array.shape != space.shape:
        findings.add("Problem", "shape", f"{name} has shape {array.shape} {when}, where {space.shape} is declared.")
    elif not isinstance(value, np.ndarray) or array.dtype != space.dtype:
        found = array.dtype if isinstance(value, np.ndarray) else f"a {type(value).__name__}"
        findings.add("Harmless", "dtype", f"{name} is {found}, where {space.dtype} is declared. solorl converts it.")
    entries, low, high = (np.ravel(x).astype(np.float32) for x in (array, space.low, space.high))
    for i in (~np.isfinite(entries)).nonzero()[0][:1]:
        findings.add("Problem", "nan", f"{name} has {entries[i]} in entry {i} {when}. Training would stop there.")
    for i in (np.isfinite(entries) & ((entries < low) | (entries > high))).nonzero()[0][:1]:
        text = f"{name} has {entries[i]:g} in entry {i} {when}, outside the declared {low[i]:g} to {high[i]:g}."
        findings.add("Note", "bounds", f"{text} solorl uses the value as it is, but check that it is intended.")


def _examine_endings(endings: list[Moment], findings: Findings) -> None:
    if any(moment.truncated for moment in endings):
        return
    advice = "Pass --max-episode-steps, or register the environment with max_episode_steps."
    if not (last := endings[-1]).terminated and last.step >= 1000:
        text = f"There is no time limit, and an episode was still going after {last.step:,} steps."
        findings.add("Problem", "limit", f"{text} No return would be logged. {advice}")
    elif len(endings) > 2 and {moment.step for moment in endings} == {last.step}:
        if last.step > 1:
            text = f"Every episode set `terminated` at step {last.step}. If that is a time limit, set `truncated`:"
            findings.add("Warning", "limit", f"{text} otherwise the values of the last states are not bootstrapped.")
    else:
        findings.add("Warning", "limit", f"No time limit was seen, so a policy might never end an episode. {advice}")


def _examine_rewards(rewards: np.ndarray, findings: Findings) -> None:
    if not rewards.any():
        findings.add("Warning", "scale", "Every reward was 0. If random play never finds one, learning may not either.")


def _examine_seeding(config: EnvConfig, seed: int, findings: Findings) -> None:
    def replay(env: gym.Env, global_seed: int, reset_seed: int | None = seed) -> list[Any]:
        seed_globals(global_seed)
        if isinstance(game := env.unwrapped, Game):
            game.games = 0  # undo solorl's own seat rotation
        with np.errstate(all="ignore"):
            moments = islice(play(env, config, 0, reset_seed), REPLAYED_STEPS)
            return [repr(moment.frozen()) if _has_nan(moment) else moment.frozen() for moment in moments]

    def on_a_new_copy(global_seed: int) -> list[Any]:
        seed_globals(global_seed)
        with closing(config.make()) as env:
            return replay(env, global_seed)

    seed_globals(0)
    with closing(config.make()) as used:
        (first, following), (again, following_again) = ((replay(used, 0), replay(used, 0, None)) for _ in range(2))
    advice = "Draw every random number from a generator that reset(seed=...) seeds, such as self.np_random."
    if not data_equivalence(first, on_a_new_copy(0), exact=True):
        findings.add("Problem", "seed", f"The same seed and actions do not reproduce an episode. {advice}")
    elif not data_equivalence(first, on_a_new_copy(1), exact=True):
        text = "Its seed does not reproduce an episode, as it draws from a global generator. solorl seeds those too,"
        findings.add("Warning", "seed", f"{text} but parallel environments then share one stream. {advice}")
    elif subenvs_repeat_each_other(config):
        findings.add("Warning", "seed", SAME_STARTS)
    elif not data_equivalence(first, again, exact=True):
        text = "The same seed and actions do not reproduce an episode the second time: state outlasts reset()."
        findings.add("Warning", "seed", f"{text} Scores will depend on earlier episodes. {advice}")
    elif not data_equivalence(following, following_again, exact=True):
        text = "A seed reproduces only the first episode, so no --seed will repeat a training run."
        findings.add("Warning", "seed", f"{text} When reset gets no seed, keep using the existing generator.")


def _has_nan(moment: Moment) -> bool:
    """NaN never equals itself, so such moments are compared as text."""
    values = [value for space, value in _observations(moment).values() if isinstance(space, Box)]
    return any(np.isnan(np.asarray(value, float)).any() for value in [moment.rewards, *values])


def _ask_the_library(config: EnvConfig, has_masks: bool, findings: Findings) -> None:
    """These checkers ignore the user's reset options and some masks, so their findings are only warnings."""
    library = "PettingZoo" if config.adapter == "teams" else "gymnasium"
    with closing(config.make()) as env, warnings.catch_warnings(record=True) as caught, redirect_stdout(io.StringIO()):
        warnings.simplefilter("always", UserWarning)
        try:
            if isinstance(team := env.unwrapped, Team):
                from pettingzoo.test import parallel_api_test

                parallel_api_test(team.env, num_cycles=REPLAYED_STEPS)
            elif not has_masks and not config.adapter:
                check_env(env.unwrapped, skip_render_check=True)
            said = []
        except Exception as error:
            said = [str(error) or type(error).__name__]
    for message in [*said, *(str(warning.message) for warning in caught)]:
        if not COVERED.search(message):
            message = re.sub(r"\x1b\[\d+m|WARN: ", "", message)
            findings.add("Warning", message, f"{library}'s checker says: {message}")
