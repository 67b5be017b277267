"""Multi-agent PPO, for PettingZoo environments: each agent acts on its own observation, with a centralised critic.

Yu et al., 2022, "The Surprising Effectiveness of PPO in Cooperative Multi-Agent Games" (arXiv:2103.01955), with its
shared parameters, value normalisation and agent-specific global state. Each agent learns from its own reward.

Departures from the paper: the networks use ReLU, not tanh, and have no recurrence or layer normalisation. Inputs and
rewards are normalised by running statistics, and the value loss is an unclipped squared error. Actor and critic share
one Adam, one gradient clip and the encoder of an agent's images (output scaled by 0.25). Values bootstrap at a
truncation. A terminated agent is dropped, where the paper keeps learning its value. An agent that skips a step still
has a value, from a blank observation if it gets none. The defaults are retuned for speed; the paper's for simple_spread
are --hidden-size 64 --num-envs 128 --num-steps 25 --num-minibatches 1 --update-epochs 10 --learning-rate 7e-4
--no-anneal-lr --gae-lambda 0.95 --vf-coef 1 --max-grad-norm 10 --no-norm-reward.

    python algos/mappo.py --env-id mpe2.simple_spread_v4
"""

import math
from dataclasses import dataclass, replace
from operator import itemgetter

import torch
from torch import Tensor, nn

import solorl
from solorl import Count, Depth, Fraction, NonNegative, Repeats, Size, Width

SCRIPT = solorl.Script(
    globals(),
    family="ppo",
    actions=["discrete", "multi_discrete", "continuous"],
    masks=True,
    images=True,
)


@dataclass(kw_only=True)
class Args(solorl.TeamArgs):
    """PPO for several agents, with discrete or continuous actions."""

    total_timesteps: Count = 1_000_000
    """the budget, in steps summed over environments; all agents act in one step"""
    num_envs: Count = 32
    """parallel environments"""
    num_steps: Size = 32
    """steps from each environment in a rollout"""
    num_minibatches: Count = 4
    """minibatches that a rollout is split into"""
    update_epochs: Repeats = 4
    """passes over each rollout"""
    learning_rate: NonNegative = 1e-3
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to zero"""
    gamma: Fraction = 0.99
    """the discount factor"""
    gae_lambda: Fraction = 0.9
    """GAE's lambda, which sets how far advantages look ahead: 0 is one step, 1 is the whole rollout"""
    clip_coef: NonNegative = 0.2
    """the clip range: how far from 1 a probability ratio may go and still improve the objective"""
    ent_coef: NonNegative = 0.01
    """the weight of the entropy bonus"""
    vf_coef: NonNegative = 0.5
    """the weight of the value loss"""
    max_grad_norm: NonNegative = 0.5
    """clip the norm of the gradient, of actor and critic together, to this; 0 turns clipping off"""
    target_kl: NonNegative | None = None
    """skip a rollout's remaining epochs once the last minibatch's KL from the acting policy exceeds this"""
    norm_obs: bool = True
    """standardise observations and states by running statistics"""
    norm_reward: bool = True
    """centre and scale rewards by running statistics"""
    norm_value: bool = True
    """standardise the critic's targets by running statistics"""
    centralised_critic: bool = True
    """let the critic see the global state; without it this is independent PPO"""
    hidden_size: Width = 128
    """the width of each hidden layer"""
    num_layers: Depth = 2
    """hidden layers in each network"""
    init_log_std: float = -0.5
    """for continuous actions, the initial log of the policy's standard deviation"""


def network(inputs: int, outputs: int, args: Args, output_gain: float) -> nn.Sequential:
    layers: list[nn.Module] = []
    for _ in range(args.num_layers):
        layers += [nn.Linear(inputs, args.hidden_size), nn.ReLU()]
        inputs = args.hidden_size
    layers.append(last := nn.Linear(inputs, outputs))
    for layer in layers:
        if isinstance(layer, nn.Linear):
            nn.init.orthogonal_(layer.weight, gain=output_gain if layer is last else math.sqrt(2))
            nn.init.zeros_(layer.bias)
    return nn.Sequential(*layers)


