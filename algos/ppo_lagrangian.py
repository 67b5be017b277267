"""PPO that keeps an episode's expected cost under a limit, with a Lagrange multiplier set by a PID controller.

Stooke et al., 2020, "Responsive Safety in Reinforcement Learning by PID Lagrangian Methods" (arXiv:2007.03964), on the
PPO of Schulman et al., 2017 (arXiv:1707.06347). The cost of a step is an entry of its info.

Departures from the paper: the gains have no units. Rewards and costs are each normalised, in place of the paper's ratio
of gradient norms. The controller's error is relative to the limit, or to the recent cost if that is larger, and is
clipped at 10. The episodic cost is a moving average. The mixed advantage is standardised, in place of dividing by
1 + lambda. The networks are MLPs, and one critic has outputs for reward and cost. The other departures are those of
ppo.py, without its discount warm-up. The encoder's features are scaled by 0.25.

    python algos/ppo_lagrangian.py --env-id solorl.tasks:Delivery-v0 --cost-limit 25
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn

import solorl
from solorl import Count, Depth, Fraction, NonNegative, Repeats, Size, Width

SCRIPT = solorl.Script(
    globals(), family="ppo", actions=["discrete", "multi_discrete", "continuous", "mixed"], masks=True, images=True
)


@dataclass(kw_only=True)
class Args(solorl.CostArgs):
    """PPO under a limit on each episode's cost, for any actions."""

    pid_kp: NonNegative = 3.0
    """the proportional gain, which damps oscillations; 0 gives the plain Lagrangian method"""
    pid_ki: NonNegative = 0.2
    """the integral gain, which is the multiplier's learning rate"""
    pid_kd: NonNegative = 1.0
    """the derivative gain, which resists a rising cost before it reaches the limit"""
    num_envs: Count = 16
    """parallel environments"""
    num_steps: Size = 128
    """steps from each environment in a rollout"""
    num_minibatches: Count = 8
    """minibatches that a rollout is split into"""
    update_epochs: Repeats = 5
    """passes over each rollout"""
    learning_rate: NonNegative = 1e-3
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to zero"""
    gamma: Fraction = 0.99
    """the discount factor, for rewards and costs"""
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
    """centre and scale rewards and costs by running statistics"""
    image_features: Width = 256
    """the size of the encoder's output for each image"""
    hidden_size: Width = 64
    """the width of each hidden layer"""
    num_layers: Depth = 2
    """hidden layers in each network"""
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


