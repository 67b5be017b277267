"""Networks whose parameters' first axis is the members of a population: their weights as rows, and their Adam."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from solorl.nn.optim import Optimizer


def member_weights(network: nn.Module) -> Tensor:
    """A copy of the weights of a stacked network, as [member, weight]."""
    return torch.cat([weights.detach().flatten(1) for weights in network.parameters()], 1)


@torch.no_grad()
def set_member_weights(network: nn.Module, rows: Tensor) -> None:
    """The inverse of `member_weights`."""
    parameters = list(network.parameters())
    for weights, part in zip(parameters, rows.split([p[0].numel() for p in parameters], 1), strict=True):
        weights.copy_(part.reshape(weights.shape))


class StackedAdam(Optimizer):
    """Adam for the stacked networks of a population.

    Each member's gradient is clipped on its own, and has its own entry of `rates`, which may change in place.
    A member whose rate is 0 sits the step out, and its moments stay as they are.
    """

    def __init__(self, *modules: nn.Module, rates: Tensor, eps: float = 1e-8) -> None:
        super().__init__(modules, lr=0.0, eps=eps)
        self._rates = rates
        self._steps = self._count.new_zeros(len(rates), 1)
        self._sizes = [p[0].numel() for p in self.weights]
        self._means, self._squares = ([self._count.new_zeros(len(rates), sum(self._sizes))] for _ in range(2))

    @property
    def moments(self) -> list[Tensor]:
        """The members' state, with a row for each."""
        return [*self._means, *self._squares, self._steps]

    def _clipped(self, gradients: Sequence[Tensor], limit: float) -> tuple[Sequence[Tensor], Tensor | None]:
        if not limit:
            return gradients, None
        rows = _rows(gradients)
        norms = rows.norm(dim=1)
        return self._parts(rows / (norms[:, None] / limit).clamp(min=1.0)), norms

    def _move(self, gradients: Sequence[Tensor]) -> None:
        gradient, (mean, square, steps), rates = _rows(gradients), self.moments, self._rates[:, None]
        mean.lerp_(gradient, (1 - 0.9) * rates.sign())
        square.lerp_(gradient.square(), (1 - 0.999) * rates.sign())
        count = steps.add_(rates.sign()).clamp(min=1)
        scale = (square / (1 - 0.999**count)).sqrt() + self._settings["eps"]
        for weights, step in zip(self.weights, self._parts(rates / (1 - 0.9**count) * mean / scale), strict=True):
            weights.sub_(step)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"steps": self._steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._steps.copy_(state.get("steps", state["count"]))  # in format 1, no member could rest

    def _parts(self, rows: Tensor) -> list[Tensor]:
        return [part.reshape(p.shape) for p, part in zip(self.weights, rows.split(self._sizes, 1), strict=True)]


def _rows(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.flatten(1) for part in parts], 1)
