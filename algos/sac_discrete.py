"""Soft Actor-Critic for Discrete actions.

Christodoulou, 2019, "Soft Actor-Critic for Discrete Action Settings" (arXiv:1910.07207): SAC in which every
expectation over actions is an exact sum.

Departures from the paper: the entropy target is a fraction of the allowed actions' maximum entropy, and is annealed as
in Xu et al., 2021 (arXiv:2112.02852), but linearly. The paper's --target-entropy-scale 0.98 --no-anneal-entropy keeps
the policy nearly uniform. The temperature is learned in log space, and with --autotune the critic target counts only
entropy above the target. Target critics use Polyak averaging, not hard updates. Actor and critics are updated in one
step, so the actor sees the Q-values from before it. Exploration noise is repeated for several steps, as in FlashSAC.
Observations are standardised by replay-batch statistics and clipped to +-10, rewards are normalised instead of clipped,
and the learning rate is annealed; each has a flag. The networks are small MLPs, with defaults retuned for small tasks.
An image encoder (output scaled by 0.25) is shared, is trained only by the critic loss and has no target copy.

    python algos/sac_discrete.py --env-id CartPole-v1
"""

import copy
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

import solorl
from solorl import Count, Depth, Fraction, NonNegative, Rate, Size, Whole, Width

SCRIPT = solorl.Script(globals(), family="sac", actions=["discrete"], masks=True, images=True)


@dataclass(kw_only=True)
class Args(solorl.Args):
    """SAC for discrete actions."""

    num_envs: Count = 8
    """parallel environments"""
    buffer_size: Count = 200_000
    """transitions kept for replay"""
    dataset: str | None = None
    """a Minari dataset id or folder to prefill the replay buffer with"""
    learning_starts: Whole = solorl.by_budget(5_000, under=50_000, towards=0)
    """steps of random actions before the first update; for budgets under 50,000 the default falls linearly to 0"""
    train_frequency: Count = solorl.by_budget(8, under=100_000, towards=1)
    """steps between rounds of updates; for budgets under 100,000 the default falls linearly to 1"""
    gradient_steps: Size = 1
    """updates after every --train-frequency steps"""
    batch_size: Size = 128
    """transitions in each update"""
    learning_rate: NonNegative = 1e-3
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to zero"""
    gamma: Fraction = 0.99
    """the discount factor"""
    tau: Rate = 0.02
    """the Polyak averaging rate of the target critics"""
    alpha: NonNegative = 0.02
    """the initial entropy temperature"""
    autotune: bool = True
    """adjust the temperature to hold the entropy at its target"""
    target_entropy_scale: Fraction = 0.7
    """the initial entropy target, as a fraction of the maximum entropy over the allowed actions"""
    anneal_entropy: bool = True
    """lower the entropy target linearly to a tenth of its initial value"""
    max_hold: Size = 16
    """the most steps that a sample of exploration noise is repeated for; 1 resamples at every step"""
    norm_obs: bool = True
    """standardise observations by running statistics"""
    norm_reward: bool = True
    """centre and scale rewards by running statistics"""
    hidden_size: Width = 128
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
    """A categorical distribution."""

    def __init__(self, spaces: solorl.Spaces, args: Args) -> None:
        super().__init__()
        self.normalizer = solorl.ObsNormalizer(spaces, enabled=args.norm_obs)
        self.encoder = solorl.Encoder(spaces)
        self.distribution = solorl.ActionDistribution(spaces)
        self.actor = network(self.encoder.size, self.distribution.size, args)

    def features(self, obs: Tensor) -> Tensor:
        return self.encoder(self.normalizer(obs))

    def forward(self, obs: Tensor) -> Tensor:
        """The logits."""
        return self.actor(self.features(obs))

    def act(
        self, obs: Tensor, state: Tensor | None = None, mask: Tensor | None = None, stochastic: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        return self.distribution.draw(self(obs), mask, stochastic), state

    def probs_and_entropy(self, features: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        logits = self.actor(features)
        # With -inf, the entropy's 0 log 0 would be NaN.
        log_probs = (logits if mask is None else logits.masked_fill(~mask, -1e30)).log_softmax(-1)
        probs = log_probs.exp()
        return probs, -(probs * log_probs).sum(-1)


class Critic(nn.Module):
    """Two stacked Q-networks on the policy's features. Returns [2, batch, action]."""

    def __init__(self, inputs: int, actions: int, args: Args) -> None:
        super().__init__()
        self.layers = solorl.stacked([network(inputs, actions, args) for _ in range(2)])

    def forward(self, features: Tensor) -> Tensor:
        return self.layers(features)


@dataclass
class HeldNoise:
    """Gumbel noise for sampling by argmax of the logits. Each sample is repeated for a Zipf(2) number of steps."""

    noise: Tensor
    steps_left: int = 0

    def __call__(self, max_hold: int) -> Tensor:
        if not self.steps_left:
            self.noise = -torch.empty_like(self.noise).exponential_().log()
            self.steps_left = min(np.random.zipf(2), max_hold)
        self.steps_left -= 1
        return self.noise


