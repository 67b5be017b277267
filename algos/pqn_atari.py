"""Parallelised Q-Network from pixels, for Atari games and other images with Discrete actions.

Gallici et al., 2025, "Simplifying Deep Temporal Difference Learning" (arXiv:2407.04811), with its Atari network and
hyperparameters. Layer normalisation takes the place of replay and a target network.

Departures from the paper: Adam replaces RAdam, and the budget is 10 million steps, not 50 million. Rewards are
normalised, after clipping in Atari games only; --no-norm-reward clips them in any task. A short budget gets fewer
environments and a higher final epsilon. The squared error has no factor of 1/2. Each life starts with FIRE, unless
--no-press-fire.

    python algos/pqn_atari.py --env-id BreakoutNoFrameskip-v4
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import solorl
from solorl import Count, Depth, Fraction, NonNegative, Repeats, Size, Width

SCRIPT = solorl.Script(globals(), family="dqn", actions=["discrete"], masks=True)


@dataclass(kw_only=True)
class Args(solorl.PixelArgs):
    """PQN from pixels."""

    num_envs: Count = solorl.by_budget(128, under=2_000_000, towards=1)
    """parallel environments; for budgets under 2,000,000 the default falls linearly to 1"""
    num_steps: Size = 32
    """steps from each environment in a rollout"""
    batch_size: Size = 128
    """the approximate minibatch size; with it fixed, updates per step do not depend on --num-envs"""
    num_minibatches: Count | None = None
    """minibatches that a rollout is split into, in place of --batch-size"""
    update_epochs: Repeats = 2
    """passes over each rollout"""
    learning_rate: NonNegative = 2.5e-4
    """Adam's learning rate"""
    anneal_lr: bool = False
    """lower the learning rate linearly to zero"""
    gamma: Fraction = 0.99
    """the discount factor"""
    q_lambda: Fraction = 0.65
    """the lambda of Q(lambda) returns: 0 is one step, 1 is the whole rollout"""
    start_e: Fraction = 1.0
    """the initial epsilon, which is the probability of a random action"""
    end_e: Fraction = solorl.by_budget(0.001, under=2_000_000, towards=0.15)
    """the final epsilon; for budgets under 2,000,000 the default rises linearly to 0.15"""
    exploration_fraction: Fraction = 0.1
    """the fraction of the budget over which epsilon falls from --start-e to --end-e"""
    max_grad_norm: NonNegative = 10.0
    """clip the norm of the gradient to this; 0 turns clipping off"""
    norm_reward: bool = True
    """centre and scale rewards by running statistics"""
    hidden_size: Width = 512
    """the width of each hidden layer after the convolutions"""
    num_layers: Depth = 1
    """hidden layers after the convolutions"""


class ChannelNorm(nn.LayerNorm):
    """Layer normalisation over the channels of each pixel."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


def convolutions(spaces: solorl.Spaces) -> tuple[nn.Sequential, int]:
    """Returns the three convolutions of Mnih et al., 2015, each with layer normalisation, and their output size."""
    layers = nn.Sequential(
        nn.Conv2d(spaces.obs_shape[0], 32, 8, stride=4),
        ChannelNorm(32),
        nn.ReLU(),
        nn.Conv2d(32, 64, 4, stride=2),
        ChannelNorm(64),
        nn.ReLU(),
        nn.Conv2d(64, 64, 3),
        ChannelNorm(64),
        nn.ReLU(),
        nn.Flatten(),
    )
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
            layers.extend([nn.Linear(features, args.hidden_size), nn.LayerNorm(args.hidden_size), nn.ReLU()])
            features = args.hidden_size
        self.q_network = nn.Sequential(*layers, nn.Linear(features, spaces.action_choices[0]))
        for layer in layers:
            # With layer normalisation, the initial weight scale sets the effective learning rate.
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.kaiming_normal_(layer.weight)
                nn.init.zeros_(layer.bias)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, obs: Tensor) -> Tensor:
        """The Q-value of every action."""
        return self.q_network(brightness(obs))

    def act(
        self, obs: Tensor, state: Tensor | None = None, mask: Tensor | None = None, stochastic: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        return allowed(self(obs), mask).argmax(-1, keepdim=True), state


@dataclass
class Batch:
    obs: Tensor
    action: Tensor
    q_target: Tensor


def exploration_rate(progress: float, args: Args) -> float:
    fallen = progress / args.exploration_fraction if progress < args.exploration_fraction else 1.0
    return args.start_e + (args.end_e - args.start_e) * fallen


def collect(
    policy: Policy, envs: solorl.Envs, obs: Tensor, num_steps: int, epsilon: float
) -> tuple[solorl.Transition, Tensor, Tensor]:
    """An epsilon-greedy rollout of [num_steps, num_envs] transitions, their max Q(s, a), and the next observation."""
    explore = torch.rand(num_steps, envs.num_envs, 1, device=obs.device) < epsilon
    random_action = torch.randint(envs.spaces.action_choices[0], explore.shape, device=obs.device)
    transitions, value = [], []
    with torch.inference_mode():
        for t in range(num_steps):
            best_value, best_action = allowed(policy(obs), envs.mask).max(-1)
            any_action = random_action[t] if envs.mask is None else solorl.any_allowed(envs.mask)
            action = torch.where(explore[t], any_action, best_action[:, None])
            step = envs.step(action)
            transitions.append(step.transition(obs, action))
            value.append(best_value)
            obs = step.obs
    return solorl.stack(transitions), torch.stack(value), obs


@torch.no_grad()
def next_values(policy: Policy, rollout: solorl.Transition, value: Tensor) -> Tensor:
    """max Q(s_{t+1}, a). It reuses the next step's value, so only truncations and the last step need a forward pass."""
    unknown = rollout.truncated.clone()
    unknown[-1] = True
    mask = None if rollout.next_mask is None else rollout.next_mask[unknown]
    return value.roll(-1, 0).masked_scatter(unknown, allowed(policy(rollout.next_obs[unknown]), mask).amax(-1))


