"""Flags and preprocessing for the scripts that learn from frame stacks: Atari games and other image environments."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Annotated, Any, SupportsFloat, cast

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from solorl.args import Args, Count, Depth, Fraction, Limit, Range, Width
from solorl.envs.backend import BackendRequest, StepResult
from solorl.envs.frames import Frames, FrameSchema
from solorl.envs.make import EnvConfig
from solorl.envs.vector import Envs
from solorl.errors import UserError, WrongScript, import_extra, note
from solorl.schema import RAW, Schema
from solorl.script import advice

ENTRY_POINT = f"{__name__}:make_game"
TIME_LIMIT = 27_000  # 108,000 frames, or half an hour of play
FIRE = 1  # the action's index, in the games that have it
FIRE_STEPS = 2  # enough presses that sticky actions almost never drop them all
OWN_KWARGS = {
    "frameskip": "Preprocessing skips 4 frames, once, whichever id names the game.",
    "obs_type": "Frames are always greyscale.",
    "repeat_action_probability": "Use --sticky-actions.",
    "max_num_frames_per_episode": "Use --max-episode-steps.",
}


@dataclass(kw_only=True)
class PixelArgs(Args):
    """Extra flags for a script that learns from images. Its observations are stacks of uint8 frames."""

    env_adapter = "pixels"

    env_id: str = "BreakoutNoFrameskip-v4"
    """an Atari game, such as ALE/Pong-v5, Pong-v5 or PongNoFrameskip-v4, or module:Name-v0 for your own images"""
    total_timesteps: Count = 10_000_000
    """training budget in steps, summed over environments; one Atari step is 4 frames"""
    frame_size: Annotated[int, Range(36), Limit(1024)] = 84
    """height and width that images are resized to"""
    frame_stack: Depth = 4
    """number of recent frames stacked into one observation"""
    clip_reward: bool = True
    """clip training rewards to +-1; outside Atari, only with --no-norm-reward; logged returns are not clipped"""
    episodic_life: bool = True
    """Atari: treat a lost life as a termination in training; metrics and evaluation still cover full games"""
    sticky_actions: Fraction | None = None
    """Atari: probability that a frame repeats the previous action; by default 0.25 for ALE/Pong-v5, 0 for Pong-v5"""
    noop_max: Width = 30
    """Atari: start each game with a random number of no-op frames, from 1 to this many"""
    press_fire: bool = True
    """Atari: press FIRE at the start of each life"""


@dataclass(frozen=True, kw_only=True)
class PixelConfig(EnvConfig):
    """Adds the preprocessing flags, which apply to both training and evaluation."""

    adapter = "pixels"
    frame_size: int
    frame_stack: int
    sticky_actions: float | None
    noop_max: int
    press_fire: bool

    def settled_flags(self) -> dict[str, Any]:
        """Store the resolved stickiness, so that the model does not depend on which id named the game."""
        return {"sticky_actions": spec.kwargs["sticky_actions"]} if is_game(spec := self.spec()) else {}

    def __str__(self) -> str:
        sticky = self.sticky_actions
        return self.env_id if sticky is None else f"{self.env_id} with --sticky-actions {sticky:g}"

    def registered(self) -> EnvSpec:
        spec = super().registered()
        if self.given is not None:
            return spec
        if is_ale(spec):
            settings = {"noop_max": self.noop_max, "press_fire": self.press_fire, "frame_size": self.frame_size}
            return game_spec(spec, self.env_kwargs, self.sticky_actions, **settings)
        if self.sticky_actions:
            raise UserError(f"--sticky-actions is for Atari games, and {self.env_id} is not one.")
        return spec

    def adapt(self, env: Any, spec: EnvSpec, wrap: Callable[[Any], Any] | None) -> gym.Env:
        env = super().adapt(env, spec, wrap)
        return Frames(env, FrameSchema(env, self.frame_size, self.frame_stack, self.read_as, self.obs_form == RAW))

    def schema_for(self, env: gym.Env) -> Schema:
        return Schema(gym.spaces.Discrete(1), env.action_space)  # `Frames` reads the observations


class PixelEnvs(Envs):
    """Applies episodic life and reward clipping. They change the training data, but not the logged returns."""

    def __init__(self, request: BackendRequest, *rest: Any) -> None:
        super().__init__(request, *rest)
        args = cast(PixelArgs, request.args)
        self._clipping_is_news = is_other = not is_game(request.config.spec())
        self.clips_rewards = args.clip_reward and not (is_other and getattr(args, "norm_reward", False))
        self._episodic_life = args.episodic_life

    def _reward_and_done(self, outcome: StepResult) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        reward, terminated = self._clipped(outcome.reward) if self.clips_rewards else outcome.reward, outcome.terminated
        if self._episodic_life:
            terminated = terminated | np.array([info.get("life_lost", False) for info in outcome.info], bool)
        return reward, terminated, outcome.truncated

    def _clipped(self, reward: np.ndarray) -> np.ndarray:
        if self._clipping_is_news and (largest := reward[np.abs(reward).argmax()]) ** 2 > 1:
            self._clipping_is_news = False
            note(
                f"Warning: a reward of {largest:g} is clipped to {np.sign(largest):g}. "
                "Pass --no-clip-reward to turn clipping off."
            )
        return reward.clip(-1, 1)


def find(name: str, module: str, kwargs: dict[str, Any], adapter: str) -> EnvSpec | None:
    """Return ale-py's spec if `name` is an Atari game."""
    takes_games = adapter == "pixels"
    if module or (name in gym.registry and not is_ale(gym.registry[name])) or not (takes_games or find_spec("ale_py")):
        return None
    for needed in ("ale_py", "cv2"):
        import_extra(needed, "atari", "Atari")
    spec = gym.registry.get(name) or envpool_spelling(name)
    if spec and not takes_games:
        raise WrongScript(f"{name} is an Atari game. {advice('PixelArgs')}")
    return spec


