"""CEM-RL: a Gaussian population of actors, half of which take TD3 gradient steps before they are evaluated.

Pourchot and Sigaud, 2019, "CEM-RL: Combining evolutionary and gradient-based methods for policy search"
(arXiv:1810.01222), in its CEM-TD3 form. The saved policy is the population mean.

Departures from the paper: all critic updates come first, and then the actors train in parallel on the same minibatches.
Hidden layers are 256 wide, not 400 and 300. Observations are standardised and clipped to +-10, and rewards are
normalised; each has a flag. A short budget gets a shorter warm-up, a larger tau and a lower initial variance. Actions
and noise are rescaled to [-1, 1]. An image encoder (output scaled by 0.25) is shared, is trained only by the critic
loss and has no target copy.

    python algos/cem_rl.py --env-id Pendulum-v1
"""

import copy
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor, nn

import solorl
from solorl import Count, Depth, Fraction, NonNegative, Rate, Repeats, Size, Whole, Width

SCRIPT = solorl.Script(globals(), family="es", actions=["continuous"], needs_bounds=True, images=True, bfloat16=True)


@dataclass(kw_only=True)
class Args(solorl.Args):
    """CEM-RL for continuous actions."""

    env_id: str = "Pendulum-v1"
    """a gymnasium id, module:Class, or module:Name-v0 to import the module that registers it"""
    total_timesteps: Count = 1_000_000
    """the budget, in steps summed over environments"""
    buffer_size: Count = 1_000_000
    """transitions kept for replay"""
    dataset: str | None = None
    """a Minari dataset id or folder to prefill the replay buffer with"""
    learning_starts: Whole = solorl.by_budget(10_000, under=100_000, towards=0)
    """steps of plain CEM before the first gradient step; for budgets under 100,000 the default falls linearly to 0"""
    num_envs: Count = 10
    """parallel environments; if fewer than the population, members wait for a free one"""
    population_size: Repeats = 10
    """actors in a generation; the distribution is refitted to the better half"""
    init_variance: NonNegative = solorl.by_budget(1e-3, under=1_000_000, towards=1e-4)
    """the initial weight variance and extra variance; for budgets under 1,000,000 the default falls linearly to 1e-4"""
    final_variance: NonNegative = 1e-5
    """the final value of the extra variance, which is added after each refit to prevent collapse"""
    variance_decay: Fraction = 0.95
    """each generation multiplies the extra variance's distance from --final-variance by this"""
    updates_per_step: Annotated[NonNegative, solorl.Limit(10_000)] = 1.0
    """gradient steps for the critics and for each trained actor, per environment step of the last generation"""
    batch_size: Size = 100
    """transitions in each update"""
    learning_rate: NonNegative = 1e-3
    """Adam's learning rate"""
    gamma: Fraction = 0.99
    """the discount factor"""
    tau: Rate = solorl.by_budget(0.005, under=100_000, towards=0.03)
    """the Polyak averaging rate of the target critics; for budgets under 100,000 the default rises linearly to 0.03"""
    policy_noise: NonNegative = 0.2
    """the standard deviation of the target policy smoothing noise"""
    noise_clip: NonNegative = 0.5
    """clip the target policy noise to plus or minus this"""
    norm_obs: bool = True
    """standardise observations by running statistics"""
    norm_reward: bool = True
    """centre and scale rewards by running statistics"""
    hidden_size: Width = 256
    """the width of each hidden layer"""
    num_layers: Depth = 2
    """hidden layers in each network"""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.population_size < 2:
            raise solorl.UserError("--population-size must be at least 2.")


