"""For a script under `CostArgs`: each step's cost, and the mean cost of an episode."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from solorl.args import CostArgs
from solorl.envs.infos import numbers_in
from solorl.envs.vector import Step
from solorl.errors import NonFiniteError, UserError
from solorl.records import Transition


def costs_of(step: Step, args: CostArgs) -> Tensor:
    """Each environment's cost. A missing one is an error, since a misspelt key would otherwise meet any limit."""
    costs, is_given = numbers_in(step.info, args.cost_key)
    if not is_given.all() and args.cost_limit < math.inf:
        known = ", ".join(map(str, step.info[int(is_given.argmin())])) or "nothing"
        raise UserError(
            f"A step's info has no {args.cost_key!r}. It has: {known}. Give the cost in every step's info, "
            "0 where there is none, and name that entry with --cost-key."
        )
    if not np.isfinite(costs).all():
        raise NonFiniteError(f"A step's info has {costs[~np.isfinite(costs)][0]} as its {args.cost_key!r}.")
    return torch.tensor(costs, dtype=torch.float32, device=step.reward.device)


class EpisodicCost(nn.Module):
    """A moving average of the undiscounted cost of an episode, over about one episode for each environment.

    While none ends, it rises to the cost of those under way, so that a policy which survives for ever is limited too.
    """

    def __init__(self) -> None:
        super().__init__()
        self.mean, self.episodes = nn.Buffer(torch.zeros(())), nn.Buffer(torch.zeros((), dtype=torch.int64))
        self._so_far: Tensor | float = 0.0  # not saved, as a resumed run starts new episodes

    def forward(self, rollout: Transition, cost: Tensor) -> Tensor:
        """Add a rollout's [time, env] costs."""
        ended = rollout.terminated | rollout.truncated
        is_open = ended.flip(0).cumsum(0).flip(0) == 0  # the steps after each environment's last episode end
        finished_total = (self._so_far * ~is_open[0]).sum() + (cost * ~is_open).sum()
        self._so_far = so_far = self._so_far * is_open[0] + (cost * is_open).sum(0)

        count, num_envs = ended.sum(), cost.shape[1]
        window = self.episodes.add_(count).clamp(max=num_envs).maximum(count).clamp(min=1)
        self.mean.add_((finished_total - count * self.mean) / window)
        is_stale = (self.episodes == 0) | (count == 0) & (so_far.mean() > self.mean.clamp(min=0))
        return so_far.mean().where(is_stale, self.mean)
