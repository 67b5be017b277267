"""Quantile regression DQN, which learns the quantiles of each action's return, for Discrete actions.

Dabney et al., 2018, "Distributional Reinforcement Learning with Quantile Regression" (arXiv:1710.10044).

Departures from the paper: it uses n-step returns (Hessel et al., 2018, arXiv:1710.02298), unless --n-step 1, and 32
quantiles, not 200. Rewards are normalised, not clipped. The Huber threshold is 10, not 1, to match the spread of
normalised returns, and the loss is divided by it. Observations are standardised by replay-batch statistics and clipped
to +-10, and the learning rate is annealed; each has a flag. The network is a small MLP, after an encoder for images
(output scaled by 0.25). The target update interval counts environment steps. Adam has its default epsilon, and the
other defaults are retuned for small tasks.

    python algos/qrdqn.py --env-id CartPole-v1
"""

import copy
import math
import random
from dataclasses import dataclass
from operator import itemgetter

import torch
from torch import Tensor, nn

import solorl
from solorl import Count, Depth, Fraction, NonNegative, Rate, Repeats, Size, Whole, Width

SCRIPT = solorl.Script(globals(), family="dqn", actions=["discrete"], masks=True, images=True)


@dataclass(kw_only=True)
class Args(solorl.Args):
    """QR-DQN with n-step returns."""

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
    batch_size: Size = 64
    """transitions in each update"""
    learning_rate: NonNegative = 1e-3
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to zero"""
    gamma: Fraction = 0.99
    """the discount factor"""
    n_step: Repeats = 3
    """the n of n-step returns: rewards summed before the target bootstraps"""
    n_quantiles: Width = 32
    """the number of quantiles in each return distribution"""
    kappa: NonNegative = 10.0
    """the Huber threshold; errors below it are squared, which biases quantiles towards the mean; 0 avoids that"""
    target_network_frequency: Count = solorl.by_budget(1_000, under=100_000, towards=1)
    """steps between updates of the target network; for budgets under 100,000 the default falls linearly to 1"""
    tau: Rate = 1.0
    """the Polyak averaging rate of the target network; 1 is a hard update"""
    start_e: Fraction = 1.0
    """the initial epsilon, which is the probability of a random action"""
    end_e: Fraction = 0.05
    """the final epsilon"""
    exploration_fraction: Fraction = 0.5
    """the fraction of the budget over which epsilon falls from --start-e to --end-e"""
    norm_obs: bool = True
    """standardise observations by running statistics"""
    norm_reward: bool = True
    """centre and scale rewards by running statistics"""
    hidden_size: Width = 128
    """the width of each hidden layer"""
    num_layers: Depth = 2
    """hidden layers in each network"""


def network(inputs: int, outputs: int, args: Args) -> nn.Sequential:
    layers: list[nn.Module] = []
    for _ in range(args.num_layers):
        layers += [nn.Linear(inputs, args.hidden_size), nn.ReLU()]
        inputs = args.hidden_size
    return nn.Sequential(*layers, nn.Linear(inputs, outputs))


def allowed(q_values: Tensor, mask: Tensor | None) -> Tensor:
    """Sets the Q-values of masked actions to -inf, so that no max or argmax picks them."""
    return q_values if mask is None else q_values.masked_fill(~mask, -math.inf)


class Policy(nn.Module):
    """Greedy in the mean return. `stochastic` has no effect."""

    def __init__(self, spaces: solorl.Spaces, args: Args) -> None:
        super().__init__()
        self.normalizer = solorl.ObsNormalizer(spaces, enabled=args.norm_obs)
        self.reward_normalizer = solorl.RewardNormalizer(args.gamma, enabled=args.norm_reward, size=10)
        self.encoder = solorl.Encoder(spaces)
        self.network = network(self.encoder.size, spaces.action_choices[0] * args.n_quantiles, args)
        self.n_quantiles = args.n_quantiles

    def features(self, obs: Tensor) -> Tensor:
        return self.encoder(self.normalizer(obs))

    def forward(self, obs: Tensor) -> Tensor:
        """The quantiles of each action's return, as [batch, action, quantile]."""
        return self.network(self.features(obs)).unflatten(-1, (-1, self.n_quantiles))

    def act(
        self, obs: Tensor, state: Tensor | None = None, mask: Tensor | None = None, stochastic: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        return allowed(self(obs).mean(-1), mask).argmax(-1, keepdim=True), state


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


def quantile_loss(quantiles: Tensor, samples: Tensor, kappa: float) -> Tensor:
    """The mean of |tau - [u < 0]| Huber(u) / kappa, over all pairs of [..., n] quantiles and [..., m] samples.

    u is the sample minus the quantile, and the quantile levels are tau_i = (i + 0.5) / n.
    """
    count = quantiles.shape[-1]
    levels = (torch.arange(count, device=quantiles.device)[:, None] + 0.5) / count
    estimate, sample = torch.broadcast_tensors(quantiles[..., :, None], samples[..., None, :])
    weight = torch.where(sample < estimate, 1 - levels, levels)
    return (weight * nn.functional.smooth_l1_loss(estimate, sample, reduction="none", beta=kappa)).mean()


def pick(per_action: Tensor, action: Tensor) -> Tensor:
    """From [batch, action, quantile] to [batch, quantile], for one action in each row."""
    return per_action.take_along_dim(action.view(-1, 1, 1), dim=1).squeeze(1)


def qrdqn_loss(
    policy: Policy, target: Policy, window: solorl.Transition, args: Args
) -> tuple[Tensor, dict[str, Tensor]]:
    """The paper's algorithm 1: the quantile loss of Z(s, a) on r + gamma Z(s', a*), summed over the quantiles."""
    with torch.no_grad():
        reward_sum, discount, next_obs, next_mask = n_step_return(window, args.gamma)
        next_quantiles = target(next_obs)
        next_action = allowed(next_quantiles.mean(-1), next_mask).argmax(-1)
        returns = reward_sum[:, None] + discount[:, None] * pick(next_quantiles, next_action)
    quantiles = pick(policy(first_obs(window)), window.action[0])
    loss = args.n_quantiles * quantile_loss(quantiles, returns, args.kappa)
    return loss, {"losses/loss": loss, "losses/q_values": quantiles.mean()}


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
            loss, metrics = qrdqn_loss(policy, target, window, args)
            solorl.minimize(loss, optimizer)
            return metrics | {"losses/q_values": policy.reward_normalizer.denormalize(metrics["losses/q_values"])}

        obs = envs.reset()
        while run.unfinished():
            if args.anneal_lr:
                solorl.scale_lr(optimizer, 1 - run.progress)
            epsilon = exploration_rate(run.progress, args) if run.step >= args.learning_starts else 1.0
            action = epsilon_greedy(policy, obs, envs.mask, epsilon, envs.spaces.action_choices[0])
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
