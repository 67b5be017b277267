"""Deep Q-learning, for Discrete actions.

Mnih et al., 2015, "Human-level control through deep reinforcement learning" (Nature 518), with double Q-learning (van
Hasselt et al., 2016, arXiv:1509.06461), n-step returns (Hessel et al., 2018, arXiv:1710.02298) and repeated random
actions (ez-greedy; Dabney et al., 2021, arXiv:2006.01782). --no-double-q --n-step 1 --max-hold 1 turns these off.

Departures from the papers: epsilon is the fraction of steps that are random, not the probability of starting a repeat,
and a repeat carries on into the next episode. The network is a small MLP, after an encoder for images (output scaled by
0.25). Adam replaces RMSProp. Observations are standardised by replay-batch statistics and clipped to +-10, rewards are
normalised instead of clipped, the gradient norm is clipped and the learning rate is annealed; each has a flag. The
target update interval counts environment steps, not updates. Evaluation is greedy (paper: epsilon 0.05). The defaults
are retuned for small tasks; the paper's are --num-envs 1 --buffer-size 1e6 --learning-starts 5e4 --train-frequency 4
--batch-size 32 --target-network-frequency 4e4 --end-e 0.1, reached after a million steps.

    python algos/dqn.py --env-id CartPole-v1
"""

import copy
import math
import random
from dataclasses import dataclass
from itertools import accumulate
from operator import itemgetter
from typing import Literal

import torch
from torch import Tensor, nn

import solorl
from solorl import Count, Depth, Fraction, NonNegative, Rate, Repeats, Size, Whole, Width

SCRIPT = solorl.Script(
    globals(), family="dqn", actions=["discrete"], masks=True, images=True, sb3="DQN", sample_efficient=True
)


@dataclass(kw_only=True)
class Args(solorl.Args):
    """DQN with double Q-learning and n-step returns."""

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
    gamma: Fraction = 0.99
    """the discount factor"""
    n_step: Repeats = 3
    """the n of n-step returns: rewards summed before the target bootstraps"""
    double_q: bool = True
    """double Q-learning: the online network picks the next action, and the target network evaluates it"""
    target_network_frequency: Count = solorl.by_budget(1_000, under=100_000, towards=1)
    """steps between updates of the target network; for budgets under 100,000 the default falls linearly to 1"""
    tau: Rate = 1.0
    """the Polyak averaging rate of the target network; 1 is a hard update"""
    start_e: Fraction = 1.0
    """the initial epsilon, which is the fraction of actions that are random"""
    end_e: Fraction = 0.05
    """the final epsilon"""
    exploration_fraction: Fraction = 0.2
    """the fraction of the budget over which epsilon falls from --start-e to --end-e"""
    max_hold: Size = 100
    """the most steps that a random action is repeated for; 1 is plain epsilon-greedy"""
    max_grad_norm: NonNegative = 10.0
    """clip the norm of the gradient to this; 0 turns clipping off"""
    norm_obs: bool = True
    """standardise observations by running statistics"""
    norm_reward: bool = True
    """centre and scale rewards by running statistics"""
    image_features: Width = 256
    """the size of the encoder's output for each image"""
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
        self.reward_normalizer = solorl.RewardNormalizer(args.gamma, enabled=args.norm_reward)
        self.encoder = solorl.Encoder(spaces, features=args.image_features)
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


class Explorer:
    """ez-greedy: each random action is repeated for n steps, with probability proportional to 1 / n^2."""

    def __init__(self, num_actions: int, max_hold: int) -> None:
        self.num_actions, self.lengths = num_actions, range(1, max_hold + 1)
        self.chances = [*accumulate(1 / n**2 for n in self.lengths)]
        self.mean_length = sum(1 / n for n in self.lengths) / self.chances[-1]
        self.holds: dict[int, tuple[int, int]] = {}  # environment index -> (action, steps left)

    def __call__(self, action: Tensor, mask: Tensor | None, epsilon: float) -> Tensor:
        start_chance = epsilon / (epsilon + self.mean_length * (1 - epsilon))  # makes epsilon of all steps random
        for i in range(len(action)):
            held, left = self.holds.pop(i, (0, 0))
            if not left or (mask is not None and not mask[i, held]):
                if random.random() >= start_chance:
                    continue
                held = random.randrange(self.num_actions) if mask is None else int(solorl.any_allowed(mask[i]))
                (left,) = random.choices(self.lengths, cum_weights=self.chances)
            action[i], self.holds[i] = held, (held, left - 1)
        return action


