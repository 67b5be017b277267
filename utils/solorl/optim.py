"""One gradient step as one call."""

from typing import Any

import torch
from torch import Tensor, nn


class Adam:
    """Backward pass, gradient clipping and torch's fused Adam kernel, for the parameters of `modules`.

    On small networks the Python around `torch.optim.Adam` and `clip_grad_norm_` costs more than their arithmetic.
    Here the gradients share one buffer, so clipping is one operation, and no other module gets a gradient.
    """

    def __init__(self, *modules: nn.Module, lr: float, eps: float = 1e-8, max_grad_norm: float = 0.0) -> None:
        self.lr = lr
        self._eps = eps
        self._max_grad_norm = max_grad_norm
        self._parameters: list[Tensor] = [p for p in nn.ModuleList(modules).parameters() if p.requires_grad]
        self._gradient, self._gradients = self._flat_buffer()
        self._mean, self._means = self._flat_buffer()
        self._square, self._squares = self._flat_buffer()
        self._count = self._gradient.new_zeros(())
        self._one = self._gradient.new_ones(())  # a Python number would be converted on every use

    def _flat_buffer(self) -> tuple[Tensor, list[Tensor]]:
        """Zeros for all parameters, and views of them. The fused kernel needs each view laid out like its parameter."""
        sizes = [p.numel() for p in self._parameters]
        flat = self._parameters[0].new_zeros(sum(sizes))
        pairs = zip(flat.split(sizes), self._parameters, strict=True)
        return flat, [part.as_strided(p.shape, p.stride()) for part, p in pairs]

    def minimize(self, loss: Tensor) -> None:
        """Take one step down the gradient of `loss`, first shortened to `max_grad_norm` unless that is 0."""
        gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        with torch.no_grad():
            torch._foreach_copy_(self._gradients, gradients)
            if self._max_grad_norm:
                excess = torch.linalg.vector_norm(self._gradient) / self._max_grad_norm
                self._gradient /= torch.maximum(excess, self._one)
            self._count += self._one
            torch._fused_adam_(
                self._parameters,
                self._gradients,
                self._means,
                self._squares,
                [],
                [self._count] * len(self._parameters),
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=self.lr,
                weight_decay=0.0,
                eps=self._eps,
                maximize=False,
            )

    def state_dict(self) -> dict[str, Any]:
        return {"mean": self._mean, "square": self._square, "count": self._count, "lr": self.lr}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._mean.copy_(state["mean"])
        self._square.copy_(state["square"])
        self._count.copy_(state["count"])
        self.lr = state["lr"]
