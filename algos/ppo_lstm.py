"""Proximal Policy Optimization with an LSTM, for partially observable tasks.

Schulman et al., 2017, "Proximal Policy Optimization Algorithms" (arXiv:1707.06347), with an LSTM (Hochreiter and
Schmidhuber, 1997) each for actor and critic. Backpropagation through time stops at the start of an episode, rollout or
minibatch, and each such segment starts from the LSTM state stored while acting. Segments vary in shape, so --compile
has no effect.

Departures from the paper: observations are standardised and clipped to +-10, rewards and advantages are normalised, the
gradient norm is clipped and the learning rate is annealed; each has a flag. The clip range is not annealed. The layers
after the LSTM have orthogonal initialisation, and Adam's epsilon is 1e-5. Minibatches are contiguous segments, not
shuffled steps. Action components are sampled independently, and continuous ones are rescaled to [-1, 1]. An image
encoder (output scaled by 0.25) is shared. The paper has no recurrent experiments, and the defaults are tuned for small
tasks.

    python algos/ppo_lstm.py --env-id CartPole-v1
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import Literal

import torch
from torch import Tensor, nn

import solorl
from solorl import Count, Depth, Fraction, NonNegative, Repeats, Size, Width

SCRIPT = solorl.Script(
    globals(),
    family="ppo",
    actions=["discrete", "multi_discrete", "continuous", "mixed"],
    masks=True,
    memory=True,
    images=True,
)


@dataclass(kw_only=True)
class Args(solorl.Args):
    """PPO with an LSTM, for discrete, continuous and mixed actions."""

    num_envs: Count = 16
    """parallel environments"""
    num_steps: Size = 64
    """steps from each environment in a rollout, which also limits backpropagation through time"""
    num_minibatches: Count = 4
    """minibatches that a rollout is split into"""
    update_epochs: Repeats = 5
    """passes over each rollout"""
    learning_rate: NonNegative = 1e-3
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to zero"""
    gamma: Fraction = 0.99
    """the discount factor"""
    gae_lambda: Fraction = 0.95
    """GAE's lambda, which sets how far advantages look ahead: 0 is one step, 1 is the whole rollout"""
    clip_coef: NonNegative = 0.2
    """the clip range: how far from 1 a probability ratio may go and still improve the objective"""
    ent_coef: NonNegative = 0.005
    """the weight of the entropy bonus"""
    vf_coef: NonNegative = 0.5
    """the weight of the value loss"""
    max_grad_norm: NonNegative = 0.5
    """clip the norm of the gradient, of actor and critic together, to this; 0 turns clipping off"""
    target_kl: NonNegative | None = None
    """skip a rollout's remaining epochs once the last minibatch's KL from the acting policy exceeds this"""
    norm_adv: bool = True
    """standardise each rollout's advantages"""
    norm_obs: bool = True
    """standardise observations by running statistics"""
    norm_reward: bool = True
    """centre and scale rewards by running statistics"""
    lstm_size: Width = 64
    """the width of each LSTM"""
    hidden_size: Width = 64
    """the width of each hidden layer after the LSTM"""
    num_layers: Depth = 2
    """hidden layers after the LSTM"""
    activation: Literal["relu", "tanh"] = "tanh"
    """the activation function of the hidden layers"""
    init_log_std: float = -0.5
    """for continuous actions, the initial log of the policy's standard deviation"""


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


