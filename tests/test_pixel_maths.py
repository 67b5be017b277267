"""What only the scripts that learn from pixels compute."""

import pytest
import torch
from hypothesis import given
from support import on_probe, rollouts, scripts_where, train

import solorl
from algos import dqn_atari, rainbow_atari

SPACES = solorl.Spaces(1, "", "discrete", 1, "", action_choices=(3,), frame_stack=1, frame_shape=(1, 36, 36))


@scripts_where(lambda script: hasattr(script, "next_values"))
@given(rollouts())
def test_reused_values_are_those_of_the_observations_reached(script, rollout):
    class Policy:
        def __call__(self, obs):
            return torch.cat([obs - 1, obs], -1)

        def logits_and_value(self, obs):
            return None, obs[..., 0]

    found, counts = script.next_values(Policy(), rollout, rollout.obs[..., 0]), ~rollout.terminated
    assert torch.equal(found[counts], rollout.next_obs[..., 0][counts])


@pytest.mark.parametrize(("terminated", "q_target"), [(False, 1 + 0.5 * 7), (True, 1)])
def test_dqn_target_is_the_target_networks_best(terminated, q_target):
    one = torch.ones(1, 1)
    batch = solorl.Transition(one, one.long(), one[0], one, torch.tensor([terminated]), torch.tensor([True]))
    loss, _ = dqn_atari.dqn_loss(lambda _: torch.tensor([[2.0, -1]]), lambda _: torch.tensor([[7.0, 3]]), batch, 0.5)
    assert loss.item() == q_target + 1 - 0.5  # Huber's linear part


def test_rmsprop_takes_the_papers_steps_on_the_summed_loss():
    torch.manual_seed(0)
    layer, args = torch.nn.Linear(3, 1, bias=False), dqn_atari.Args(learning_rate=0.01)
    optimizer, expected, mean, square = dqn_atari.make_optimizer(layer, args), layer.weight[0].detach().clone(), 0, 0
    for x in torch.randn(20, 32, 3) / 10:
        solorl.minimize(layer(x).square().mean() / 2, optimizer)
        gradient = x.T @ (x @ expected)
        mean, square = 0.95 * mean + 0.05 * gradient, 0.95 * square + 0.05 * gradient**2
        expected -= 0.01 * gradient / (square - mean**2 + 0.01).sqrt()
    torch.testing.assert_close(layer.weight[0], expected)


def test_noisy_layer_is_a_linear_one_with_factorised_noise():
    layer, x = rainbow_atari.NoisyLinear(4, 3, std=0.5), torch.arange(8.0).view(2, 4)
    assert layer.weight_std.unique().tolist() == layer.bias_std.unique().tolist() == [0.25]
    torch.manual_seed(0)
    torch.nn.init.normal_(layer.weight_std)
    state, noise = torch.get_rng_state(), torch.randn(7)
    outgoing, incoming = (noise.sign() * noise.abs().sqrt()).split([3, 4])
    weight = layer.mean.weight + layer.weight_std * outgoing.outer(incoming)
    torch.set_rng_state(state)
    torch.testing.assert_close(layer(x, noisy=True), x @ weight.T + layer.mean.bias + layer.bias_std * outgoing)
    assert torch.equal(layer(x, noisy=False), layer.mean(x))


def test_dueling_streams_leave_the_mean_over_actions_to_the_value():
    torch.manual_seed(0)
    policy, obs = rainbow_atari.Policy(SPACES, rainbow_atari.Args(hidden_size=8)), torch.full((1, 1, 36, 36), 200)
    value = policy.value(policy.trunk(rainbow_atari.brightness(obs)), noisy=False)
    torch.testing.assert_close(policy(obs).mean(1, keepdim=True), value)
    assert policy(obs).std(1).min() > 0


def test_rainbow_target_is_the_target_networks_distribution_for_the_online_networks_choice():
    online = torch.tensor([[[0.1, 0.1, 0.8], [0.2, 0.3, 0.5]]])
    policy = rainbow_atari.Policy(SPACES, args := rainbow_atari.Args(gamma=0.5, v_min=0, v_max=2, n_atoms=3))
    policy.forward = lambda obs, noisy: online.log()

    def target(obs, noisy):
        return torch.tensor([[[0.6, 0.0, 0.4], [0.0, 0.0, 1.0]]]).log()

    obs, no = torch.ones(2, 1, 1, 1, 1), torch.zeros(2, 1, dtype=torch.bool)
    window = solorl.Transition(obs, torch.ones(2, 1, 1).long(), torch.tensor([[0.5], [1.0]]), obs, no, no)
    divergence, q_value = rainbow_atari.divergences(policy, target, window, args)
    # Two rewards sum to 1, so 0.6 lands on 1 and 0.4 on 1.5.
    expected = torch.tensor([0.8, 0.2])
    assert divergence.item() == pytest.approx((expected @ (expected / online[0, 1, 1:]).log()).item())
    assert q_value.item() == pytest.approx(1.3)


def test_importance_weights_match_the_papers_form():
    chance = torch.tensor([0.1, 0.02, 0.5])
    weights = (1000 * chance) ** -0.4
    torch.testing.assert_close(rainbow_atari.importance_weights(chance, 0.4), weights / weights.max())


def test_rainbow_sets_each_samples_priority_from_its_own_loss_and_anneals_beta(monkeypatch):
    losses, priorities, betas = [], [], []
    divergences, weights = rainbow_atari.divergences, rainbow_atari.importance_weights
    monkeypatch.setattr(rainbow_atari, "divergences", lambda *given: losses.append(divergences(*given)) or losses[-1])
    monkeypatch.setattr(rainbow_atari, "importance_weights", lambda p, beta: betas.append(beta) or weights(p, beta))
    monkeypatch.setattr(solorl.Priorities, "set", lambda _, __, values: priorities.append(values))
    train(rainbow_atari, **on_probe(rainbow_atari, "Cue"))
    torch.testing.assert_close(priorities, [loss.sqrt() for loss, _ in losses])
    assert (betas[0], betas[-1]) == pytest.approx((0.4 + 0.6 * 72 / 256, 1))
