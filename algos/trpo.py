"""Trust Region Policy Optimization, for any action space.

Schulman et al., 2015, "Trust Region Policy Optimization" (arXiv:1502.05477), in its single-path form, with the critic
and GAE of Schulman et al., 2016 (arXiv:1506.02438).

Departures from the papers: observations are standardised and clipped to +-10, rewards and advantages are normalised;
each has a flag. The Fisher matrix is damped, and uses the whole rollout, not a tenth. Adam fits the critic to
lambda-returns, with no trust region. Both networks are MLPs with orthogonal initialisation. Each has its own image
encoder (output scaled by 0.25), since fitting a shared one would break the KL bound. The bound covers weight updates
only: the observation statistics also change the policy, unless --no-norm-obs. Continuous actions are rescaled to
[-1, 1].

    python algos/trpo.py --env-id Hopper-v5
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass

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
    """TRPO for any action space."""

    total_timesteps: Count = 1_000_000
    """the budget, in steps summed over environments"""
    num_envs: Count = 16
    """parallel environments"""
    num_steps: Size = 128
    """steps from each environment in a rollout"""
    num_minibatches: Count = 8
    """minibatches that a rollout is split into, for the critic"""
    update_epochs: Repeats = 5
    """the critic's passes over each rollout"""
    learning_rate: NonNegative = 1e-3
    """the critic's learning rate; --target-kl sets the size of the policy's step"""
    gamma: Fraction = 0.99
    """the discount factor"""
    gae_lambda: Fraction = 0.95
    """GAE's lambda, which sets how far advantages look ahead: 0 is one step, 1 is the whole rollout"""
    target_kl: NonNegative = 0.01
    """the trust region: the bound on the mean KL from the old policy to the updated one"""
    cg_steps: Repeats = 10
    """conjugate gradient iterations for the natural gradient"""
    cg_damping: NonNegative = 0.1
    """added to the Fisher matrix's diagonal"""
    line_search_steps: Repeats = 10
    """line search attempts, each 0.8 times as long as the last; if all fail, the policy is unchanged"""
    norm_adv: bool = True
    """standardise each rollout's advantages"""
    norm_obs: bool = True
    """standardise observations by running statistics"""
    norm_reward: bool = True
    """centre and scale rewards by running statistics"""
    hidden_size: Width = 64
    """the width of each hidden layer"""
    num_layers: Depth = 2
    """hidden layers in each network"""
    init_log_std: float = -0.5
    """for continuous actions, the initial log of the policy's standard deviation"""


def network(inputs: int, outputs: int, args: Args, output_gain: float) -> nn.Sequential:
    layers: list[nn.Module] = []
    for _ in range(args.num_layers):
        layers += [nn.Linear(inputs, args.hidden_size), nn.Tanh()]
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


@dataclass
class Batch:
    obs: Tensor
    action: Tensor
    log_prob: Tensor
    advantage: Tensor
    value_target: Tensor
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
def make_batch(policy: Policy, critic: nn.Module, rollout: solorl.Transition, args: Args) -> Batch:
    """The networks are unchanged since the rollout, so values and log-probabilities are computed in one batch."""
    value, next_value = (critic(policy.normalizer(obs)).squeeze(-1) for obs in (rollout.obs, rollout.next_obs))
    advantage = advantages(rollout, value, next_value, args.gamma, args.gae_lambda)
    value_target = value + advantage
    if args.norm_adv:
        advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-30)
    log_prob, _ = policy.log_prob_and_entropy(policy.features(rollout.obs), rollout.action, rollout.mask)
    return Batch(rollout.obs, rollout.action, log_prob, advantage, value_target, rollout.mask)


def surrogate(policy: Policy, batch: Batch) -> Tensor:
    """The objective of the paper's equation 14."""
    log_prob, _ = policy.log_prob_and_entropy(policy.features(batch.obs), batch.action, batch.mask)
    return ((log_prob - batch.log_prob).exp() * batch.advantage).mean()


