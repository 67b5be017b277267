"""Evolution strategies: estimate the gradient of the return from whole episodes with perturbed weights.

Salimans et al., 2017, "Evolution Strategies as a Scalable Alternative to Reinforcement Learning" (arXiv:1703.03864),
with its mirrored sampling, centred ranks, Adam and weight decay.

Departures from the paper: the population is far smaller, with larger noise and learning rate to suit. Observations are
standardised by running statistics and clipped to +-10. The last layer starts at zero, and tied returns share a rank.
Actions get no noise or binning, a discrete action is the argmax of the outputs, and episodes are not cut short.

    python algos/openes.py --env-id CartPole-v1
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

import solorl
from solorl import Count, Depth, NonNegative, Repeats, Width

SCRIPT = solorl.Script(
    globals(),
    family="es",
    actions=["discrete", "multi_discrete", "continuous"],
    masks=True,
    scales_rewards=True,
)


@dataclass(kw_only=True)
class Args(solorl.Args):
    """OpenES, for discrete and continuous actions."""

    total_timesteps: Count = 2_000_000
    """the budget, in steps summed over environments"""
    num_envs: Count = 64
    """parallel environments; if fewer than the population, members wait for a free one"""
    population_size: Repeats = 64
    """episodes in a generation, in mirrored pairs"""
    noise_std: NonNegative = 0.05
    """the standard deviation of the weights' perturbations"""
    learning_rate: NonNegative = 0.02
    """Adam's learning rate"""
    weight_decay: NonNegative = 0.005
    """the L2 coefficient, added to the gradient"""
    norm_obs: bool = True
    """standardise observations by running statistics"""
    hidden_size: Width = 64
    """the width of each hidden layer"""
    num_layers: Depth = 2
    """hidden layers in each network"""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.population_size % 2 or not self.noise_std:
            raise solorl.UserError("Mirrored pairs need an even --population-size, and a --noise-std above 0.")


def network(inputs: int, outputs: int, args: Args) -> nn.Sequential:
    layers: list[nn.Module] = []
    for _ in range(args.num_layers):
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


def centred_ranks(returns: Tensor) -> Tensor:
    """From -0.5 for the lowest to 0.5 for the highest. Ties share a rank, so that their order adds no gradient."""
    return (returns[:, None] - returns).sign().sum(1) / (2 * (len(returns) - 1))


def search_gradient(returns: Tensor, noise: Tensor) -> Tensor:
    """sum_i F_i noise_i / n, with ranks for F: the paper's algorithm 1. Adam makes its 1 / sigma unnecessary."""
    return centred_ranks(returns) @ noise / len(noise)


def train(args: Args) -> solorl.Result:
    with solorl.Run(args, script=SCRIPT) as run:
        envs = run.envs
        policy = Policy(envs.spaces, args).to(run.device)
        population = Policy(envs.spaces, args, args.population_size).to(run.device)
        population.normalizer = policy.normalizer
        optimizer = solorl.Adam(policy.actor, lr=args.learning_rate)
        run.keep(policy, optimizer=optimizer)

        envs.reset()
        while run.unfinished():
            centre = solorl.member_weights(policy.actor)
            half = torch.randn(args.population_size // 2, centre.shape[1], device=run.device)
            noise = torch.cat([half, -half])
            solorl.set_member_weights(population.actor, centre + args.noise_std * noise)
            played = solorl.play_episodes(envs, len(noise), population.each_member, policy.distribution.to_bounds)

            ascent = search_gradient(played.returns, noise) - args.weight_decay * centre[0]
            # Adam takes a loss, and this one's gradient is -ascent.
            weights = torch.cat([part.flatten() for part in policy.actor.parameters()])
            solorl.minimize(-weights @ ascent, optimizer)
            policy.normalizer.update(played.transitions.obs)
            run.log({"losses/gradient_norm": ascent.norm()} | played.charts())
    return run.result


if __name__ == "__main__":
    solorl.main(train, Args)