class Temperature(nn.Module):
    def __init__(self, alpha: float) -> None:
        super().__init__()
        self.start = alpha
        self.log_factor = nn.Parameter(torch.zeros(()))

    def forward(self) -> Tensor:
        return self.start * self.log_factor.detach().exp()

    def loss(self, entropy: Tensor, target_entropy: Tensor) -> Tensor:
        """The paper's equation 11, in log alpha: entropy below the target raises the temperature."""
        return self.log_factor * (entropy.detach() - target_entropy)


def soft_value(
    policy: Policy, features: Tensor, mask: Tensor | None, q_values: Tensor, alpha: Tensor
) -> tuple[Tensor, Tensor]:
    """V(s) = sum_a p(a) (min Q(s, a) - alpha log p(a)), the paper's equation 10, and the policy's entropy."""
    probs, entropy = policy.probs_and_entropy(features, mask)
    return (probs * q_values.amin(0)).sum(-1) + alpha * entropy, entropy


def sac_loss(
    policy: Policy,
    critic: Critic,
    target: Critic,
    temperature: Temperature,
    batch: solorl.Transition,
    entropy_scale: Tensor,
    args: Args,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The sum of the critic, actor and temperature losses. Each has gradients only for its own parameters."""
    alpha = temperature()
    choices = torch.full_like(batch.reward, policy.distribution.size) if batch.mask is None else batch.mask.sum(-1)
    target_entropy = entropy_scale * choices.log().mean()
    with torch.no_grad():
        next_features = policy.features(batch.next_obs)
        next_value, _ = soft_value(policy, next_features, batch.next_mask, target(next_features), alpha)
        if args.autotune:  # otherwise entropy acts as a survival bonus, which can outweigh a terminal reward
            next_value -= alpha * target_entropy
        q_target = batch.reward + args.gamma * next_value * ~batch.terminated
    features = policy.features(batch.obs)
    q_values = critic(features)
    q_taken = q_values.take_along_dim(batch.action[None], dim=-1).squeeze(-1)
    critic_loss = nn.functional.mse_loss(q_taken, q_target.expand(2, -1))

    value, entropy = soft_value(policy, features.detach(), batch.mask, q_values.detach(), alpha)
    actor_loss = -value.mean()  # equation 12
    alpha_loss = temperature.loss(entropy.mean(), target_entropy) if args.autotune else 0
    return critic_loss + actor_loss + alpha_loss, {
        "losses/qf_loss": critic_loss,
        "losses/q_values": q_taken.mean(),
        "losses/actor_loss": actor_loss,
        "losses/entropy": entropy.mean(),
        "losses/alpha": alpha,
    }


@torch.no_grad()
def polyak_average(target_weights: list[nn.Parameter], weights: list[nn.Parameter], tau: float) -> None:
    for old, new in zip(target_weights, weights, strict=True):
        old.lerp_(new, tau)


def train(args: Args) -> solorl.Result:
    with solorl.Run(args, script=SCRIPT) as run:
        envs = run.envs
        policy = Policy(envs.spaces, args).to(run.device)
        critic = Critic(policy.encoder.size, policy.distribution.size, args).to(run.device)
        target = copy.deepcopy(critic)
        weights, target_weights = [*critic.parameters()], [*target.parameters()]
        temperature = Temperature(args.alpha).to(run.device)
        optimizer = solorl.Adam(policy, critic, temperature, lr=args.learning_rate)
        data = run.read_dataset(args.dataset)
        replay = solorl.Replay(envs, args.buffer_size, budget=args.total_timesteps, start_with=data)
        reward_normalizer = solorl.RewardNormalizer(args.gamma, enabled=args.norm_reward, size=10).to(run.device)
        run.keep(policy, critic=critic, target=target, temperature=temperature, replay=replay)
        run.keep(reward_normalizer=reward_normalizer, optimizer=optimizer)

        @run.compile
        def update(batch: solorl.Transition, entropy_scale: Tensor) -> dict[str, Tensor]:
            policy.normalizer.update(batch.obs)  # statistics follow the training batches
            batch.reward = reward_normalizer(batch)
            loss, metrics = sac_loss(policy, critic, target, temperature, batch, entropy_scale, args)
            solorl.minimize(loss, optimizer)
            polyak_average(target_weights, weights, args.tau)
            return metrics | {"losses/q_values": reward_normalizer.denormalize(metrics["losses/q_values"])}

        held_noise = HeldNoise(torch.empty(envs.num_envs, policy.distribution.size, device=run.device))
        obs = envs.reset()
        while run.unfinished():
            if args.anneal_lr:
                solorl.scale_lr(optimizer, 1 - run.progress)
            left = 1 - 0.9 * run.progress if args.anneal_entropy else 1.0
            entropy_scale = torch.tensor(args.target_entropy_scale * left, device=run.device)
            with torch.inference_mode():
                logits = policy(obs) * (run.step >= args.learning_starts)  # uniform until then
                action = policy.distribution.draw(logits + held_noise(args.max_hold), envs.mask)
                step = envs.step(action)
            replay.add(step.transition(obs, action))
            obs = step.obs

            for _ in run.new_updates(args.learning_starts, args.train_frequency, args.gradient_steps):
                run.log(update(replay.sample(args.batch_size), entropy_scale))
    return run.result


if __name__ == "__main__":
    solorl.main(train, Args)
