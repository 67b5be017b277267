"""Deep Q-learning with hindsight experience replay, for goal-conditioned tasks with Discrete actions.

Andrychowicz et al., 2017, "Hindsight Experience Replay" (arXiv:1707.01495), on the DQN of Mnih et al., 2015 (Nature
518). The environment follows gymnasium-robotics' goal interface.

Departures from the paper: goals are relabelled when a batch is sampled, not when an episode is stored. Targets are not
clipped, and the network also sees the achieved goal. Double Q-learning (van Hasselt et al., 2016, arXiv:1509.06461),
observation and reward normalisation by replay-batch statistics, gradient clipping and learning-rate annealing are on;
each has a flag. Unlike dqn.py it has no n-step returns, as the later actions pursued the original goal. Images go
through an encoder (output scaled by 0.25). The defaults are retuned for small tasks.

    python algos/dqn_her.py --env-id solorl.tasks:BitFlip-v0 --total-timesteps 1e5
"""

import copy
import math
import random
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

import solorl
from solorl import Count, Depth, Fraction, NonNegative, Rate, Size, Whole, Width

SCRIPT = solorl.Script(
    globals(), family="dqn", actions=["discrete"], masks=True, images=True, goals=True, calls_envs=True
)


@dataclass(kw_only=True)
class Args(solorl.Args):
    """DQN with hindsight replay."""

    env_id: str = "solorl.tasks:BitFlip-v0"
    """a goal-conditioned environment: a gymnasium id, module:Class or module:Name-v0"""
    log_info: tuple[str, ...] = ("is_success",)
    """info entries to log and evaluate: KEY for its last step, or KEY:sum, :max, :min, :mean or :any of an episode"""
    num_envs: Count = 8
    """parallel environments"""
    buffer_size: Count = 100_000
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
    hindsight_share: Fraction = 0.8
    """the fraction of each batch whose goal is relabelled; 0.8 is the paper's k = 4"""
    gamma: Fraction = 0.95
    """the discount factor"""
    double_q: bool = True
    """double Q-learning: the online network picks the next action, and the target network evaluates it"""
    target_network_frequency: Count = solorl.by_budget(1_000, under=100_000, towards=1)
    """steps between updates of the target network; for budgets under 100,000 the default falls linearly to 1"""
    tau: Rate = 1.0
    """the Polyak averaging rate of the target network; 1 is a hard update"""
    start_e: Fraction = 1.0
    """the initial epsilon, which is the probability of a random action"""
    end_e: Fraction = 0.05
    """the final epsilon"""
    exploration_fraction: Fraction = 0.2
    """the fraction of the budget over which epsilon falls from --start-e to --end-e"""
    max_grad_norm: NonNegative = 10.0
    """clip the norm of the gradient to this; 0 turns clipping off"""
    norm_obs: bool = True
    """standardise observations by running statistics"""
    norm_reward: bool = True
    """centre and scale rewards by running statistics"""
    hidden_size: Width = 128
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


def allowed(q_values: Tensor, mask: Tensor | None) -> Tensor:
    """Sets the Q-values of masked actions to -inf, so that no max or argmax picks them."""
    return q_values if mask is None else q_values.masked_fill(~mask, -math.inf)


