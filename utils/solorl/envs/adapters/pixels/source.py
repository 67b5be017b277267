"""The flags of a script that learns from stacks of frames, and the environment that they give."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from solorl.envs import lookup
from solorl.envs.adapters.pixels import atari
from solorl.envs.adapters.pixels.frames import Frames
from solorl.envs.source import EnvSource
from solorl.flags.args import FORMAT_1, Args
from solorl.flags.ranges import Count, Fraction, Range
from solorl.system.errors import UserError


@dataclass(kw_only=True)
class PixelArgs(Args):
    """The further flags of a script that learns from images. Its observations are stacks of uint8 frames."""

    env_adapter = "pixels"

    env_id: str = "BreakoutNoFrameskip-v4"
    """an Atari game, as ALE/Pong-v5, Pong-v5 or PongNoFrameskip-v4, or module:Name-v0 for images of your own"""
    total_timesteps: Count = 10_000_000
    """the budget, in steps summed over environments; an Atari step is 4 frames"""
    frame_size: Annotated[int, Range(36)] = 84
    """the height and width that images are resized to"""
    frame_stack: Count = 4
    """the latest frames that make up an observation"""
    clip_reward: bool = True
    """Atari, or any task with --no-norm-reward: learn from rewards clipped to +-1; logged scores stay raw"""
    episodic_life: bool = True
    """Atari: learn as if a lost life were a termination; charts and evaluation show whole games"""
    sticky_actions: Fraction | None = None
    """Atari: the chance that a frame repeats the action before; unless given, 0.25 for ALE/Pong-v5 and 0 for Pong-v5"""
    noop_max: Count = 30
    """Atari: a game starts with from 1 to this many frames of doing nothing"""
    press_fire: bool = True
    """Atari: press FIRE at the start of each life"""


@dataclass(frozen=True, kw_only=True)
class Source(EnvSource):
    """With the flags that decide what a policy sees, in training and evaluation alike."""

    adapter = "pixels"
    frame_size: int
    frame_stack: int
    sticky_actions: float | None
    noop_max: int
    press_fire: bool

    def settled_flags(self) -> dict[str, Any]:
        """So that the model does not depend on how the id was spelt."""
        return {"sticky_actions": spec.kwargs["sticky_actions"]} if atari.is_game(spec := self.spec()) else {}

    def __str__(self) -> str:
        sticky = self.sticky_actions
        return self.env_id if sticky is None else f"{self.env_id} with --sticky-actions {sticky:g}"

    def registered(self) -> EnvSpec:
        if self.given is not None:
            return super().registered()
        if atari.is_ale(spec := lookup.find(self.env_id, takes_games=True, kwargs=self.env_kwargs)):
            settings = {"noop_max": self.noop_max, "press_fire": self.press_fire, "frame_size": self.frame_size}
            return atari.game_spec(spec, self.env_kwargs, self.sticky_actions, **settings)
        if self.sticky_actions:
            raise UserError(f"--sticky-actions is for Atari games, and {self.env_id} is not one.")
        return spec

    def adapt(self, env: Any, spec: EnvSpec, wrap: Callable[[Any], Any] | None) -> gym.Env:
        settings = (self.frame_size, self.frame_stack, self.read_as, self.obs_form == FORMAT_1)
        return Frames(super().adapt(env, spec, wrap), *settings)

    def read(self, env: gym.Env) -> gym.Env:
        return env  # `Frames` does
