"""CrossQ: SAC with batch normalisation in place of target networks, for bounded Box actions.

Bhatt et al., 2024, "CrossQ: Batch Normalization in Deep Reinforcement Learning for Greater Sample Efficiency and
Simplicity" (arXiv:1902.05605), with Ioffe, 2017, "Batch Renormalization" (arXiv:1702.03275).

Departures from the paper: the networks and the batch are sized for a laptop; the paper's, for a GPU, are
--critic-hidden-size 2048 --hidden-size 256 --batch-size 256. Observations are standardised by replay-batch statistics
and clipped to +-10, and rewards are normalised; each has a flag. The layers' running statistics start as plain
averages. The log-temperature is learned by the actor's Adam, so its beta1 is 0.5, not 0.9. Actions and their densities
are rescaled to [-1, 1]. An image encoder (output scaled by 0.25) is shared, and is trained only by the critic loss.

    python algos/crossq.py --env-id HalfCheetah-v5
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import solorl
from solorl import Count, Depth, Fraction, NonNegative, Size, Whole, Width

SCRIPT = solorl.Script(globals(), family="sac", actions=["continuous"], needs_bounds=True, images=True, bfloat16=True)
R_MAX, D_MAX = 3.0, 5.0  # the limits on batch renormalisation's corrections
VARIANCE_FLOOR = 1e-3  # keeps a rarely active unit from being amplified
ROUNDING = 1e-10  # a feature with at most this variance counts as constant
LOG_STD_RANGE = (-20.0, 2.0)  # keeps the standard deviation from overflowing or reaching zero


@dataclass(kw_only=True)
class Args(solorl.Args):
    """CrossQ for continuous actions."""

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
    policy_frequency: Count = 3
    """critic updates for each update of the actor and the temperature; skipped actor updates are not made up later"""
    batch_size: Size = 128
    """transitions in each update"""
    learning_rate: NonNegative = 1e-3
    """Adam's learning rate"""
    adam_beta1: Fraction = 0.5
    """Adam's beta1 (momentum)"""
    gamma: Fraction = 0.99
    """the discount factor"""
    alpha: NonNegative = 1.0
    """the initial entropy temperature"""
    autotune: bool = True
    """adjust the temperature to hold the entropy at -1 for each action dimension"""
    norm_momentum: Fraction = 0.99
    """the decay rate of batch renormalisation's running statistics"""
    renorm_starts: Count = 100_000
    """batches of plain batch normalisation before a layer switches to batch renormalisation"""
    norm_obs: bool = True
    """standardise observations by running statistics"""
    norm_reward: bool = True
    """centre and scale rewards by running statistics"""
    hidden_size: Width = 128
    """the width of the actor's hidden layers"""
    critic_hidden_size: Width = 256
    """the width of the critics' hidden layers"""
    num_layers: Depth = 2
    """hidden layers in each network"""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.adam_beta1 == 1:
            raise solorl.UserError("--adam-beta1 must be below 1.")
        if self.autotune and not self.alpha:
            raise solorl.UserError("A temperature of 0 cannot be tuned. Raise --alpha, or add --no-autotune.")
        if self.batch_size < 2:
            raise solorl.UserError("--batch-size must be at least 2, since each batch is normalised by its spread.")


class BatchRenorm(nn.Module):
    """Standardises [..., batch, features]: by the batch in training mode, and by running statistics otherwise."""

    count: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, *shape: int, args: Args) -> None:
        super().__init__()
        self.momentum, self.renorm_starts = args.norm_momentum, args.renorm_starts
        self.weight = nn.Parameter(torch.ones(shape))
        self.bias = nn.Parameter(torch.zeros(shape))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("std", torch.ones(shape))

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return torch.addcmul(self.bias, x - self.mean, self.weight / self.std)
        mean = x.mean(-2, keepdim=True)
        centred = x - mean
        variance = (centred * centred).mean(-2, keepdim=True)
        std = (variance + VARIANCE_FLOOR).sqrt()
        with torch.no_grad():  # Ioffe's algorithm 1, in which r and d are constants to the gradient
            correct = self.count >= self.renorm_starts
            r = (std / self.std).clamp(1 / R_MAX, R_MAX).where(correct, 1.0)
            d = ((mean - self.mean) / self.std).clamp(-D_MAX, D_MAX).where(correct, 0.0)
            share = self.count.add_(1).reciprocal().clamp(min=1 - self.momentum)
            self.mean.lerp_(mean, share)
            self.std.lerp_(std, share)
            # A constant feature's gradient is only rounding error, which Adam would amplify to full-size steps. The
            # running statistics would lag behind, so the acting policy would differ from the trained one.
            r *= variance > ROUNDING
        return torch.addcmul(self.bias + self.weight * d, centred, self.weight * r / std)


