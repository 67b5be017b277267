"""The optimiser, layers and running statistics that scripts share, against torch or a plain loop."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import rollouts

import solorl
from algos import ppo


@pytest.mark.parametrize("max_grad_norm", [0.0, 0.1])
@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.5, 0.9), (0.0, 0.9)])
def test_adam_matches_torch(max_grad_norm, betas):
    torch.manual_seed(0)
    ours = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2), torch.nn.Flatten(), torch.nn.Linear(12, 1))
    ours = ours.to(memory_format=torch.channels_last)
    theirs = copy.deepcopy(ours)
    optimizer = solorl.Adam(ours, lr=0.01, betas=betas, eps=1e-5)
    oracle = torch.optim.Adam(theirs.parameters(), lr=0.01, betas=betas, eps=1e-5)
    for x in torch.randn(20, 8, 2, 3, 3):
        solorl.minimize(ours(x).square().mean(), optimizer, max_grad_norm)
        oracle.zero_grad()
        theirs(x).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), max_grad_norm or float("inf"))
        oracle.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@given(st.lists(st.integers(1, 50), min_size=2, max_size=10), st.sampled_from([0, 1000]))
def test_running_statistics_match_those_of_all_samples(sizes, offset):
    samples = torch.randn(sum(sizes), 3, generator=torch.Generator().manual_seed(0)) + offset
    normalizer = solorl.Normalizer(3)
    for part in samples.split(sizes):
        normalizer.update(part)
    expected = torch.var_mean(samples.double(), 0, correction=0)
    torch.testing.assert_close((normalizer.var.double(), normalizer.mean.double()), expected, atol=1e-3, rtol=0)


@given(rollouts())
def test_reward_scale_is_the_deviation_of_discounted_returns(rollout):
    scaler, returns, running = solorl.RewardScaler(0.9), [], 0
    for _ in range(2):
        scaler(rollout)
        for reward, ended in zip(rollout.reward, rollout.terminated | rollout.truncated, strict=True):
            returns.append(running := 0.9 * running + reward)
            running = running * ~ended
    torch.testing.assert_close(scaler.returns.var, torch.stack(returns).var(correction=0))


@pytest.mark.parametrize("rewards", [[100.0, 100.0], [0.0] * 10_000 + [1.0, 5.0]], ids=["constant", "sparse"])
def test_scaled_rewards_keep_their_ratios_and_a_usable_size(rewards):
    ended = torch.ones(1, len(rewards), dtype=torch.bool)
    scaled = solorl.RewardScaler(0.99)(solorl.Transition(None, None, torch.tensor([rewards]), None, ended, ended))[0]
    assert scaled[-1] / scaled[-2] == pytest.approx(rewards[-1] / rewards[-2]) and scaled.max() < 100


@pytest.mark.parametrize("count", [1, 4, 15])
def test_minibatches_hold_every_sample_once_and_keep_rows_together(count):
    index = torch.arange(15).view(5, 3)
    parts = list(solorl.minibatches(ppo.Batch(index[..., None], index, index, index, -index), count))
    assert len(parts) == count
    assert sorted(torch.cat([part.action for part in parts]).tolist()) == list(range(15))
    assert all(torch.equal(part.obs[:, 0], -part.value_target) for part in parts)


def test_stacked_layers_are_independent_linear_ones():
    torch.manual_seed(0)
    stacked = solorl.StackedLinear(3, 4, 2)
    torch.manual_seed(0)
    layers, x = [torch.nn.Linear(4, 2) for _ in range(3)], torch.randn(3, 5, 4)
    expected = torch.stack([layer(rows) for layer, rows in zip(layers, x, strict=True)])
    torch.testing.assert_close(stacked(x), expected)
    torch.testing.assert_close(stacked(x[:1]), expected[:1])
    torch.testing.assert_close(stacked(x[0]), torch.stack([layer(x[0]) for layer in layers]))


def test_action_distributions_match_torch():
    torch.manual_seed(0)
    outputs, mask = torch.randn(5).expand(20_000, 5), torch.tensor([1, 1, 0, 1, 1]).bool()
    ours = solorl.ActionDistribution(solorl.Spaces(1, "", "continuous", 5, "", (-1.0,) * 5, (1.0,) * 5), -0.5)
    action, oracle = ours.draw(outputs, None, True), torch.distributions.Normal(outputs, ours.log_std.exp())
    expected = oracle.log_prob(action).sum(-1), oracle.entropy().sum(-1)
    torch.testing.assert_close(ours.log_prob_and_entropy(outputs, action), expected)
    torch.testing.assert_close((action.mean(0), action.std(0)), (outputs[0], oracle.scale[0]), atol=0.02, rtol=0)

    ours = solorl.ActionDistribution(solorl.Spaces(1, "", "multi_discrete", 2, "", action_choices=(2, 3)))
    action, parts = ours.draw(outputs, mask, True), outputs.masked_fill(~mask, -torch.inf).split([2, 3], -1)
    first, second = (torch.distributions.Categorical(logits=part) for part in parts)
    expected = first.log_prob(action[:, 0]) + second.log_prob(action[:, 1]), first.entropy() + second.entropy()
    torch.testing.assert_close(ours.log_prob_and_entropy(outputs, action, mask), expected)
    torch.testing.assert_close(action[:, 1].bincount() / len(action), second.probs[0], atol=0.01, rtol=0)


def test_stacked_networks_equal_their_members_and_learn_apart():
    torch.manual_seed(0)
    nn, x = torch.nn, torch.randn(5, 4)
    members = [
        nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.PReLU(), nn.Linear(6, 6, bias=False), nn.Softmax(1))
        for _ in range(3)
    ]
    for weights in nn.ModuleList(members).parameters():
        nn.init.normal_(weights)
    together = solorl.stacked(members)
    for network in (together, *members):
        solorl.minimize(network(x).square().sum(), torch.optim.SGD(network.parameters(), lr=0.1))
    torch.testing.assert_close(together(x), torch.stack([member(x) for member in members]))


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN])
@pytest.mark.parametrize("depth", [1, 3])
def test_memory_steps_and_segments_match_the_plain_layer(kind, depth):
    torch.manual_seed(0)
    memory, x, outputs = solorl.Memory(rnn := kind(2, 4, depth)), torch.randn(6, 2), []
    states = [torch.zeros(1, memory.state_size)]
    for row in x:
        output, state = memory(row[None], states[-1])
        outputs.append(output), states.append(state)
    first = torch.tensor([1, 0, 1, 1, 0, 0]).bool()
    torch.testing.assert_close(torch.cat(outputs), rnn(x)[0])
    torch.testing.assert_close(memory.over_segments(x, torch.cat(states[:-1]), first), rnn(x)[0])


@pytest.mark.parametrize("max_grad_norm", [0.0, 0.1])
def test_minimize_leaves_the_gradient_and_gives_its_length_with_either_kind_of_optimiser(max_grad_norm):
    torch.manual_seed(0)
    ours, other, x = torch.nn.Linear(3, 1), torch.nn.Linear(1, 1), torch.randn(4, 3)
    theirs = copy.deepcopy(ours)
    expected = torch.autograd.grad(other(ours(x)).sum(), [*ours.parameters()])
    length = torch.cat([part.flatten() for part in expected]).norm()
    for layer, optimizer in ((ours, solorl.Adam(ours, lr=0.1)), (theirs, torch.optim.Adam(theirs.parameters(), 0.1))):
        norm = solorl.minimize(other(layer(x)).sum(), optimizer, max_grad_norm)
        assert norm == pytest.approx(length) if max_grad_norm else norm is None
        torch.testing.assert_close(layer.weight.grad, expected[0] * (max_grad_norm / length or 1))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert other.weight.grad is None


def test_adam_takes_the_same_steps_without_torchs_private_kernel(monkeypatch):
    monkeypatch.setattr("solorl.nn.optim._can_fuse", lambda: False)
    test_adam_matches_torch(0.1, (0.9, 0.999))


def test_networks_that_differ_are_not_stacked_and_frozen_layers_stay_so():
    nn = torch.nn
    for layers in ([nn.LeakyReLU(0.1), nn.LeakyReLU(0.5)], [nn.utils.spectral_norm(nn.Linear(2, 2)) for _ in "ab"]):
        with pytest.raises(solorl.UserError, match="same architecture"):
            solorl.stacked([nn.Sequential(layer) for layer in layers])
    frozen = solorl.stacked([nn.Sequential(nn.Linear(2, 2)).requires_grad_(False) for _ in "ab"])
    assert not frozen(torch.ones(1, 2)).requires_grad
