"""Tiny environments with known answers. Each takes `actions`, a key of ACTIONS, and checks every action it gets."""

import hashlib
import os
import random
import signal
from collections import Counter
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

# name: (kind, space, the right action for cue 0, and for cue 1)
ACTIONS = {
    "discrete": ("discrete", Discrete(2), 0, 1),
    "discrete_from_minus_one": ("discrete", Discrete(3, start=-1), -1, 1),
    "multi_discrete": ("multi_discrete", MultiDiscrete([2, 3], start=[5, -1]), [5, 1], [6, -1]),
    "multi_discrete_matrix": ("multi_discrete", MultiDiscrete([[2, 2], [2, 2]]), [[0, 1], [1, 1]], [[1, 0], [1, 0]]),
    "multi_binary": ("multi_discrete", MultiBinary(2), [0, 1], [1, 0]),
    "continuous": ("continuous", Box(-1, 1, (1,)), [-0.5], [0.5]),
    "lopsided": ("continuous", Box(np.float32([-1, 10]), np.float32([1, 20])), [-0.6, 18], [0.6, 12]),
    "matrix": ("continuous", Box(0, 4, (2, 2), np.float64), [[1, 3], [3, 3]], [[3, 1], [3, 1]]),
    "scalar": ("continuous", Box(-1, 1, ()), -0.5, 0.5),
    "integer_box": ("continuous", Box(0, 10, (1,), np.int32), [2], [8]),
}

# Spaces with no right answer, for what is not a matter of learning.
OTHER_ACTIONS = {
    "square": ("continuous", Box(-1, 1, (2,))),
    "unbounded": ("continuous", Box(-np.inf, np.inf, (2,))),
    "half_open": ("continuous", Box(np.float32([-1, 0]), np.float32([1, np.inf]))),
    "huge": ("continuous", Box(-1e30, 1e30, (1,))),
}

# name: (space, the observation that shows a cue)
OBSERVATIONS = {
    "box": (Box(0, 1, (1,)), lambda cue: np.float32([cue])),
    "discrete": (Discrete(2, start=7), lambda cue: 7 + cue),
    "tuple": (Tuple([Discrete(3), Box(0, 1, (1,))]), lambda cue: (2, np.float32([cue]))),
    "dict": (Dict(a=Box(0, 1, (2,)), b=Discrete(2)), lambda cue: {"b": cue, "a": np.float32([0, 1])}),
    "nested": (
        Dict(a=Discrete(2), b=Tuple([MultiBinary(2), Dict(c=Box(0, 1, (2, 2)))])),
        lambda cue: {"a": 1, "b": (np.int8([0, 1]), {"c": np.float32([[0, 0], [0, cue]])})},
    ),
    "float64": (Box(0, 1, (2,), np.float32), lambda cue: np.float64([0.1, cue])),
    "integer": (Box(0, 255, (2,), np.uint8), lambda cue: np.uint8([3, 255 * cue])),
    "near_1000": (Box(990, 1010, (2,)), lambda cue: np.float32([1000, 999.5 + cue])),
}


class Probe(gym.Env):
    observation_space = Box(-np.inf, np.inf, (3,))

    def __init__(self, actions):
        _, self.action_space, *self.right_actions = (ACTIONS | OTHER_ACTIONS)[actions]

    def lean(self, action):
        """Where the action lies in its space, from 0 to 1 in each dimension."""
        space = self.action_space
        fits = action.dtype == space.dtype and action.shape == space.shape and space.contains(np.asarray(action))
        assert fits, f"{action!r} is not in {space}"
        return self.place(action)

    def place(self, action):
        space = self.action_space
        if isinstance(space, Box):
            return (np.asarray(action) - space.low) / (space.high - space.low)
        if isinstance(space, MultiBinary):
            return np.asarray(action)
        return (np.asarray(action) - space.start) / ((space.n if isinstance(space, Discrete) else space.nvec) - 1)