def conjugate_gradient(product: Callable[[Tensor], Tensor], b: Tensor, steps: int) -> Tensor:
    """Approximately solve A x = b, where `product` multiplies a vector by the positive definite A."""
    x, residual, direction = torch.zeros_like(b), b, b
    error = residual @ residual
    for _ in range(steps):
        image = product(direction)
        if error <= 1e-10 * (b @ b) or (curvature := direction @ image) <= 0:  # converged
            break
        x, residual = x + error / curvature * direction, residual - error / curvature * image
        last_error, error = error, residual @ residual
        direction = residual + error / last_error * direction
    return x


def trust_region_step(policy: Policy, batch: Batch, args: Args) -> dict[str, Tensor | float]:
    """The paper's appendix C: a natural gradient step, shortened until the surrogate improves within the KL bound."""
    weights = [p for p in policy.parameters() if p.requires_grad]
    old_weights, old_outputs = [p.detach().clone() for p in weights], policy(batch.obs).detach()
    old = copy.deepcopy(policy.distribution).requires_grad_(False)

    def mean_kl() -> Tensor:
        return old.kl(old_outputs, policy.distribution, policy(batch.obs), batch.mask).mean()

    def gradient(of: Tensor, create_graph: bool = False) -> Tensor:
        parts = torch.autograd.grad(of, weights, retain_graph=True, create_graph=create_graph)
        return torch.cat([part.flatten() for part in parts])

    @torch.no_grad()
    def move_by(step: Tensor) -> None:
        for p, start, part in zip(weights, old_weights, step.split([p.numel() for p in weights]), strict=True):
            p.copy_(start + part.view(p.shape))

    def fisher_product(vector: Tensor) -> Tensor:  # the Fisher matrix is the KL's Hessian
        return gradient(kl_gradient @ vector) + args.cg_damping * vector

    kl_gradient, before = gradient(mean_kl(), create_graph=True), surrogate(policy, batch)
    direction = conjugate_gradient(fisher_product, gradient(before), args.cg_steps)
    full_step = direction * (2 * args.target_kl / (direction @ fisher_product(direction)).clamp(min=1e-30)).sqrt()
    with torch.no_grad():
        for share in (0.8**tries for tries in range(args.line_search_steps)):
            move_by(share * full_step)
            if (kl := mean_kl()) <= args.target_kl and (after := surrogate(policy, batch)) > before:
                return {"losses/policy_loss": -after, "losses/kl": kl, "losses/step_share": share}
    move_by(torch.zeros_like(full_step))
    return {"losses/policy_loss": -before, "losses/kl": 0.0, "losses/step_share": 0.0}


def train(args: Args) -> solorl.Result:
    with solorl.Run(args, script=SCRIPT) as run:
        envs = run.envs
        policy = Policy(envs.spaces, args).to(run.device)
        critic = nn.Sequential(solorl.Encoder(envs.spaces), network(policy.encoder.size, 1, args, 1.0)).to(run.device)
        reward_normalizer = solorl.RewardNormalizer(args.gamma, enabled=args.norm_reward).to(run.device)
        optimizer = solorl.Adam(critic, lr=args.learning_rate, eps=1e-5)
        run.keep(policy, critic=critic, reward_normalizer=reward_normalizer, optimizer=optimizer)

        @run.compile
        def update_critic(minibatch: Batch) -> dict[str, Tensor]:
            loss = nn.functional.mse_loss(critic(policy.normalizer(minibatch.obs)).squeeze(-1), minibatch.value_target)
            solorl.minimize(loss, optimizer)
            return {"losses/value_loss": loss}

        obs = envs.reset()
        while run.unfinished():
            rollout, obs = collect(policy, envs, obs, args.num_steps)
            rollout.reward = reward_normalizer(rollout)
            batch = make_batch(policy, critic, rollout, args)

            run.log(trust_region_step(policy, batch, args))
            for _ in range(args.update_epochs):
                for minibatch in solorl.minibatches(batch, args.num_minibatches):
                    run.log(update_critic(minibatch))

            # Updated last, so that training normalises observations exactly as the rollout did.
            policy.normalizer.update(rollout.obs)
    return run.result


if __name__ == "__main__":
    solorl.main(train, Args)
