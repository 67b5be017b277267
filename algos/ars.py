"""Augmented Random Search: step along the best of several random directions, by default with a linear policy.

Mania et al., 2018, "Simple random search provides a competitive approach to reinforcement learning" (arXiv:1803.07055),
version V2-t.

Departures from the paper: the policy has a bias term, and a discrete action is the argmax of its outputs. Standardised
observations are clipped to +-10, and a feature that has been constant so far reads as 0. The paper tunes each task
separately and subtracts the survival bonus from training rewards, as --reward-shift 1 does for Hopper and Walker2d.

    python algos/ars.py --env-id Swimmer-v5
"""

from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor, nn

import solorl
from solorl import Count, Depth, NonNegative, Repeats, Whole

SCRIPT = solorl.Script(
    globals(),
    family="es",
    actions=["discrete", "multi_discrete", "continuous"],
    masks=True,
    scales_rewards=True,
)


@dataclass(kw_only=True)
class Args(solorl.Args):
    """ARS, for discrete and continuous actions."""

    total_timesteps: Count = 2_000_000
    """the budget, in steps summed over environments"""
    num_envs: Count = 32
    """parallel environments; if fewer than twice --num-directions, episodes wait for a free one"""
    num_directions: Repeats = 16
    """random directions in a generation, each evaluated by one episode in either sign"""
    top_directions: Count = 8
    """the number of best-scoring directions that the update uses"""
    noise_std: NonNegative = 0.05
    """the standard deviation of the weights' perturbations"""
    learning_rate: NonNegative = 0.05
    """the step size of each generation's update"""
    reward_shift: float = 0.0
    """subtracted from every reward before learning; metrics show raw returns"""
    norm_obs: bool = True
    """standardise observations by running statistics"""
    hidden_size: Annotated[Whole, solorl.Limit(16_384)] = 0
    """the width of each hidden layer; 0 is a linear policy"""
    num_layers: Depth = 1
    """hidden layers, unless the policy is linear"""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_directions > self.num_directions or not self.noise_std:
            raise solorl.UserError("--top-directions must be at most --num-directions, and --noise-std above 0.")
        if self.num_layers > 1 and not self.hidden_size and not self.resume:
            raise solorl.UserError("--num-layers needs a --hidden-size, without which the policy is linear.")


def network(inputs: int, outputs: int, args: Args) -> nn.Sequential:
    layers: list[nn.Module] = []
    for _ in range(args.num_layers if args.hidden_size else 0):
        layers += [nn.Linear(inputs, args.hidden_size), nn.Tanh()]
        inputs = args.hidden_size
    last = nn.Linear(inputs, outputs)
    nn.init.zeros_(last.weight)  # so that the perturbations alone decide the first actions
    nn.init.zeros_(last.bias)
    return nn.Sequential(*layers, last)


class Policy(nn.Module):
    """A deterministic actor, or `members` of them stacked. `stochastic` has no effect."""

    def __init__(self, spaces: solorl.Spaces, args: Args, members: int = 1) -> None:
        super().__init__()
        self.normalizer = solorl.Normalizer(spaces.obs_size, enabled=args.norm_obs)
        self.distribution = solorl.ActionDistribution(spaces)
        self.actor = solorl.stacked([network(spaces.obs_size, self.distribution.size, args) for _ in range(members)])

    def forward(self, obs: Tensor) -> Tensor:
        """The first member's logits, or its action rescaled to [-1, 1]."""
        return self.actor(self.normalizer(obs)[None])[0]

    def each_member(self, obs: Tensor, mask: Tensor | None = None) -> Tensor:
        """Maps [member, observation] to [member, action]."""
        return self.distribution.draw(self.actor(self.normalizer(obs)[:, None])[:, 0], mask)

    def act(
        self, obs: Tensor, state: Tensor | None = None, mask: Tensor | None = None, stochastic: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        return self.distribution.to_bounds(self.distribution.draw(self(obs), mask)), state


def search_step(returns: Tensor, directions: Tensor, top: int) -> Tensor:
    """sum_k (r_k+ - r_k-) direction_k / (top sigma_R) over the `top` best directions: the paper's algorithm 2.

    `returns` is [2, direction], for the + and - perturbations. sigma_R is the standard deviation of the returns used.
    """
    best = returns.amax(0).topk(top).indices
    along, against = used = returns[:, best]
    return (along - against) @ directions[best] / (top * used.std(correction=0) + 1e-30)


def train(args: Args) -> solorl.Result:
    with solorl.Run(args, script=SCRIPT) as run:
        envs = run.envs
        policy = Policy(envs.spaces, args).to(run.device)
        population = Policy(envs.spaces, args, 2 * args.num_directions).to(run.device)
        population.normalizer = policy.normalizer
        run.keep(policy)

        envs.reset()
        while run.unfinished():
            centre = solorl.member_weights(policy.actor)
            directions = torch.randn(args.num_directions, centre.shape[1], device=run.device)
            noise = torch.cat([directions, -directions])
            solorl.set_member_weights(population.actor, centre + args.noise_std * noise)
            played = solorl.play_episodes(envs, len(noise), population.each_member, policy.distribution.to_bounds)

            returns = played.returns - args.reward_shift * played.lengths
            ascent = search_step(returns.view(2, -1), directions, args.top_directions)
            solorl.set_member_weights(policy.actor, centre + args.learning_rate * ascent)
            policy.normalizer.update(played.transitions.obs)
            run.log({"losses/gradient_norm": ascent.norm()} | played.charts())
    return run.result


if __name__ == "__main__":
    solorl.main(train, Args)
