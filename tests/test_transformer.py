"""ppo_transformer.py: its attention against the paper's formula, and its memory step by step."""

import math

import pytest
import torch
from support import charts, on_probe, train
from test_probes import learn

import evals
import solorl
from algos import ppo_transformer

SPACES = solorl.Spaces(3, "", "discrete", 1, "", action_choices=(2,))
ARGS = ppo_transformer.Args(memory_length=4, hidden_size=6, num_heads=2, num_layers=2, gate_bias=0)
UNEVEN = {"env_id": "vector_probes:Uneven-v0", "max_episode_steps": 3}


def sharpened(module):
    """With weights large enough that the memory matters."""
    for weights in module.parameters():
        torch.nn.init.normal_(weights, std=0.5)
    return module


@torch.no_grad()
def test_attention_matches_a_plain_loop():
    torch.manual_seed(0)
    own, inputs, age = sharpened(ppo_transformer.Attention(ARGS)), torch.randn(9, 6), [2, 3, 0, 9, 1]
    expected = torch.zeros(5, 6)
    for t, i in enumerate(range(4, 9)):
        seen = range(i - min(4, age[t]), i + 1)
        for head, part in enumerate([slice(3), slice(3, 6)]):
            q, scores = own.query(inputs[i])[part], []
            for j in seen:
                angles = (i - j) * torch.tensor([1, 1e-2, 1e-4])
                k, r = own.key(inputs[j])[part], own.position(torch.cat([angles.sin(), angles.cos()]))[part]
                bias = ppo_transformer.BIAS_GAIN * own.b[head, 0, 4 - (i - j)]
                scores.append((q @ k + q @ r + own.u[head] @ k + own.v[head] @ r) / math.sqrt(3) + bias)
            expected[t, part] = torch.stack(scores).softmax(0) @ own.value(inputs[seen])[:, part]
    torch.testing.assert_close(own(inputs[None], torch.tensor([age]))[0], own.output(expected))


@torch.no_grad()
def test_gate_matches_the_papers_equations():
    gate, (x, y) = sharpened(ppo_transformer.Gate(3, 2)), torch.randn(2, 3)
    (w_r, u_r), (w_z, u_z), (w_g, u_g) = (
        w.chunk(2, 1) for w in (*gate.reset_and_update.weight.chunk(2), gate.candidate.weight)
    )
    r, z = (w_r @ y + u_r @ x).sigmoid(), (w_z @ y + u_z @ x - gate.bias).sigmoid()
    torch.testing.assert_close(gate(x, y), (1 - z) * x + z * (w_g @ y + u_g @ (r * x)).tanh())


def last_output(policy, observations, state=None):
    for obs in observations:
        x, state = policy.step(obs, state)
    return x, state


@torch.no_grad()
def test_memory_reaches_back_its_length_in_each_layer_and_not_into_an_earlier_episode():
    torch.manual_seed(0)
    policy, obs = sharpened(ppo_transformer.Policy(SPACES, ARGS)), torch.randn(12, 1, 3)
    whole, state = last_output(policy, obs)
    assert [torch.allclose(last_output(policy, obs[start:])[0], whole, atol=1e-7) for start in (3, 4)] == [True, False]
    state[:, 0] = 0
    assert torch.equal(last_output(policy, obs[:3], state)[0], last_output(policy, obs[:3])[0])


@pytest.fixture
def sharp(monkeypatch):
    init = ppo_transformer.Policy.__init__
    monkeypatch.setattr(
        ppo_transformer.Policy, "__init__", lambda own, *given: init(own, *given) or (sharpened(own) and None)
    )


@pytest.mark.parametrize("settings", [UNEVEN, {"env_id": "Pendulum-v1"}, {"env_id": "Taxi-v4"}])
def test_updates_see_what_acting_saw(settings, sharp):
    run_dir = train(
        ppo_transformer, learning_rate=0, num_layers=2, hidden_size=8, checkpoint_seconds=0, **settings
    ).run_dir
    assert max(kl for _, kl in charts(run_dir)["losses/approx_kl"]) < 1e-7


def test_values_match_those_of_each_whole_episode(monkeypatch, sharp):
    """Also the value of a last observation, and across the end of a rollout."""
    calls, values, advantages, make_batch = [], [], ppo_transformer.advantages, ppo_transformer.make_batch
    monkeypatch.setattr(ppo_transformer, "advantages", lambda *given: values.append(given[1:3]) or advantages(*given))
    monkeypatch.setattr(ppo_transformer, "make_batch", lambda *given: calls.append(given[:3]) or make_batch(*given))
    settings = {"learning_rate": 0, "norm_obs": False, "num_envs": 1, "total_timesteps": 48, "hidden_size": 8}
    train(ppo_transformer, env_id="Pendulum-v1", max_episode_steps=5, **settings)
    episode = []
    for (policy, critic, rollout), (value, next_value) in zip(calls, values, strict=True):
        for t in range(16):
            episode.append(rollout.obs[t])
            for found, seen in ((value, episode), (next_value, [*episode, rollout.next_obs[t]])):
                torch.testing.assert_close(found[t], critic(last_output(policy, seen)[0])[0])
            episode = [] if rollout.truncated[t] else episode


def test_width_must_suit_the_heads():
    with pytest.raises(solorl.UserError, match="multiple of --num-heads"):
        ppo_transformer.Args(num_heads=5)


@pytest.mark.thorough
def test_recalls_a_cue_after_reload():
    run_dir = learn(ppo_transformer, **on_probe(ppo_transformer, "Recall"), total_timesteps=10_000).run_dir
    assert min(evals.evaluate(run_dir, eval_episodes=12).returns) > 0.8
