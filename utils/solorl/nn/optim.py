"""Optimisers, and `minimize`, which takes one gradient step."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from solorl.errors import UserError

Average = Callable[[Sequence[Tensor]], Sequence[Tensor]]
HAS_KERNEL = hasattr(torch, "_fused_adam_") and hasattr(torch, "_foreach_copy_")  # private, so torch may drop them


def minimize(
    loss: Tensor, optimizer: torch.optim.Optimizer, max_grad_norm: float = 0.0, average: Average | None = None
) -> Tensor | None:
    """Take one optimiser step on `loss`. Only the optimiser's own parameters get a gradient, which stays in `.grad`.

    Unless `max_grad_norm` is 0, the gradient is clipped to that norm, and its norm before clipping is returned. Under
    torchrun, pass `average=run.average` to average the gradient over the processes.
    """
    if isinstance(optimizer, Optimizer):
        gradients = torch.autograd.grad(loss, optimizer.weights, materialize_grads=True)
        return optimizer.descend(average(gradients) if average else gradients, max_grad_norm)
    weights = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    gradients = torch.autograd.grad(loss, weights, allow_unused=True, materialize_grads=average is not None)
    for p, gradient in zip(weights, average(gradients) if average else gradients, strict=True):
        p.grad = None if gradient is None else torch.empty_like(p).copy_(gradient)  # fused kernels need the same layout
    norm = nn.utils.clip_grad_norm_(weights, max_grad_norm) if max_grad_norm else None
    optimizer.step()
    return norm


def scale_lr(optimizer: torch.optim.Optimizer, factor: float) -> None:
    """Set each parameter group's learning rate to `factor` times the one that it started with."""
    for group in optimizer.param_groups:
        _set_lr(group, factor * group.setdefault("initial_lr", float(group["lr"])))


def _set_lr(group: dict[str, Any], lr: float) -> None:
    group["lr"] = group["lr"].fill_(lr) if isinstance(group["lr"], Tensor) else lr  # --compile makes it a tensor


class Optimizer(torch.optim.Optimizer):
    """A torch optimiser with one parameter group, which clips the gradient and steps in one call.

    On small networks, the Python overhead of torch's optimisers and `clip_grad_norm_` exceeds their arithmetic.
    """

    def __init__(self, modules: Sequence[nn.Module], **defaults: Any) -> None:
        self.weights: list[Tensor] = [p for p in nn.ModuleList(modules).parameters() if p.requires_grad]
        super().__init__(self.weights, defaults | {"initial_lr": defaults["lr"]})
        self._means = [torch.zeros_like(p) for p in self.weights]
        self._squares = [torch.zeros_like(p) for p in self.weights]
        self._count = self.weights[0].new_zeros(())
        self._one = self._count.new_ones(())  # a Python number would be converted on every use

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        # torch's version imports its compiler, which would add seconds to every start.
        if self.param_groups:
            raise UserError("solorl's optimisers have one parameter group. For more, use one from torch.optim.")
        # Not named _group, which torch's compiler would mistake for its own attribute.
        self._settings = self.defaults | param_group
        self.param_groups.append(self._settings)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self.descend([torch.zeros_like(p) if p.grad is None else p.grad for p in self.weights], 0.0)
        return loss

    def __getstate__(self) -> dict[str, Any]:
        """Keep all attributes, unlike torch, except a scheduler's `step` wrapper, which would step the original."""
        return {name: value for name, value in vars(self).items() if name != "step"}

    def descend(self, gradients: Sequence[Tensor], max_grad_norm: float) -> Tensor | None:
        with torch.no_grad():
            self._count.add_(self._one)
            gradients, norm = self._clipped(gradients, max_grad_norm)
            self._move(gradients)
        for p, gradient in zip(self.weights, gradients, strict=True):
            p.grad = gradient
        if not torch.compiler.is_compiling():
            self._opt_called = True  # else a scheduler warns that no step came before its own
            self.after_step()
        return norm

    def after_step(self) -> None:
        """A hook for work that only some steps do, which cannot be in a graph.

        It runs after each compiled update too.
        """

    def _clipped(self, gradients: Sequence[Tensor], limit: float) -> tuple[Sequence[Tensor], Tensor | None]:
        if not limit:
            return gradients, None
        norm = torch.stack([gradient.square().sum() for gradient in gradients]).sum().sqrt()
        return [gradient / (norm / limit).clamp(min=1.0) for gradient in gradients], norm

    def _move(self, gradients: Sequence[Tensor]) -> None:
        raise NotImplementedError

    def _bias(self, beta: float) -> Tensor:
        """1 - beta^steps. The compiler evaluates an exponential once, but a power again for each weight."""
        return 1 - (self._count * math.log(beta)).exp() if beta else self._one

    def state_dict(self) -> dict[str, Any]:
        return {"means": self._means, "squares": self._squares, "count": self._count, "lr": float(self._settings["lr"])}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = [*state["means"], *state["squares"], state["count"]]
        for tensor, value in zip([*self._means, *self._squares, self._count], saved, strict=True):
            tensor.copy_(value)
        _set_lr(self._settings, state["lr"])


