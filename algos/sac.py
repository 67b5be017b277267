"""Soft Actor-Critic with a learned temperature, for bounded Box actions.

Haarnoja et al., 2018, "Soft Actor-Critic Algorithms and Applications" (arXiv:1812.05905), with its hyperparameters.

Departures from the paper: training starts with uniformly random actions, and the temperature is learned in log space.
Observations are standardised by replay-batch statistics and clipped to +-10, and rewards are normalised; each has a
flag. Actions and their densities are rescaled to [-1, 1], so the entropy target suits any bounds. An image encoder
(output scaled by 0.25) is shared, is trained only by the critic loss and has no target copy.

    python algos/sac.py --env-id HalfCheetah-v5
"""

import copy
import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import solorl
from solorl import Count, Depth, Fraction, NonNegative, Rate, Size, Whole, Width

SCRIPT = solorl.Script(
    globals(), family="sac", actions=["continuous"], needs_bounds=True, images=True, bfloat16=True, sb3="SAC"
)
LOG_STD_RANGE = (-20.0, 2.0)  # keeps the standard deviation from overflowing or reaching zero


@dataclass(kw_only=True)
class Args(solorl.Args):
    """SAC for continuous actions."""

    env_id: str = "Pendulum-v1"
    """a gymnasium id, module:Class, or module:Name-v0 to import the module that registers it"""
    total_timesteps: Count = 1_000_000
    """the budget, in steps summed over environments"""
    buffer_size: Count = 1_000_000
    """transitions kept for replay"""
    dataset: str | None = None
    """a Minari dataset id or folder to prefill the replay buffer with"""
    learning_starts: Whole = solorl.by_budget(5_000, under=50_000, towards=0)
    """steps of random actions before the first update; for budgets under 50,000 the default falls linearly to 0"""
    train_frequency: Count = 1
    """steps between rounds of updates"""
    gradient_steps: Size = 1
    """critic updates after every --train-frequency steps"""
    policy_frequency: Count = 1
    """critic updates for each update of the actor and the temperature; skipped actor updates are not made up later"""
    batch_size: Size = 256
    """transitions in each update"""
    learning_rate: NonNegative = 3e-4
    """Adam's learning rate"""
    policy_lr: NonNegative | None = None
    """the learning rate of the actor and the temperature, if not --learning-rate"""
    q_lr: NonNegative | None = None
    """the critics' learning rate, if not --learning-rate"""
    gamma: Fraction = 0.99
    """the discount factor"""
    tau: Rate = 0.005
    """the Polyak averaging rate of the target critics"""
    alpha: NonNegative = 1.0
    """the initial entropy temperature"""
    autotune: bool = True
    """adjust the temperature to hold the entropy at -1 for each action dimension"""
    norm_obs: bool = True
    """standardise observations by running statistics"""
    norm_reward: bool = True
    """centre and scale rewards by running statistics"""
    image_features: Width = 256
    """the size of the encoder's output for each image"""
    hidden_size: Width = 256
    """the width of each hidden layer"""
    num_layers: Depth = 2
    """hidden layers in each network"""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.autotune and not self.alpha:
            raise solorl.UserError("A temperature of 0 cannot be tuned. Raise --alpha, or add --no-autotune.")


def network(inputs: int, outputs: int, args: Args) -> nn.Sequential:
    layers: list[nn.Module] = []
    for _ in range(args.num_layers):
        layers += [nn.Linear(inputs, args.hidden_size), nn.ReLU()]
        inputs = args.hidden_size
    return nn.Sequential(*layers, nn.Linear(inputs, outputs))


