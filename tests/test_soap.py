"""solorl.SOAP."""

import copy

import pytest
import torch
from torch import nn

import solorl
from solorl.nn.compile import compile_update
from solorl.nn.soap import STEPS_BETWEEN_BASES


@pytest.fixture
def problem():
    """A noisy regression whose inputs are mixed so that their sizes, in the right axes, differ by a factor of 100."""
    torch.manual_seed(0)
    x = torch.randn(800, 64, 8) * torch.logspace(0, -2, 8) @ torch.linalg.qr(torch.randn(8, 8)).Q
    exact = x @ torch.randn(8, 4)
    y = exact + 0.1 * torch.randn_like(exact)
    return lambda network, step, noisy=True: (network(x[step]) - (y if noisy else exact)[step]).square().mean()


def descend(network, optimizer, problem, steps, first=0):
    """Gives the error that is not noise."""
    for step in range(first, first + steps):
        solorl.scale_lr(optimizer, 1 - step / 800)
        solorl.minimize(problem(network, step), optimizer)
    return problem(network, -1, noisy=False).item()


def test_steps_are_adams_until_the_first_bases(problem):
    ours = nn.Linear(8, 4)
    theirs = copy.deepcopy(ours)
    descend(ours, solorl.SOAP(ours, lr=0.01), problem, STEPS_BETWEEN_BASES)
    descend(theirs, torch.optim.Adam(theirs.parameters(), 0.01, (0.9, 0.99)), problem, STEPS_BETWEEN_BASES)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("make", [lambda: nn.Linear(8, 4), lambda: solorl.StackedLinear(2, 8, 4)])
def test_badly_conditioned_problem_is_solved_better_than_by_adam(problem, make):
    first, second = (network := make()), copy.deepcopy(network)
    adam = descend(first, solorl.Adam(first, lr=0.03, betas=(0.9, 0.99)), problem, 799)
    assert descend(second, solorl.SOAP(second, lr=0.03), problem, 799) < adam / 1.5


def test_steps_are_as_long_in_a_faint_direction_as_in_a_strong_one():
    """Adam's would all lie along the strong one, as each weight's gradient is mostly that."""
    torch.manual_seed(0)
    optimizer, axes = solorl.SOAP(layer := nn.Linear(2, 2), lr=1.0), torch.tensor([[0.6, 0.8], [-0.8, 0.6]])
    weights = []
    for gradient in torch.randn(3000, 2, 2) * torch.tensor([1, 0.01]) @ axes:
        solorl.minimize((layer.weight * gradient).sum(), optimizer)
        weights.append(layer.weight.detach() @ axes.T)
    strong, faint = torch.stack(weights[2000:]).diff(dim=0).std((0, 1)).tolist()
    assert faint == pytest.approx(strong, rel=0.3)


def test_restored_one_goes_on_alike(problem):
    descend(first := nn.Linear(8, 4), optimizer := solorl.SOAP(first, lr=0.01), problem, 55)
    (restored := solorl.SOAP(second := copy.deepcopy(first), lr=0.01)).load_state_dict(optimizer.state_dict())
    assert descend(first, optimizer, problem, 50, 55) == descend(second, restored, problem, 50, 55)


@pytest.mark.thorough
def test_compiled_one_renews_its_bases_too(problem, monkeypatch):
    compile_with = torch.compile
    monkeypatch.setattr(torch, "compile", lambda update, **_: compile_with(update, backend="eager", fullgraph=True))
    first, second = (network := nn.Linear(8, 4)), copy.deepcopy(network)
    plain, optimizer = solorl.SOAP(first, lr=0.01), solorl.SOAP(second, lr=0.01)
    step = torch.zeros(1, dtype=torch.int64)

    def learn():
        solorl.minimize(problem(second, step), optimizer)
        second.weight.grad = None

    update = compile_update(learn, torch.device("cpu"), {"": optimizer})
    other = compile_update(lambda: step + 1, torch.device("cpu"), {"": optimizer})
    for _ in range(2 * STEPS_BETWEEN_BASES):
        solorl.minimize(problem(first, step), plain)
        update()
        other()
        step += 1
    torch.testing.assert_close(second.state_dict(), first.state_dict(), atol=1e-4, rtol=0)