class Cue(Probe):
    """One step. The reward is 1 for the action that the cue calls for, and at most 0.5 for one that ignores the cue."""

    def __init__(self, actions, observations="box", swapped=False):
        super().__init__(actions)
        if swapped:
            self.right_actions.reverse()
        self.observation_space, self.show = OBSERVATIONS[observations]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        return self.show(self.cue), {}

    def step(self, action):
        right, wrong = (self.place(self.right_actions[cue]) for cue in (self.cue, 1 - self.cue))
        error = np.abs(self.lean(action) - right).sum() / np.abs(wrong - right).sum()
        return self.show(self.cue), 1 - error, True, False, {}


class Fork(Probe):
    """One step, from one of three states. RICH pays 1 and POOR pays 0, and both end for real.

    At the FORK, the high action pays 0 and leads to RICH, and the low action pays 0.4 and leads to POOR. So high is
    right exactly when the value of the observation reached is counted. Observations overwrite one array.
    """

    FORK, RICH, POOR = range(3)

    def __init__(self, actions, real_ending):
        super().__init__(actions)
        self.real_ending = real_ending
        self.obs = np.zeros(3, np.float32)

    def show(self, state):
        self.state = state
        self.obs[:] = np.arange(3) == state
        return self.obs

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.show(self.np_random.choice(3, p=[0.5, 0.25, 0.25])), {}

    def step(self, action):
        high = self.lean(action).mean()
        if self.state != self.FORK:
            return self.obs, float(self.state == self.RICH), True, False, {}
        reached = self.RICH if self.np_random.random() < high else self.POOR
        return self.show(reached), 0.4 * (1 - high), self.real_ending, False, {}


class Clock(Probe):
    """Observes [step in the episode, episode, start], pays 10 a step plus a bonus for high actions, and never ends
    unless given a length. `start` is random, or the reset option of that name. Counts steps in STEPS."""

    def __init__(self, actions, length=None, bonus=0.0, scale=1, offset=0):
        super().__init__(actions)
        self.scale, self.offset = scale, offset
        self.length, self.bonus, self.episode = length, bonus, -1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.episode = 0, self.episode + 1
        if seed is not None or not self.episode:
            self.original = None if seed == 0 else id(self)  # a search's copies do not count, nor its trial game
        self.start = options.pop("start") if options else self.np_random.random()
        return np.float32([self.time, self.episode, self.start]), {}

    def step(self, action):
        STEPS["Clock"] += self.original == id(self)
        self.time += 1
        reward = (10 + self.bonus * self.lean(action).mean()) * self.scale + self.offset
        return np.float32([self.time, self.episode, self.start]), reward, self.time == self.length, False, {}


class Job(Probe):
    """Every step has the same reward. The higher the action, the likelier a termination."""

    def __init__(self, actions, wage, has_chance=True):
        super().__init__(actions)
        self.wage, self.has_chance = wage, has_chance

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([1, 0, 0]), {}

    def step(self, action):
        quits = (self.np_random.uniform(0.25, 0.75) if self.has_chance else 0.5) < self.lean(action).mean()
        return np.float32([1, 0, 0]), self.wage, bool(quits), False, {}


class Tripwire(Probe):
    """One step and no randomness, so that restarting its episodes loses nothing.

    With TRIPWIRE="100 nan_reward" in the environment, the 100th step in this process goes wrong in that way.
    """

    def reset(self, *, seed=None, options=None):
        self.original = None if seed == 0 else id(self)  # as in Clock
        return np.float32([1, 2, 3]), {}

    def step(self, action):
        at, _, trouble = os.environ.get("TRIPWIRE", "0").partition(" ")
        obs, reward = np.float32([3, 2, 1]), self.lean(action).mean()
        if self.original != id(self):
            return obs, reward, True, False, {}
        STEPS["Tripwire"] += 1
        match trouble if STEPS["Tripwire"] == int(at) else None:
            case "raise":
                raise ZeroDivisionError("the simulator broke")
            case "die":
                os._exit(9)
            case "SIGINT" | "SIGTERM" | "SIGKILL" | "SIGHUP" | "SIGBREAK":
                signal.raise_signal(getattr(signal, trouble))
            case "hang":
                Path(f"hung-{os.getpid()}").touch()
                while True:  # in native code, where no handler runs
                    hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)
            case "nan_obs":
                obs[1] = np.nan
            case "inf_reward":
                reward = np.inf
            case "short_obs":
                obs = obs[:1]
        return obs, reward, True, False, {}


