"""TD3 with behaviour cloning, which learns from a dataset with bounded Box actions.

Fujimoto and Gu, 2021, "A Minimalist Approach to Offline Reinforcement Learning" (arXiv:2106.06860): TD3 with a cloning
term in the actor loss, which keeps the actor near actions that the critics were trained on.

Departures from the paper: standardised observations are clipped to +-10, with no 0.001 added to the standard deviation.
Rewards are normalised, unless --no-norm-reward. The mean |Q| that scales the actor loss is taken at the actor's
actions, and the effective horizon is added to it when normalisation has centred Q. The cloning loss is a mean over
action dimensions, weighted by the dataset action's advantage over the actor's, unless --beta 0. Actions and noise are
rescaled to [-1, 1]. An image encoder (output scaled by 0.25) is shared, is trained only by the critic loss and has no
target copy. The paper trains for a million updates.

    python algos/td3_bc.py --dataset mine/hopper-v0
"""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import solorl
from solorl import Count, Depth, Fraction, NonNegative, Rate, Size, Width

SCRIPT = solorl.Script(globals(), family="td3", actions=["continuous"], needs_bounds=True, images=True)
LOG_WEIGHT_RANGE = (-3.0, 2.0)  # so that a few transitions cannot dominate an update


@dataclass(kw_only=True)
class Args(solorl.OfflineArgs):
    """TD3 with behaviour cloning."""

    policy_frequency: Count = 2
    """critic updates for each update of the actor and the target networks"""
    batch_size: Size = 256
    """transitions in each update"""
    learning_rate: NonNegative = 3e-4
    """Adam's learning rate"""
    gamma: Fraction = 0.99
    """the discount factor"""
    tau: Rate = 0.005
    """the Polyak averaging rate of the target networks, applied after each actor update"""
    alpha: NonNegative = 2.5
    """the weight of the Q-value term relative to the cloning loss"""
    beta: NonNegative = 2.0
    """the inverse temperature of the cloning loss's advantage weights; 0 is unweighted, as in the paper"""
    policy_noise: NonNegative = 0.2
    """the standard deviation of the target policy smoothing noise"""
    noise_clip: NonNegative = 0.5
    """clip the target policy noise to plus or minus this"""
    norm_obs: bool = True
    """standardise observations by the dataset's statistics"""
    norm_reward: bool = True
    """centre and scale rewards by running statistics"""
    hidden_size: Width = 256
    """the width of each hidden layer"""
    num_layers: Depth = 2
    """hidden layers in each network"""


def network(inputs: int, outputs: int, args: Args) -> nn.Sequential:
    layers: list[nn.Module] = []
    for _ in range(args.num_layers):
        layers += [nn.Linear(inputs, args.hidden_size), nn.ReLU()]
        inputs = args.hidden_size
    return nn.Sequential(*layers, nn.Linear(inputs, outputs))


