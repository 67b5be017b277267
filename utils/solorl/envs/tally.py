"""Counting steps, and adding up episodes."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from solorl.envs.info_log import Totals
from solorl.envs.infos import Info
from solorl.system.errors import note

Charts = dict[str, float]
MOST_EPISODES, WINDOW = 2000, 100  # more episodes than that within so many vector steps are charted as means
GROUP = 100  # episodes in each mean; groups of one size weigh every episode alike


class Scores:
    """The raw returns of the episodes that each environment has finished since they were last taken."""

    def __init__(self, count: int, catch_up: Callable[[], None]) -> None:
        (self._sums, self._counts), self._catch_up = np.zeros((2, count)), catch_up

    def add(self, rows: np.ndarray, returns: np.ndarray) -> None:
        self._sums[rows] += returns
        self._counts[rows] += 1

    def take(self) -> Tensor | None:
        """Each environment's mean. None while any has yet to finish one, since short episodes come first."""
        self._catch_up()
        if not self._counts.all():
            return None
        means = torch.from_numpy(self._sums / self._counts)
        self._sums[:] = self._counts[:] = 0
        return means

    def state_dict(self) -> dict[str, Tensor]:
        return {"sums": torch.tensor(self._sums), "counts": torch.tensor(self._counts)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._sums[:], self._counts[:] = state["sums"].numpy(), state["counts"].numpy()


class Counter(Protocol):
    now: int


class Tally:
    """This process steps `share` of a run's `num_envs` environments, and `counter` counts the steps of them all.

    `on_episode` gets the step at which an episode ended, and its charts. `from_info` adds to those.
    """

    def __init__(
        self, counter: Counter, share: range, num_envs: int, on_episode: Callable[[int, Charts], None]
    ) -> None:
        self.counter, self.share, self.scores = counter, share, Scores(len(share), lambda: self.catch_up())
        self.from_info: list[Callable[[Info], Charts]] = []
        self.totals = Totals((), len(share))
        self.on_rewards: Callable[[np.ndarray], None] | None = None
        self.catch_up: Callable[[], None] = lambda: None
        """Environments that count steps now and add them later do so here."""
        self.longest = 0
        """The steps of the longest episode that has ended."""
        self.episodes_per_point = 1
        self._others, self._on_episode = num_envs - len(share), on_episode
        self._returns, self._lengths = np.zeros((2, len(share)))
        self._vector_steps = self._episodes_in_window = 0
        self._waiting, self._waiting_charts = np.zeros((3, 0)), list[Charts]()

    def number_of_step(self, start: int, place: int) -> int:
        """On the charts' axis, for the environment at `place` among those that were stepped at `start`."""
        return start + self.share.start + place + 1

    def restart(self) -> None:
        self.catch_up()
        self._returns[:] = self._lengths[:] = 0
        self.totals.restart()

    def count(self, steps: int) -> int:
        """One vector step. Returns its `start`."""
        start, self.counter.now = self.counter.now, self.counter.now + steps + self._others
        return start

    def add(
        self,
        start: int,
        rows: np.ndarray | None,
        reward: np.ndarray,
        ended: np.ndarray,
        infos: Sequence[Info],
        is_spare: np.ndarray | None = None,
    ) -> None:
        """`ended` lists places among the `rows` that were stepped."""
        if self.on_rewards:
            self.on_rewards(reward)
        if rows is None:
            self._returns += reward
            self._lengths += 1
        else:
            self._returns[rows] += reward
            self._lengths[rows] += 1
        self.totals.add(infos, rows)
        self._vector_steps += 1
        if self._vector_steps == WINDOW:
            self._vector_steps = self._episodes_in_window = 0
        if not len(ended):
            return
        places = ended if is_spare is None else ended[~is_spare[ended]]
        counted, restarted = (places, ended) if rows is None else (rows[places], rows[ended])
        returns, lengths = self._returns[counted], self._lengths[counted]
        self._returns[restarted] = self._lengths[restarted] = 0
        self.scores.add(counted, returns)
        self.longest = int(lengths.max(initial=self.longest))
        pairs = zip(places.tolist(), counted.tolist(), strict=True) if self.from_info else ()
        more = [self._charts_of(infos[place] | self.totals.of(row)) for place, row in pairs]
        self.totals.restart(restarted)
        self._chart(np.array([places + self.number_of_step(start, 0), returns, lengths]), more)

    def _charts_of(self, info: Info) -> Charts:
        return {tag: value for charts_of in self.from_info for tag, value in charts_of(info).items()}

    def _chart(self, episodes: np.ndarray, more: list[Charts]) -> None:
        """`episodes` is [step or return or length, episode]."""
        self._episodes_in_window += episodes.shape[1]
        if self._episodes_in_window > MOST_EPISODES and self.episodes_per_point == 1:
            self.episodes_per_point = GROUP
            note(
                f"Note: over {MOST_EPISODES:,} episodes ended within {WINDOW} steps of the environments, so from step "
                f"{episodes[0, 0]:,.0f} each point of their charts is the mean of {GROUP} episodes."
            )
        if (size := self.episodes_per_point) > 1:
            episodes, more = np.concatenate([self._waiting, episodes], 1), self._waiting_charts + more
            whole = episodes.shape[1] // size * size
            self._waiting, self._waiting_charts = episodes[:, whole:], more[whole:]
            groups = episodes[:, :whole].reshape(3, -1, size)
            episodes = np.concatenate([groups[:1, :, -1], groups[1:].mean(2)])
            more = [_means(more[i : i + size]) | {"charts/episodes_per_point": size} for i in range(0, whole, size)]
        for i, (step, total, length) in enumerate(episodes.T.tolist()):
            charts = {"charts/episodic_return": total, "charts/episodic_length": length}
            self._on_episode(int(step), charts | more[i] if more else charts)


def _means(group: list[Charts]) -> Charts:
    return {
        tag: fmean(one[tag] for one in group if tag in one) for tag in sorted({tag for one in group for tag in one})
    }
