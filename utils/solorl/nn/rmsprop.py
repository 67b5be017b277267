"""The optimiser of the DQN paper."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from solorl.nn.optim import Optimizer


class RMSProp(Optimizer):
    """The centred form of Graves, 2013, without momentum: each step is lr g / sqrt(running variance of g + eps).

    torch's own adds `eps` outside the root, so published values do not carry over to it.
    """

    def __init__(self, *modules: nn.Module, lr: float, decay: float, eps: float) -> None:
        super().__init__(modules, lr=lr, decay=decay, eps=eps)

    def _move(self, gradients: Sequence[Tensor]) -> None:
        lr, decay, eps = self._settings["lr"], self._settings["decay"], self._settings["eps"]
        for weights, gradient, mean, square in zip(self.weights, gradients, self._means, self._squares, strict=True):
            mean.lerp_(gradient, 1 - decay)
            square.lerp_(gradient.square(), 1 - decay)
            variance = torch.addcmul(square, mean, mean, value=-1).relu_()  # rounding can take it below zero
            weights.addcmul_(variance.add_(eps).rsqrt_().mul_(lr), gradient, value=-1)
