"""Proximal Policy Optimization from pixels, for Atari games and other images with Discrete actions.

Schulman et al., 2017, "Proximal Policy Optimization Algorithms" (arXiv:1707.06347), with the hyperparameters of its
table 5 and GAE (Schulman et al., 2016, arXiv:1506.02438). Under torchrun, the processes split the environments and each
minibatch, so the hyperparameters keep their meaning.

Departures from the paper: actor and critic share the larger network of Mnih et al., 2015, with orthogonal
initialisation, and Adam's epsilon is 1e-5. Rewards are normalised, after clipping in Atari games only; --no-norm-reward
clips them in any task. Advantages are standardised, the gradient norm is clipped and each life starts with FIRE; each
has a flag. A short budget gets shorter rollouts, a lower gamma, a higher learning rate and a wider clip range. The
learning rate and clip range are still annealed over the paper's 10 million steps, so a million-step run is the start of
a full one.

    python algos/ppo_atari.py --env-id BreakoutNoFrameskip-v4
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import solorl
from solorl import Count, Depth, Fraction, NonNegative, Repeats, Size, Width

SCRIPT = solorl.Script(
    globals(),
    family="ppo",
    actions=["discrete"],
    masks=True,
    distributed=True,
    first_choice=True,
    bfloat16=True,
    sb3="PPO",
)


@dataclass(kw_only=True)
class Args(solorl.PixelArgs):
    """PPO from pixels."""

    num_envs: Count = 8
    """parallel environments, over all processes"""
    num_steps: Size = solorl.by_budget(128, under=500_000, towards=8)
    """steps from each environment in a rollout; for budgets under 500,000 the default falls linearly to 8"""
    num_minibatches: Count = 4
    """minibatches that a rollout is split into"""
    update_epochs: Repeats = 3
    """passes over each rollout"""
    learning_rate: NonNegative = solorl.by_budget(2.5e-4, under=500_000, towards=7e-4)
    """Adam's learning rate; for budgets under 500,000 the default rises linearly to 7e-4"""
    anneal_lr: bool = True
    """lower the learning rate linearly to zero"""
    gamma: Fraction = solorl.by_budget(0.99, under=500_000, towards=0.965)
    """the discount factor; for budgets under 500,000 the default falls linearly to 0.965"""
    gae_lambda: Fraction = 0.95
    """GAE's lambda, which sets how far advantages look ahead: 0 is one step, 1 is the whole rollout"""
    clip_coef: NonNegative = solorl.by_budget(0.1, under=500_000, towards=0.2)
    """the clip range of the probability ratio; for budgets under 500,000 the default rises linearly to 0.2"""
    anneal_clip: bool = True
    """lower --clip-coef linearly to zero"""
    anneal_steps: Count = 10_000_000
    """the learning rate and the clip range reach zero at this step or at the budget's end, whichever is later"""
    ent_coef: NonNegative = 0.01
    """the weight of the entropy bonus"""
    vf_coef: NonNegative = 1.0
    """the weight of the value loss"""
    max_grad_norm: NonNegative = 0.5
    """clip the norm of the gradient to this; 0 turns clipping off"""
    target_kl: NonNegative | None = None
    """skip a rollout's remaining epochs once the last minibatch's KL from the acting policy exceeds this"""
    norm_adv: bool = True
    """standardise each rollout's advantages"""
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
    return layers, layers(torch.zeros(1, *spaces.obs_shape)).numel()


def brightness(frames: Tensor) -> Tensor:
    """Scales uint8 frames to [0, 1], in the channels-last layout that convolutions run fastest on."""
    return frames.contiguous(memory_format=torch.channels_last).float().div_(255)


