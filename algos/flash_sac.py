"""FlashSAC: SAC with many environments, few updates and categorical critics, for bounded Box actions.

Kim et al., 2026, "FlashSAC: Fast and Stable Off-Policy Reinforcement Learning for High-Dimensional Robot Control"
(arXiv:2604.04539).

Departures from the paper: only the residual blocks' weights are normalised to unit length. The learning rate decays
linearly, and to a lower value. Rewards are centred as well as scaled, and the atoms are unevenly spaced. Observations
are standardised and clipped to +-10, in place of an input batch normalisation. Noise is resampled sooner when the state
changes fast. Actions are rescaled to [-1, 1], and the environments step during the updates, so each action is one round
of updates old. An image encoder (output scaled by 0.25) is shared, is trained only by the critic loss and has no target
copy. The defaults suit a laptop: small MLPs, the SOAP optimiser, no entropy in the critic target, an annealed entropy
target and a discount warm-up. The paper's, for a GPU, are --num-blocks 2 --critic-hidden-size 256 --optimizer adam
--learning-rate 3e-4 --batch-size 2048 --num-envs 1024 --train-frequency 512 --tau 0.01 --n-atoms 101 --soft-target
--alpha 0.01 --target-std 0.15 --no-anneal-std --gamma-warmup 0 --learning-starts 10000.

    python algos/flash_sac.py --env-id Walker2d-v5
"""

import copy
import math
from dataclasses import dataclass
from operator import itemgetter
from typing import Annotated, Literal

import numpy as np
import torch
from torch import Tensor, nn

import solorl
from solorl import Count, Depth, Fraction, NonNegative, Rate, Repeats, Size, Whole, Width

SCRIPT = solorl.Script(
    globals(),
    family="sac",
    actions=["continuous"],
    needs_bounds=True,
    images=True,
    overlaps=True,
    bfloat16=True,
    first_choice=True,
    sample_efficient=True,
)
LOG_STD_RANGE = (-20.0, 2.0)  # keeps the standard deviation from overflowing or reaching zero
LARGEST_REWARD = {True: 3, False: 1000}  # keyed by --norm-reward
FAR = 0.5  # resample the noise once the features' mean squared changes add up to this


