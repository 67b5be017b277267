"""Lives and clipping, which change what is learned from and not what is charted."""

from collections.abc import Callable

import numpy as np
import torch

from solorl.envs.adapters.pixels.atari import is_game
from solorl.envs.adapters.pixels.source import PixelArgs
from solorl.envs.contract import Backend, Outcome
from solorl.envs.source import Example
from solorl.envs.tally import Tally
from solorl.envs.vector import Envs
from solorl.system.errors import note


class Adapted(Envs):
    def __init__(
        self,
        backend: Backend,
        example: Example,
        args: PixelArgs,
        device: torch.device,
        tally: Tally,
        before_step: Callable[[], None],
    ) -> None:
        super().__init__(backend, example, args, device, tally, before_step)
        self._clipping_is_news = is_other = not (example.env.spec and is_game(example.env.spec))
        self._clip_reward = args.clip_reward and not (is_other and getattr(args, "norm_reward", False))
        self._episodic_life = args.episodic_life

    def _lesson(self, outcome: Outcome) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        reward, terminated = self._clipped(outcome.reward) if self._clip_reward else outcome.reward, outcome.terminated
        if self._episodic_life:
            terminated = terminated | np.array([info.get("life_lost", False) for info in outcome.info], bool)
        return reward, terminated, outcome.truncated

    def _clipped(self, reward: np.ndarray) -> np.ndarray:
        if self._clipping_is_news and (largest := reward[np.abs(reward).argmax()]) ** 2 > 1:
            self._clipping_is_news = False
            note(f"Warning: a reward of {largest:g} is clipped to {np.sign(largest):g}. --no-clip-reward keeps it.")
        return reward.clip(-1, 1)
