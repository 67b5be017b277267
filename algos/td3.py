"""Twin Delayed Deep Deterministic policy gradient, for bounded Box actions.

Fujimoto et al., 2018, "Addressing Function Approximation Error in Actor-Critic Methods" (arXiv:1802.09477).

Departures from the paper: hidden layers are 256 wide, not 400 and 300, and the action enters the critics at the first
layer only. Every task gets the longer of the paper's two warm-ups. A short budget gets a shorter one, and a larger tau.
Observations are standardised by replay-batch statistics and clipped to +-10, rewards are normalised, the critics have
layer normalisation and the learning rate is annealed; each has a flag. Actions and noise are rescaled to [-1, 1]. An
image encoder (output scaled by 0.25) is shared, is trained only by the critic loss and has no target copy.

    python algos/td3.py --env-id HalfCheetah-v5
"""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import solorl
from solorl import Count, Depth, Fraction, NonNegative, Rate, Size, Whole, Width

SCRIPT = solorl.Script(
    globals(), family="td3", actions=["continuous"], needs_bounds=True, images=True, bfloat16=True, sb3="TD3"
)


@dataclass(kw_only=True)
class Args(solorl.Args):
    """TD3 for continuous actions."""

    env_id: str = "Pendulum-v1"
    """a gymnasium id, module:Class, or module:Name-v0 to import the module that registers it"""
    total_timesteps: Count = 1_000_000
    """the budget, in steps summed over environments"""
    buffer_size: Count = 1_000_000
    """transitions kept for replay"""
    dataset: str | None = None
    """a Minari dataset id or folder to prefill the replay buffer with"""
    learning_starts: Whole = solorl.by_budget(10_000, under=100_000, towards=0)
    """steps of random actions before the first update; for budgets under 100,000 the default falls linearly to 0"""
    train_frequency: Count = 1
    """steps between rounds of updates"""
    gradient_steps: Size = 1
    """critic updates after every --train-frequency steps"""
    policy_frequency: Count = 2
    """critic updates for each update of the actor and the target networks"""
    batch_size: Size = 100
    """transitions in each update"""
    learning_rate: NonNegative = 1e-3
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to zero"""
    gamma: Fraction = 0.99
    """the discount factor"""
    tau: Rate = solorl.by_budget(0.005, under=100_000, towards=0.03)
    """the Polyak averaging rate of the target networks; for budgets under 100,000 the default rises linearly to 0.03"""
    exploration_noise: NonNegative = 0.1
    """the standard deviation of the exploration noise, where the action bounds are -1 and 1"""
    policy_noise: NonNegative = 0.2
    """the standard deviation of the target policy smoothing noise"""
    noise_clip: NonNegative = 0.5
    """clip the target policy noise to plus or minus this"""
    norm_obs: bool = True
    """standardise observations by running statistics"""
    norm_reward: bool = True
    """centre and scale rewards by running statistics"""
    layer_norm: bool = True
    """use layer normalisation in each critic, which bounds the Q-values of unseen actions"""
    image_features: Width = 256
    """the size of the encoder's output for each image"""
    hidden_size: Width = 256
    """the width of each hidden layer"""
    num_layers: Depth = 2
    """hidden layers in each network"""


def network(inputs: int, outputs: int, args: Args, layer_norm: bool = False) -> nn.Sequential:
    layers: list[nn.Module] = []
    for _ in range(args.num_layers):
        norm = [nn.LayerNorm(args.hidden_size, elementwise_affine=False)] if layer_norm else []
        layers += [nn.Linear(inputs, args.hidden_size), *norm, nn.ReLU()]
        inputs = args.hidden_size
    return nn.Sequential(*layers, nn.Linear(inputs, outputs))


