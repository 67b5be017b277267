"""Counts steps, and accumulates the statistics of finished episodes until the run collects them."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from solorl.budget import Clock
from solorl.envs.backend import BackendRequest
from solorl.envs.check import RewardSize
from solorl.envs.infos import Info, InfoLog, Totals
from solorl.errors import note

MOST_EPISODES, WINDOW = 2000, 100  # once more episodes than this end within WINDOW vector steps, log group means
GROUP = 100  # episodes per logged mean; a fixed size gives every episode the same weight


class Episode(NamedTuple):
    """A finished episode, or the mean of a group of them."""

    step: int
    time: float
    metrics: dict[str, float]


class EpisodeStatistics:
    """Tracks episode returns and lengths for the sub-environments that this process steps, whose indices are `share`.

    `clock` counts the steps of all processes. `rows` index this process's sub-environments from 0.
    """

    def __init__(self, request: BackendRequest, share: range, clock: Clock, rewards: RewardSize | None = None) -> None:
        self.share, self.clock, self.scores = share, clock, Scores(len(share), self.flush)
        self.recent_returns: deque[float] = deque(maxlen=20)
        self.longest_episode, self.episodes_per_point = 0, 1
        self._config, self._rewards = request.config, rewards
        self._envs_on_other_ranks = request.args.num_envs - len(share)
        self._returns, self._lengths = np.zeros((2, len(share)))
        self._reads_infos = bool(keys := request.args.log_info)
        self._info_log, self._totals = InfoLog(keys), Totals(keys, len(share))
        self._finished: list[Episode] = []
        self._vector_steps = self._episodes_in_window = 0
        self._ungrouped, self._ungrouped_metrics = np.zeros((3, 0)), list[dict[str, float]]()

    def resume(self, checkpoint: dict[str, Any]) -> None:
        self.longest_episode = checkpoint.get("longest_episode", 0)
        self.episodes_per_point = checkpoint.get("episodes_per_point", 1)

    def advance_clock(self, steps: int) -> int:
        """Add one vector step to the clock, and return the count before it."""
        step_before, self.clock.sent = self.clock.now, 0
        self.clock.now += steps + self._envs_on_other_ranks
        return step_before

    def mark_sent(self) -> None:
        self.clock.sent = len(self.share) + self._envs_on_other_ranks

    def step_number(self, step_before: int, batch_index: int) -> int:
        """The global step number of one transition, given its index among the sub-environments that were stepped."""
        return step_before + self.share.start + batch_index + 1

    def add(
        self, step_before: int, rows: np.ndarray | None, reward: np.ndarray, ended: np.ndarray, infos: Sequence[Info]
    ) -> None:
        """Record one vector step of all sub-environments, or only of `rows`. `ended` indexes that batch."""
        if self._rewards:
            self._rewards.add(reward)
        if rows is None:
            self._returns += reward
            self._lengths += 1
        else:
            self._returns[rows] += reward
            self._lengths[rows] += 1
        self._totals.add(infos, rows)
        self._vector_steps += 1
        if self._vector_steps == WINDOW:
            self._vector_steps = self._episodes_in_window = 0
        if not len(ended):
            return
        ended_rows = ended if rows is None else rows[ended]
        returns, lengths = self._returns[ended_rows], self._lengths[ended_rows]
        self._returns[ended_rows] = self._lengths[ended_rows] = 0
        self.scores.add(ended_rows, returns)
        self.longest_episode = int(lengths.max(initial=self.longest_episode))
        pairs = zip(ended.tolist(), ended_rows.tolist(), strict=True) if self._reads_infos else ()
        info_metrics = [self._metrics_of(infos[batch_index] | self._totals.of(row)) for batch_index, row in pairs]
        self._totals.restart(ended_rows)
        self._finish(np.array([ended + self.step_number(step_before, 0), returns, lengths]), info_metrics)

    def _metrics_of(self, last_info: Info) -> dict[str, float]:
        return {f"info/{key}": x for key, x in self._info_log.values(self._config.last_infos(last_info)).items()}

    def _finish(self, episodes: np.ndarray, info_metrics: list[dict[str, float]]) -> None:
        """Record finished episodes. `episodes` is [3, episode]: final step, return and length."""
        self._episodes_in_window += episodes.shape[1]
        if self._episodes_in_window > MOST_EPISODES and self.episodes_per_point == 1:
            self.episodes_per_point = GROUP
            note(
                f"Note: over {MOST_EPISODES:,} episodes ended within {WINDOW} steps of the environments, so from step "
                f"{episodes[0, 0]:,.0f} each logged point is the mean of {GROUP} episodes."
            )
        if self.episodes_per_point > 1:
            episodes, info_metrics = self._grouped(episodes, info_metrics, self.episodes_per_point)
        now = time.time()
        for i, (step, total, length) in enumerate(episodes.T.tolist()):
            metrics = {"charts/episodic_return": total, "charts/episodic_length": length}
            self._finished.append(Episode(int(step), now, metrics | info_metrics[i] if info_metrics else metrics))
            self.recent_returns.append(total)

    def _grouped(
        self, episodes: np.ndarray, info_metrics: list[dict[str, float]], size: int
    ) -> tuple[np.ndarray, list[dict]]:
        """The means of all full groups. The rest wait for the next call."""
        episodes, info_metrics = np.concatenate([self._ungrouped, episodes], 1), self._ungrouped_metrics + info_metrics
        full = episodes.shape[1] // size * size
        self._ungrouped, self._ungrouped_metrics = episodes[:, full:], info_metrics[full:]
        groups = episodes[:, :full].reshape(3, -1, size)
        means = [
            mean_metrics(info_metrics[i : i + size]) | {"charts/episodes_per_point": size} for i in range(0, full, size)
        ]
        return np.concatenate([groups[:1, :, -1], groups[1:].mean(2)]), means

    def take_episodes(self) -> list[Episode]:
        """The episodes that have finished since the last call."""
        finished, self._finished = self._finished, []
        return finished

    def flush(self) -> None:
        """Record any deferred steps. Only JAX defers them, to avoid waiting for the device."""

    def restart(self) -> None:
        """Discard the episodes in progress."""
        self.flush()
        self._returns[:] = self._lengths[:] = 0
        self._totals.restart()


class Scores:
    """The raw returns of the episodes that each sub-environment has finished since the last `take`."""

    def __init__(self, count: int, flush: Callable[[], None]) -> None:
        (self._sums, self._counts), self._flush = np.zeros((2, count)), flush

    def add(self, rows: np.ndarray, returns: np.ndarray) -> None:
        self._sums[rows] += returns
        self._counts[rows] += 1

    def take(self) -> Tensor | None:
        """Each sub-environment's mean return. None until all have finished an episode, as short ones would bias it."""
        self._flush()
        if not self._counts.all():
            return None
        means = torch.from_numpy(self._sums / self._counts)
        self._sums[:] = self._counts[:] = 0
        return means

    def state_dict(self) -> dict[str, Tensor]:
        return {"sums": torch.tensor(self._sums), "counts": torch.tensor(self._counts)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._sums[:], self._counts[:] = state["sums"].numpy(), state["counts"].numpy()


def mean_metrics(rows: Sequence[dict[str, float]]) -> dict[str, float]:
    """Each tag's mean over the rows that have it."""
    tags = dict.fromkeys(tag for row in rows for tag in row)
    return {tag: fmean(row[tag] for row in rows if tag in row) for tag in tags}