class Recall(Cue):
    """Shows the cue at the start only, and asks for it at the fourth step."""

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return super().reset(seed=seed)

    def step(self, action):
        self.time += 1
        _, reward, *_ = super().step(action)
        return np.float32([0.5]), reward * (self.time == 4), self.time == 4, False, {}


class Locks(gym.Env):
    """Two steps, or if `uneven` one or two. Each allows two of four actions, and pays 1 for the higher of them.

    The mask overwrites one array, and is given `where` it is asked for. Once the episode is over, it allows nothing.
    """

    def __init__(self, actions, where, uneven=False, never_last=False):
        spaces = {"discrete": Discrete(4), "multi_discrete": MultiDiscrete([2, 4]), "continuous": Box(0, 1, (4,))}
        self.action_space, self.where, self.uneven = spaces[actions], where, uneven
        self.count = 3 if never_last else 4
        self.observation_space = Dict(action_mask=MultiBinary(4)) if where == "obs" else MultiBinary(4)
        self.mask = np.zeros(4, np.int8)
        if where == "method":
            self.action_masks = lambda: self.mask

    def show(self):
        self.mask[: self.count] = self.orders.pop(0) < 2 * bool(self.steps_left)
        mask = (np.int8([0, 1]), self.mask) if isinstance(self.action_space, MultiDiscrete) else self.mask
        obs = {"action_mask": self.mask} if self.where == "obs" else self.mask
        return obs, {"action_mask": mask} if self.where == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps_left = self.np_random.integers(1, 3) if self.uneven else 2
        # Drawn now, as a search refuses a game whose moves draw numbers.
        self.orders = [self.np_random.permutation(self.count) for _ in range(self.steps_left + 1)]
        return self.show()

    def step(self, action):
        *others, choice = np.ravel(action)
        assert self.mask[choice] and all(others), "a forbidden action was sent"
        reward = float(choice == self.mask.nonzero()[0][-1])
        self.steps_left -= 1
        obs, info = self.show()
        return obs, reward, not self.steps_left, False, info


class Dice(Cue):
    """Draws from every generator but the one that it should use."""

    def step(self, action):
        noise = self.observation_space.sample().sum() + self.action_space.sample() + np.random.rand() + random.random()
        obs, reward, *ending = super().step(action)
        return obs, reward + noise, *ending


class Chatty(Cue):
    def step(self, action):
        print("from Python")
        os.write(1, b"from C\n")
        return super().step(action)


class Old(Cue):
    """Keeps one habit of the old gym API."""

    def __init__(self, habit):
        super().__init__("discrete")
        self.habit = habit
        if habit == "no_seed":
            self.reset = lambda: None
            self.reset.__qualname__ = "Old.reset"

    def reset(self, **given):
        obs, info = super().reset(**given)
        return obs if self.habit == "no_info" else (obs, info)

    def step(self, action):
        return super().step(action)[:4]


class Awkward(gym.Env):
    """Spaces that no script can take."""

    def __init__(self, part):
        unbounded = gym.spaces.OneOf([Discrete(2), gym.spaces.Sequence(Discrete(2))])
        self.observation_space = unbounded if part == "observations" else Discrete(2)
        self.action_space = gym.spaces.Text(2) if part == "actions" else Discrete(2)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}


STEPS = Counter()

for env_type in (Cue, Fork, Clock, Job, Tripwire, Recall, Locks, Dice, Chatty, Old, Awkward):
    gym.register(f"{env_type.__name__}-v0", env_type)