class Policy(nn.Module):
    """A Gaussian squashed by tanh."""

    def __init__(self, spaces: solorl.Spaces, args: Args) -> None:
        super().__init__()
        self.normalizer = solorl.ObsNormalizer(spaces, enabled=args.norm_obs)
        self.encoder = solorl.Encoder(spaces, features=args.image_features)
        self.actor = network(self.encoder.size, 2 * spaces.action_size, args)
        self.to_bounds = solorl.ActionScaler(spaces, require_bounds=True)

    def features(self, obs: Tensor) -> Tensor:
        return self.encoder(self.normalizer(obs))

    def forward(self, obs: Tensor) -> Tensor:
        """The Gaussian's means, followed by its log standard deviations."""
        return self.actor(self.features(obs))

    def act(
        self, obs: Tensor, state: Tensor | None = None, mask: Tensor | None = None, stochastic: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        mean, log_std = self(obs).chunk(2, -1)
        return self.to_bounds(squashed_gaussian(mean, log_std)[0] if stochastic else mean.tanh()), state

    def sample(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """An action between -1 and 1, and its log-probability."""
        return squashed_gaussian(*self.actor(features).chunk(2, -1))


class Critic(nn.Module):
    """Two stacked Q-networks on the policy's features. Returns [2, batch]."""

    def __init__(self, inputs: int, args: Args) -> None:
        super().__init__()
        self.layers = solorl.stacked([network(inputs, 1, args) for _ in range(2)])

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        return self.layers(torch.cat([features, action], -1)).squeeze(-1)


class Temperature(nn.Module):
    def __init__(self, alpha: float) -> None:
        super().__init__()
        self.start = alpha
        self.log_factor = nn.Parameter(torch.zeros(()))

    def forward(self) -> Tensor:
        return self.start * self.log_factor.detach().exp()

    def loss(self, entropy: Tensor, target_entropy: float) -> Tensor:
        """SAC's equation 18, in log alpha: entropy below the target raises the temperature."""
        return self.log_factor * (entropy.detach() - target_entropy)


def squashed_gaussian(mean: Tensor, log_std: Tensor) -> tuple[Tensor, Tensor]:
    """a = tanh(u) for u ~ N(mean, std), and log p(a) = log p(u) - sum log(1 - tanh(u)^2): SAC's appendix C."""
    log_std = log_std.clamp(*LOG_STD_RANGE)
    noise = torch.randn_like(mean)
    u = torch.addcmul(mean, log_std.exp(), noise)
    log_density = -0.5 * (noise * noise + math.log(2 * math.pi)) - log_std
    log_slope = math.log(4) + 2 * u - 4 * nn.functional.softplus(u, beta=2)  # a stable form of log(1 - tanh^2)
    return u.tanh(), (log_density - log_slope).sum(-1)


def critic_loss(
    policy: Policy, critic: Critic, target: Critic, batch: solorl.Transition, alpha: Tensor, gamma: float
) -> tuple[Tensor, Tensor]:
    """Returns the MSE against r + gamma (min Q'(s', a') - alpha log p(a')) (SAC's equation 5), and the Q-values."""
    with torch.no_grad():
        next_features = policy.features(batch.next_obs)
        next_action, next_log_prob = policy.sample(next_features)
        next_value = target(next_features, next_action).amin(0) - alpha * next_log_prob
        q_target = batch.reward + gamma * next_value * ~batch.terminated
    q_values = critic(policy.features(batch.obs), batch.action)
    return nn.functional.mse_loss(q_values, q_target.expand(2, -1)), q_values


def actor_loss(policy: Policy, critic: Critic, obs: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the mean of alpha log p(a) - min Q(s, a) over sampled actions (SAC's equation 9), and the entropy."""
    with torch.no_grad():
        features = policy.features(obs)
    action, log_prob = policy.sample(features)
    return (alpha * log_prob - critic(features, action).min(0).values).mean(), -log_prob.mean()


@torch.no_grad()
def polyak_average(target_weights: list[nn.Parameter], weights: list[nn.Parameter], tau: float) -> None:
    for old, new in zip(target_weights, weights, strict=True):
        old.lerp_(new, tau)


def train(args: Args) -> solorl.Result:
    with solorl.Run(args, script=SCRIPT) as run:
        envs = run.envs
        policy = Policy(envs.spaces, args).to(run.device)
        critic = Critic(policy.encoder.size + envs.spaces.action_size, args).to(run.device)
        target = copy.deepcopy(critic)
        weights, target_weights = [*critic.parameters()], [*target.parameters()]
        temperature = Temperature(args.alpha).to(run.device)
        policy_lr, q_lr = (args.learning_rate if lr is None else lr for lr in (args.policy_lr, args.q_lr))
        actor_optimizer = solorl.Adam(policy.actor, temperature, lr=policy_lr)
        critic_optimizer = solorl.Adam(critic, policy.encoder, lr=q_lr)
        data = run.read_dataset(args.dataset)
        replay = solorl.Replay(envs, args.buffer_size, budget=args.total_timesteps, start_with=data)
        reward_normalizer = solorl.RewardNormalizer(args.gamma, enabled=args.norm_reward, size=10).to(run.device)
        run.keep(policy, critic=critic, target=target, temperature=temperature, replay=replay)
        run.keep(
            actor_optimizer=actor_optimizer, critic_optimizer=critic_optimizer, reward_normalizer=reward_normalizer
        )

        @run.compile
        def update_critic(batch: solorl.Transition) -> dict[str, Tensor]:
            policy.normalizer.update(batch.obs)  # statistics follow the training batches
            batch.reward = reward_normalizer(batch)
            loss, q_values = critic_loss(policy, critic, target, batch, temperature(), args.gamma)
            solorl.minimize(loss, critic_optimizer)
            polyak_average(target_weights, weights, args.tau)
            return {"losses/qf_loss": loss, "losses/q_values": reward_normalizer.denormalize(q_values.mean())}

        @run.compile
        def update_actor(obs: Tensor) -> dict[str, Tensor]:
            alpha = temperature()
            loss, entropy = actor_loss(policy, critic, obs, alpha)
            alpha_loss = temperature.loss(entropy, target_entropy=-envs.spaces.action_size) if args.autotune else 0
            solorl.minimize(loss + alpha_loss, actor_optimizer)  # the two losses share no parameters
            return {"losses/actor_loss": loss, "losses/entropy": entropy, "losses/alpha": alpha}

        obs = envs.reset()
        while run.unfinished():
            with torch.inference_mode():
                if run.step < args.learning_starts:
                    action = torch.empty(envs.num_envs, envs.spaces.action_size, device=run.device).uniform_(-1, 1)
                else:
                    action, _ = policy.sample(policy.features(obs))
                step = envs.step(policy.to_bounds(action))
            replay.add(step.transition(obs, action))
            obs = step.obs

            for n in run.new_updates(args.learning_starts, args.train_frequency, args.gradient_steps):
                batch = replay.sample(args.batch_size)
                run.log(update_critic(batch))
                if n % args.policy_frequency == 0:
                    run.log(update_actor(batch.obs))
    return run.result


if __name__ == "__main__":
    solorl.main(train, Args)