class Policy(nn.Module):
    """A categorical distribution over the actions, and a value, from the same features."""

    def __init__(self, spaces: solorl.Spaces, args: Args) -> None:
        super().__init__()
        layers, features = convolutions(spaces)
        for _ in range(args.num_layers):
            layers.extend([nn.Linear(features, args.hidden_size), nn.ReLU()])
            features = args.hidden_size
        self.trunk, self.distribution = layers, solorl.ActionDistribution(spaces)
        self.actor = nn.Linear(features, self.distribution.size)
        self.critic = nn.Linear(features, 1)
        gains: dict[nn.Module, float] = {self.actor: 0.01, self.critic: 1.0}
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.orthogonal_(layer.weight, gain=gains.get(layer, math.sqrt(2)))
                nn.init.zeros_(layer.bias)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, obs: Tensor) -> Tensor:
        """The log-probability of every action."""
        return self.logits_and_value(obs)[0].log_softmax(-1)

    def logits_and_value(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        features = self.trunk(brightness(obs))
        return self.actor(features), self.critic(features).squeeze(-1)

    def act(
        self, obs: Tensor, state: Tensor | None = None, mask: Tensor | None = None, stochastic: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        return self.distribution.draw(self.logits_and_value(obs)[0], mask, stochastic), state


@dataclass
class Batch:
    obs: Tensor
    action: Tensor
    log_prob: Tensor
    advantage: Tensor
    value_target: Tensor
    mask: Tensor | None = None


def collect(
    policy: Policy, envs: solorl.Envs, obs: Tensor, num_steps: int
) -> tuple[solorl.Transition, Tensor, Tensor, Tensor]:
    """A rollout of [num_steps, num_envs] transitions, their log-probabilities and values, and the next observation."""
    transitions, log_prob, value = [], [], []
    with torch.inference_mode():
        for _ in range(num_steps):
            logits, obs_value = policy.logits_and_value(obs)
            action = policy.distribution.draw(logits, envs.mask, stochastic=True)
            log_prob.append(policy.distribution.log_prob_and_entropy(logits, action, envs.mask)[0])
            value.append(obs_value)
            step = envs.step(action)
            transitions.append(step.transition(obs, action))
            obs = step.obs
    return solorl.stack(transitions), torch.stack(log_prob), torch.stack(value), obs


@torch.no_grad()
def next_values(policy: Policy, rollout: solorl.Transition, value: Tensor) -> Tensor:
    """V(s_{t+1}). It reuses the next step's value, so only truncations and the last step need a forward pass."""
    unknown = rollout.truncated.clone()
    unknown[-1] = True
    return value.roll(-1, 0).masked_scatter(unknown, policy.logits_and_value(rollout.next_obs[unknown])[1])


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


def standardise(advantage: Tensor, run: solorl.Run) -> Tensor:
    """Uses the mean and standard deviation over all processes."""
    (mean,) = run.average([advantage.mean()])
    (variance,) = run.average([(advantage - mean).square().mean()])
    return (advantage - mean) / (variance.sqrt() + 1e-30)


def ppo_loss(policy: Policy, batch: Batch, clip_coef: Tensor, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the loss (the negative of PPO's equation 9) and its metrics."""
    logits, value = policy.logits_and_value(batch.obs)
    log_prob, entropies = policy.distribution.log_prob_and_entropy(logits, batch.action, batch.mask)
    log_ratio, entropy = log_prob - batch.log_prob, entropies.mean()
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - clip_coef, 1 + clip_coef)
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
        optimizer = solorl.Adam(policy, lr=args.learning_rate, eps=1e-5)
        reward_normalizer = solorl.RewardNormalizer(args.gamma, enabled=args.norm_reward).to(run.device)
        run.keep(policy, reward_normalizer=reward_normalizer, optimizer=optimizer)

        @run.compile
        def update(minibatch: Batch, clip_coef: Tensor) -> dict[str, Tensor]:
            loss, metrics = ppo_loss(policy, minibatch, clip_coef, args)
            solorl.minimize(loss, optimizer, args.max_grad_norm, run.average)
            return metrics

        obs = envs.reset()
        while run.unfinished():
            left = 1 - run.progress * min(1, args.total_timesteps / args.anneal_steps)
            if args.anneal_lr:
                solorl.scale_lr(optimizer, left)
            # A tensor, since each new float would recompile the update.
            clip_coef = torch.tensor(args.clip_coef * (left if args.anneal_clip else 1), device=run.device)
            rollout, log_prob, value, obs = collect(policy, envs, obs, args.num_steps)
            rollout.reward = reward_normalizer(rollout, run.average)
            advantage = advantages(rollout, value, next_values(policy, rollout, value), args.gamma, args.gae_lambda)
            weight = standardise(advantage, run) if args.norm_adv else advantage
            batch = Batch(rollout.obs, rollout.action, log_prob, weight, value + advantage, rollout.mask)

            for _ in range(args.update_epochs):
                for minibatch in solorl.minibatches(batch, args.num_minibatches):
                    metrics = update(minibatch, clip_coef)
                    run.log(metrics)
                # The mean over all processes, as they must stop together.
                if args.target_kl is not None and run.average([metrics["losses/approx_kl"]])[0] > args.target_kl:
                    break
    return run.result


if __name__ == "__main__":
    solorl.main(train, Args)