class Policy(nn.Module):
    """Greedy in the Q-values. `stochastic` has no effect."""

    def __init__(self, spaces: solorl.Spaces, args: Args) -> None:
        super().__init__()
        self.normalizer = solorl.ObsNormalizer(spaces, enabled=args.norm_obs)
        self.encoder = solorl.Encoder(spaces)
        self.reward_normalizer = solorl.RewardNormalizer(args.gamma, enabled=args.norm_reward)
        self.q_network = network(self.encoder.size, spaces.action_choices[0], args)

    def features(self, obs: Tensor) -> Tensor:
        return self.encoder(self.normalizer(obs))

    def forward(self, obs: Tensor) -> Tensor:
        """The Q-value of every action."""
        return self.q_network(self.features(obs))

    def act(
        self, obs: Tensor, state: Tensor | None = None, mask: Tensor | None = None, stochastic: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        return allowed(self(obs), mask).argmax(-1, keepdim=True), state


def exploration_rate(progress: float, args: Args) -> float:
    fallen = progress / args.exploration_fraction if progress < args.exploration_fraction else 1.0
    return args.start_e + (args.end_e - args.start_e) * fallen


@torch.inference_mode()
def epsilon_greedy(policy: Policy, obs: Tensor, mask: Tensor | None, epsilon: float, num_actions: int) -> Tensor:
    action, _ = policy.act(obs, mask=mask)
    for i in range(len(action)):
        if random.random() < epsilon:
            action[i] = random.randrange(num_actions) if mask is None else solorl.any_allowed(mask[i])
    return action


def dqn_loss(policy: Policy, target: Policy, batch: solorl.Transition, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """The Huber loss between Q(s, a) and r + gamma Q'(s', a*)."""
    with torch.no_grad():
        next_q_values = target(batch.next_obs)
        deciding = policy(batch.next_obs) if args.double_q else next_q_values
        next_action = allowed(deciding, batch.next_mask).argmax(-1, keepdim=True)
        q_target = batch.reward + args.gamma * next_q_values.gather(-1, next_action).squeeze(-1) * ~batch.terminated
    q_value = policy(batch.obs).gather(-1, batch.action).squeeze(-1)
    loss = nn.functional.huber_loss(q_value, q_target)
    return loss, {"losses/td_loss": loss, "losses/q_values": q_value.mean()}


@torch.no_grad()
def polyak_average(target_weights: list[nn.Parameter], weights: list[nn.Parameter], tau: float) -> None:
    for old, new in zip(target_weights, weights, strict=True):
        old.lerp_(new, tau)


def hindsight_batch(replay: solorl.Replay, hindsight: solorl.Hindsight, args: Args) -> solorl.Transition:
    """The paper's "future" strategy: relabel part of the batch with goals achieved at this or a later step."""
    index = torch.randint(len(replay), (args.batch_size,))
    ahead = (torch.rand(args.batch_size) * (hindsight.steps_left(index) + 1)).long()
    return hindsight.relabelled(index, ahead, chosen=torch.rand(args.batch_size) < args.hindsight_share)


def train(args: Args) -> solorl.Result:
    with solorl.Run(args, script=SCRIPT) as run:
        envs = run.envs
        policy = Policy(envs.spaces, args).to(run.device)
        target = copy.deepcopy(policy)
        weights, target_weights = [*policy.parameters()], [*target.parameters()]
        optimizer = solorl.Adam(policy, lr=args.learning_rate)
        data = run.read_dataset(args.dataset)
        replay = solorl.Replay(envs, args.buffer_size, budget=args.total_timesteps, start_with=data)
        hindsight = solorl.Hindsight(replay, envs, enabled=args.hindsight_share > 0)
        run.keep(policy, target=target, optimizer=optimizer, replay=replay)

        @run.compile
        def update(batch: solorl.Transition) -> dict[str, Tensor]:
            policy.normalizer.update(batch.obs)  # statistics follow the training batches
            batch.reward = policy.reward_normalizer(batch)
            loss, metrics = dqn_loss(policy, target, batch, args)
            solorl.minimize(loss, optimizer, args.max_grad_norm)
            return metrics | {"losses/q_values": policy.reward_normalizer.denormalize(metrics["losses/q_values"])}

        obs = envs.reset()
        while run.unfinished():
            if args.anneal_lr:
                solorl.scale_lr(optimizer, 1 - run.progress)
            epsilon = exploration_rate(run.progress, args) if run.step >= args.learning_starts else 1.0
            action = epsilon_greedy(policy, obs, envs.mask, epsilon, envs.spaces.action_choices[0])
            step = envs.step(action)
            replay.add(step.transition(obs, action, info=step.info))
            obs = step.obs

            for n in run.new_updates(args.learning_starts, args.train_frequency):
                for _ in range(args.gradient_steps):
                    run.log(update(hindsight_batch(replay, hindsight, args)))
                # True once in every --target-network-frequency steps.
                if n * args.train_frequency % args.target_network_frequency < args.train_frequency:
                    polyak_average(target_weights, weights, args.tau)
                    target.normalizer.load_state_dict(policy.normalizer.state_dict())
            run.log({"charts/epsilon": epsilon})
    return run.result


if __name__ == "__main__":
    solorl.main(train, Args)
