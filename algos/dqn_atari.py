"""Deep Q-learning from pixels, for Atari games and other images with Discrete actions.

Mnih et al., 2015, "Human-level control through deep reinforcement learning" (Nature 518), with its network, optimiser
and hyperparameters.

Departures from the paper: the budget is 10 million steps, not 50 million. Epsilon decays over its first tenth (the
paper's million steps), warm-up included. The target update interval counts environment steps, where the paper's table
says updates. Rewards are normalised, after clipping in Atari games only; --no-norm-reward clips them in any task.
Convolutions use He initialisation. A short budget gets a shorter warm-up and target interval, and a higher learning
rate. Each life starts with FIRE, unless --no-press-fire. Evaluation is greedy; the paper's is `evals.dqn_eval
--epsilon 0.05 --eval-episodes 30 --max-episode-steps 4500`.

    python algos/dqn_atari.py --env-id BreakoutNoFrameskip-v4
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

SCRIPT = solorl.Script(globals(), family="dqn", actions=["discrete"], masks=True, bfloat16=True, sb3="DQN")


@dataclass(kw_only=True)
class Args(solorl.PixelArgs):
    """DQN from pixels."""

    checkpoint_seconds: NonNegative = 1800.0
    """seconds between checkpoints, each of which writes the whole replay buffer"""
    buffer_size: Count = 1_000_000
    """transitions kept for replay, at 7 kB each for Atari"""
    dataset: str | None = None
    """a Minari dataset id or folder to prefill the replay buffer with"""
    learning_starts: Whole = solorl.by_budget(50_000, under=500_000, towards=0)
    """steps of random actions before the first update; for budgets under 500,000 the default falls linearly to 0"""
    train_frequency: Count = 4
    """steps between rounds of updates"""
    gradient_steps: Size = 1
    """updates after every --train-frequency steps"""
    batch_size: Size = 32
    """transitions in each update"""
    optimizer: Literal["rmsprop", "adam"] = "rmsprop"
    """the paper's RMSProp, or Adam, which is commonly run with --learning-rate 1e-4"""
    learning_rate: NonNegative = solorl.by_budget(2.5e-4, under=1_000_000, towards=1e-3)
    """the optimiser's learning rate; for budgets under 1,000,000 the default rises linearly to 1e-3"""
    gamma: Fraction = 0.99
    """the discount factor"""
    target_network_frequency: Count = solorl.by_budget(10_000, under=1_000_000, towards=1)
    """steps between updates of the target network; for budgets under 1,000,000 the default falls linearly to 1"""
    tau: Rate = 1.0
    """the Polyak averaging rate of the target network; 1 is a hard update"""
    start_e: Fraction = 1.0
    """the initial epsilon, which is the probability of a random action"""
    end_e: Fraction = 0.1
    """the final epsilon"""
    exploration_fraction: Fraction = 0.1
    """the fraction of the budget over which epsilon falls from --start-e to --end-e"""
    max_grad_norm: NonNegative = 0.0
    """clip the norm of the gradient to this; 0 turns clipping off"""
    norm_reward: bool = True
    """centre and scale rewards by running statistics"""
    hidden_size: Width = 512
    """the width of each hidden layer after the convolutions"""
    num_layers: Depth = 1
    """hidden layers after the convolutions"""


def convolutions(spaces: solorl.Spaces) -> tuple[nn.Sequential, int]:
    """Returns the three convolutions of Mnih et al., 2015, and their output size."""
    layers = nn.Sequential(
        nn.Conv2d(spaces.obs_shape[0], 32, 8, stride=4),
        nn.ReLU(),
        nn.Conv2d(32, 64, 4, stride=2),
        nn.ReLU(),
        nn.Conv2d(64, 64, 3),
        nn.ReLU(),
        nn.Flatten(),
    )
    for layer in layers:
        if isinstance(layer, nn.Conv2d) and layer.bias is not None:
            nn.init.kaiming_normal_(layer.weight)  # under torch's default, the features hardly depend on the image
            nn.init.zeros_(layer.bias)
    return layers, layers(torch.zeros(1, *spaces.obs_shape)).numel()


def brightness(frames: Tensor) -> Tensor:
    """Scales uint8 frames to [0, 1], in the channels-last layout that convolutions run fastest on."""
    return frames.contiguous(memory_format=torch.channels_last).float().div_(255)


def allowed(q_values: Tensor, mask: Tensor | None) -> Tensor:
    """Sets the Q-values of masked actions to -inf, so that no max or argmax picks them."""
    return q_values if mask is None else q_values.masked_fill(~mask, -math.inf)


