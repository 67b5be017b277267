"""One update of Stable-Baselines3's or sb3-contrib's, on the same batch and weights."""

import gymnasium as gym
import pytest
import torch
from sb3_contrib import QRDQN, TQC, TRPO
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.logger import Logger
from support import spaces_of
from torch import nn

import solorl
from algos import a2c, ppo_atari, qrdqn, tqc, trpo

SIZES = {"hidden_size": 64, "norm_obs": False}


def peer_of(kind, env_id, steps, policy="MlpPolicy", **settings):
    """It has collected `steps`, and its update is left to the test."""
    peer = kind(policy, env_id, seed=0, device="cpu", **settings)
    peer.train = lambda *_, **__: None
    peer.learn(steps)
    del peer.train
    peer.set_logger(Logger(None, []))
    return peer, spaces_of(peer.env.envs[0])


def linears(*modules):
    return [layer for module in modules for layer in module.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]


def copy_weights(ours, *theirs):
    for own, other in zip(linears(ours), linears(*theirs), strict=True):
        own.load_state_dict(other.state_dict())
    return ours


def actor_critic_like(script, peer, spaces, args):
    policy, theirs = script.Policy(spaces, args), peer.policy
    copy_weights(policy.actor, theirs.mlp_extractor.policy_net, theirs.action_net)
    critic = copy_weights(
        script.network(spaces.obs_size, 1, args, 1.0), theirs.mlp_extractor.value_net, theirs.value_net
    )
    buffer = peer.rollout_buffer
    obs, action, reward = map(torch.tensor, (buffer.observations, buffer.actions, buffer.rewards))
    ended = torch.cat([torch.tensor(buffer.episode_starts[1:]).bool(), torch.tensor(peer._last_episode_starts)[None]])
    next_obs = torch.cat([obs[1:], torch.tensor(peer._last_obs)[None]])
    return policy, critic, solorl.Transition(obs, action, reward, next_obs, ended, ended & False)


def unit_pendulum():
    return gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), -1, 1)


tasks = pytest.mark.parametrize("make", [lambda: gym.make("CartPole-v1"), unit_pendulum], ids=["discrete", "box"])


@tasks
def test_a2c(make):
    peer, spaces = peer_of(A2C, make(), 64, n_steps=64, gae_lambda=0.9, ent_coef=0.01)
    args = a2c.Args(**SIZES, gae_lambda=0.9, init_log_std=0)
    loss, _ = a2c.a2c_loss(*actor_critic_like(a2c, peer, spaces, args), args)
    peer.train()
    parts = (peer.logger.name_to_value[f"train/{name}_loss"] for name in ("policy", "value", "entropy"))
    assert loss.item() == pytest.approx(sum(weight * part for weight, part in zip((1, 0.5, 0.01), parts, strict=True)))


@tasks
def test_trpo(make):
    peer, spaces = peer_of(TRPO, make(), 128, n_steps=128, cg_max_steps=5, normalize_advantage=False)
    args = trpo.Args(**SIZES, cg_steps=5, norm_adv=False, init_log_std=0)
    policy, critic, rollout = actor_critic_like(trpo, peer, spaces, args)
    ours = trpo.trust_region_step(policy, trpo.make_batch(policy, critic, rollout, args), args)
    peer.train()
    theirs = peer.logger.name_to_value
    assert -ours["losses/policy_loss"].item() == pytest.approx(theirs["train/policy_objective"], rel=1e-3)
    # It takes the KL the other way round from the paper, which has the same Hessian.
    assert ours["losses/kl"].item() == pytest.approx(theirs["train/kl_divergence_loss"], rel=0.15)
    torch.testing.assert_close(policy.actor[-1].weight, peer.policy.action_net.weight, atol=1e-4, rtol=0)


