"""SOAP, an optimiser whose steps cost more than Adam's but make more progress."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from solorl.nn.optim import Optimizer

STEPS_BETWEEN_SAMPLES, STEPS_BETWEEN_BASES = 4, 40
DECAY = 0.95  # of the covariances, at each sample
LONGEST_SIDE = 512  # longer axes are not rotated, as the cost of a basis is cubic in its size


class SOAP(Optimizer):
    """SOAP (Vyas et al., 2024, arXiv:2409.11321) for the parameters of `modules`. A drop-in replacement for `Adam`.

    It runs Adam in a rotated basis: the eigenvectors of the row and column covariances of each weight matrix's
    gradient. The bases start as the identity, and are updated from a sample of the gradients. Axes longer than 512 are
    not rotated, and convolutions and vectors get plain Adam steps.
    """

    def __init__(
        self, *modules: nn.Module, lr: float, betas: tuple[float, float] = (0.9, 0.99), eps: float = 1e-8
    ) -> None:
        super().__init__(modules, lr=lr, betas=betas, eps=eps)
        self._steps = 0  # `_count` may be on a GPU
        self._unseen: list[Tensor] = []  # the last step's gradients, until `after_step` consumes them
        # One basis per parameter and rotated axis. A stacked layer's has a leading member axis.
        self._bases = [{axis: _identity(p, axis) for axis in _turned_axes(p)} for p in self.weights]
        self._covariances = [{axis: torch.zeros_like(q) for axis, q in own.items()} for own in self._bases]

    def _move(self, gradients: Sequence[Tensor]) -> None:
        lr, (beta1, beta2), eps = self._settings["lr"], self._settings["betas"], self._settings["eps"]
        root_of_bias = self._bias(beta2).sqrt()
        step_size = lr * root_of_bias / self._bias(beta1)
        self._unseen[:] = gradients
        for i, gradient in enumerate(gradients):
            for axis, basis in self._bases[i].items():
                gradient = _along(axis, basis.mT, gradient)
            mean = self._means[i].lerp_(gradient, 1 - beta1)
            square = self._squares[i].lerp_(gradient.square(), 1 - beta2)
            step = mean / (square.sqrt() + eps * root_of_bias)
            for axis, basis in self._bases[i].items():
                step = _along(axis, basis, step)
            self.weights[i].sub_(step_size * step)

    def after_step(self) -> None:
        gradients, self._unseen[:] = [*self._unseen], ()
        self._steps += bool(gradients)
        for i, gradient in enumerate(() if self._steps % STEPS_BETWEEN_SAMPLES else gradients):
            for axis, covariance in self._covariances[i].items():
                rows = gradient.transpose(axis, -2)
                covariance.lerp_(rows @ rows.mT, 1 - DECAY)
                if not self._steps % STEPS_BETWEEN_BASES:
                    self._turn(i, axis)

    def _turn(self, i: int, axis: int) -> None:
        """Update a basis by one power iteration, largest eigenvalues first, and rotate the moments into it."""
        old = self._bases[i][axis]
        stretched = self._covariances[i][axis] @ old
        order = (old * stretched).sum(-2, keepdim=True).argsort(descending=True, stable=True)
        new = torch.linalg.qr(stretched.gather(-1, order.expand_as(old))).Q
        self._means[i].copy_(_along(axis, change := new.mT @ old, self._means[i]))
        self._squares[i].copy_(_along(axis, change.square(), self._squares[i]))
        old.copy_(new)

    def _matrices(self) -> list[Tensor]:
        return [matrix for own in (*self._bases, *self._covariances) for matrix in own.values()]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"matrices": self._matrices()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._steps = int(state["count"])
        for matrix, saved in zip(self._matrices(), state["matrices"], strict=True):
            matrix.copy_(saved)


def _turned_axes(weights: Tensor) -> list[int]:
    is_matrix = weights.ndim in (2, 3) and min(weights.shape[-2:]) > 1
    return [axis for axis in (-2, -1) if is_matrix and weights.shape[axis] <= LONGEST_SIDE]


def _identity(weights: Tensor, axis: int) -> Tensor:
    return torch.diag_embed(weights.detach().new_ones(*weights.shape[:-2], weights.shape[axis]))


def _along(axis: int, matrix: Tensor, x: Tensor) -> Tensor:
    return matrix @ x if axis == -2 else x @ matrix.mT
