"""PPO that learns a turn-based PettingZoo game by playing against itself and its earlier snapshots.

Schulman et al., 2017 (arXiv:1707.06347), against past snapshots as in Bansal et al., 2018, "Emergent Complexity via
Multi-Agent Competition" (arXiv:1710.03748), and part of the time against the current policy as in Berner et al., 2019
(arXiv:1912.06680). One policy plays every seat, and learns from one seat per game, in rotation. A step is the learner's
move plus the replies, so a reward that comes with a reply is credited to that move.

Departures from the papers: each rollout picks one opponent for all games, including those in progress. Snapshots are
sampled uniformly from the latest ones, starting with the initial policy. The entropy bonus is large and annealed, and
gamma is low. An image encoder (output scaled by 0.25) is shared. The other departures are ppo.py's, without its gamma
warm-up.

    python algos/ppo_selfplay.py --env-id tictactoe_v3
"""

import copy
import math
import random
from dataclasses import dataclass
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn

import solorl
from solorl import Count, Depth, Fraction, NonNegative, Repeats, Size, Width

SCRIPT = solorl.Script(
    globals(), family="ppo", actions=["discrete", "multi_discrete"], masks=True, images=True, bfloat16=True
)


@dataclass(kw_only=True)
class Args(solorl.GameArgs):
    """PPO with self-play."""

    total_timesteps: Count = 1_000_000
    """the budget, in moves of the learner summed over games"""
    self_share: Fraction = 0.5
    """the fraction of rollouts played against the current policy; the rest are against a snapshot"""
    pool_size: Repeats = 20
    """snapshots of the policy kept as opponents; a new one replaces the oldest"""
    snapshot_frequency: Count = 50_000
    """steps between snapshots"""
    num_envs: Count = 64
    """parallel environments"""
    num_steps: Size = 16
    """steps from each environment in a rollout"""
    num_minibatches: Count = 4
    """minibatches that a rollout is split into"""
    update_epochs: Repeats = 5
    """passes over each rollout"""
    learning_rate: NonNegative = 1e-3
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to zero"""
    gamma: Fraction = 0.8
    """the discount factor per move of the learner; raise it if the learner usually makes over 10 moves a game"""
    gae_lambda: Fraction = 0.8
    """GAE's lambda, which sets how far advantages look ahead: 0 is one step, 1 is the whole rollout"""
    clip_coef: NonNegative = 0.2
    """the clip range: how far from 1 a probability ratio may go and still improve the objective"""
    ent_coef: NonNegative = 0.2
    """the initial weight of the entropy bonus"""
    anneal_entropy: bool = True
    """lower --ent-coef linearly to a tenth of its initial value"""
    vf_coef: NonNegative = 0.5
    """the weight of the value loss"""
    max_grad_norm: NonNegative = 0.5
    """clip the norm of the gradient, of actor and critic together, to this; 0 turns clipping off"""
    target_kl: NonNegative | None = None
    """skip a rollout's remaining epochs once the last minibatch's KL from the acting policy exceeds this"""
    norm_adv: bool = True
    """standardise each rollout's advantages"""
    norm_obs: bool = True
    """standardise observations by running statistics"""
    norm_reward: bool = True
    """centre and scale rewards by running statistics"""
    hidden_size: Width = 256
    """the width of each hidden layer"""
    num_layers: Depth = 2
    """hidden layers in each network"""
    activation: Literal["relu", "tanh"] = "relu"
    """the activation function of the hidden layers"""


def network(inputs: int, outputs: int, args: Args, output_gain: float) -> nn.Sequential:
    layers: list[nn.Module] = []
    for _ in range(args.num_layers):
        layers += [nn.Linear(inputs, args.hidden_size), {"relu": nn.ReLU, "tanh": nn.Tanh}[args.activation]()]
        inputs = args.hidden_size
    layers.append(last := nn.Linear(inputs, outputs))
    for layer in layers:
        if isinstance(layer, nn.Linear):
            nn.init.orthogonal_(layer.weight, gain=output_gain if layer is last else math.sqrt(2))
            nn.init.zeros_(layer.bias)
    return nn.Sequential(*layers)


