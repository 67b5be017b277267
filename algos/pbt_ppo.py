"""Population-based training of PPO: members train in parallel, and worse ones copy the state of better ones.

Jaderberg et al., 2017, "Population Based Training of Neural Networks" (arXiv:1711.09846), is --strategy truncation. The
default, --strategy cso, moves hyperparameters by the competitive swarm optimiser of Cheng and Jin, 2015. Each member
runs PPO (Schulman et al., 2017).

Departures from the papers: all members are ranked at once, by training return. Each round starts new episodes, so none
spans an exchange. The perturbation factor is sampled from a range, and the swarm has no pull towards the mean.
Hyperparameters change only in exchanges, with no annealing. Each member standardises its observations (clipped to +-10)
and advantages, and clips its gradient. Rewards are normalised by statistics of the whole population. The networks are
small, with orthogonal initialisation, Adam's epsilon is 1e-5, and continuous actions are rescaled to [-1, 1]. A short
budget gets more epochs, as each member has only a share of it.

    python algos/pbt_ppo.py --strategy cso --env-id Walker2d-v3 --env-backend envpool
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

import solorl
from solorl import Count, Depth, NonNegative, Repeats, Size, Whole, Width

SCRIPT = solorl.Script(
    globals(),
    family="ppo",
    actions=["discrete", "multi_discrete", "continuous"],
    masks=True,
)

# The search space is log(value), or -log(1 - value) for the two HORIZONS.
NAMES = ("learning_rate", "clip_coef", "ent_coef", "vf_coef", "gamma", "gae_lambda")
HORIZONS = NAMES[-2:]


@dataclass(kw_only=True)
class Args(solorl.Args):
    """Population-based training of PPO, for discrete and continuous actions."""

    total_timesteps: Count = 4_000_000
    """the budget, in steps summed over all members' environments"""
    population_size: Repeats = 8
    """the number of agents in the population"""
    num_envs: Count = 64
    """parallel environments over all members, rounded up to a multiple of --population-size"""
    strategy: Literal["cso", "truncation", "none"] = "cso"
    """who copies whom: in cso the loser of each random pair, in truncation the worst 20% from the best 20%"""
    round_rollouts: Count = 4
    """rollouts between exchanges; a round is extended until every environment has finished an episode"""
    warmup_rounds: Whole = 2
    """initial rounds with no exchange"""
    perturbation: NonNegative = 2.0
    """truncation: the largest factor by which a copied hyperparameter (or 1 - gamma, 1 - lambda) is perturbed"""
    learning_rate_range: tuple[float, float] = (3e-5, 3e-3)
    """the range of the learning rate"""
    clip_coef_range: tuple[float, float] = (0.05, 0.4)
    """the range of PPO's clip coefficient"""
    ent_coef_range: tuple[float, float] = (1e-5, 2e-2)
    """the range of the entropy bonus's weight"""
    vf_coef_range: tuple[float, float] = (0.1, 2.0)
    """the range of the value loss's weight"""
    gamma_range: tuple[float, float] = (0.9, 0.998)
    """the range of the discount factor"""
    gae_lambda_range: tuple[float, float] = (0.7, 0.99)
    """the range of GAE's lambda"""
    num_steps: Size = 128
    """steps from each environment in a rollout"""
    num_minibatches: Count = 4
    """minibatches that each member's rollout is split into"""
    update_epochs: Repeats = solorl.by_budget(4, under=4_000_000, towards=12)
    """passes over each rollout; for budgets under 4,000,000 the default rises linearly to 12"""
    max_grad_norm: NonNegative = 0.5
    """clip the norm of each member's gradient, of actor and critic together, to this; 0 turns clipping off"""
    target_kl: NonNegative | None = None
    """a member skips a rollout's remaining epochs once its last minibatch's KL from the acting policy exceeds this"""
    norm_reward: bool = True
    """centre and scale rewards by running statistics"""
    hidden_size: Width = 64
    """the width of each hidden layer"""
    num_layers: Depth = 2
    """hidden layers in each network"""
    activation: Literal["relu", "tanh"] = "tanh"
    """the activation function of the hidden layers"""
    init_log_std: float = -0.5
    """for continuous actions, the initial log of the policy's standard deviation"""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.num_envs += -self.num_envs % self.population_size
        if self.perturbation < 1:
            raise solorl.UserError("--perturbation must be 1 or more.")
        for name in NAMES:
            (low, high), limit = getattr(self, f"{name}_range"), 1 if name in HORIZONS else math.inf
            if not 0 < low <= high < limit:
                raise solorl.UserError(f"--{name.replace('_', '-')}-range needs 0 < LOW <= HIGH < {limit}.")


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


class Networks(nn.Sequential):
    """A network for each member, from [..., member, input] to [..., member, output]."""

    def __init__(self, members: int, inputs: int, outputs: int, args: Args, output_gain: float) -> None:
        super().__init__(*solorl.stacked([network(inputs, outputs, args, output_gain) for _ in range(members)]))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(0, -3).transpose(0, 1)).transpose(0, 1).unflatten(0, x.shape[:-2])