class Policy(nn.Module):
    """A deterministic actor, as in td3.py."""

    def __init__(self, spaces: solorl.Spaces, args: Args) -> None:
        super().__init__()
        self.normalizer = solorl.ObsNormalizer(spaces, enabled=args.norm_obs)
        self.encoder = solorl.Encoder(spaces)
        self.actor = network(self.encoder.size, spaces.action_size, args)
        self.to_bounds = solorl.ActionScaler(spaces, require_bounds=True)

    def features(self, obs: Tensor) -> Tensor:
        return self.encoder(self.normalizer(obs))

    def forward(self, obs: Tensor) -> Tensor:
        """The action, between -1 and 1."""
        return self.choose(self.features(obs))

    def choose(self, features: Tensor) -> Tensor:
        return self.actor(features).tanh()

    def act(
        self, obs: Tensor, state: Tensor | None = None, mask: Tensor | None = None, stochastic: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        return self.to_bounds(self(obs)), state


class Critic(nn.Module):
    """Two stacked Q-networks on the policy's features. Returns [count, batch], from the first `count` of them."""

    def __init__(self, inputs: int, args: Args) -> None:
        super().__init__()
        self.layers = solorl.stacked([network(inputs, 1, args) for _ in range(2)])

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
        next_action = smoothed(target_policy.choose(next_features), args)
        next_value = target(next_features, next_action).amin(0)
        q_target = batch.reward + args.gamma * next_value * ~batch.terminated
    q_values = critic(target_policy.features(batch.obs), batch.action)
    return nn.functional.mse_loss(q_values, q_target.expand(2, -1)), q_values


def actor_loss(policy: Policy, critic: Critic, batch: solorl.Transition, args: Args) -> tuple[Tensor, Tensor]:
    """Returns the loss (the paper's equations 3 and 5) and its cloning term. Dividing by |Q| removes reward units."""
    with torch.no_grad():
        features = policy.features(batch.obs)
    action = policy.choose(features)
    (q_values,) = critic(features, action, count=1)
    with torch.no_grad():
        advantage = critic(features, batch.action, count=1)[0] - q_values
        weight = (args.beta * advantage / (advantage.std(correction=0) + 1e-30)).clamp(*LOG_WEIGHT_RANGE).exp()
        weight /= weight.min()  # weights below the paper's 1 would let the actor exploit the critic
    distance = (weight * (action - batch.action).square().mean(-1)).mean()
    size = q_values.detach().abs().mean()
    if args.norm_reward:  # centring removed the mean reward from |Q|, so add the value of a reward of 1 per step
        size = size + 1 / (1 - args.gamma * (~batch.terminated).float().mean()).clamp(min=1e-3)
    return distance - args.alpha * q_values.mean() / size.clamp(min=1e-30), distance


@torch.no_grad()
def polyak_average(target_weights: list[nn.Parameter], weights: list[nn.Parameter], tau: float) -> None:
    for old, new in zip(target_weights, weights, strict=True):
        old.lerp_(new, tau)


def train(args: Args) -> solorl.Result:
    with solorl.OfflineRun(args, script=SCRIPT) as run:
        data = run.dataset
        policy = Policy(data.spaces, args).to(run.device)
        policy.normalizer.fit(batch.obs for batch in data.batches())
        critic = Critic(policy.encoder.size + data.spaces.action_size, args).to(run.device)
        target_policy, target = copy.deepcopy(policy), copy.deepcopy(critic)
        target_policy.normalizer, target_policy.encoder = policy.normalizer, policy.encoder  # shared, not copied
        weights = [*policy.actor.parameters(), *critic.parameters()]
        target_weights = [*target_policy.actor.parameters(), *target.parameters()]
        actor_optimizer = solorl.Adam(policy.actor, lr=args.learning_rate)
        critic_optimizer = solorl.Adam(critic, policy.encoder, lr=args.learning_rate)
        reward_normalizer = solorl.RewardNormalizer(args.gamma, enabled=args.norm_reward, size=10).to(run.device)
        run.keep(policy, critic=critic, target_policy=target_policy, target=target)
        run.keep(
            actor_optimizer=actor_optimizer, critic_optimizer=critic_optimizer, reward_normalizer=reward_normalizer
        )

        @run.compile
        def update_critic(batch: solorl.Transition) -> dict[str, Tensor]:
            batch.reward = reward_normalizer(batch)
            loss, q_values = critic_loss(target_policy, critic, target, batch, args)
            solorl.minimize(loss, critic_optimizer)
            return {"losses/qf_loss": loss, "losses/q_values": reward_normalizer.denormalize(q_values.mean())}

        @run.compile
        def update_actor_and_targets(batch: solorl.Transition) -> dict[str, Tensor]:
            loss, distance = actor_loss(policy, critic, batch, args)
            solorl.minimize(loss, actor_optimizer)
            polyak_average(target_weights, weights, args.tau)
            return {"losses/actor_loss": loss, "losses/cloning_loss": distance}

        while run.unfinished():
            batch = data.sample(args.batch_size)
            run.log(update_critic(batch))
            if run.step % args.policy_frequency == 0:
                run.log(update_actor_and_targets(batch))
    return run.result


if __name__ == "__main__":
    solorl.main(train, Args)