class Policy(nn.Module):
    """A categorical distribution for each discrete part of the action."""

    def __init__(self, spaces: solorl.Spaces, args: Args) -> None:
        super().__init__()
        self.normalizer = solorl.ObsNormalizer(spaces, enabled=args.norm_obs)
        self.encoder = solorl.Encoder(spaces)
        self.distribution = solorl.ActionDistribution(spaces)
        self.actor = network(self.encoder.size, self.distribution.size, args, output_gain=0.01)

    def features(self, obs: Tensor) -> Tensor:
        return self.encoder(self.normalizer(obs))

    def forward(self, obs: Tensor) -> Tensor:
        """The concatenated logits of all parts of the action."""
        return self.actor(self.features(obs))

    def log_prob_and_entropy(self, features: Tensor, action: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        log_prob, entropies = self.distribution.log_prob_and_entropy(self.actor(features), action, mask)
        return log_prob, entropies.mean()

    def act(
        self, obs: Tensor, state: Tensor | None = None, mask: Tensor | None = None, stochastic: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        return self.distribution.draw(self(obs), mask, stochastic), state


@dataclass
class Batch:
    obs: Tensor
    action: Tensor
    log_prob: Tensor
    advantage: Tensor
    value_target: Tensor
    mask: Tensor | None = None


def collect(policy: Policy, envs: solorl.Envs, obs: Tensor, num_steps: int) -> tuple[solorl.Transition, Tensor]:
    """Returns a rollout of [num_steps, num_envs] transitions, and the next observation."""
    transitions = []
    with torch.inference_mode():
        for _ in range(num_steps):
            action = policy.distribution.draw(policy(obs), envs.mask, stochastic=True)
            step = envs.step(action)
            transitions.append(step.transition(obs, action))
            obs = step.obs
    return solorl.stack(transitions), obs


def advantages(rollout: solorl.Transition, value: Tensor, next_value: Tensor, gamma: float, lam: float) -> Tensor:
    """A_t = delta_t + gamma lam A_{t+1}, where delta_t = r_t + gamma V(s_{t+1}) - V(s_t). All are [time, env].

    Only a termination drops V(s_{t+1}). Termination or truncation stops the sum, as a new episode follows.
    """
    delta = rollout.reward + gamma * next_value * ~rollout.terminated - value
    decay = gamma * lam * ~(rollout.terminated | rollout.truncated)
    advantage = list(delta)
    for t in reversed(range(len(delta) - 1)):
        advantage[t] = advantage[t] + decay[t] * advantage[t + 1]
    return torch.stack(advantage)


@torch.no_grad()
def make_batch(policy: Policy, critic: nn.Module, rollout: solorl.Transition, args: Args) -> Batch:
    """The networks are unchanged since the rollout, so values and log-probabilities are computed in one batch."""
    features = policy.features(rollout.obs)
    value, next_value = critic(features).squeeze(-1), critic(policy.features(rollout.next_obs)).squeeze(-1)
    advantage = advantages(rollout, value, next_value, args.gamma, args.gae_lambda)
    value_target = value + advantage
    if args.norm_adv:
        advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-30)
    log_prob, _ = policy.log_prob_and_entropy(features, rollout.action, rollout.mask)
    return Batch(rollout.obs, rollout.action, log_prob, advantage, value_target, rollout.mask)


def ppo_loss(
    policy: Policy, critic: nn.Module, batch: Batch, ent_coef: Tensor, args: Args
) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the loss (the negative of PPO's equation 9) and its metrics."""
    features = policy.features(batch.obs)
    log_prob, entropy = policy.log_prob_and_entropy(features, batch.action, batch.mask)
    log_ratio = log_prob - batch.log_prob
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.minimum(ratio * batch.advantage, clipped_ratio * batch.advantage).mean()
    value_loss = nn.functional.mse_loss(critic(features).squeeze(-1), batch.value_target)
    loss = policy_loss + args.vf_coef * value_loss - ent_coef * entropy
    return loss, {
        "losses/policy_loss": policy_loss,
        "losses/value_loss": value_loss,
        "losses/entropy": entropy,
        "losses/approx_kl": (ratio - 1 - log_ratio).mean(),
        "losses/clipfrac": (ratio != clipped_ratio).float().mean(),
    }


def train(args: Args) -> solorl.Result:
    with solorl.Run(args, script=SCRIPT) as run:
        envs = cast(solorl.GameEnvs, run.envs)
        policy = Policy(envs.spaces, args).to(run.device)
        critic = network(policy.encoder.size, 1, args, output_gain=1.0).to(run.device)
        reward_normalizer = solorl.RewardNormalizer(args.gamma, enabled=args.norm_reward).to(run.device)
        optimizer = solorl.Adam(policy, critic, lr=args.learning_rate, eps=1e-5)
        pool = nn.ModuleList(copy.deepcopy(policy) for _ in range(args.pool_size)).requires_grad_(False)
        run.keep(policy, pool=pool, critic=critic, reward_normalizer=reward_normalizer, optimizer=optimizer)

        @run.compile
        def update(minibatch: Batch, ent_coef: Tensor) -> dict[str, Tensor]:
            loss, metrics = ppo_loss(policy, critic, minibatch, ent_coef, args)
            solorl.minimize(loss, optimizer, args.max_grad_norm)
            return metrics

        opponent: Any = policy
        envs.opponent = lambda obs, mask: opponent.act(obs, mask=mask, stochastic=True)[0]
        obs = envs.reset()
        while run.unfinished():
            snapshots = pool[: run.step // args.snapshot_frequency + 1]  # later slots are not filled yet
            opponent = policy if random.random() < args.self_share else random.choice(list(snapshots))
            left = 1 - 0.9 * run.progress if args.anneal_entropy else 1.0
            ent_coef = torch.tensor(args.ent_coef * left, device=run.device)
            if args.anneal_lr:
                solorl.scale_lr(optimizer, 1 - run.progress)
            rollout, obs = collect(policy, envs, obs, args.num_steps)
            rollout.reward = reward_normalizer(rollout)
            batch = make_batch(policy, critic, rollout, args)

            for _ in range(args.update_epochs):
                for minibatch in solorl.minibatches(batch, args.num_minibatches):
                    metrics = update(minibatch, ent_coef)
                    run.log(metrics)
                if args.target_kl is not None and metrics["losses/approx_kl"] > args.target_kl:
                    break

            # Updated last, so that training normalises observations exactly as the rollout did.
            policy.normalizer.update(rollout.obs)
            for n in run.new_updates(0, args.snapshot_frequency):
                pool[n % len(pool)].load_state_dict(policy.state_dict())
    return run.result


if __name__ == "__main__":
    solorl.main(train, Args)