class Policy(nn.Module):
    """One member, as in the saved model, or the whole population."""

    def __init__(self, spaces: solorl.Spaces, args: Args, members: int = 1) -> None:
        super().__init__()
        self.normalizer = solorl.Normalizer(members, spaces.obs_size)
        self.distribution = solorl.ActionDistribution(spaces, args.init_log_std, members)
        self.actor = Networks(members, spaces.obs_size, self.distribution.size, args, output_gain=0.01)

    def forward(self, obs: Tensor) -> Tensor:
        """The first member's logits or mean."""
        return self.each_member(obs[:, None])[:, 0]

    def each_member(self, obs: Tensor) -> Tensor:
        return self.actor(self.normalizer(obs))

    def member_state(self) -> list[Tensor]:
        return [*self.parameters(), *self.normalizer.statistics]

    def act(
        self, obs: Tensor, state: Tensor | None = None, mask: Tensor | None = None, stochastic: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        return self.distribution.to_bounds(self.distribution.draw(self(obs), mask, stochastic)), state


class Swarm(nn.Module):
    """The hyperparameters, as [hyperparameter, member]. `compete` and `truncate` return whom each member copies."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        ranges = torch.tensor([getattr(args, f"{name}_range") for name in NAMES])
        self.is_horizon = nn.Buffer(torch.tensor([[name in HORIZONS] for name in NAMES]))
        self.low, self.high = map(nn.Buffer, torch.where(self.is_horizon, -(-ranges).log1p(), ranges.log()).chunk(2, 1))
        self.position = nn.Buffer(self.low.lerp(self.high, torch.rand(len(NAMES), args.population_size)))
        self.velocity = nn.Buffer(torch.zeros_like(self.position))

    def values(self) -> Tensor:
        return torch.where(self.is_horizon, -(-self.position).expm1(), self.position.exp())

    def compete(self, returns: Tensor) -> Tensor:
        pairs = torch.randperm(len(returns))[: len(returns) // 2 * 2].view(2, -1)
        loser, winner = pairs.gather(0, returns[pairs].argsort(0))
        r1, r2 = torch.rand(2, len(NAMES), len(loser))
        gap = self.position[:, winner] - self.position[:, loser]
        self.velocity[:, loser] = r1 * self.velocity[:, loser] + r2 * gap
        self.position[:, loser] = (self.position + self.velocity).clamp(self.low, self.high)[:, loser]
        return torch.arange(len(returns)).index_put((loser,), winner)

    def truncate(self, returns: Tensor, perturbation: float) -> Tensor:
        fifth, shuffled = max(1, round(len(returns) / 5)), torch.randperm(len(returns))  # breaks ties at random
        ranking = shuffled[returns[shuffled].argsort(descending=True)]
        loser, winner = ranking[fifth:][-fifth:], ranking[torch.randint(fifth, (min(fifth, len(returns) - 1),))]
        log_factor = math.log(perturbation) * (2 * torch.rand(len(NAMES), len(loser)) - 1)
        self.position[:, loser] = (self.position[:, winner] + log_factor).clamp(self.low, self.high)
        return torch.arange(len(returns)).index_put((loser,), winner)


@dataclass
class Batch:
    obs: Tensor
    action: Tensor
    log_prob: Tensor
    advantage: Tensor
    value_target: Tensor
    mask: Tensor | None = None


def collect(population: Policy, envs: solorl.Envs, obs: Tensor, args: Args) -> tuple[solorl.Transition, Tensor]:
    """Returns a rollout of [num_steps, env, member] transitions, and the next observation."""
    transitions, by_member = [], (-1, args.population_size)
    with torch.inference_mode():
        for _ in range(args.num_steps):
            outputs = population.each_member(obs.unflatten(0, by_member))
            mask = None if envs.mask is None else envs.mask.unflatten(0, by_member)
            action = population.distribution.draw(outputs, mask, stochastic=True).flatten(0, 1)
            step = envs.step(population.distribution.to_bounds(action))
            transitions.append(step.transition(obs, action))
            obs = step.obs
    return solorl.map_fields(lambda field: field.unflatten(1, by_member), solorl.stack(transitions)), obs


def advantages(rollout: solorl.Transition, value: Tensor, next_value: Tensor, gamma: Tensor, lam: Tensor) -> Tensor:
    """A_t = delta_t + gamma lam A_{t+1}, where delta_t = r_t + gamma V(s_{t+1}) - V(s_t). Shapes: [time, env, member].

    Only a termination drops V(s_{t+1}). Termination or truncation stops the sum, as a new episode follows.
    """
    delta = rollout.reward + gamma * next_value * ~rollout.terminated - value
    decay = gamma * lam * ~(rollout.terminated | rollout.truncated)
    advantage = list(delta)
    for t in reversed(range(len(delta) - 1)):
        advantage[t] = advantage[t] + decay[t] * advantage[t + 1]
    return torch.stack(advantage)


@torch.no_grad()
def make_batch(population: Policy, critic: Networks, rollout: solorl.Transition, hyper: dict[str, Tensor]) -> Batch:
    value, next_value = (critic(population.normalizer(obs)).squeeze(-1) for obs in (rollout.obs, rollout.next_obs))
    advantage = advantages(rollout, value, next_value, hyper["gamma"], hyper["gae_lambda"])
    std, mean = torch.std_mean(advantage, dim=(0, 1), correction=0)
    outputs = population.each_member(rollout.obs)
    log_prob, _ = population.distribution.log_prob_and_entropy(outputs, rollout.action, rollout.mask)
    return Batch(
        rollout.obs, rollout.action, log_prob, (advantage - mean) / (std + 1e-30), value + advantage, rollout.mask
    )


def population_loss(
    population: Policy, critic: Networks, batch: Batch, hyper: dict[str, Tensor]
) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the sum of the members' PPO losses, which keeps their gradients independent, and per-member metrics."""
    x = population.normalizer(batch.obs)
    log_prob, entropy = population.distribution.log_prob_and_entropy(population.actor(x), batch.action, batch.mask)
    log_ratio = log_prob - batch.log_prob
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - hyper["clip_coef"], 1 + hyper["clip_coef"])
    policy_loss = -torch.minimum(ratio * batch.advantage, clipped_ratio * batch.advantage).mean(0)
    value_loss = (critic(x).squeeze(-1) - batch.value_target).square().mean(0)
    loss = (policy_loss + hyper["vf_coef"] * value_loss - hyper["ent_coef"] * entropy.mean(0)).sum()
    kl = (ratio - 1 - log_ratio).mean(0)
    return loss, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy, "approx_kl": kl}