def is_ale(spec: EnvSpec) -> bool:
    return str(spec.entry_point).startswith("ale_py.")


def is_game(spec: EnvSpec) -> bool:
    return spec.entry_point == ENTRY_POINT


def envpool_spelling(name: str) -> EnvSpec | None:
    """envpool's Pong-v5 is gymnasium's ALE/Pong-v5 without sticky actions."""
    spec = gym.registry.get(f"ALE/{name}")
    return spec and replace(spec, kwargs=spec.kwargs | {"repeat_action_probability": 0.0})


def game_spec(spec: EnvSpec, env_kwargs: dict[str, Any], sticky: float | None, **settings: Any) -> EnvSpec:
    """Build our spec for the game in ale-py's `spec`. It keeps that id's stickiness unless `sticky` is given."""
    if isinstance(spec.kwargs.get("frameskip"), tuple):
        raise UserError(f"{spec.id} skips a random number of frames. Use {spec.name}NoFrameskip-v{spec.version}.")
    for name in env_kwargs.keys() & OWN_KWARGS.keys():
        raise UserError(f"--env-kwargs cannot set {name} for this script. {OWN_KWARGS[name]}")
    kwargs = {name: value for name, value in spec.kwargs.items() if name not in OWN_KWARGS} | settings
    kwargs["sticky_actions"] = spec.kwargs.get("repeat_action_probability", 0.25) if sticky is None else sticky
    return replace(spec, entry_point=ENTRY_POINT, kwargs=kwargs, max_episode_steps=TIME_LIMIT)


def make_game(sticky_actions: float, noop_max: int, press_fire: bool, frame_size: int, **kwargs: Any) -> gym.Env:
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # else each emulator prints a banner
    emulator = ale_py.AtariEnv(frameskip=1, obs_type="grayscale", repeat_action_probability=sticky_actions, **kwargs)
    noop_max *= "NOOP" in emulator.get_action_meanings()  # two board games lack it
    env = gym.wrappers.AtariPreprocessing(emulator, noop_max, screen_size=frame_size, grayscale_newaxis=True)
    return Lives(env, FIRE_STEPS if press_fire and "FIRE" in emulator.get_action_meanings() else 0)


class Lives(gym.Wrapper):
    """Reports each lost life as info["life_lost"], and presses FIRE at the start of each life, as some games need.

    An episode is a full game. The presses, and any reward from them, count as part of the step that lost the life.
    """

    def __init__(self, env: gym.Env, fire_steps: int) -> None:
        super().__init__(env)
        self.fire_steps = fire_steps
        self.metadata = env.metadata | {"render_fps": 15}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        frame, info = self.env.reset(seed=seed, options=options)
        for _ in range(self.fire_steps):
            frame, *_, info = self.env.step(FIRE)
        self._lives = info["lives"]
        return frame, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict]:
        frame, reward, game_over, _, info = self.env.step(action)
        life_lost = 0 < info["lives"] < self._lives  # some games continue briefly at 0 lives
        for _ in range(self.fire_steps):
            if life_lost and not game_over:
                frame, more, game_over, _, info = self.env.step(FIRE)
                reward = float(reward) + float(more)
        self._lives = info["lives"]
        return frame, reward, game_over, False, info | {"life_lost": life_lost}


CONFIG, ENVS = PixelConfig, PixelEnvs
