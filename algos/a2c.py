"""Advantage actor-critic, for any action space.

Mnih et al., 2016, "Asynchronous Methods for Deep Reinforcement Learning" (arXiv:1602.01783), with GAE (Schulman et al.,
2016, arXiv:1506.02438).

Departures from the paper: it is synchronous, with one gradient step per rollout. Observations are standardised and
clipped to +-10, and rewards are normalised; each has a flag. Adam replaces RMSProp. Actor and critic are separate MLPs
with orthogonal initialisation. An image encoder (output scaled by 0.25) is shared. Action components are sampled
independently, and continuous ones are rescaled to [-1, 1], with a state-independent standard deviation. The defaults
are retuned for small tasks; the paper's n-step advantages are --num-steps 5 --gae-lambda 1.

    python algos/a2c.py --env-id CartPole-v1
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

import solorl
from solorl import Count, Depth, Fraction, NonNegative, Size, Width

SCRIPT = solorl.Script(
    globals(),
    family="ppo",
    actions=["discrete", "multi_discrete", "continuous", "mixed"],
    masks=True,
    images=True,
    sb3="A2C",
)


@dataclass(kw_only=True)
class Args(solorl.Args):
    """A2C for any action space."""

    num_envs: Count = 16
    """parallel environments"""
    num_steps: Size = 8
    """steps from each environment in a rollout"""
    learning_rate: NonNegative = 1e-3
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to zero"""
    gamma: Fraction = 0.99
    """the discount factor"""
    gae_lambda: Fraction = 0.95
    """GAE's lambda, which sets how far advantages look ahead: 0 is one step, 1 is the whole rollout"""
    ent_coef: NonNegative = 0.01
    """the weight of the entropy bonus"""
    vf_coef: NonNegative = 0.5
    """the weight of the value loss"""
    max_grad_norm: NonNegative = 0.5
    """clip the norm of the gradient, of actor and critic together, to this; 0 turns clipping off"""
    norm_adv: bool = False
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


def a2c_loss(
    policy: Policy, critic: nn.Module, rollout: solorl.Transition, args: Args
) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the loss of the paper's algorithm S3, with the entropy bonus, and its metrics."""
    features = policy.features(rollout.obs)
    value = critic(features).squeeze(-1)
    with torch.no_grad():
        next_value = critic(policy.features(rollout.next_obs)).squeeze(-1)
        advantage = advantages(rollout, value, next_value, args.gamma, args.gae_lambda)
        value_target = value + advantage
        if args.norm_adv:
            advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-30)
    log_prob, entropy = policy.log_prob_and_entropy(features, rollout.action, rollout.mask)
    policy_loss = -(log_prob * advantage).mean()
    value_loss = nn.functional.mse_loss(value, value_target)
    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy
    return loss, {"losses/policy_loss": policy_loss, "losses/value_loss": value_loss, "losses/entropy": entropy}


def train(args: Args) -> solorl.Result:
    with solorl.Run(args, script=SCRIPT) as run:
        envs = run.envs
        policy = Policy(envs.spaces, args).to(run.device)
        critic = network(policy.encoder.size, 1, args, output_gain=1.0).to(run.device)
        reward_normalizer = solorl.RewardNormalizer(args.gamma, enabled=args.norm_reward).to(run.device)
        optimizer = solorl.Adam(policy, critic, lr=args.learning_rate, eps=1e-5)
        run.keep(policy, critic=critic, reward_normalizer=reward_normalizer, optimizer=optimizer)

        @run.compile
        def update(rollout: solorl.Transition) -> dict[str, Tensor]:
            loss, metrics = a2c_loss(policy, critic, rollout, args)
            solorl.minimize(loss, optimizer, args.max_grad_norm)
            return metrics

        obs = envs.reset()
        while run.unfinished():
            if args.anneal_lr:
                solorl.scale_lr(optimizer, 1 - run.progress)
            rollout, obs = collect(policy, envs, obs, args.num_steps)
            rollout.reward = reward_normalizer(rollout)
            run.log(update(rollout))

            # Updated last, so that training normalises observations exactly as the rollout did.
            policy.normalizer.update(rollout.obs)
    return run.result


if __name__ == "__main__":
    solorl.main(train, Args)