class Group(nn.Module):
    """Agents with the same spaces share an actor, which tells them apart by a one-hot id."""

    def __init__(self, spaces: solorl.Spaces, rows: list[int], args: Args) -> None:
        super().__init__()
        self.rows = nn.Buffer(torch.tensor(rows), persistent=False)
        self.ids = nn.Buffer(torch.eye(len(rows)), persistent=False)
        self.normalizer = solorl.ObsNormalizer(spaces, enabled=args.norm_obs)
        self.encoder = solorl.Encoder(spaces)
        self.spaces, self.input_size = spaces, self.encoder.size + len(rows)
        self.distribution = solorl.ActionDistribution(spaces, args.init_log_std)
        self.actor = network(self.input_size, self.distribution.size, args, output_gain=0.01)

    def own(self, padded: Tensor, size: int) -> Tensor:
        """Selects this group's agents from [..., agent, entry], and removes the padding."""
        return padded.index_select(-2, self.rows)[..., :size]

    def inputs(self, obs: Tensor) -> Tensor:
        x = self.encoder(self.normalizer(solorl.agents_obs(obs, self.spaces, self.rows)))
        return torch.cat([x, self.ids.expand(*x.shape[:-1], -1)], -1)

    def forward(self, obs: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Its agents' logits or means, and their masks."""
        return self.actor(self.inputs(obs)), None if mask is None else self.own(mask, self.distribution.size)


class Policy(nn.Module):
    """Observations, masks and actions are [..., agent, entry], padded to the widest agent's."""

    def __init__(self, spaces: solorl.Spaces, args: Args) -> None:
        super().__init__()
        self.groups = [Group(own, rows, args) for own, rows in spaces.groups]
        self.parts = nn.ModuleList(self.groups)
        self.order = nn.Buffer(torch.cat([group.rows for group in self.groups]).argsort(), persistent=False)

    def by_agent(self, parts: list[Tensor]) -> Tensor:
        """From one tensor for each group to [..., agent, entry]."""
        padded = [nn.functional.pad(x.float(), (0, max(y.shape[-1] for y in parts) - x.shape[-1])) for x in parts]
        return torch.cat(padded, -2).index_select(-2, self.order)

    def forward(self, obs: Tensor) -> Tensor:
        return self.by_agent([group(obs, None)[0] for group in self.groups])

    def draw(self, obs: Tensor, mask: Tensor | None, stochastic: bool) -> tuple[Tensor, Tensor]:
        """Returns the raw actions, and the same actions mapped to their bounds."""
        drawn = [group.distribution.draw(*group.forward(obs, mask), stochastic) for group in self.groups]
        bounded = [group.distribution.to_bounds(own) for group, own in zip(self.groups, drawn, strict=True)]
        return self.by_agent(drawn), self.by_agent(bounded)

    def log_prob_and_entropy(self, obs: Tensor, action: Tensor, mask: Tensor | None) -> tuple[Tensor, ...]:
        pairs = []
        for group in self.groups:
            (outputs, own_mask), own_action = group(obs, mask), group.own(action, group.spaces.action_size)
            pairs.append(torch.stack(group.distribution.log_prob_and_entropy(outputs, own_action, own_mask), -1))
        return self.by_agent(pairs).unbind(-1)

    def act(
        self, obs: Tensor, state: Tensor | None = None, mask: Tensor | None = None, stochastic: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        return self.draw(obs, mask, stochastic)[1], state


class Critic(nn.Module):
    """Each agent's value, standardised by `returns`, from its actor's input and the global state."""

    def __init__(self, policy: Policy, state: solorl.Spaces, args: Args) -> None:
        super().__init__()
        self.states = solorl.ObsNormalizer(state, enabled=args.norm_obs)
        self.encoder = solorl.Encoder(state)
        self.seen = self.encoder.size if args.centralised_critic else 0
        self.reward_normalizer = solorl.RewardNormalizer(args.gamma, enabled=args.norm_reward)
        self.returns = solorl.Normalizer(enabled=args.norm_value)
        self.networks = nn.ModuleList(network(g.input_size + self.seen, 1, args, 1.0) for g in policy.groups)

    def forward(self, policy: Policy, obs: Tensor, state: Tensor) -> Tensor:
        shared, each = self.encoder(self.states(state))[..., None, : self.seen], (g.inputs(obs) for g in policy.groups)
        inputs = [torch.cat([own, shared.expand(*own.shape[:-1], -1)], -1) for own in each]
        return policy.by_agent([value_of(x) for value_of, x in zip(self.networks, inputs, strict=True)]).squeeze(-1)


@dataclass
class Batch:
    obs: Tensor
    action: Tensor
    log_prob: Tensor
    advantage: Tensor
    value_target: Tensor
    mask: Tensor | None
    state: Tensor
    present: Tensor
    in_play: Tensor
    """Acting, or skipping this step. An agent that skips still has a value, and may still be rewarded."""


def collect(policy: Policy, envs: solorl.TeamEnvs, obs: Tensor, num_steps: int) -> tuple[solorl.TeamTransition, Tensor]:
    """Returns a rollout of [num_steps, num_envs, agent] transitions, and the next observation."""
    transitions = []
    with torch.inference_mode():
        for _ in range(num_steps):
            action, bounded = policy.draw(obs, envs.mask, stochastic=True)
            step = envs.step(bounded)
            transitions.append(step.transition(obs, action))
            obs = step.obs
    return solorl.stack(transitions), obs


def advantages(rollout: solorl.Transition, value: Tensor, next_value: Tensor, gamma: float, lam: float) -> Tensor:
    """A_t = delta_t + gamma lam A_{t+1}, where delta_t = r_t + gamma V(s_{t+1}) - V(s_t).

    All are [time, env, agent]. Only a termination drops V(s_{t+1}). Termination or truncation stops the agent's sum.
    """
    delta = rollout.reward + gamma * next_value * ~rollout.terminated - value
    decay = gamma * lam * ~(rollout.terminated | rollout.truncated)
    advantage = list(delta)
    for t in reversed(range(len(delta) - 1)):
        advantage[t] = advantage[t] + decay[t] * advantage[t + 1]
    return torch.stack(advantage)


@torch.no_grad()
def make_batch(policy: Policy, critic: Critic, rollout: solorl.TeamTransition, args: Args) -> Batch:
    returns, present = critic.returns, rollout.present
    in_play = present if rollout.waiting is None else present | rollout.waiting
    played = replace(rollout, reward=rollout.reward[in_play], terminated=rollout.terminated[in_play])
    rollout = replace(rollout, reward=rollout.reward.masked_scatter(in_play, critic.reward_normalizer(played)))
    scale = returns.std if returns.count or not args.norm_value else 0  # the return scale is unknown at first
    value = returns.mean + scale * critic(policy, rollout.obs, rollout.state)
    next_value = returns.mean + scale * critic(policy, rollout.next_obs, rollout.next_state)
    advantage = advantages(rollout, value, next_value, args.gamma, args.gae_lambda).where(in_play, 0)
    returns.update((value + advantage)[in_play])
    value_target = ((value + advantage - returns.mean) / returns.std).where(in_play, 0)
    std, mean = torch.std_mean(advantage[present], correction=0)
    advantage = ((advantage - mean) / (std + 1e-30)).where(present, 0)
    log_prob, _ = policy.log_prob_and_entropy(rollout.obs, rollout.action, rollout.mask)
    seen = rollout.mask, rollout.state
    return Batch(rollout.obs, rollout.action, log_prob, advantage, value_target, *seen, present, in_play)


def ppo_loss(policy: Policy, critic: Critic, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns PPO's loss, averaged over the agents that acted, and its metrics."""
    weight = batch.present / batch.present.sum()
    log_prob, entropies = policy.log_prob_and_entropy(batch.obs, batch.action, batch.mask)
    log_ratio = torch.where(batch.present, log_prob - batch.log_prob, 0.0)
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -(weight * torch.minimum(ratio * batch.advantage, clipped_ratio * batch.advantage)).sum()
    error = critic(policy, batch.obs, batch.state) - batch.value_target
    value_loss = (batch.in_play / batch.in_play.sum() * error.square()).sum()
    entropy = (weight * entropies).sum()
    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy
    return loss, {
        "losses/policy_loss": policy_loss,
        "losses/value_loss": value_loss,
        "losses/entropy": entropy,
        "losses/approx_kl": (weight * (ratio - 1 - log_ratio)).sum(),
        "losses/clipfrac": (weight * (ratio != clipped_ratio)).sum(),
    }


def train(args: Args) -> solorl.Result:
    with solorl.Run(args, script=SCRIPT) as run:
        envs = run.team
        policy = Policy(envs.spaces, args).to(run.device)
        critic = Critic(policy, envs.state_spaces, args).to(run.device)
        optimizer = solorl.Adam(policy, critic, lr=args.learning_rate, eps=1e-5)
        run.keep(policy, critic=critic, optimizer=optimizer)

        @run.compile
        def update(minibatch: Batch) -> dict[str, Tensor]:
            loss, metrics = ppo_loss(policy, critic, minibatch, args)
            solorl.minimize(loss, optimizer, args.max_grad_norm)
            return metrics

        obs = envs.reset()
        while run.unfinished():
            if args.anneal_lr:
                solorl.scale_lr(optimizer, 1 - run.progress)
            rollout, obs = collect(policy, envs, obs, args.num_steps)
            batch = make_batch(policy, critic, rollout, args)

            for _ in range(args.update_epochs):
                for minibatch in solorl.minibatches(batch, args.num_minibatches):
                    metrics = update(minibatch)
                    run.log(metrics)
                if args.target_kl is not None and metrics["losses/approx_kl"] > args.target_kl:
                    break

            # Updated last, so that training normalises observations exactly as the rollout did.
            critic.states.update(rollout.state)
            for group in policy.groups:
                own = solorl.agents_obs(rollout.obs, group.spaces, group.rows)
                group.normalizer.update(solorl.map_fields(itemgetter(rollout.present[..., group.rows]), own))
    return run.result


if __name__ == "__main__":
    solorl.main(train, Args)
