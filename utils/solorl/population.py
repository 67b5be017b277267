"""For population methods: playing one episode per member, and recording each member's ancestry."""

import csv
import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solorl.device import to_array, to_tensor
from solorl.envs.make import CUT_OFF
from solorl.envs.vector import Envs
from solorl.errors import UserError
from solorl.records import Transition, map_fields, put_rows


@dataclass
class Episodes:
    """What `play_episodes` returns."""

    returns: Tensor
    """Each member's raw return, as [member]."""
    lengths: Tensor
    transitions: Transition
    """The steps of all episodes along one axis, in no particular order."""

    def charts(self) -> dict[str, Tensor]:
        """The best, median and worst return, for `run.log`."""
        best, median, worst = self.returns.quantile(self.returns.new_tensor([1, 0.5, 0]))
        return {"population/best_return": best, "population/median_return": median, "population/worst_return": worst}


def play_episodes(
    envs: Envs, members: int, act: Callable[..., Tensor], to_bounds: Callable[[Tensor], Tensor]
) -> Episodes:
    """Play one full episode for each member of a population.

    `act` maps [member, observation] to [member, action], and gets any other field, such as `mask`, as a keyword. The
    rows of members that are not playing are ignored. `to_bounds` converts the actions for the environment.

    When an episode ends, its environment goes to the next waiting member, or is not stepped again. Every environment
    must be at the start of an episode, and is left at one, so call `envs.reset()` once, before the first generation.
    """
    if hasattr(envs, "play_episodes"):
        return envs.play_episodes(members, act, to_bounds)
    rows = np.arange(min(members, envs.num_envs))
    playing, waiting = rows.copy(), list(range(len(rows), members))
    seen = map_fields(lambda field: np.repeat(field[:1], members, 0), envs.latest)
    given, lengths, records = partial(to_tensor, device=envs.device), np.zeros(members, int), []
    with torch.inference_mode():
        while len(rows):
            put_rows(seen, playing, before := map_fields(itemgetter(rows), envs.latest))
            fields = map_fields(given, seen)
            action = act(fields.pop("obs"), **fields).index_select(0, given(playing))
            outcome = envs.step_rows(to_array(to_bounds(action)), rows)
            put_rows(envs.latest, rows, outcome.fields)
            record = {"player": playing, "action": to_array(action), "before": before, "final": outcome.final_fields}
            records.append(
                record | {"reward": outcome.reward, "terminated": outcome.terminated, "truncated": outcome.truncated}
            )
            lengths[playing] += 1
            if (ended := outcome.terminated | outcome.truncated).any():
                playing = playing.copy()
                for i in ended.nonzero()[0][: len(waiting)]:
                    playing[i], ended[i] = waiting.pop(0), False
                rows, playing = rows[~ended], playing[~ended]
            if (
                not envs.has_time_limit
                and len(records) >= CUT_OFF
                and lengths.max() >= CUT_OFF
                and lengths.sum() >= envs.stats.clock.total
            ):
                raise UserError(f"An episode has not ended in {lengths.max():,} steps. Pass --max-episode-steps.")

    all_steps = map_fields(lambda *steps: np.concatenate(steps), *records)
    returns = np.bincount(all_steps.pop("player"), all_steps["reward"], members).astype("f")
    steps = map_fields(given, all_steps | {"reward": all_steps["reward"].astype("f")})
    steps |= steps.pop("before") | {f"next_{name}": field for name, field in steps.pop("final").items()}
    return Episodes(given(returns), given(lengths), Transition(**steps))


class Lineage:
    """A population's history: each round's returns and hyperparameters, and which member copied which.

    Pass it to `run.keep`, and the run writes it to lineage.csv and schedule.csv in its folder.
    """

    def __init__(self) -> None:
        self._rounds: list[list[dict[str, Any]]] = []

    def __len__(self) -> int:
        return len(self._rounds)

    @property
    def best(self) -> int:
        """The member with the highest return in the latest round."""
        return max(self._rounds[-1], key=lambda row: row["return"])["member"] if self._rounds else 0

    def record(self, step: int, returns: Tensor, values: Mapping[str, Tensor], source: Tensor) -> dict[str, float]:
        """Record a round, and return metrics to log.

        `values` are the hyperparameters used in the round. After it, member i copied the state of member `source[i]`.
        """
        columns = {
            name: column.tolist() for name, column in {"return": returns, **values, "goes_on_from": source}.items()
        }
        shared = {"round": len(self) + 1, "step": step}
        self._rounds.append(
            [
                shared | {"member": i} | {name: column[i] for name, column in columns.items()}
                for i in range(len(returns))
            ]
        )
        scores = columns["return"]
        metrics = {"best": max(scores), "median": median(scores), "worst": min(scores)}
        metrics = {f"population/{name}_return": value for name, value in metrics.items()}
        for name in values:
            column = columns[name]
            course = {
                "best": column[self.best],
                "lowest": min(column),
                "median": median(column),
                "highest": max(column),
            }
            metrics |= {f"hyperparameters/{name}/{which}": value for which, value in course.items()}
        return metrics

    def files(self) -> dict[str, bytes]:
        """lineage.csv, with every member's rows, and schedule.csv, with those that led to the best member's weights."""
        if not self._rounds:
            return {}
        schedule, member = [], self.best
        for rows in reversed(self._rounds):
            member = rows[member]["goes_on_from"]
            schedule.append({name: value for name, value in rows[member].items() if name != "goes_on_from"})
        everyone = [row for rows in self._rounds for row in rows]
        return {"lineage.csv": _to_csv(everyone), "schedule.csv": _to_csv(schedule[::-1])}

    def state_dict(self) -> dict[str, Any]:
        return {"rounds": self._rounds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rounds = state["rounds"]


def _to_csv(rows: list[dict[str, Any]]) -> bytes:
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]))
    writer.writeheader()
    writer.writerows({name: f"{v:.6g}" if isinstance(v, float) else v for name, v in row.items()} for row in rows)
    return text.getvalue().encode()
