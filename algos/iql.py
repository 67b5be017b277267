"""Implicit Q-learning, which improves on a dataset without evaluating any action outside it.

Kostrikov et al., 2021, "Offline Reinforcement Learning with Implicit Q-Learning" (arXiv:2110.06169): V fits an upper
expectile of the dataset actions' Q-values, and the policy clones those actions, weighted by advantage.

Departures from the paper: any action space works, and the critics see discrete actions one-hot. The Gaussian's mean is
clipped, not squashed, and its standard deviation has a floor. All losses are computed before any network is updated.
Observations are standardised and clipped to +-10. Rewards are normalised the same way on every task; the paper divides
by the range of returns for locomotion, and on mazes subtracts 1 and uses --expectile 0.9 --beta 10. An image encoder
(output scaled by 0.25) is shared, is trained only by the critic loss and has no target copy. The paper trains for a
million updates.

    python algos/iql.py --dataset mine/hopper-v0
"""

import copy
import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

import solorl
from solorl import Depth, Fraction, NonNegative, Rate, Size, Width

SCRIPT = solorl.Script(
    globals(),
    family="ppo",
    actions=["discrete", "multi_discrete", "continuous", "mixed"],
    masks=True,
    images=True,
)
MAX_WEIGHT = 100.0


@dataclass(kw_only=True)
class Args(solorl.OfflineArgs):
    """Implicit Q-learning."""

    batch_size: Size = 256
    """transitions in each update"""
    learning_rate: NonNegative = 3e-4
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the actor's learning rate to zero on a cosine schedule"""
    gamma: Fraction = 0.99
    """the discount factor"""
    tau: Rate = 0.005
    """the Polyak averaging rate of the target critics"""
    expectile: Fraction = 0.7
    """the expectile that V fits: 0.5 gives the behaviour policy's value, and near 1 that of its best actions"""
    beta: NonNegative = 3.0
    """the inverse temperature of the advantage weights; 0 is behaviour cloning"""
    norm_reward: bool = True
    """centre and scale rewards by running statistics"""
    min_log_std: float = -2.0
    """for continuous actions, a lower limit on the log of the policy's standard deviation"""
    norm_obs: bool = True
    """standardise observations by the dataset's statistics"""
    hidden_size: Width = 256
    """the width of each hidden layer"""
    num_layers: Depth = 2
    """hidden layers in each network"""
    activation: Literal["relu", "tanh"] = "relu"
    """the activation function of the hidden layers"""


def network(inputs: int, outputs: int, args: Args) -> nn.Sequential:
    layers: list[nn.Module] = []
    for _ in range(args.num_layers):
        layers += [nn.Linear(inputs, args.hidden_size), {"relu": nn.ReLU, "tanh": nn.Tanh}[args.activation]()]
        inputs = args.hidden_size
    return nn.Sequential(*layers, nn.Linear(inputs, outputs))