def first_obs(window: solorl.Transition) -> Tensor:
    return solorl.map_fields(itemgetter(0), window.obs)


def n_step_return(window: solorl.Transition, gamma: float) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """For r_0 + ... + gamma^(m-1) r_(m-1) + gamma^m V(s_m), returns the reward sum, V's discount, s_m and its mask.

    `window` holds [n, batch] consecutive transitions. m is n, or fewer if the episode ends sooner.
    The discount is 0 after a termination, but not after a truncation.
    """
    reward_sum, discount = window.reward[0], torch.where(window.terminated[0], 0.0, gamma)
    last = torch.zeros_like(window.terminated[0], dtype=torch.int64)  # m - 1
    for k in range(1, len(window.reward)):
        ended = (window.terminated[:k] | window.truncated[:k]).any(0)
        reward_sum = torch.where(ended, reward_sum, reward_sum + discount * window.reward[k])
        discount = torch.where(ended, discount, discount * gamma * ~window.terminated[k])
        last = torch.where(ended, last, k)
    at_last = itemgetter((last, torch.arange(len(last), device=last.device)) if len(window.reward) > 1 else 0)
    next_obs, next_mask = (solorl.map_fields(at_last, field) for field in (window.next_obs, window.next_mask))
    return reward_sum, discount, next_obs, next_mask


def dqn_loss(policy: Policy, target: Policy, window: solorl.Transition, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """The Huber loss between Q(s, a) and its target, equivalent to the paper's clipping of the TD error to [-1, 1]."""
    with torch.no_grad():
        reward_sum, discount, next_obs, next_mask = n_step_return(window, args.gamma)
        next_q_values = target(next_obs)
        deciding = policy(next_obs) if args.double_q else next_q_values
        next_action = allowed(deciding, next_mask).argmax(-1, keepdim=True)
        q_target = reward_sum + discount * next_q_values.gather(-1, next_action).squeeze(-1)
    q_value = policy(first_obs(window)).gather(-1, window.action[0]).squeeze(-1)
    loss = nn.functional.huber_loss(q_value, q_target)
    return loss, {"losses/td_loss": loss, "losses/q_values": q_value.mean()}


@torch.no_grad()
def polyak_average(target_weights: list[nn.Parameter], weights: list[nn.Parameter], tau: float) -> None:
    for old, new in zip(target_weights, weights, strict=True):
        old.lerp_(new, tau)


def train(args: Args) -> solorl.Result:
    with solorl.Run(args, script=SCRIPT) as run:
        envs = run.envs
        policy = Policy(envs.spaces, args).to(run.device)
        target = copy.deepcopy(policy)
        weights, target_weights = [*policy.parameters()], [*target.parameters()]
        optimizer = solorl.Adam(policy, lr=args.learning_rate)
        data = run.read_dataset(args.dataset)
        replay = solorl.Replay(envs, args.buffer_size, budget=args.total_timesteps, start_with=data)
        run.keep(policy, target=target, optimizer=optimizer, replay=replay)

        @run.compile
        def update(window: solorl.Transition) -> dict[str, Tensor]:
            policy.normalizer.update(first_obs(window))  # statistics follow the training batches
            window.reward = policy.reward_normalizer(window)
            loss, metrics = dqn_loss(policy, target, window, args)
            solorl.minimize(loss, optimizer, args.max_grad_norm)
            return metrics | {"losses/q_values": policy.reward_normalizer.denormalize(metrics["losses/q_values"])}

        obs, explore = envs.reset(), Explorer(envs.spaces.action_choices[0], args.max_hold)
        while run.unfinished():
            if args.anneal_lr:
                solorl.scale_lr(optimizer, 1 - run.progress)
            epsilon = exploration_rate(run.progress, args) if run.step >= args.learning_starts else 1.0
            with torch.inference_mode():
                action = explore(policy.act(obs, mask=envs.mask)[0], envs.mask, epsilon)
            step = envs.step(action)
            replay.add(step.transition(obs, action))
            obs = step.obs

            for n in run.new_updates(args.learning_starts, args.train_frequency):
                for _ in range(args.gradient_steps):
                    run.log(update(replay.sample_windows(args.batch_size, args.n_step)))
                # True once in every --target-network-frequency steps.
                if n * args.train_frequency % args.target_network_frequency < args.train_frequency:
                    polyak_average(target_weights, weights, args.tau)
                    target.normalizer.load_state_dict(policy.normalizer.state_dict())
            run.log({"charts/epsilon": epsilon})
    return run.result


if __name__ == "__main__":
    solorl.main(train, Args)