class Policy(nn.Module):
    """Greedy in the Q-values. `stochastic` has no effect."""

    def __init__(self, spaces: solorl.Spaces, args: Args) -> None:
        super().__init__()
        self.reward_normalizer = solorl.RewardNormalizer(args.gamma, enabled=args.norm_reward)
        layers, features = convolutions(spaces)
        for _ in range(args.num_layers):
            layers.extend([nn.Linear(features, args.hidden_size), nn.ReLU()])
            features = args.hidden_size
        self.q_network = nn.Sequential(*layers, nn.Linear(features, spaces.action_choices[0]))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, obs: Tensor) -> Tensor:
        """The Q-value of every action."""
        return self.q_network(brightness(obs))

    def act(
        self, obs: Tensor, state: Tensor | None = None, mask: Tensor | None = None, stochastic: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        return allowed(self(obs), mask).argmax(-1, keepdim=True), state


def exploration_rate(progress: float, args: Args) -> float:
    fallen = progress / args.exploration_fraction if progress < args.exploration_fraction else 1.0
    return args.start_e + (args.end_e - args.start_e) * fallen


@torch.inference_mode()
def epsilon_greedy(policy: Policy, obs: Tensor, mask: Tensor | None, epsilon: float, num_actions: int) -> Tensor:
    action = torch.randint(num_actions, (len(obs), 1), device=obs.device) if mask is None else solorl.any_allowed(mask)
    greedy = [i for i in range(len(obs)) if random.random() >= epsilon]
    if greedy:  # skip the forward pass for random actions
        action[greedy] = policy.act(obs[greedy], mask=None if mask is None else mask[greedy])[0]
    return action


def dqn_loss(
    policy: Policy, target: Policy, batch: solorl.Transition, gamma: float
) -> tuple[Tensor, dict[str, Tensor]]:
    """The Huber loss between Q(s, a) and r + gamma max Q'(s', a'), equivalent to the paper's TD-error clipping."""
    with torch.no_grad():
        q_target = batch.reward + gamma * allowed(target(batch.next_obs), batch.next_mask).amax(-1) * ~batch.terminated
    q_value = policy(batch.obs).gather(-1, batch.action).squeeze(-1)
    loss = nn.functional.huber_loss(q_value, q_target)
    return loss, {"losses/td_loss": loss, "losses/q_values": q_value.mean()}


@torch.no_grad()
def polyak_average(target_weights: list[nn.Parameter], weights: list[nn.Parameter], tau: float) -> None:
    for old, new in zip(target_weights, weights, strict=True):
        old.lerp_(new, tau)


def make_optimizer(policy: Policy, args: Args) -> torch.optim.Optimizer:
    if args.optimizer == "adam":
        return solorl.Adam(policy, lr=args.learning_rate)
    eps = 0.01 / args.batch_size**2  # the paper's 0.01 is for a summed loss, and ours is a mean
    return solorl.RMSProp(policy, lr=args.learning_rate, decay=0.95, eps=eps)


def train(args: Args) -> solorl.Result:
    with solorl.Run(args, script=SCRIPT) as run:
        envs = run.envs
        policy = Policy(envs.spaces, args).to(run.device)
        target = copy.deepcopy(policy)
        weights, target_weights = [*policy.parameters()], [*target.parameters()]
        optimizer = make_optimizer(policy, args)
        data = run.read_dataset(args.dataset)
        replay = solorl.Replay(envs, args.buffer_size, budget=args.total_timesteps, start_with=data)
        run.keep(policy, target=target, optimizer=optimizer, replay=replay)

        @run.compile
        def update(batch: solorl.Transition) -> dict[str, Tensor]:
            batch.reward = policy.reward_normalizer(batch)
            loss, metrics = dqn_loss(policy, target, batch, args.gamma)
            solorl.minimize(loss, optimizer, args.max_grad_norm)
            return metrics | {"losses/q_values": policy.reward_normalizer.denormalize(metrics["losses/q_values"])}

        obs = envs.reset()
        while run.unfinished():
            epsilon = exploration_rate(run.progress, args) if run.step >= args.learning_starts else 1.0
            action = epsilon_greedy(policy, obs, envs.mask, epsilon, envs.spaces.action_choices[0])
            step = envs.step(action)
            replay.add(step.transition(obs, action))
            obs = step.obs

            for n in run.new_updates(args.learning_starts, args.train_frequency):
                for _ in range(args.gradient_steps):
                    run.log(update(replay.sample(args.batch_size)))
                # True once in every --target-network-frequency steps.
                if n * args.train_frequency % args.target_network_frequency < args.train_frequency:
                    polyak_average(target_weights, weights, args.tau)
            run.log({"charts/epsilon": epsilon})
    return run.result


if __name__ == "__main__":
    solorl.main(train, Args)