class Policy(nn.Module):
    """A categorical distribution for each discrete part of the action, and a Gaussian for any continuous ones."""

    def __init__(self, spaces: solorl.Spaces, args: Args) -> None:
        super().__init__()
        self.normalizer = solorl.ObsNormalizer(spaces, enabled=args.norm_obs)
        self.encoder = solorl.Encoder(spaces)
        self.distribution = solorl.ActionDistribution(spaces)
        self.actor = network(self.encoder.size, self.distribution.size, args)

    def features(self, obs: Tensor) -> Tensor:
        return self.encoder(self.normalizer(obs))

    def forward(self, obs: Tensor) -> Tensor:
        """The concatenated logits of the discrete parts, followed by the means of any continuous ones."""
        return self.actor(self.features(obs))

    def log_prob(self, features: Tensor, action: Tensor, mask: Tensor | None) -> Tensor:
        return self.distribution.log_prob_and_entropy(self.actor(features), action, mask)[0]

    @torch.no_grad()
    def keep_noise_above(self, min_log_std: float) -> None:
        """On deterministic data, maximum likelihood would drive the standard deviation to zero."""
        for log_std in self.distribution.parameters():
            log_std.clamp_(min=min_log_std)

    def act(
        self, obs: Tensor, state: Tensor | None = None, mask: Tensor | None = None, stochastic: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        return self.distribution.to_bounds(self.distribution.draw(self(obs), mask, stochastic)), state


class Critic(nn.Module):
    """Two stacked Q-networks on the policy's features. Returns [2, batch]."""

    def __init__(self, features: int, spaces: solorl.Spaces, args: Args) -> None:
        super().__init__()
        self.choices = spaces.action_choices
        inputs = features + sum(self.choices) + len(spaces.action_low)
        self.layers = solorl.stacked([network(inputs, 1, args) for _ in range(2)])

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        chosen = [action[:, [i]] == torch.arange(n, device=action.device) for i, n in enumerate(self.choices)]
        inputs = torch.cat([features, *chosen, action[:, len(chosen) :]], -1)
        return self.layers(inputs.expand(2, -1, -1)).squeeze(-1)


def expectile_loss(error: Tensor, expectile: float) -> Tensor:
    """The paper's equation 5: positive errors have weight `expectile`, and negative ones 1 - `expectile`."""
    return (torch.where(error < 0, 1 - expectile, expectile) * error.square()).mean()


def iql_losses(
    policy: Policy, critic: Critic, target: Critic, value: nn.Module, batch: solorl.Transition, args: Args
) -> dict[str, Tensor]:
    features = policy.features(batch.obs)
    fixed = features.detach()
    with torch.no_grad():
        action_value = target(fixed, batch.action).amin(0)
        next_value = value(policy.features(batch.next_obs)).squeeze(-1)
        q_target = batch.reward + args.gamma * next_value * ~batch.terminated  # equation 6
    advantage = action_value - value(fixed).squeeze(-1)
    weight = (args.beta * advantage.detach()).exp().clamp(max=MAX_WEIGHT)  # equation 7
    return {
        "losses/value_loss": expectile_loss(advantage, args.expectile),
        "losses/qf_loss": nn.functional.mse_loss(critic(features, batch.action), q_target.expand(2, -1)),
        "losses/actor_loss": -(weight * policy.log_prob(fixed, batch.action, batch.mask)).mean(),
        "losses/q_values": action_value.mean(),
    }


@torch.no_grad()
def polyak_average(target_weights: list[nn.Parameter], weights: list[nn.Parameter], tau: float) -> None:
    for old, new in zip(target_weights, weights, strict=True):
        old.lerp_(new, tau)


def train(args: Args) -> solorl.Result:
    with solorl.OfflineRun(args, script=SCRIPT) as run:
        data = run.dataset
        policy = Policy(data.spaces, args).to(run.device)
        policy.normalizer.fit(batch.obs for batch in data.batches())
        critic = Critic(policy.encoder.size, data.spaces, args).to(run.device)
        target, value = copy.deepcopy(critic), network(policy.encoder.size, 1, args).to(run.device)
        weights, target_weights = [*critic.parameters()], [*target.parameters()]
        actor_optimizer = solorl.Adam(policy.actor, policy.distribution, lr=args.learning_rate)
        critic_optimizer = solorl.Adam(critic, value, policy.encoder, lr=args.learning_rate)
        reward_normalizer = solorl.RewardNormalizer(args.gamma, enabled=args.norm_reward, size=10).to(run.device)
        run.keep(policy, critic=critic, target=target, value=value)
        run.keep(
            actor_optimizer=actor_optimizer, critic_optimizer=critic_optimizer, reward_normalizer=reward_normalizer
        )

        @run.compile
        def update(batch: solorl.Transition) -> dict[str, Tensor]:
            batch.reward = reward_normalizer(batch)
            losses = iql_losses(policy, critic, target, value, batch, args)
            solorl.minimize(losses["losses/value_loss"] + losses["losses/qf_loss"], critic_optimizer)
            solorl.minimize(losses["losses/actor_loss"], actor_optimizer)
            policy.keep_noise_above(args.min_log_std)
            polyak_average(target_weights, weights, args.tau)
            return losses | {"losses/q_values": reward_normalizer.denormalize(losses["losses/q_values"])}

        while run.unfinished():
            if args.anneal_lr:
                solorl.scale_lr(actor_optimizer, (1 + math.cos(math.pi * run.progress)) / 2)
            run.log(update(data.sample(args.batch_size)))
    return run.result


if __name__ == "__main__":
    solorl.main(train, Args)