def train(args: Args) -> solorl.Result:
    with solorl.Run(args, script=SCRIPT) as run:
        envs, members = run.envs, args.population_size
        policy, population = Policy(envs.spaces, args).to(run.device), Policy(envs.spaces, args, members).to(run.device)
        critic = Networks(members, envs.spaces.obs_size, 1, args, output_gain=1.0).to(run.device)
        swarm, lineage, rollouts_in_round = Swarm(args), solorl.Lineage(), torch.tensor(0)
        hyper = dict(zip(NAMES, values := swarm.values().to(run.device), strict=True))  # views of `values`
        reward_normalizer = solorl.RewardNormalizer(hyper["gamma"], enabled=args.norm_reward).to(run.device)
        rates = hyper["learning_rate"].clone()
        optimizer = solorl.StackedAdam(population, critic, rates=rates, eps=1e-5)
        state = population.member_state() + list(critic.parameters()) + optimizer.moments  # what an exchange copies
        run.keep(policy, population=population, critic=critic, reward_normalizer=reward_normalizer, optimizer=optimizer)
        run.keep(swarm=swarm, values=values, lineage=lineage, rollouts_in_round=rollouts_in_round, scores=envs.scores)

        @run.compile
        def update(minibatch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
            loss, terms = population_loss(population, critic, minibatch, hyper)
            solorl.minimize(loss, optimizer, args.max_grad_norm)
            return terms["approx_kl"], {f"losses/{name}": term.mean() for name, term in terms.items()}

        obs = envs.reset()
        while run.unfinished():
            rollout, obs = collect(population, envs, obs, args)
            rollout.reward = reward_normalizer(rollout)
            batch = make_batch(population, critic, rollout, hyper)
            rates.copy_(hyper["learning_rate"])
            for _ in range(args.update_epochs):
                for minibatch in solorl.minibatches(batch, args.num_minibatches):
                    kl, metrics = update(minibatch)
                    run.log(metrics)
                if args.target_kl is not None:
                    rates *= kl <= args.target_kl  # a learning rate of 0 skips that member's updates
                    if not rates.any():
                        break
            population.normalizer.update(rollout.obs)

            if rollouts_in_round.add_(1) >= args.round_rollouts and (scores := envs.scores.take()) is not None:
                returns, source = scores.view(-1, members).mean(0), torch.arange(members)
                if args.strategy == "cso" and len(lineage) >= args.warmup_rounds:
                    source = swarm.compete(returns)
                elif args.strategy == "truncation" and len(lineage) >= args.warmup_rounds:
                    source = swarm.truncate(returns, args.perturbation)
                run.log(lineage.record(run.step, returns, hyper, source))
                values.copy_(swarm.values())
                for tensor in state:
                    tensor.detach().copy_(tensor.detach()[source])
                rollouts_in_round.zero_()
            if not (rollouts_in_round and lineage):  # the saved policy is the latest round's best member
                for own, all_members in zip(policy.member_state(), population.member_state(), strict=True):
                    own.detach().copy_(all_members.detach()[lineage.best])
            if not rollouts_in_round:
                obs = envs.reset()
        if len(lineage) <= args.warmup_rounds:
            run.warn(f"only {len(lineage)} rounds ended, so nothing was exchanged. Do episodes end within the budget?")
    return run.result


if __name__ == "__main__":
    solorl.main(train, Args)
