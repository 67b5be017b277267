"""Parallelised Q-Network: Q-learning with layer normalisation and no replay or target network, for Discrete actions.

Gallici et al., 2025, "Simplifying Deep Temporal Difference Learning" (arXiv:2407.04811).

Departures from the paper: the network is a small MLP, after an encoder for images (output scaled by 0.25). Adam
replaces RAdam. Observations are standardised by running statistics and clipped to +-10, in place of an optional batch
normalisation. Rewards are normalised. The squared error has no factor of 1/2, and the defaults are retuned for small
tasks.

    python algos/pqn.py --env-id CartPole-v1
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import solorl
from solorl import Count, Depth, Fraction, NonNegative, Repeats, Size, Width

SCRIPT = solorl.Script(globals(), family="dqn", actions=["discrete"], masks=True, images=True)


@dataclass(kw_only=True)
class Args(solorl.Args):
    """PQN with lambda-returns."""

    num_envs: Count = 32
    """parallel environments"""
    num_steps: Size = 32
    """steps from each environment in a rollout"""
    batch_size: Size = 128
    """the approximate minibatch size; with it fixed, updates per step do not depend on --num-envs"""
    num_minibatches: Count | None = None
    """minibatches that a rollout is split into, in place of --batch-size"""
    update_epochs: Repeats = 4
    """passes over each rollout"""
    learning_rate: NonNegative = 5e-4
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to zero"""
    gamma: Fraction = 0.99
    """the discount factor"""
    q_lambda: Fraction = 0.65
    """the lambda of Q(lambda) returns: 0 is one step, 1 is the whole rollout"""
    start_e: Fraction = 1.0
    """the initial epsilon, which is the probability of a random action"""
    end_e: Fraction = 0.2
    """the final epsilon; with no replay, a lower one lets the network forget the values of bad actions"""
    exploration_fraction: Fraction = 0.05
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


def network(inputs: int, outputs: int, args: Args) -> nn.Sequential:
    layers: list[nn.Module] = []
    for _ in range(args.num_layers):
        layers += [nn.Linear(inputs, args.hidden_size), nn.LayerNorm(args.hidden_size), nn.ReLU()]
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
        self.encoder = solorl.Encoder(spaces, layer_norm=True)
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
) -> tuple[solorl.Transition, Tensor]:
    """Returns an epsilon-greedy rollout of [num_steps, num_envs] transitions, and the next observation."""
    explore = torch.rand(num_steps, envs.num_envs, 1, device=envs.device) < epsilon
    random_action = torch.randint(envs.spaces.action_choices[0], explore.shape, device=envs.device)
    transitions = []
    with torch.inference_mode():
        for t in range(num_steps):
            any_action = random_action[t] if envs.mask is None else solorl.any_allowed(envs.mask)
            action = torch.where(explore[t], any_action, policy.act(obs, mask=envs.mask)[0])
            step = envs.step(action)
            transitions.append(step.transition(obs, action))
            obs = step.obs
    return solorl.stack(transitions), obs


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


@torch.no_grad()
def make_batch(policy: Policy, rollout: solorl.Transition, args: Args) -> Batch:
    """The targets are computed once for each rollout, and stay fixed over its epochs."""
    next_value = allowed(policy(rollout.next_obs), rollout.next_mask).amax(-1)
    return Batch(rollout.obs, rollout.action, lambda_returns(rollout, next_value, args.gamma, args.q_lambda))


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
            rollout, obs = collect(policy, envs, obs, args.num_steps, epsilon)
            policy.normalizer.update(rollout.obs)
            rollout.reward = policy.reward_normalizer(rollout)
            batch = make_batch(policy, rollout, args)

            for _ in range(args.update_epochs):
                for minibatch in solorl.minibatches(batch, num_minibatches):
                    run.log(update(minibatch))
            run.log({"charts/epsilon": epsilon})
    return run.result


if __name__ == "__main__":
    solorl.main(train, Args)