def test_ppo_atari():
    """Three epochs, with a learning rate at which the clipping comes into play."""
    frames = gym.spaces.Box(0, 255, (4, 36, 36), "uint8", seed=0)
    env = gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda _: frames.sample(), frames)
    sizes = {"n_steps": 60, "batch_size": 60, "n_epochs": 3, "learning_rate": 2e-3}
    peer, _ = peer_of(PPO, env, 60, "CnnPolicy", **sizes, clip_range=0.1, vf_coef=1, ent_coef=0.01)
    args, theirs, buffer = ppo_atari.Args(), peer.policy, peer.rollout_buffer
    spaces = solorl.Spaces(1, "", "discrete", 1, "", action_choices=(2,), frame_stack=4, frame_shape=(1, 36, 36))
    policy = ppo_atari.Policy(spaces, args)
    copy_weights(policy, theirs.features_extractor, theirs.action_net, theirs.value_net)
    rows = (buffer.observations, buffer.actions, buffer.log_probs, buffer.advantages, buffer.returns)
    batch = ppo_atari.Batch(*(torch.tensor(column[:, 0]) for column in rows))
    batch.advantage = (batch.advantage - batch.advantage.mean()) / batch.advantage.std()
    optimizer = solorl.Adam(policy, lr=2e-3, eps=1e-5)
    for _ in range(args.update_epochs):
        loss, charts = ppo_atari.ppo_loss(policy, batch, torch.tensor(args.clip_coef), args)
        solorl.minimize(loss, optimizer, args.max_grad_norm)
    peer.train()
    assert charts["losses/clipfrac"] > 0
    for own, other in zip(linears(policy), linears(theirs), strict=True):
        torch.testing.assert_close(own.weight, other.weight, atol=1e-4, rtol=0)


def one_batch(peer):
    """The batch that the peer's next update will take."""
    data = peer.replay_buffer.sample(64)
    peer.replay_buffer.sample = lambda *_, **__: data
    ended = data.dones[:, 0].bool()
    return solorl.Transition(data[0], data.actions, data.rewards[:, 0], data.next_observations, ended, ended & False)


def test_qrdqn():
    peer, spaces = peer_of(QRDQN, "CartPole-v1", 200, policy_kwargs={"n_quantiles": 32})
    args, window = qrdqn.Args(**SIZES, kappa=1), solorl.stack([one_batch(peer)])
    nn.init.normal_(linears(peer.quantile_net_target)[-1].weight)
    ours = [copy_weights(qrdqn.Policy(spaces, args), net) for net in (peer.quantile_net, peer.quantile_net_target)]
    for policy in ours:  # its outputs are [quantile, action]
        for weights in policy.network[-1].parameters():
            weights.data = weights.data.unflatten(0, (32, 2)).transpose(0, 1).flatten(0, 1)
    loss, _ = qrdqn.qrdqn_loss(*ours, window, args)
    peer.train(1, 64)
    assert window.terminated.any() and loss.item() == pytest.approx(peer.logger.name_to_value["train/loss"], rel=1e-5)


def test_tqc(monkeypatch):
    peer, spaces = peer_of(
        TQC, unit_pendulum(), 100, ent_coef=0.3, learning_rate=0, policy_kwargs={"net_arch": [64] * 2}
    )
    args, batch, alpha = tqc.Args(**SIZES), one_batch(peer), torch.tensor(0.3)
    nn.init.normal_(linears(peer.critic_target)[-1].weight)
    policy, critics = tqc.Policy(spaces, args), []
    copy_weights(policy.actor[:-1], peer.actor.latent_pi)
    for name in ("weight", "bias"):
        getattr(policy.actor[-1], name).data = torch.cat(
            [getattr(x, name) for x in (peer.actor.mu, peer.actor.log_std)]
        )
    for theirs in (peer.critic, peer.critic_target):
        critics.append(critic := tqc.Critic(4, args))
        critic.layers = solorl.stacked(theirs.q_networks)
    monkeypatch.setattr(torch, "randn_like", lambda mean: torch.full_like(mean, 0.5))
    monkeypatch.setattr(torch.distributions.Normal, "rsample", lambda normal: normal.loc + 0.5 * normal.scale)
    ours = (
        tqc.critic_loss(policy, *critics, batch, alpha, args)[0],
        tqc.actor_loss(policy, critics[0], batch.obs, alpha)[0],
    )
    peer.train(1, 64)
    theirs = [peer.logger.name_to_value[f"train/{name}_loss"] for name in ("critic", "actor")]
    assert torch.stack(ours).tolist() == pytest.approx(theirs, rel=1e-4)
