"""Proximal Policy Optimization for any action space, with defaults for discrete actions.

Schulman et al., 2017, "Proximal Policy Optimization Algorithms" (arXiv:1707.06347), with GAE from Schulman et al.,
2016, "High-Dimensional Continuous Control Using Generalized Advantage Estimation" (arXiv:1506.02438).

Departures from the paper: observations are standardised and clipped to +-10, rewards and advantages are normalised, the
gradient norm is clipped, and gamma warms up, with a larger entropy bonus meanwhile; each has a flag. Actor and critic
are separate MLPs with orthogonal initialisation. An image encoder (output scaled by 0.25) is shared. Adam's epsilon is
1e-5, and the clip range is not annealed. Action components are sampled independently, and continuous ones are rescaled
to [-1, 1]. The defaults are retuned for small tasks; the paper's for discrete actions are --num-envs 8 --num-steps 128
--update-epochs 3 --learning-rate 2.5e-4 --gamma 0.99 --gamma-warmup 0 --gae-lambda 0.95 --clip-coef 0.1 --vf-coef 1.

    python algos/ppo.py --env-id CartPole-v1
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

import solorl
from solorl import Count, Depth, Fraction, NonNegative, Repeats, Size, Whole, Width

SCRIPT = solorl.Script(
    globals(),
    family="ppo",
    actions=["discrete", "multi_discrete", "continuous", "mixed"],
    masks=True,
    images=True,
    first_choice=True,
    sb3="PPO",
)


@dataclass(kw_only=True)
class Args(solorl.Args):
    """PPO for any action space. For continuous actions, ppo_continuous.py has better defaults."""

    num_envs: Count = 16
    """parallel environments"""
    num_steps: Size = 64
    """steps from each environment in a rollout"""
    num_minibatches: Count = 4
    """minibatches that a rollout is split into"""
    update_epochs: Repeats = 5
    """passes over each rollout"""
    learning_rate: NonNegative = 2.5e-3
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to zero"""
    gamma: Fraction = 0.995
    """the discount factor"""
    gamma_warmup: Whole = 100_000
    """gamma rises from 0.9 over these steps, or over 3/4 of the budget if that is less"""
    gae_lambda: Fraction = 0.98
    """GAE's lambda, which sets how far advantages look ahead: 0 is one step, 1 is the whole rollout"""
    clip_coef: NonNegative = 0.2
    """the clip range: how far from 1 a probability ratio may go and still improve the objective"""
    ent_coef: NonNegative = 0.01
    """the weight of the entropy bonus; up to 20 times this during --gamma-warmup, if episodes terminate often"""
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
    image_features: Width = 256
    """the size of the encoder's output for each image"""
    hidden_size: Width = 64
    """the width of each hidden layer"""
    num_layers: Depth = 2
    """hidden layers in each network"""
    activation: Literal["relu", "tanh"] = "tanh"
    """the activation function of the hidden layers"""
    init_log_std: float = -0.5
    """for continuous actions, the initial log of the policy's standard deviation"""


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
    """A categorical distribution for each discrete part of the action, and a Gaussian for any continuous ones."""

    def __init__(self, spaces: solorl.Spaces, args: Args) -> None:
        super().__init__()
        self.normalizer = solorl.ObsNormalizer(spaces, enabled=args.norm_obs)
        self.encoder = solorl.Encoder(spaces, features=args.image_features)
        self.distribution = solorl.ActionDistribution(spaces, args.init_log_std)
        self.actor = network(self.encoder.size, self.distribution.size, args, output_gain=0.01)

    def features(self, obs: Tensor) -> Tensor:
        return self.encoder(self.normalizer(obs))

    def forward(self, obs: Tensor) -> Tensor:
        """The concatenated logits of the discrete parts, followed by the means of any continuous ones."""
        return self.actor(self.features(obs))

    def log_prob_and_entropy(self, features: Tensor, action: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        log_prob, entropies = self.distribution.log_prob_and_entropy(self.actor(features), action, mask)
        return log_prob, entropies.mean()

    def act(
        self, obs: Tensor, state: Tensor | None = None, mask: Tensor | None = None, stochastic: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        return self.distribution.to_bounds(self.distribution.draw(self(obs), mask, stochastic)), state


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
            action = policy.distribution.draw(policy(obs), envs.mask, stochastic=True)  # stored unclipped
            step = envs.step(policy.distribution.to_bounds(action))
            transitions.append(step.transition(obs, action))
            obs = step.obs
    return solorl.stack(transitions), obs


def discount(step: int, progress: float, args: Args) -> float:
    """Gamma during its warm-up: the horizon 1 / (1 - gamma) grows geometrically from 10 steps, to 10,000 at most.

    Early on, a long horizon teaches a poor policy to terminate to avoid negative rewards, and makes advantages noisy.
    """
    left = max(0, 1 - max(step / args.gamma_warmup, progress / 0.75)) if args.gamma_warmup else 0
    return min(args.gamma, 1 - max(1 - args.gamma, 1e-4) ** (1 - left) / 10**left) if left else args.gamma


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
def make_batch(policy: Policy, critic: nn.Module, rollout: solorl.Transition, gamma: float, args: Args) -> Batch:
    """The networks are unchanged since the rollout, so values and log-probabilities are computed in one batch."""
    features = policy.features(rollout.obs)
    value, next_value = critic(features).squeeze(-1), critic(policy.features(rollout.next_obs)).squeeze(-1)
    advantage = advantages(rollout, value, next_value, gamma, args.gae_lambda)
    value_target = value + advantage
    if args.norm_adv:
        advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-30)
    log_prob, _ = policy.log_prob_and_entropy(features, rollout.action, rollout.mask)
    return Batch(rollout.obs, rollout.action, log_prob, advantage, value_target, rollout.mask)


def ppo_loss(
    policy: Policy, critic: nn.Module, batch: Batch, args: Args, ent_scale: Tensor | float = 1.0
) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the loss (the negative of PPO's equation 9) and its metrics."""
    features = policy.features(batch.obs)
    log_prob, entropy = policy.log_prob_and_entropy(features, batch.action, batch.mask)
    log_ratio = log_prob - batch.log_prob
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.minimum(ratio * batch.advantage, clipped_ratio * batch.advantage).mean()
    value_loss = nn.functional.mse_loss(critic(features).squeeze(-1), batch.value_target)
    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * ent_scale * entropy
    return loss, {
        "losses/policy_loss": policy_loss,
        "losses/value_loss": value_loss,
        "losses/entropy": entropy,
        "losses/approx_kl": (ratio - 1 - log_ratio).mean(),
        "losses/clipfrac": (ratio != clipped_ratio).float().mean(),
    }


def train(args: Args) -> solorl.Result:
    with solorl.Run(args, script=SCRIPT) as run:
        envs = run.envs
        policy = Policy(envs.spaces, args).to(run.device)
        critic = network(policy.encoder.size, 1, args, output_gain=1.0).to(run.device)
        reward_normalizer = solorl.RewardNormalizer(args.gamma, enabled=args.norm_reward).to(run.device)
        optimizer = solorl.Adam(policy, critic, lr=args.learning_rate, eps=1e-5)
        run.keep(policy, critic=critic, reward_normalizer=reward_normalizer, optimizer=optimizer)

        @run.compile
        def update(minibatch: Batch, ent_scale: Tensor) -> dict[str, Tensor]:
            loss, metrics = ppo_loss(policy, critic, minibatch, args, ent_scale)
            solorl.minimize(loss, optimizer, args.max_grad_norm)
            return metrics

        obs = envs.reset()
        while run.unfinished():
            if args.anneal_lr:
                solorl.scale_lr(optimizer, 1 - run.progress)
            rollout, obs = collect(policy, envs, obs, args.num_steps)
            gamma = reward_normalizer.gamma = discount(run.step, run.progress, args)
            rollout.reward = reward_normalizer(rollout)
            batch = make_batch(policy, critic, rollout, gamma, args)
            # A low gamma understates the cost of terminating, so keep exploring while terminations are common.
            ent_scale = 1 + 200 * (2 * rollout.terminated.float().mean()).clamp(max=args.gamma - gamma)

            for _ in range(args.update_epochs):
                for minibatch in solorl.minibatches(batch, args.num_minibatches):
                    metrics = update(minibatch, ent_scale)
                    run.log(metrics)
                if args.target_kl is not None and metrics["losses/approx_kl"] > args.target_kl:
                    break

            # Updated last, so that training normalises observations exactly as the rollout did.
            policy.normalizer.update(rollout.obs)
    return run.result


if __name__ == "__main__":
    solorl.main(train, Args)