class Adam(Optimizer):
    """Kingma and Ba, 2015, for the parameters of `modules`. It takes the same steps as `torch.optim.Adam`."""

    def __init__(
        self, *modules: nn.Module, lr: float, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8
    ) -> None:
        if not all(0 <= beta < 1 for beta in betas):
            raise UserError(f"Adam's betas must be at least 0 and below 1, not {betas}.")
        super().__init__(modules, lr=lr, betas=betas, eps=eps)
        self._make_gradient_buffer()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._make_gradient_buffer()  # pickling detaches the views from their buffer

    def _make_gradient_buffer(self) -> None:
        sizes = [p.numel() for p in self.weights]
        # One buffer, so that clipping is one operation. The fused kernel needs each view laid out like its parameter.
        self._gradient = self.weights[0].new_zeros(sum(sizes))
        parts = zip(self._gradient.split(sizes), self.weights, strict=True)
        self._gradients = [part.as_strided(p.shape, p.stride()) for part, p in parts]

    def _clipped(self, gradients: Sequence[Tensor], limit: float) -> tuple[Sequence[Tensor], Tensor | None]:
        if not _can_fuse():
            return super()._clipped(gradients, limit)
        if not limit and all(map(_laid_out_alike, gradients, self.weights)):
            return gradients, None
        torch._foreach_copy_(self._gradients, list(gradients))
        norm = torch.linalg.vector_norm(self._gradient) if limit else None
        if norm is not None:
            self._gradient /= torch.maximum(norm / limit, self._one)
        return self._gradients, norm

    def _move(self, gradients: Sequence[Tensor]) -> None:
        lr, (beta1, beta2), eps = self._settings["lr"], self._settings["betas"], self._settings["eps"]
        if _can_fuse():
            tensors: Any = self.weights, list(gradients), self._means, self._squares, [], [self._count] * len(gradients)
            plain: dict[str, Any] = {"weight_decay": 0.0, "amsgrad": False, "maximize": False}
            torch._fused_adam_(*tensors, lr=lr, beta1=beta1, beta2=beta2, eps=eps, **plain)
            return
        root_of_bias = self._bias(beta2).sqrt()
        step_size = lr * root_of_bias / self._bias(beta1)
        for weights, gradient, mean, square in zip(self.weights, gradients, self._means, self._squares, strict=True):
            mean.lerp_(gradient, 1 - beta1)
            square.lerp_(gradient.square(), 1 - beta2)
            weights.sub_(step_size * mean / (square.sqrt() + eps * root_of_bias))


def _can_fuse() -> bool:
    """Whether to use the fused kernel. The compiler does better with plain operations, which it fuses itself."""
    return HAS_KERNEL and not torch.compiler.is_compiling()


def _laid_out_alike(gradient: Tensor, weights: Tensor) -> bool:
    """Whether the fused kernel accepts this gradient. On a GPU, strides must match even along an axis of length 1."""
    return gradient.stride() == weights.stride() or (
        gradient.is_cpu and gradient.is_contiguous() and weights.is_contiguous()
    )


class RMSProp(Optimizer):
    """Centred RMSProp (Graves, 2013) without momentum: each step is lr g / sqrt(running variance of g + eps).

    `torch.optim.RMSprop` adds `eps` outside the square root, so published values of `eps` do not carry over to it.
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


class StackedAdam(Optimizer):
    """Adam for the stacked networks of a population.

    Each member's gradient is clipped separately. Its learning rate is its entry of `rates`, which you may change in
    place. A member whose rate is 0 skips the step, and its moments do not change.
    """

    def __init__(self, *modules: nn.Module, rates: Tensor, eps: float = 1e-8) -> None:
        super().__init__(modules, lr=0.0, eps=eps)
        self._rates = rates
        self._steps = self._count.new_zeros(len(rates), 1)
        self._sizes = [p[0].numel() for p in self.weights]
        self._means, self._squares = ([self._count.new_zeros(len(rates), sum(self._sizes))] for _ in range(2))

    @property
    def moments(self) -> list[Tensor]:
        """The first moments, second moments and step counts, each with one row per member."""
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
        self._steps.copy_(state["steps"])

    def _parts(self, rows: Tensor) -> list[Tensor]:
        return [part.reshape(p.shape) for p, part in zip(self.weights, rows.split(self._sizes, 1), strict=True)]


def _rows(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.flatten(1) for part in parts], 1)