def lambda_returns(rollout: solorl.Transition, next_value: Tensor, gamma: float, lam: float) -> Tensor:
    """R_t = r_t + gamma (lam R_{t+1} + (1 - lam) V_t), where V_t = max Q(s_{t+1}, a). All are [time, env].

    At a truncation or the rollout's end there is no R_{t+1}, and V_t takes its place. A termination drops both.
    """
    discount = gamma * ~rollout.terminated
    onward = gamma * lam * ~(rollout.terminated | rollout.truncated)
    returns = list(rollout.reward + discount * next_value)
    for t in reversed(range(len(returns) - 1)):
        returns[t] = returns[t] + onward[t] * (returns[t + 1] - next_value[t])
    return torch.stack(returns)


def pqn_loss(policy: Policy, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    q_value = policy(batch.obs).gather(-1, batch.action).squeeze(-1)
    loss = nn.functional.mse_loss(q_value, batch.q_target)
    return loss, {"losses/td_loss": loss, "losses/q_values": q_value.mean()}


def train(args: Args) -> solorl.Result:
    with solorl.Run(args, script=SCRIPT) as run:
        envs = run.envs
        policy = Policy(envs.spaces, args).to(run.device)
        optimizer = solorl.Adam(policy, lr=args.learning_rate)
        rollout_size = args.num_envs * args.num_steps
        num_minibatches = args.num_minibatches or max(1, round(rollout_size / args.batch_size))
        if rollout_size < args.batch_size and not args.num_minibatches:
            run.warn(f"each update gets a whole rollout of {rollout_size}, less than --batch-size. Raise --num-steps.")
        run.keep(policy, optimizer=optimizer)

        @run.compile
        def update(minibatch: Batch) -> dict[str, Tensor]:
            loss, metrics = pqn_loss(policy, minibatch)
            solorl.minimize(loss, optimizer, args.max_grad_norm)
            return metrics | {"losses/q_values": policy.reward_normalizer.denormalize(metrics["losses/q_values"])}

        obs = envs.reset()
        while run.unfinished():
            if args.anneal_lr:
                solorl.scale_lr(optimizer, 1 - run.progress)
            epsilon = exploration_rate(run.progress, args)
            rollout, value, obs = collect(policy, envs, obs, args.num_steps, epsilon)
            rollout.reward = policy.reward_normalizer(rollout)
            q_target = lambda_returns(rollout, next_values(policy, rollout, value), args.gamma, args.q_lambda)
            batch = Batch(rollout.obs, rollout.action, q_target)  # the targets stay fixed over the epochs

            for _ in range(args.update_epochs):
                for minibatch in solorl.minibatches(batch, num_minibatches):
                    run.log(update(minibatch))
            run.log({"charts/epsilon": epsilon})
    return run.result


if __name__ == "__main__":
    solorl.main(train, Args)
