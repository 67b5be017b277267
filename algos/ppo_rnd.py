"""PPO with random network distillation, for sparse rewards.

Burda et al., 2019, "Exploration by Random Network Distillation" (arXiv:1810.12894): the bonus is a predictor's error on
the output of a fixed random network. It has its own value head, and its return is non-episodic.

Departures from the paper: the networks are small MLPs, after an encoder for images (output scaled by 0.25). The
predictor has the target's architecture and trains on every sample. Its inputs are standardised (images per channel, not
per pixel) and clipped to +-10, not 5, with statistics that start at the first rollout. Rewards are normalised, not
clipped. The other departures are ppo.py's, except that gamma has no warm-up and the policy does not standardise one-hot
observations. The defaults are retuned for small tasks; the paper's are --num-envs 128 --num-steps 128 --update-epochs 4
--learning-rate 1e-4 --predictor-lr 1e-4 --clip-coef 0.1 --ent-coef 0.001 --gamma 0.999.

    python algos/ppo_rnd.py --env-id benchmarks.sparse_tasks:Lock-v0
"""

import math
from dataclasses import dataclass, replace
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
    images=True,
)


@dataclass(kw_only=True)
class Args(solorl.Args):
    """PPO with random network distillation."""

    num_envs: Count = 16
    """parallel environments"""
    num_steps: Size = 64
    """steps from each environment in a rollout"""
    num_minibatches: Count = 4
    """minibatches that a rollout is split into"""
    update_epochs: Repeats = 5
    """passes over each rollout"""
    learning_rate: NonNegative = 1e-3
    """the learning rate of actor and critic"""
    anneal_lr: bool = True
    """lower the learning rate of actor and critic linearly to zero; that of the curiosity model stays constant"""
    predictor_lr: NonNegative = 1e-3
    """the predictor's learning rate; if it is too low, familiar states keep earning a bonus"""
    gamma: Fraction = 0.99
    """the discount factor"""
    int_gamma: Fraction = 0.99
    """the discount factor of the curiosity bonus"""
    int_coef: NonNegative = 1.0
    """the weight of the intrinsic advantage, which comes from the curiosity bonus"""
    ext_coef: NonNegative = 2.0
    """the weight of the extrinsic advantage, which comes from the environment's reward"""
    gae_lambda: Fraction = 0.95
    """GAE's lambda, which sets how far advantages look ahead: 0 is one step, 1 is the whole rollout"""
    clip_coef: NonNegative = 0.2
    """the clip range: how far from 1 a probability ratio may go and still improve the objective"""
    ent_coef: NonNegative = 0.01
    """the weight of the entropy bonus"""
    vf_coef: NonNegative = 0.5
    """the weight of the value loss, which is the mean over both heads"""
    max_grad_norm: NonNegative = 0.5
    """clip the norm of the gradient, of actor and critic together, to this; 0 turns clipping off"""
    norm_adv: bool = True
    """standardise each rollout's advantages"""
    norm_obs: bool = True
    """standardise observations by running statistics, unless they are Discrete or MultiDiscrete"""
    norm_reward: bool = True
    """centre and scale rewards by running statistics"""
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
        self.normalizer = solorl.ObsNormalizer(spaces, enabled=args.norm_obs, one_hots=False)
        self.encoder = solorl.Encoder(spaces)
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


class Novelty(nn.Module):
    """The predictor's squared error, which is both the bonus and the predictor's loss."""

    def __init__(self, spaces: solorl.Spaces, args: Args) -> None:
        super().__init__()
        self.normalizer = solorl.ObsNormalizer(spaces)  # always on, as the random target needs standardised inputs
        encoders = solorl.Encoder(spaces), solorl.Encoder(spaces)
        self.predictor, self.target = (nn.Sequential(e, network(e.size, args.hidden_size, args, 1.0)) for e in encoders)
        self.target.requires_grad_(False)

    def forward(self, obs: Tensor) -> Tensor:
        scaled = self.normalizer(obs)
        return (self.predictor(scaled) - self.target(scaled)).square().mean(-1)


@dataclass
class Batch:
    obs: Tensor
    action: Tensor
    log_prob: Tensor
    advantage: Tensor
    value_target: Tensor
    next_obs: Tensor
    mask: Tensor | None = None