class Policy(nn.Module):
    """A categorical distribution for each discrete part of the action, and a Gaussian for any continuous ones."""

    def __init__(self, spaces: solorl.Spaces, args: Args) -> None:
        super().__init__()
        self.normalizer = solorl.ObsNormalizer(spaces, enabled=args.norm_obs)
        self.encoder = solorl.Encoder(spaces, features=args.image_features)
        self.distribution = solorl.ActionDistribution(spaces, args.init_log_std)
        self.actor = network(self.encoder.size, self.distribution.size, args, output_gain=0.01)

    def features(self, obs: Tensor) -> Tensor:
        return self.encoder(self.normalizer(obs))

    def forward(self, obs: Tensor) -> Tensor:
        """The concatenated logits of the discrete parts, followed by the means of any continuous ones."""
        return self.actor(self.features(obs))

    def log_prob_and_entropy(self, features: Tensor, action: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        log_prob, entropies = self.distribution.log_prob_and_entropy(self.actor(features), action, mask)
        return log_prob, entropies.mean()

    def act(
        self, obs: Tensor, state: Tensor | None = None, mask: Tensor | None = None, stochastic: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        return self.distribution.to_bounds(self.distribution.draw(self(obs), mask, stochastic)), state


@dataclass
class Batch:
    obs: Tensor
    action: Tensor
    log_prob: Tensor
    advantage: Tensor
    value_target: Tensor
    mask: Tensor | None = None


class Multiplier(nn.Module):
    """The paper's algorithm 2: lambda = max(0, K_P error + K_I integral + K_D rise), where error = cost - limit."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.args = args
        self.scale, self.integral, self.previous = (nn.Buffer(torch.zeros(())) for _ in range(3))

    def forward(self, episodic_cost: Tensor) -> Tensor:
        args = self.args
        # The scale changes slowly. Dividing each error by its own cost would make light of rare large ones.
        self.scale.copy_(self.scale.lerp(episodic_cost.abs(), 0.05).where(self.scale > 0, episodic_cost.abs()))
        scale = self.scale.clamp(min=abs(args.cost_limit) + 1e-30)
        error = ((episodic_cost - args.cost_limit) / scale).nan_to_num(nan=0).clamp(max=10)  # NaN if the limit is inf
        rise = ((episodic_cost - self.previous) / scale).clamp(0, 10)
        self.previous.copy_(episodic_cost)
        self.integral.add_(error).clamp_(min=0)
        return (args.pid_kp * error + args.pid_ki * self.integral + args.pid_kd * rise).clamp(min=0)


def collect(policy: Policy, envs: solorl.Envs, obs: Tensor, args: Args) -> tuple[solorl.Transition, Tensor, Tensor]:
    """A rollout of [num_steps, num_envs] transitions, their costs, and the next observation."""
    transitions, costs = [], []
    with torch.inference_mode():
        for _ in range(args.num_steps):
            action = policy.distribution.draw(policy(obs), envs.mask, stochastic=True)  # stored unclipped
            step = envs.step(policy.distribution.to_bounds(action))
            transitions.append(step.transition(obs, action))
            costs.append(solorl.costs_of(step, args))
            obs = step.obs
    return solorl.stack(transitions), torch.stack(costs), obs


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
def make_batch(
    policy: Policy, critic: nn.Module, rollout: solorl.Transition, cost: Tensor, multiplier: Tensor, args: Args
) -> Batch:
    """The advantage is that of the Lagrangian, A_reward - lambda A_cost. Values are [..., 2], in that order."""
    features = policy.features(rollout.obs)
    value, next_value = critic(features), critic(policy.features(rollout.next_obs))
    of_reward, of_cost = (
        advantages(replace(rollout, reward=signal), value[..., i], next_value[..., i], args.gamma, args.gae_lambda)
        for i, signal in enumerate([rollout.reward, cost])
    )
    value_target = value + torch.stack([of_reward, of_cost], -1)
    advantage = of_reward - multiplier * of_cost
    if args.norm_adv:
        advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-30)
    log_prob, _ = policy.log_prob_and_entropy(features, rollout.action, rollout.mask)
    return Batch(rollout.obs, rollout.action, log_prob, advantage, value_target, rollout.mask)


def ppo_loss(policy: Policy, critic: nn.Module, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the loss (the negative of PPO's equation 9) and its metrics."""
    features = policy.features(batch.obs)
    log_prob, entropy = policy.log_prob_and_entropy(features, batch.action, batch.mask)
    log_ratio = log_prob - batch.log_prob
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.minimum(ratio * batch.advantage, clipped_ratio * batch.advantage).mean()
    value_loss = nn.functional.mse_loss(critic(features), batch.value_target)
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
        critic = network(policy.encoder.size, 2, args, output_gain=1.0).to(run.device)
        reward_normalizer = solorl.RewardNormalizer(args.gamma, enabled=args.norm_reward).to(run.device)
        cost_normalizer = solorl.RewardNormalizer(args.gamma, enabled=args.norm_reward).to(run.device)
        episodic_cost, controller = solorl.EpisodicCost().to(run.device), Multiplier(args).to(run.device)
        optimizer = solorl.Adam(policy, critic, lr=args.learning_rate, eps=1e-5)
        run.keep(policy, critic=critic, reward_normalizer=reward_normalizer, optimizer=optimizer)
        run.keep(cost_normalizer=cost_normalizer, episodic_cost=episodic_cost, controller=controller)

        @run.compile
        def update(minibatch: Batch) -> dict[str, Tensor]:
            loss, metrics = ppo_loss(policy, critic, minibatch, args)
            solorl.minimize(loss, optimizer, args.max_grad_norm)
            return metrics

        obs = envs.reset()
        while run.unfinished():
            if args.anneal_lr:
                solorl.scale_lr(optimizer, 1 - run.progress)
            rollout, cost, obs = collect(policy, envs, obs, args)
            multiplier = controller(episodic_cost(rollout, cost))
            run.log({"charts/lagrange_multiplier": multiplier})
            rollout.reward, cost = reward_normalizer(rollout), cost_normalizer(replace(rollout, reward=cost))
            batch = make_batch(policy, critic, rollout, cost, multiplier, args)

            for _ in range(args.update_epochs):
                for minibatch in solorl.minibatches(batch, args.num_minibatches):
                    metrics = update(minibatch)
                    run.log(metrics)
                if args.target_kl is not None and metrics["losses/approx_kl"] > args.target_kl:
                    break

            # Updated last, so that training normalises observations exactly as the rollout did.
            policy.normalizer.update(rollout.obs)
    return run.result


if __name__ == "__main__":
    solorl.main(train, Args)
