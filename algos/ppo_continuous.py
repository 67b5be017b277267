"""Proximal Policy Optimization with a Gaussian policy, for Box actions.

Schulman et al., 2017, "Proximal Policy Optimization Algorithms" (arXiv:1707.06347), with GAE from Schulman et al.,
2016, "High-Dimensional Continuous Control Using Generalized Advantage Estimation" (arXiv:1506.02438).

Departures from the paper: observations are standardised and clipped to +-10, rewards and advantages are normalised, the
gradient norm is clipped, gamma warms up and the learning rate is annealed; each has a flag. Initialisation is
orthogonal, Adam's epsilon is 1e-5, and actions are rescaled to [-1, 1]. An image encoder (output scaled by 0.25) is
shared. --noise-correlation doubles the early exploration noise and correlates it in time, which biases those updates
(Hollenstein et al., 2024, arXiv:2312.11091, use a milder correlation throughout). The defaults are retuned for speed
and score; the paper's for MuJoCo are --num-envs 1 --num-steps 2048 --num-minibatches 32 --update-epochs 10
--learning-rate 3e-4 --no-anneal-lr --gamma 0.99 --gamma-warmup 0 --gae-lambda 0.95 --activation tanh.

    python algos/ppo_continuous.py --env-id Hopper-v5
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

import solorl
from solorl import Count, Depth, Fraction, NonNegative, Repeats, Size, Whole, Width

SCRIPT = solorl.Script(globals(), family="ppo", actions=["continuous"], images=True, first_choice=True, sb3="PPO")


@dataclass(kw_only=True)
class Args(solorl.Args):
    """PPO for continuous actions."""

    env_id: str = "Pendulum-v1"
    """a gymnasium id, module:Class, or module:Name-v0 to import the module that registers it"""
    total_timesteps: Count = 1_000_000
    """the budget, in steps summed over environments"""
    num_envs: Count = 32
    """parallel environments"""
    num_steps: Size = 64
    """steps from each environment in a rollout"""
    num_minibatches: Count = 8
    """minibatches that a rollout is split into"""
    update_epochs: Repeats = 4
    """passes over each rollout"""
    learning_rate: NonNegative = 1e-3
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to zero"""
    gamma: Fraction = 0.993
    """the discount factor"""
    gamma_warmup: Whole = 225_000
    """gamma rises from as low as 0.9 over these steps, or over 3/4 of the budget if that is less"""
    gae_lambda: Fraction = 0.98
    """GAE's lambda, which sets how far advantages look ahead: 0 is one step, 1 is the whole rollout"""
    clip_coef: NonNegative = 0.2
    """the clip range: how far from 1 a probability ratio may go and still improve the objective"""
    ent_coef: NonNegative = 0.0
    """the weight of the entropy bonus"""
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
    activation: Literal["relu", "tanh"] = "relu"
    """the activation function of the hidden layers"""
    init_log_std: float = -0.5
    """the initial log of the policy's standard deviation"""
    noise_correlation: Fraction = 0.0
    """for sparse rewards, double the early exploration noise and give it this autocorrelation, such as 0.97"""
    exploration_steps: Count = 30_000
    """--noise-correlation applies until this step"""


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
    """A Gaussian with a state-independent standard deviation."""

    def __init__(self, spaces: solorl.Spaces, args: Args) -> None:
        super().__init__()
        self.normalizer = solorl.ObsNormalizer(spaces, enabled=args.norm_obs)
        self.encoder = solorl.Encoder(spaces, features=args.image_features)
        self.actor = network(self.encoder.size, spaces.action_size, args, output_gain=0.01)
        self.log_std = nn.Parameter(torch.full((spaces.action_size,), float(args.init_log_std)))
        self.to_bounds = solorl.ActionScaler(spaces)

    def features(self, obs: Tensor) -> Tensor:
        return self.encoder(self.normalizer(obs))

    def forward(self, obs: Tensor) -> Tensor:
        """The mean."""
        return self.actor(self.features(obs))

    def noise(self, *shape: int) -> Tensor:
        """Noise that turns [*shape] means into samples from the Gaussian."""
        return self.log_std.exp() * torch.randn(*shape, len(self.log_std), device=self.log_std.device)

    def log_prob_and_entropy(self, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        deviations = (action - self.actor(features)) / self.log_std.exp()
        log_normalizer = (self.log_std + 0.5 * math.log(2 * math.pi)).sum()
        return -0.5 * deviations.square().sum(-1) - log_normalizer, log_normalizer + 0.5 * len(self.log_std)

    def act(
        self, obs: Tensor, state: Tensor | None = None, mask: Tensor | None = None, stochastic: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        mean = self(obs)
        return self.to_bounds(mean + self.noise(len(mean)) if stochastic else mean), state


@dataclass
class Batch:
    obs: Tensor
    action: Tensor
    log_prob: Tensor
    advantage: Tensor
    value_target: Tensor


def correlate(noise: Tensor, rho: float) -> None:
    """x_t = rho x_{t-1} + sqrt(1 - rho^2) noise_t along the first axis, in place. The variance is unchanged."""
    for t in range(1, len(noise)):
        noise[t] = rho * noise[t - 1] + math.sqrt(1 - rho**2) * noise[t]


def collect(policy: Policy, envs: solorl.Envs, obs: Tensor, noises: Tensor) -> tuple[solorl.Transition, Tensor]:
    """Returns a rollout that explores with the [num_steps, num_envs] `noises`, and the next observation."""
    transitions = []
    with torch.inference_mode():
        for noise in noises:
            action = policy(obs) + noise  # stored unclipped, to match its log-probability
            step = envs.step(policy.to_bounds(action))
            transitions.append(step.transition(obs, action))
            obs = step.obs
    return solorl.stack(transitions), obs


def discount(step: int, progress: float, terminated: Tensor, longest_episode: int, args: Args) -> float:
    """Gamma during its warm-up: the horizon 1 / (1 - gamma) grows geometrically from 10 steps, to 10,000 at most.

    Early on, a long horizon teaches a poor policy to terminate, and makes advantages noisy. A short one is myopic on
    slow tasks, so its floor is a tenth of the longest episode, or half the mean steps between terminations if less.
    """
    left = max(0, 1 - max(step / args.gamma_warmup, progress / 0.75)) if args.gamma_warmup else 0
    rising = 1 - max(1 - args.gamma, 1e-4) ** (1 - left) / 10**left if left else args.gamma
    least = 1 - max(10 / (longest_episode or math.inf), 2 * terminated.float().mean().item())
    return min(args.gamma, max(rising, least))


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
    log_prob, _ = policy.log_prob_and_entropy(features, rollout.action)
    return Batch(rollout.obs, rollout.action, log_prob, advantage, value_target)


def ppo_loss(policy: Policy, critic: nn.Module, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the loss (the negative of PPO's equation 9) and its metrics."""
    features = policy.features(batch.obs)
    log_prob, entropy = policy.log_prob_and_entropy(features, batch.action)
    log_ratio = log_prob - batch.log_prob
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.minimum(ratio * batch.advantage, clipped_ratio * batch.advantage).mean()
    value_loss = nn.functional.mse_loss(critic(features).squeeze(-1), batch.value_target)
    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy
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
        def update(minibatch: Batch) -> dict[str, Tensor]:
            loss, metrics = ppo_loss(policy, critic, minibatch, args)
            solorl.minimize(loss, optimizer, args.max_grad_norm)
            return metrics

        obs = envs.reset()
        while run.unfinished():
            if args.anneal_lr:
                solorl.scale_lr(optimizer, 1 - run.progress)
            noises = policy.noise(args.num_steps, envs.num_envs).detach()
            if args.noise_correlation and run.step < args.exploration_steps:
                correlate(noises, args.noise_correlation)
                noises *= 2  # to find a reward before the policy learns to cancel the noise
            rollout, obs = collect(policy, envs, obs, noises)
            gamma = discount(run.step, run.progress, rollout.terminated, envs.longest_episode, args)
            reward_normalizer.gamma = gamma
            rollout.reward = reward_normalizer(rollout)
            batch = make_batch(policy, critic, rollout, gamma, args)

            for _ in range(args.update_epochs):
                for minibatch in solorl.minibatches(batch, args.num_minibatches):
                    metrics = update(minibatch)
                    run.log(metrics)
                if args.target_kl is not None and metrics["losses/approx_kl"] > args.target_kl:
                    break

            # Updated last, so that training normalises observations exactly as the rollout did.
            policy.normalizer.update(rollout.obs)
    return run.result


if __name__ == "__main__":
    solorl.main(train, Args)