def collect(policy: Policy, envs: solorl.Envs, obs: Tensor, num_steps: int) -> tuple[solorl.Transition, Tensor]:
    """Returns a rollout of [num_steps, num_envs] transitions, and the next observation."""
    transitions = []
    with torch.inference_mode():
        for _ in range(num_steps):
            action = policy.distribution.draw(policy(obs), envs.mask, stochastic=True)  # stored unclipped
            step = envs.step(policy.distribution.to_bounds(action))
            transitions.append(step.transition(obs, action))
            obs = step.obs
    return solorl.stack(transitions), obs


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
def endless_bonuses(novelty: Novelty, rollout: solorl.Transition) -> solorl.Transition:
    """The rollout as one endless episode, rewarded by the novelty of `next_obs`, which is never a reset observation."""
    never = torch.zeros_like(rollout.terminated)
    return replace(rollout, reward=novelty(rollout.next_obs), terminated=never, truncated=never)


@torch.no_grad()
def make_batch(
    policy: Policy, critic: nn.Module, rollout: solorl.Transition, bonuses: solorl.Transition, obs: Tensor, args: Args
) -> Batch:
    """The critic has an extrinsic and an intrinsic head. `obs` is the observation that follows the rollout."""
    features = policy.features(rollout.obs)
    values, reached_values = critic(features), critic(policy.features(rollout.next_obs))
    following_values = torch.cat([values[1:], critic(policy.features(obs))[None]])  # continues across resets
    extrinsic = advantages(rollout, values[..., 0], reached_values[..., 0], args.gamma, args.gae_lambda)
    intrinsic = advantages(bonuses, values[..., 1], following_values[..., 1], args.int_gamma, args.gae_lambda)
    value_target = values + torch.stack([extrinsic, intrinsic], -1)
    advantage = args.ext_coef * extrinsic + args.int_coef * intrinsic
    if args.norm_adv:
        advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-30)
    log_prob, _ = policy.log_prob_and_entropy(features, rollout.action, rollout.mask)
    return Batch(rollout.obs, rollout.action, log_prob, advantage, value_target, rollout.next_obs, rollout.mask)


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
        novelty = Novelty(envs.spaces, args).to(run.device)
        scale_bonus = solorl.RewardScaler(args.int_gamma).to(run.device)
        reward_normalizer = solorl.RewardNormalizer(args.gamma, enabled=args.norm_reward).to(run.device)
        optimizer = solorl.Adam(policy, critic, lr=args.learning_rate, eps=1e-5)
        run.keep(policy, critic=critic, reward_normalizer=reward_normalizer, optimizer=optimizer)
        novelty_optimizer = solorl.Adam(novelty, lr=args.predictor_lr)
        run.keep(novelty=novelty, scale_bonus=scale_bonus, novelty_optimizer=novelty_optimizer)

        @run.compile
        def update(minibatch: Batch) -> dict[str, Tensor]:
            loss, metrics = ppo_loss(policy, critic, minibatch, args)
            solorl.minimize(loss, optimizer, args.max_grad_norm)
            solorl.minimize(error := novelty(minibatch.next_obs).mean(), novelty_optimizer)
            return metrics | {"losses/predictor_loss": error}

        obs = envs.reset()
        while run.unfinished():
            if args.anneal_lr:
                solorl.scale_lr(optimizer, 1 - run.progress)
            rollout, obs = collect(policy, envs, obs, args.num_steps)
            rollout.reward = reward_normalizer(rollout)
            novelty.normalizer.update(rollout.next_obs)
            bonuses = endless_bonuses(novelty, rollout)
            run.log({"charts/intrinsic_reward": bonuses.reward.mean()})
            bonuses.reward = scale_bonus(bonuses)
            batch = make_batch(policy, critic, rollout, bonuses, obs, args)

            for _ in range(args.update_epochs):
                for minibatch in solorl.minibatches(batch, args.num_minibatches):
                    run.log(update(minibatch))

            # Updated last, so that training normalises observations exactly as the rollout did.
            policy.normalizer.update(rollout.obs)
    return run.result


if __name__ == "__main__":
    solorl.main(train, Args)