class Policy(nn.Module):
    """A Gaussian squashed by tanh."""

    def __init__(self, spaces: solorl.Spaces, args: Args) -> None:
        super().__init__()
        self.normalizer = solorl.ObsNormalizer(spaces, enabled=args.norm_obs)
        self.encoder = solorl.Encoder(spaces)
        inputs, width = self.encoder.size, args.hidden_size
        self.actor = nn.Sequential(BatchRenorm(1, inputs, args=args))
        for _ in range(args.num_layers):
            self.actor.extend([nn.Linear(inputs, width), nn.ReLU(), BatchRenorm(1, width, args=args)])
            inputs = width
        self.actor.append(nn.Linear(width, 2 * spaces.action_size))
        self.to_bounds = solorl.ActionScaler(spaces, require_bounds=True)
        self.eval()  # act with running statistics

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
        width = args.critic_hidden_size
        self.layers = nn.Sequential(BatchRenorm(2, 1, inputs, args=args))
        for _ in range(args.num_layers):
            layer = solorl.StackedLinear(2, inputs, width)
            self.layers.extend([layer, nn.ReLU(), BatchRenorm(2, 1, width, args=args)])
            inputs = width
        self.layers.append(solorl.StackedLinear(2, width, 1))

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
    policy: Policy, critic: Critic, batch: solorl.Transition, alpha: Tensor, gamma: float
) -> tuple[Tensor, Tensor]:
    """Returns the MSE against r + gamma (min Q(s', a') - alpha log p(a')), and the Q-values.

    (s, a) and (s', a') go through the critic as one batch, so that they share its normalisation statistics.
    """
    next_features = policy.features(batch.next_obs)  # not detached: gradients arrive through the batch statistics
    with torch.no_grad():
        next_action, next_log_prob = policy.sample(next_features)
    both = critic(torch.cat([policy.features(batch.obs), next_features]), torch.cat([batch.action, next_action]))
    q_values, next_q_values = both.chunk(2, -1)
    next_value = next_q_values.detach().amin(0) - alpha * next_log_prob
    q_target = batch.reward + gamma * next_value * ~batch.terminated
    return nn.functional.mse_loss(q_values, q_target.expand(2, -1)), q_values


def actor_loss(policy: Policy, critic: Critic, obs: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the mean of alpha log p(a) - min Q(s, a) over sampled actions (SAC's equation 9), and the entropy."""
    with torch.no_grad():
        features = policy.features(obs)
    action, log_prob = policy.sample(features)
    return (alpha * log_prob - critic(features, action).min(0).values).mean(), -log_prob.mean()


def train(args: Args) -> solorl.Result:
    with solorl.Run(args, script=SCRIPT) as run:
        envs = run.envs
        policy = Policy(envs.spaces, args).to(run.device)
        critic = Critic(policy.encoder.size + envs.spaces.action_size, args).to(run.device)
        temperature = Temperature(args.alpha).to(run.device)
        actor_optimizer = solorl.Adam(policy.actor, temperature, lr=args.learning_rate, betas=(args.adam_beta1, 0.999))
        critic_optimizer = solorl.Adam(critic, policy.encoder, lr=args.learning_rate, betas=(args.adam_beta1, 0.999))
        data = run.read_dataset(args.dataset)
        replay = solorl.Replay(envs, args.buffer_size, budget=args.total_timesteps, start_with=data)
        reward_normalizer = solorl.RewardNormalizer(args.gamma, enabled=args.norm_reward, size=10).to(run.device)
        run.keep(policy, critic=critic, temperature=temperature, replay=replay)
        run.keep(
            actor_optimizer=actor_optimizer, critic_optimizer=critic_optimizer, reward_normalizer=reward_normalizer
        )

        @run.compile
        def update_critic(batch: solorl.Transition) -> dict[str, Tensor]:
            policy.normalizer.update(batch.obs)  # statistics follow the training batches
            batch.reward = reward_normalizer(batch)
            loss, q_values = critic_loss(policy, critic, batch, temperature(), args.gamma)
            solorl.minimize(loss, critic_optimizer)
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
                    # Only the network being updated uses batch statistics.
                    policy.train()
                    critic.eval()
                    run.log(update_actor(batch.obs))
                    policy.eval()
                    critic.train()
    return run.result


if __name__ == "__main__":
    solorl.main(train, Args)