class Recurrent(nn.Module):
    """An LSTM and the layers after it."""

    def __init__(self, inputs: int, outputs: int, args: Args, output_gain: float) -> None:
        super().__init__()
        self.lstm = solorl.Memory(nn.LSTM(inputs, args.lstm_size))
        self.head = network(args.lstm_size, outputs, args, output_gain)

    def forward(self, x: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """One step of each row, from `state` or else from zeros."""
        hidden, next_state = self.lstm(x, state)
        return self.head(hidden), next_state

    def over_segments(self, x: Tensor, state: Tensor, first: Tensor) -> Tensor:
        """`x` is concatenated segments. `first` marks the start of each, where the LSTM takes its stored `state`."""
        return self.head(self.lstm.over_segments(x, state, first))


class Policy(nn.Module):
    def __init__(self, spaces: solorl.Spaces, args: Args) -> None:
        super().__init__()
        self.normalizer = solorl.ObsNormalizer(spaces, enabled=args.norm_obs)
        self.encoder = solorl.Encoder(spaces)
        self.distribution = solorl.ActionDistribution(spaces, args.init_log_std)
        self.actor = Recurrent(self.encoder.size, self.distribution.size, args, output_gain=0.01)

    def features(self, obs: Tensor) -> Tensor:
        return self.encoder(self.normalizer(obs))

    def forward(self, obs: Tensor) -> Tensor:
        """The logits or the mean, at the start of an episode."""
        return self.actor(self.features(obs), None)[0]

    def act(
        self, obs: Tensor, state: Tensor | None = None, mask: Tensor | None = None, stochastic: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        outputs, state = self.actor(self.features(obs), state)
        return self.distribution.to_bounds(self.distribution.draw(outputs, mask, stochastic)), state


@dataclass
class Batch:
    obs: Tensor
    action: Tensor
    log_prob: Tensor
    advantage: Tensor
    value_target: Tensor
    mask: Tensor | None
    states: Tensor
    """The actor's and the critic's LSTM states before each step, as [..., 2, state]."""
    first: Tensor


@torch.no_grad()
def collect(
    policy: Policy, critic: Recurrent, envs: solorl.Envs, obs: Tensor, states: Tensor, num_steps: int
) -> tuple[solorl.Transition, Tensor, Tensor, Tensor]:
    """Returns a [num_steps, num_envs] rollout, its LSTM states, and the next observation and LSTM states."""
    transitions, history = [], []
    for _ in range(num_steps):
        x = policy.features(obs)
        (outputs, actor_state), (_, critic_state) = policy.actor(x, states[:, 0]), critic(x, states[:, 1])
        action = policy.distribution.draw(outputs, envs.mask, stochastic=True)  # stored unclipped
        step = envs.step(policy.distribution.to_bounds(action))
        transitions.append(step.transition(obs, action))
        history.append(states)
        obs = step.obs
        states = torch.stack([actor_state, critic_state], 1) * ~(step.terminated | step.truncated)[:, None, None]
    return solorl.stack(transitions), torch.stack(history), obs, states


def advantages(rollout: solorl.Transition, value: Tensor, next_value: Tensor, gamma: float, lam: float) -> Tensor:
    """A_t = delta_t + gamma lam A_{t+1}, where delta_t = r_t + gamma V(s_{t+1}) - V(s_t). All are [time, env].

    Only a termination drops V(s_{t+1}). Termination or truncation stops the sum, as a new episode follows.
    """
    delta = rollout.reward + gamma * next_value * ~rollout.terminated - value
    decay = gamma * lam * ~(rollout.terminated | rollout.truncated)
    advantage = list(delta)
    for t in reversed(range(len(delta) - 1)):
        advantage[t] = advantage[t] + decay[t] * advantage[t + 1]
    return torch.stack(advantage)


@torch.no_grad()
def make_batch(policy: Policy, critic: Recurrent, rollout: solorl.Transition, states: Tensor, args: Args) -> Batch:
    """Recomputes all steps at once from their stored states. A final observation is valued with its episode's state."""
    shape, (actor_state, critic_state) = rollout.reward.shape, states.flatten(0, 1).unbind(1)
    x, next_x = (policy.features(obs).flatten(0, 1) for obs in (rollout.obs, rollout.next_obs))
    value, critic_state = critic(x, critic_state)
    next_value, _ = critic(next_x, critic_state)
    advantage = advantages(rollout, value.view(shape), next_value.view(shape), args.gamma, args.gae_lambda)
    value_target = value.view(shape) + advantage
    if args.norm_adv:
        advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-30)
    outputs = policy.actor(x, actor_state)[0].unflatten(0, shape)
    log_prob, _ = policy.distribution.log_prob_and_entropy(outputs, rollout.action, rollout.mask)
    first = (rollout.terminated | rollout.truncated).roll(1, 0)
    first[0] = True
    return Batch(rollout.obs, rollout.action, log_prob, advantage, value_target, rollout.mask, states, first)


def minibatches(batch: Batch, count: int) -> Iterator[Batch]:
    """Concatenate the environments' trajectories in random order, and split the result into `count` minibatches."""
    if count > batch.first.numel():
        raise solorl.UserError("--num-minibatches must be at most --num-envs times --num-steps.")
    order = torch.randperm(batch.first.shape[1], device=batch.first.device)
    steps = solorl.map_fields(lambda field: field.transpose(0, 1)[order].flatten(0, 1), batch)
    for rows in torch.arange(len(steps.first), device=order.device).tensor_split(count):
        minibatch = solorl.map_fields(itemgetter(rows), steps)
        minibatch.first[0] = True
        yield minibatch


def ppo_loss(policy: Policy, critic: Recurrent, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the loss (the negative of PPO's equation 9) and its metrics."""
    x = policy.features(batch.obs)
    outputs = policy.actor.over_segments(x, batch.states[:, 0], batch.first)
    value = critic.over_segments(x, batch.states[:, 1], batch.first).squeeze(-1)
    log_prob, entropies = policy.distribution.log_prob_and_entropy(outputs, batch.action, batch.mask)
    log_ratio, entropy = log_prob - batch.log_prob, entropies.mean()
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.minimum(ratio * batch.advantage, clipped_ratio * batch.advantage).mean()
    value_loss = nn.functional.mse_loss(value, batch.value_target)
    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy
    return loss, {
        "losses/policy_loss": policy_loss,
        "losses/value_loss": value_loss,
        "losses/entropy": entropy,
        "losses/approx_kl": (ratio - 1 - log_ratio).mean(),
        "losses/clipfrac": (ratio != clipped_ratio).float().mean(),
    }


def train(args: Args) -> solorl.Result:
    with solorl.Run(args, script=SCRIPT) as run:
        envs = run.envs
        policy = Policy(envs.spaces, args).to(run.device)
        critic = Recurrent(policy.encoder.size, 1, args, output_gain=1.0).to(run.device)
        reward_normalizer = solorl.RewardNormalizer(args.gamma, enabled=args.norm_reward).to(run.device)
        optimizer = solorl.Adam(policy, critic, lr=args.learning_rate, eps=1e-5)
        run.keep(policy, critic=critic, reward_normalizer=reward_normalizer, optimizer=optimizer)

        obs, states = envs.reset(), torch.zeros(envs.num_envs, 2, critic.lstm.state_size, device=run.device)
        while run.unfinished():
            if args.anneal_lr:
                solorl.scale_lr(optimizer, 1 - run.progress)
            rollout, history, obs, states = collect(policy, critic, envs, obs, states, args.num_steps)
            rollout.reward = reward_normalizer(rollout)
            batch = make_batch(policy, critic, rollout, history, args)

            for _ in range(args.update_epochs):
                for minibatch in minibatches(batch, args.num_minibatches):
                    loss, metrics = ppo_loss(policy, critic, minibatch, args)
                    solorl.minimize(loss, optimizer, args.max_grad_norm)
                    run.log(metrics)
                if args.target_kl is not None and metrics["losses/approx_kl"] > args.target_kl:
                    break

            # Updated last, so that training normalises observations exactly as the rollout did.
            policy.normalizer.update(rollout.obs)
    return run.result


if __name__ == "__main__":
    solorl.main(train, Args)