@dataclass(kw_only=True)
class Args(solorl.Args):
    """FlashSAC for continuous actions."""

    env_id: str = "Pendulum-v1"
    """a gymnasium id, module:Class, or module:Name-v0 to import the module that registers it"""
    total_timesteps: Count = 1_000_000
    """the budget, in steps summed over environments"""
    num_envs: Count = solorl.by_budget(8, under=80_000, towards=1)
    """parallel environments; for budgets under 80,000 the default falls linearly to 1"""
    buffer_size: Count = 1_000_000
    """transitions kept for replay"""
    dataset: str | None = None
    """a Minari dataset id or folder to prefill the replay buffer with"""
    learning_starts: Whole = solorl.by_budget(5_000, under=50_000, towards=0)
    """steps of random actions before the first update; for budgets under 50,000 the default falls linearly to 0"""
    train_frequency: Count = solorl.by_budget(8, under=80_000, towards=1)
    """steps between rounds of updates; for budgets under 80,000 the default falls linearly to 1"""
    gradient_steps: Size = 1
    """critic updates after every --train-frequency steps"""
    policy_frequency: Count = 2
    """critic updates for each update of the actor and the temperature; skipped actor updates are not made up later"""
    batch_size: Size = 256
    """transitions in each update"""
    optimizer: Literal["soap", "adam"] = "soap"
    """the optimiser of all networks"""
    learning_rate: NonNegative = 3e-3
    """the optimiser's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 5% of its initial value"""
    gamma: Fraction = 0.99
    """the discount factor"""
    gamma_warmup: Whole = 100_000
    """if episodes terminate, gamma rises from 0.9 over these steps, or over 3/4 of the budget if that is less"""
    n_step: Repeats = 1
    """the n of n-step returns: rewards summed before the target bootstraps"""
    n_atoms: Width = 64
    """the number of atoms in the support of the return distribution"""
    soft_target: bool = False
    """include the entropy term in the critic target, as SAC does; it acts as a survival bonus or penalty"""
    tau: Rate = 0.1
    """the Polyak averaging rate of the target critics"""
    alpha: NonNegative = solorl.by_budget(0.3, under=80_000, towards=0.01)
    """the initial entropy temperature; for budgets under 80,000 the default falls linearly to 0.01"""
    autotune: bool = True
    """adjust the temperature to hold the entropy at that of a Gaussian of --target-std"""
    target_std: NonNegative = 0.25
    """the entropy target is that of a Gaussian with this standard deviation, where action bounds are -1 and 1"""
    anneal_std: bool = True
    """lower --target-std linearly to 5% of its initial value"""
    max_hold: Size = 16
    """the most steps that a warm-up action or a noise sample is repeated for; 1 resamples at every step"""
    norm_obs: bool = True
    """standardise observations by running statistics"""
    norm_reward: bool = True
    """centre and scale rewards by running statistics"""
    hidden_size: Width = 128
    """the width of the actor's hidden layers"""
    critic_hidden_size: Width = 128
    """the width of the critics' hidden layers"""
    num_layers: Depth = 2
    """hidden layers in each network"""
    norm_first_layer: bool = False
    """use layer normalisation in the first hidden layer too, which hides an observation's magnitude"""
    num_blocks: Annotated[Whole, solorl.Limit(64)] = 0
    """the number of the paper's batch-normalised residual blocks; if above 0, they replace --num-layers"""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.autotune and not self.alpha:
            raise solorl.UserError("A temperature of 0 cannot be tuned. Raise --alpha, or add --no-autotune.")
        if not self.target_std:
            raise solorl.UserError("--target-std must be above 0.")
        if self.n_atoms < 2:
            raise solorl.UserError("--n-atoms must be at least 2.")


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        widen = [nn.Linear(width, 4 * width, bias=False), nn.BatchNorm1d(4 * width), nn.ReLU()]
        self.layers = nn.Sequential(*widen, nn.Linear(4 * width, width, bias=False), nn.BatchNorm1d(width), nn.ReLU())

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x)


@torch.no_grad()
def renormalize_blocks(layers: nn.Sequential) -> None:
    """Rescales each unit's weights to norm 1. With batch normalisation, larger ones would only learn more slowly."""
    for layer in layers.modules():
        if isinstance(layer, nn.Linear) and layer.bias is None:
            layer.weight.div_(layer.weight.norm(dim=-1, keepdim=True))


def network(inputs: int, outputs: int, width: int, args: Args) -> nn.Sequential:
    layers: list[nn.Module] = [nn.Linear(inputs, width)]
    if args.num_blocks:
        layers += [*(Block(width) for _ in range(args.num_blocks)), nn.RMSNorm(width)]
    else:
        norm = nn.LayerNorm(width, elementwise_affine=False)
        layers += [norm, nn.ReLU()] if args.norm_first_layer else [nn.ReLU()]
        for _ in range(args.num_layers - 1):
            layers += [nn.Linear(width, width), norm, nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(width, outputs))


