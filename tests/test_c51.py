"""The projection onto the atoms, the loss, and the warning about the support."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import charts, has_flag, on_probe, scripts_where, train

import solorl
from algos import c51

with_projection = scripts_where(lambda script: has_flag(script, "v_min"))


@with_projection
@given(st.integers(0, 2**31), st.integers(2, 101), st.sampled_from([(-10, 10), (0, 1), (-100, -0.3)]))
def test_projection_matches_equation_7(script, seed, count, support):
    (v_min, v_max), generator = support, torch.Generator().manual_seed(seed)
    atoms, span = torch.linspace(v_min, v_max, count), v_max - v_min
    returns = v_min + span * (2 * torch.rand(3, count, generator=generator) - 0.5)
    probs = torch.randn(3, count, generator=generator).softmax(-1)
    distances = (returns.clamp(v_min, v_max)[..., None] - atoms).abs() / (span / (count - 1))
    expected = ((1 - distances).clamp(0, 1) * probs[..., None]).sum(1)
    torch.testing.assert_close(script.project(returns, probs, v_min, v_max), expected)


@with_projection
@pytest.mark.parametrize(
    ("returns", "expected"),
    [
        ([0, 1, 2, 3], [0.1, 0.2, 0.3, 0.4]),
        ([1, 2, 3, 4], [0, 0.1, 0.2, 0.7]),
        ([2, 2, 2, 2], [0, 0, 1, 0]),
        ([-5, 0, 0, 1e30], [0.6, 0, 0, 0.4]),
    ],
)
def test_return_exactly_on_an_atom_keeps_its_probability(script, returns, expected):
    projected = script.project(torch.tensor([returns]).float(), torch.tensor([[0.1, 0.2, 0.3, 0.4]]), 0, 3)
    assert projected[0].tolist() == pytest.approx(expected)


def test_target_is_the_distribution_of_the_best_next_action():
    def policy(obs):
        return torch.tensor([[[0.9, 0.05, 0.05], [0.2, 0.3, 0.5]]]).log()

    def target(obs):
        return torch.tensor([[[0.4, 0.0, 0.6], [0.0, 1.0, 0.0]]]).log()

    policy.atoms = torch.tensor([0.0, 1.0, 2.0])
    one, no = torch.ones(1, 1, 1), torch.zeros(1, 1, dtype=torch.bool)
    window = solorl.Transition(one, one.long(), 0.5 * one[0], one, no, no)
    loss, _ = c51.c51_loss(policy, target, window, c51.Args(gamma=0.5, v_min=0, v_max=2, n_atoms=3))
    # 0.4 lands on 0.5 and 0.6 on 1.5
    assert loss.item() == pytest.approx(-(torch.tensor([0.2, 0.5, 0.3]) @ policy(one)[0, 1]).item())


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("length", "v_min", "v_max", "warns"),
    [(1, 0, 10, False), (1, 0, 9, True), (1, 11, 20, True), (None, 0, 20, False), (None, 0, 19, True)],
)
def test_warns_once_when_returns_leave_the_support(length, v_min, v_max, warns, capsys):
    """Each step pays 10, so the return is 10 for one step and 20 for ever."""
    settings = {"gamma": 0.5, "n_step": 1, "n_atoms": 11, "learning_rate": 0.02, "total_timesteps": 1024}
    probe = on_probe(c51, "Clock", length=length)
    run_dir = train(c51, **probe, **settings, v_min=v_min, v_max=v_max, eval_episodes=0).run_dir
    assert capsys.readouterr().err.count("returns leave the support") == warns
    assert (charts(run_dir)["losses/clipped_return"][-1][1] > 0.01) == warns


def test_short_run_is_warned_at_its_end(capsys):
    train(c51, v_min=-1, v_max=1, target_network_frequency=1000)
    assert "returns leave the support" in capsys.readouterr().err


def test_clipping_of_a_tail_shows_though_the_mean_is_inside():
    def policy(obs):
        return torch.tensor([[[0.75, 0.0, 0.25]]]).log()

    policy.atoms = torch.tensor([0.0, 1.0, 2.0])
    one, no = torch.ones(1, 1, 1), torch.zeros(1, 1, dtype=torch.bool)
    window = solorl.Transition(one, 0 * one.long(), one[0], one, no, no)
    _, logged = c51.c51_loss(policy, policy, window, c51.Args(gamma=1, v_min=0, v_max=2, n_atoms=3))
    assert logged["losses/clipped_return"].item() == pytest.approx(0.25)


@with_projection
@pytest.mark.parametrize("support", [{"n_atoms": 1}, {"v_min": 5, "v_max": 5}, {"v_max": float("inf")}])
def test_empty_support_is_refused(script, support):
    with pytest.raises(solorl.UserError, match="The support needs"):
        script.Args(**support)
