"""Warning of rewards that are too large or too small for a script that takes them as they are."""

import numpy as np

from solorl.system.errors import note

LARGE_REWARD, SMALL_REWARD = 1e3, 1e-3
ENOUGH = 200  # rewards other than 0, before they all count as small


class RewardSize:
    def __init__(self, is_clipped: bool) -> None:
        self._limit, self._largest, self._seen, self._has_warned = np.inf if is_clipped else LARGE_REWARD, 0.0, 0, False

    def add(self, rewards: np.ndarray) -> None:
        self._largest = max(self._largest, np.abs(rewards).max())
        self._seen += int(np.count_nonzero(rewards))
        is_extreme = self._largest > self._limit or (self._largest < SMALL_REWARD and self._seen >= ENOUGH)
        if is_extreme and not self._has_warned:
            self._has_warned = True
            note(
                f"Warning: the largest reward so far has size {self._largest:g}. This script does not normalise "
                "rewards, and learns well only when they are near 1. Rescale them, or turn on any --norm-reward."
            )