class Policy(nn.Module):
    """A Gaussian squashed by tanh."""

    def __init__(self, spaces: solorl.Spaces, args: Args) -> None:
        super().__init__()
        self.normalizer = solorl.ObsNormalizer(spaces, enabled=args.norm_obs)
        self.encoder = solorl.Encoder(spaces)
        self.actor = network(self.encoder.size, 2 * spaces.action_size, args.hidden_size, args)
        self.to_bounds = solorl.ActionScaler(spaces, require_bounds=True)
        with torch.no_grad():
            self.actor[-1].get_parameter("weight").mul_(0.1)  # the first actions depend little on the observation
        self.eval()  # act with any batch normalisation's running statistics

    def features(self, obs: Tensor) -> Tensor:
        return self.encoder(self.normalizer(obs))

    def forward(self, obs: Tensor) -> Tensor:
        """The Gaussian's means, followed by its log standard deviations."""
        return self.actor(self.features(obs))

    def act(
        self, obs: Tensor, state: Tensor | None = None, mask: Tensor | None = None, stochastic: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        action = self.sample(self.features(obs))[0] if stochastic else self(obs).chunk(2, -1)[0].tanh()
        return self.to_bounds(action), state

    def sample(self, features: Tensor, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """An action between -1 and 1, and its log-probability."""
        mean, log_std = self.actor(features).chunk(2, -1)
        return squashed_gaussian(mean, log_std, noise)


class Critic(nn.Module):
    """Two stacked categorical critics. Returns the atoms' log-probabilities as [2, batch, atom]."""

    atoms: Tensor

    def __init__(self, inputs: int, args: Args) -> None:
        super().__init__()
        largest = LARGEST_REWARD[args.norm_reward] / max(1 - args.gamma, 1e-4)
        # With sinh spacing, few atoms resolve small returns and still cover the largest.
        places = math.asinh(largest) * torch.linspace(-1, 1, args.n_atoms)
        self.atoms = nn.Buffer(places.sinh())
        self.layers = solorl.stacked([network(inputs, args.n_atoms, args.critic_hidden_size, args) for _ in range(2)])
        with torch.no_grad():  # start with the distribution concentrated near 0
            self.layers[-1].get_parameter("weight").zero_()
            self.layers[-1].get_parameter("bias").copy_(-0.5 * places.square().clamp(max=40))  # all stay possible
        self.layers.append(nn.LogSoftmax(-1))

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        return self.layers(torch.cat([features, action], -1))


@dataclass
class HeldNoise:
    """Gaussian noise, repeated for a Zipf(2) number of steps up to `max_hold`, or for exactly that many if `in_full`.

    It is resampled sooner if the state changes fast: a slow system needs sustained noise, which topples a fast one.
    """

    noise: Tensor
    previous: Tensor | float = 0.0
    moved: Tensor | float = 0.0
    steps_left: int = 0

    def __call__(self, features: Tensor, max_hold: int, in_full: bool) -> Tensor:
        moved = self.moved + (features - self.previous).square().mean(-1, keepdim=True)
        is_over = (moved > FAR) | (self.steps_left == 0)
        self.noise = torch.randn_like(self.noise).where(is_over, self.noise)
        if not self.steps_left:
            self.steps_left = max_hold if in_full else min(np.random.zipf(2), max_hold)
        self.previous, self.moved, self.steps_left = features, moved * ~is_over, self.steps_left - 1
        return self.noise


class Temperature(nn.Module):
    def __init__(self, alpha: float) -> None:
        super().__init__()
        self.start = alpha
        self.log_factor = nn.Parameter(torch.zeros(()))

    def forward(self) -> Tensor:
        return self.start * self.log_factor.detach().exp()

    def loss(self, entropy: Tensor, target_entropy: Tensor) -> Tensor:
        """SAC's equation 18, in log alpha: entropy below the target raises the temperature."""
        return self.log_factor * (entropy.detach() - target_entropy)


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """a = tanh(u) for u ~ N(mean, std), and log p(a) = log p(u) - sum log(1 - tanh(u)^2): SAC's appendix C."""
    log_std = log_std.clamp(*LOG_STD_RANGE)
    noise = torch.randn_like(mean) if noise is None else noise
    u = torch.addcmul(mean, log_std.exp(), noise)
    log_density = -0.5 * (noise * noise + math.log(2 * math.pi)) - log_std
    log_slope = math.log(4) + 2 * u - 4 * nn.functional.softplus(u, beta=2)  # a stable form of log(1 - tanh^2)
    return u.tanh(), (log_density - log_slope).sum(-1)


def discount(step: int, progress: float, args: Args) -> float:
    """Gamma during its warm-up: the horizon 1 / (1 - gamma) grows geometrically from 10 steps, to 10,000 at most.

    Early on, a long horizon teaches a poor policy to terminate to avoid negative rewards. In a task with no
    terminations a short one only adds bias, so `train` uses this only after the first termination.
    """
    left = max(0, 1 - max(step / args.gamma_warmup, progress / 0.75)) if args.gamma_warmup else 0
    return min(args.gamma, 1 - max(1 - args.gamma, 1e-4) ** (1 - left) / 10**left) if left else args.gamma


def n_step_return(window: solorl.Transition, gamma: float | Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For r_0 + ... + gamma^(m-1) r_(m-1) + gamma^m V(s_m), returns the reward sum, V's discount and s_m.

    `window` holds [n, batch] consecutive transitions. m is n, or fewer if the episode ends sooner.
    This is dqn.py's function, vectorised and without action masks.
    """
    ended = window.terminated | window.truncated
    counts = ended.cumsum(0) == ended  # true up to and including the episode's last step
    discounts = gamma ** torch.arange(len(ended), device=ended.device)[:, None]
    last, rows = counts.sum(0) - 1, torch.arange(ended.shape[1], device=ended.device)
    factor = gamma ** (last + 1) * ~window.terminated[last, rows]
    next_obs = solorl.map_fields(itemgetter((last, rows)), window.next_obs)
    return (counts * discounts * window.reward).sum(0), factor, next_obs


def first_obs(window: solorl.Transition) -> Tensor:
    return solorl.map_fields(itemgetter(0), window.obs)


def mean_of(log_probs: Tensor, atoms: Tensor) -> Tensor:
    return (log_probs.exp() * atoms).sum(-1)


def project(returns: Tensor, probs: Tensor, atoms: Tensor) -> Tensor:
    """Split the probability of each of the [batch, atom] returns between its neighbouring atoms, keeping the mean."""
    below = torch.bucketize(returns, atoms[1:-1])
    upper_share = probs * ((returns - atoms[below]) / atoms.diff()[below]).clamp(0, 1)
    return torch.zeros_like(probs).scatter_add(-1, below, probs - upper_share).scatter_add(-1, below + 1, upper_share)


def critic_loss(
    policy: Policy, critic: Critic, target: Critic, window: solorl.Transition, gamma: Tensor, alpha: Tensor, args: Args
) -> tuple[Tensor, Tensor]:
    """Returns the cross-entropy against the n-step target, and the Q-values.

    The target is the n rewards plus gamma^n Z'(s', a'), from the target critic with the lower mean.
    """
    with torch.no_grad():
        reward_sum, factor, next_obs = n_step_return(window, gamma)
        next_features = policy.features(next_obs)
        next_action, next_log_prob = policy.sample(next_features)
    size = len(factor)
    inputs, next_inputs = [policy.features(first_obs(window)), window.action[0]], [next_features, next_action]
    if args.num_blocks:  # critic and target both get (s, a) and (s', a'), so their batch statistics match
        inputs = next_inputs = [torch.cat(pair) for pair in zip(inputs, next_inputs, strict=True)]
    with torch.no_grad():
        first, second = target(*next_inputs)[:, -size:]
        lower = first.where((mean_of(first, critic.atoms) < mean_of(second, critic.atoms))[:, None], second)
        next_returns = critic.atoms - alpha * next_log_prob[:, None] if args.soft_target else critic.atoms
        probs = project(reward_sum[:, None] + factor[:, None] * next_returns, lower.exp(), critic.atoms)
    log_probs = critic(*inputs)[:, :size]
    return -(probs * log_probs).sum(-1).mean(), mean_of(log_probs, critic.atoms)


def actor_loss(policy: Policy, critic: Critic, obs: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the mean of alpha log p(a) - min Q(s, a) over sampled actions (SAC's equation 9), and the entropy."""
    with torch.no_grad():
        features = policy.features(obs)
    action, log_prob = policy.sample(features)
    return (alpha * log_prob - mean_of(critic(features, action), critic.atoms).min(0).values).mean(), -log_prob.mean()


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
        reward_normalizer = solorl.RewardNormalizer(args.gamma, enabled=args.norm_reward).to(run.device)
        optimizer_type = solorl.SOAP if args.optimizer == "soap" else solorl.Adam
        actor_optimizer = optimizer_type(policy.actor, temperature, lr=args.learning_rate)
        critic_optimizer = optimizer_type(critic, policy.encoder, lr=args.learning_rate)
        data = run.read_dataset(args.dataset)
        replay = solorl.Replay(envs, args.buffer_size, budget=args.total_timesteps, start_with=data)
        terminates = torch.tensor(False, device=run.device)
        run.keep(policy, critic=critic, target=target, temperature=temperature, reward_normalizer=reward_normalizer)
        run.keep(actor_optimizer=actor_optimizer, critic_optimizer=critic_optimizer, replay=replay)
        run.keep(terminates=terminates)

        @run.compile
        def update_critic(window: solorl.Transition, gamma: Tensor) -> dict[str, Tensor]:
            policy.normalizer.update(first_obs(window))  # statistics follow the training batches
            window.reward = reward_normalizer(window)
            loss, q_values = critic_loss(policy, critic, target, window, gamma, temperature(), args)
            solorl.minimize(loss, critic_optimizer)
            renormalize_blocks(critic.layers)
            polyak_average(target_weights, weights, args.tau)
            return {"losses/qf_loss": loss, "losses/q_values": reward_normalizer.denormalize(q_values.mean())}

        @run.compile
        def update_actor(obs: Tensor, target_std: Tensor) -> dict[str, Tensor]:
            alpha = temperature()
            policy.train()  # only the network being updated uses batch statistics
            critic.eval()
            loss, entropy = actor_loss(policy, critic, obs, alpha)
            policy.eval()
            critic.train()
            target_entropy = envs.spaces.action_size * (math.sqrt(2 * math.pi * math.e) * target_std).log()
            alpha_loss = temperature.loss(entropy, target_entropy) if args.autotune else 0
            solorl.minimize(loss + alpha_loss, actor_optimizer)  # the two losses share no parameters
            renormalize_blocks(policy.actor)
            return {"losses/actor_loss": loss, "losses/entropy": entropy, "losses/alpha": alpha}

        held_noise = HeldNoise(torch.empty(envs.num_envs, envs.spaces.action_size, device=run.device))
        obs = envs.reset()
        while run.unfinished():
            with torch.inference_mode():
                if is_random := run.step < args.learning_starts:
                    policy.normalizer.update(obs)
                noise = held_noise(features := policy.features(obs), args.max_hold, in_full=is_random)
                # During the warm-up, erf maps the Gaussian noise to uniform actions.
                action = torch.erf(noise / math.sqrt(2)) if is_random else policy.sample(features, noise)[0]
                envs.send(policy.to_bounds(action))  # the environments step during the updates

            left = 1 - 0.95 * run.progress
            if args.anneal_lr:
                solorl.scale_lr(actor_optimizer, left)
                solorl.scale_lr(critic_optimizer, left)
            target_std = torch.tensor(args.target_std * (left if args.anneal_std else 1.0), device=run.device)
            rising = discount(run.step, run.progress, args)
            gamma = reward_normalizer.gamma = torch.where(terminates, rising, args.gamma)
            warm_up = max(args.learning_starts, envs.num_envs)  # the replay is empty during the first step
            for n in run.new_updates(warm_up, args.train_frequency, args.gradient_steps):
                window = replay.sample_windows(args.batch_size, args.n_step)
                run.log(update_critic(window, gamma))
                if n % args.policy_frequency == 0:
                    run.log(update_actor(first_obs(window), target_std))

            step = envs.receive()
            replay.add(step.transition(obs, action))
            terminates |= step.terminated.any()
            obs = step.obs
    return run.result


if __name__ == "__main__":
    solorl.main(train, Args)