class Policy(nn.Module):
    """A deterministic actor. `stochastic` adds the exploration noise."""

    def __init__(self, spaces: solorl.Spaces, args: Args) -> None:
        super().__init__()
        self.normalizer = solorl.ObsNormalizer(spaces, enabled=args.norm_obs)
        self.encoder = solorl.Encoder(spaces, features=args.image_features)
        self.actor = network(self.encoder.size, spaces.action_size, args)
        self.exploration_noise = args.exploration_noise
        self.to_bounds = solorl.ActionScaler(spaces, require_bounds=True)

    def features(self, obs: Tensor) -> Tensor:
        return self.encoder(self.normalizer(obs))

    def forward(self, obs: Tensor) -> Tensor:
        """The action, between -1 and 1."""
        return self.choose(self.features(obs))

    def choose(self, features: Tensor) -> Tensor:
        return self.actor(features).tanh()

    def explore(self, obs: Tensor) -> Tensor:
        action = self(obs)
        return (action + self.exploration_noise * torch.randn_like(action)).clamp(-1, 1)

    def act(
        self, obs: Tensor, state: Tensor | None = None, mask: Tensor | None = None, stochastic: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        return self.to_bounds(self.explore(obs) if stochastic else self(obs)), state


class Critic(nn.Module):
    """Two stacked Q-networks on the policy's features. Returns [count, batch], from the first `count` of them."""

    def __init__(self, inputs: int, args: Args) -> None:
        super().__init__()
        self.layers = solorl.stacked([network(inputs, 1, args, args.layer_norm) for _ in range(2)])

    def forward(self, features: Tensor, action: Tensor, count: int = 2) -> Tensor:
        return self.layers(torch.cat([features, action], -1).expand(count, -1, -1)).squeeze(-1)


def smoothed(action: Tensor, args: Args) -> Tensor:
    """Target policy smoothing (TD3's equation 14), clipped to the action bounds."""
    noise = (args.policy_noise * torch.randn_like(action)).clamp(-args.noise_clip, args.noise_clip)
    return (action + noise).clamp(-1, 1)


def critic_loss(
    target_policy: Policy, critic: Critic, target: Critic, batch: solorl.Transition, args: Args
) -> tuple[Tensor, Tensor]:
    """Returns the MSE against r + gamma min Q'(s', a'), and the Q-values. a' is the smoothed target action."""
    with torch.no_grad():
        next_features = target_policy.features(batch.next_obs)
        next_action = smoothed(target_policy.choose(next_features), args)
        next_value = target(next_features, next_action).amin(0)
        q_target = batch.reward + args.gamma * next_value * ~batch.terminated
    q_values = critic(target_policy.features(batch.obs), batch.action)
    return nn.functional.mse_loss(q_values, q_target.expand(2, -1)), q_values


def actor_loss(policy: Policy, critic: Critic, obs: Tensor) -> Tensor:
    """Its gradient is the deterministic policy gradient through the first critic."""
    with torch.no_grad():
        features = policy.features(obs)
    return -critic(features, policy.choose(features), count=1).mean()


@torch.no_grad()
def polyak_average(target_weights: list[nn.Parameter], weights: list[nn.Parameter], tau: float) -> None:
    for old, new in zip(target_weights, weights, strict=True):
        old.lerp_(new, tau)


def train(args: Args) -> solorl.Result:
    with solorl.Run(args, script=SCRIPT) as run:
        envs = run.envs
        policy = Policy(envs.spaces, args).to(run.device)
        critic = Critic(policy.encoder.size + envs.spaces.action_size, args).to(run.device)
        target_policy, target = copy.deepcopy(policy), copy.deepcopy(critic)
        target_policy.normalizer, target_policy.encoder = policy.normalizer, policy.encoder  # shared, not copied
        weights = [*policy.actor.parameters(), *critic.parameters()]
        target_weights = [*target_policy.actor.parameters(), *target.parameters()]
        actor_optimizer = solorl.Adam(policy.actor, lr=args.learning_rate)
        critic_optimizer = solorl.Adam(critic, policy.encoder, lr=args.learning_rate)
        data = run.read_dataset(args.dataset)
        replay = solorl.Replay(envs, args.buffer_size, budget=args.total_timesteps, start_with=data)
        reward_normalizer = solorl.RewardNormalizer(args.gamma, enabled=args.norm_reward, size=10).to(run.device)
        run.keep(policy, critic=critic, target_policy=target_policy, target=target, replay=replay)
        run.keep(
            actor_optimizer=actor_optimizer, critic_optimizer=critic_optimizer, reward_normalizer=reward_normalizer
        )

        @run.compile
        def update_critic(batch: solorl.Transition) -> dict[str, Tensor]:
            policy.normalizer.update(batch.obs)  # statistics follow the training batches
            batch.reward = reward_normalizer(batch)
            loss, q_values = critic_loss(target_policy, critic, target, batch, args)
            solorl.minimize(loss, critic_optimizer)
            return {"losses/qf_loss": loss, "losses/q_values": reward_normalizer.denormalize(q_values.mean())}

        @run.compile
        def update_actor_and_targets(obs: Tensor) -> dict[str, Tensor]:
            loss = actor_loss(policy, critic, obs)
            solorl.minimize(loss, actor_optimizer)
            polyak_average(target_weights, weights, args.tau)
            return {"losses/actor_loss": loss}

        obs = envs.reset()
        while run.unfinished():
            if args.anneal_lr:
                solorl.scale_lr(actor_optimizer, 1 - run.progress)
                solorl.scale_lr(critic_optimizer, 1 - run.progress)
            with torch.inference_mode():
                if run.step < args.learning_starts:
                    action = torch.empty(envs.num_envs, envs.spaces.action_size, device=run.device).uniform_(-1, 1)
                else:
                    action = policy.explore(obs)
                step = envs.step(policy.to_bounds(action))
            replay.add(step.transition(obs, action))
            obs = step.obs

            for n in run.new_updates(args.learning_starts, args.train_frequency, args.gradient_steps):
                batch = replay.sample(args.batch_size)
                run.log(update_critic(batch))
                if n % args.policy_frequency == 0:
                    run.log(update_actor_and_targets(batch.obs))
    return run.result


if __name__ == "__main__":
    solorl.main(train, Args)