def network(inputs: int, outputs: int, args: Args, activation: type[nn.Module]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for _ in range(args.num_layers):
        layers += [nn.Linear(inputs, args.hidden_size), activation()]
        inputs = args.hidden_size
    return nn.Sequential(*layers, nn.Linear(inputs, outputs))


class Policy(nn.Module):
    """A deterministic actor, or `members` of them stacked. `stochastic` has no effect."""

    def __init__(self, spaces: solorl.Spaces, args: Args, members: int = 1) -> None:
        super().__init__()
        self.normalizer = solorl.ObsNormalizer(spaces, enabled=args.norm_obs)
        self.encoder = solorl.Encoder(spaces)
        actors = [network(self.encoder.size, spaces.action_size, args, nn.Tanh) for _ in range(members)]
        self.actor = solorl.stacked(actors)
        self.to_bounds = solorl.ActionScaler(spaces, require_bounds=True)

    def features(self, obs: Tensor) -> Tensor:
        return self.encoder(self.normalizer(obs))

    def forward(self, obs: Tensor) -> Tensor:
        """The first member's action, between -1 and 1."""
        return self.all_members(self.features(obs))[0]

    def all_members(self, features: Tensor) -> Tensor:
        """Returns [member, batch, action], from shared features or from per-member [member, batch, feature] ones."""
        return self.actor(features).tanh()

    def act(
        self, obs: Tensor, state: Tensor | None = None, mask: Tensor | None = None, stochastic: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        return self.to_bounds(self(obs)), state


class Critic(nn.Module):
    """Two stacked Q-networks on the policy's features. Returns [count, batch], from the first `count` of them."""

    def __init__(self, inputs: int, args: Args) -> None:
        super().__init__()
        self.layers = solorl.stacked([network(inputs, 1, args, nn.LeakyReLU) for _ in range(2)])

    def forward(self, features: Tensor, action: Tensor, count: int = 2) -> Tensor:
        return self.layers(torch.cat([features, action], -1).expand(count, -1, -1)).squeeze(-1)


def smoothed(action: Tensor, args: Args) -> Tensor:
    """Target policy smoothing (TD3's equation 14), clipped to the action bounds."""
    noise = (args.policy_noise * torch.randn_like(action)).clamp(-args.noise_clip, args.noise_clip)
    return (action + noise).clamp(-1, 1)


def critic_loss(
    target_policy: Policy, critic: Critic, target: Critic, batch: solorl.Transition, args: Args
) -> tuple[Tensor, Tensor]:
    """Returns the MSE against r + gamma min Q'(s', a'), and the Q-values. a' is the smoothed target action."""
    with torch.no_grad():
        next_features = target_policy.features(batch.next_obs)
        next_action = smoothed(target_policy.all_members(next_features)[0], args)
        next_value = target(next_features, next_action).amin(0)
        q_target = batch.reward + args.gamma * next_value * ~batch.terminated
    q_values = critic(target_policy.features(batch.obs), batch.action)
    return nn.functional.mse_loss(q_values, q_target.expand(2, -1)), q_values


def actor_loss(learners: Policy, critic: Critic, obs: Tensor) -> Tensor:
    """Each learner maximises the first critic. The losses are summed, so each gets the gradient it would get alone."""
    with torch.no_grad():
        features = learners.features(obs)
    actions = learners.all_members(features)
    q_values = critic(features.repeat(len(actions), 1), actions.flatten(0, 1), count=1)
    return -q_values.sum() / len(features)


def refit(weights: Tensor, returns: Tensor, old_mean: Tensor, extra_variance: Tensor) -> tuple[Tensor, Tensor]:
    """The paper's equations 1 and 3: the elite half's weighted mean, and its variance around the old mean."""
    elites = weights[returns.topk(len(weights) // 2).indices]
    share = 1 / torch.arange(1, len(elites) + 1, device=weights.device)
    share = share[None] / share.sum()
    return share @ elites, share @ (elites - old_mean).square() + extra_variance


@torch.no_grad()
def polyak_average(target_weights: list[nn.Parameter], weights: list[nn.Parameter], tau: float) -> None:
    for old, new in zip(target_weights, weights, strict=True):
        old.lerp_(new, tau)


def train(args: Args) -> solorl.Result:
    with solorl.Run(args, script=SCRIPT) as run:
        envs, half = run.envs, args.population_size // 2
        policy, target_policy, learners, population = (
            Policy(envs.spaces, args, members).to(run.device) for members in (1, 1, half, args.population_size)
        )
        for other in (target_policy, learners, population):
            other.normalizer, other.encoder = policy.normalizer, policy.encoder
        variance = torch.full_like(solorl.member_weights(policy.actor), args.init_variance)
        extra_variance, updates_due = variance.new_tensor(args.init_variance), torch.tensor(0)
        critic = Critic(policy.encoder.size + envs.spaces.action_size, args).to(run.device)
        target = copy.deepcopy(critic)
        critic_weights, target_weights = [*critic.parameters()], [*target.parameters()]
        actor_optimizer = solorl.Adam(learners.actor, lr=args.learning_rate)
        unused_optimizer = copy.deepcopy(actor_optimizer.state_dict())
        critic_optimizer = solorl.Adam(critic, policy.encoder, lr=args.learning_rate)
        data = run.read_dataset(args.dataset)
        replay = solorl.Replay(envs, args.buffer_size, budget=args.total_timesteps, ordered=False, start_with=data)
        reward_normalizer = solorl.RewardNormalizer(args.gamma, enabled=args.norm_reward, size=10).to(run.device)
        run.keep(policy, variance=variance, extra_variance=extra_variance, updates_due=updates_due, replay=replay)
        run.keep(critic=critic, target=target, actor_optimizer=actor_optimizer, critic_optimizer=critic_optimizer)
        run.keep(reward_normalizer=reward_normalizer)

        @run.compile
        def update_critic(batch: solorl.Transition) -> dict[str, Tensor]:
            batch.reward = reward_normalizer(batch)
            loss, q_values = critic_loss(target_policy, critic, target, batch, args)
            solorl.minimize(loss, critic_optimizer)
            polyak_average(target_weights, critic_weights, args.tau)
            return {"losses/qf_loss": loss, "losses/q_values": reward_normalizer.denormalize(q_values.mean())}

        @run.compile
        def update_learners(obs: Tensor) -> dict[str, Tensor]:
            loss = actor_loss(learners, critic, obs)
            solorl.minimize(loss, actor_optimizer)
            return {"losses/actor_loss": loss / half}

        envs.reset()
        while run.unfinished():
            mean = solorl.member_weights(policy.actor)
            weights = mean + variance.sqrt() * torch.randn(args.population_size, mean.shape[1], device=run.device)

            updates = int(updates_due)
            updates_due.zero_()  # so that a run interrupted during the updates does not repeat them
            for learner, turn in zip(weights[:half], torch.arange(updates).tensor_split(half), strict=True):
                solorl.set_member_weights(target_policy.actor, learner[None])
                for _ in range(len(turn)):
                    run.log(update_critic(replay.sample(args.batch_size)))
                    run.stop_if_asked()
            solorl.set_member_weights(learners.actor, weights[:half])
            actor_optimizer.load_state_dict(unused_optimizer)  # reset Adam for the new actors
            for _ in range(updates):
                run.log(update_learners(replay.sample(args.batch_size).obs))
                run.stop_if_asked()
            weights[:half] = solorl.member_weights(learners.actor)

            solorl.set_member_weights(population.actor, weights)
            played = solorl.play_episodes(
                envs,
                len(weights),
                lambda obs: population.all_members(policy.features(obs)[:, None])[:, 0],
                policy.to_bounds,
            )
            replay.add(played.transitions)
            policy.normalizer.update(played.transitions.obs)
            updates_due.fill_(
                round(args.updates_per_step * int(played.lengths.sum())) * (run.step >= args.learning_starts)
            )

            extra_variance.lerp_(variance.new_tensor(args.final_variance), 1 - args.variance_decay)
            mean, variance[:] = refit(weights, played.returns, mean, extra_variance)
            solorl.set_member_weights(policy.actor, mean)
            run.log({"charts/weight_std": variance.mean().sqrt()} | played.charts())
    return run.result


if __name__ == "__main__":
    solorl.main(train, Args)
