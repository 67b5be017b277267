"""Rainbow from pixels, for Atari games and other images with Discrete actions.

Hessel et al., 2018, "Rainbow: Combining Improvements in Deep Reinforcement Learning" (arXiv:1710.02298), with its
hyperparameters and all six parts: double Q-learning, prioritised replay, dueling networks, n-step returns,
distributional values and noisy layers.

Departures from the paper: the budget is 10 million steps, not 50 million, and evaluation turns the noise off. The
gradient norm is clipped as in Wang et al., 2016, and importance weights are divided by the batch maximum. Rewards are
normalised, after clipping in Atari games only; --no-norm-reward clips them in any task. Convolutions use He
initialisation, and the return distribution starts narrow. A short budget gets a shorter warm-up and target interval, a
lower gamma and a higher learning rate. Warm-up actions are uniformly random. Each life starts with FIRE, unless
--no-press-fire.

    python algos/rainbow_atari.py --env-id BreakoutNoFrameskip-v4
"""

import copy
import math
from dataclasses import dataclass
from operator import itemgetter

import torch
from torch import Tensor, nn

import solorl
from solorl import Count, Depth, Fraction, NonNegative, Rate, Repeats, Size, Whole, Width

SCRIPT = solorl.Script(globals(), family="dqn", actions=["discrete"], masks=True, bfloat16=True, sample_efficient=True)


@dataclass(kw_only=True)
class Args(solorl.PixelArgs):
    """Rainbow from pixels."""

    checkpoint_seconds: NonNegative = 1800.0
    """seconds between checkpoints, each of which writes the whole replay buffer"""
    buffer_size: Count = 1_000_000
    """transitions kept for replay, at 7 kB each for Atari"""
    dataset: str | None = None
    """a Minari dataset id or folder to prefill the replay buffer with"""
    learning_starts: Whole = solorl.by_budget(20_000, under=200_000, towards=0)
    """steps of random actions before the first update; for budgets under 200,000 the default falls linearly to 0"""
    train_frequency: Count = 4
    """steps between rounds of updates"""
    gradient_steps: Size = 1
    """updates after every --train-frequency steps"""
    batch_size: Size = 32
    """transitions in each update"""
    learning_rate: NonNegative = solorl.by_budget(6.25e-5, under=1_000_000, towards=4e-4)
    """Adam's learning rate; for budgets under 1,000,000 the default rises linearly to 4e-4"""
    gamma: Fraction = solorl.by_budget(0.99, under=500_000, towards=0.945)
    """the discount factor; for budgets under 500,000 the default falls linearly to 0.945"""
    n_step: Repeats = 3
    """the n of n-step returns: rewards summed before the target bootstraps"""
    n_atoms: Width = 51
    """the number of atoms in the support of the return distribution"""
    v_min: float = -10.0
    """the lowest atom; changing the support turns --norm-reward off, and rewards are clipped unless --no-clip-reward"""
    v_max: float = 10.0
    """the highest atom"""
    prioritized_replay_alpha: Fraction = 0.5
    """a transition's priority is its loss to this power; 0 samples uniformly"""
    prioritized_replay_beta: Fraction = 0.4
    """the initial exponent of the importance-sampling correction; it rises to 1 over the budget"""
    noisy_std: NonNegative = 0.5
    """the initial noise scale of the noisy layers (sigma_0)"""
    target_network_frequency: Count = solorl.by_budget(8_000, under=800_000, towards=1)
    """steps between updates of the target network; for budgets under 800,000 the default falls linearly to 1"""
    tau: Rate = 1.0
    """the Polyak averaging rate of the target network; 1 is a hard update"""
    max_grad_norm: NonNegative = 10.0
    """clip the norm of the gradient to this; 0 turns clipping off"""
    norm_reward: bool = True
    """centre and scale rewards by running statistics"""
    hidden_size: Width = 512
    """the width of each hidden layer after the convolutions"""
    num_layers: Depth = 1
    """hidden layers in each of the two dueling streams"""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.n_atoms < 2 or not -math.inf < self.v_min < self.v_max < math.inf:
            raise solorl.UserError("The support needs --n-atoms of at least 2, and a finite --v-min below --v-max.")
        if (self.v_min, self.v_max) != (Args.v_min, Args.v_max):
            self.norm_reward = False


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


class NoisyLinear(nn.Module):
    """A linear layer whose weights carry learned, factorised noise (Fortunato et al., 2018, arXiv:1706.10295)."""

    def __init__(self, inputs: int, outputs: int, std: float) -> None:
        super().__init__()
        self.mean = nn.Linear(inputs, outputs)
        self.weight_std = nn.Parameter(torch.full((outputs, inputs), std / math.sqrt(inputs)))
        self.bias_std = nn.Parameter(torch.full((outputs,), std / math.sqrt(inputs)))

    def forward(self, x: Tensor, noisy: bool) -> Tensor:
        """One noise sample serves the whole batch. The noise on weight [j, i] is outgoing[j] * incoming[i]."""
        if not noisy:
            return self.mean(x)
        noise = torch.randn(sum(self.weight_std.shape), device=x.device)
        outgoing, incoming = (noise.sign() * noise.abs().sqrt()).split(list(self.weight_std.shape))
        return self.mean(x) + outgoing * nn.functional.linear(x * incoming, self.weight_std, self.bias_std)


class Stream(nn.Module):
    def __init__(self, inputs: int, outputs: int, args: Args) -> None:
        super().__init__()
        self.hidden = NoisyLinear(inputs, args.hidden_size, args.noisy_std)
        widths = [args.hidden_size] * (args.num_layers - 1)
        self.deeper = nn.ModuleList(NoisyLinear(width, width, args.noisy_std) for width in widths)
        self.activation = nn.ReLU()
        self.output = NoisyLinear(args.hidden_size, outputs * args.n_atoms, args.noisy_std)
        self.shape = (outputs, args.n_atoms)

    def forward(self, features: Tensor, noisy: bool) -> Tensor:
        for layer in (self.hidden, *self.deeper):
            features = self.activation(layer(features, noisy))
        return self.output(features, noisy).unflatten(-1, self.shape)


def allowed(q_values: Tensor, mask: Tensor | None) -> Tensor:
    """Sets the Q-values of masked actions to -inf, so that no max or argmax picks them."""
    return q_values if mask is None else q_values.masked_fill(~mask, -math.inf)


class Policy(nn.Module):
    """Greedy in the mean return. `stochastic` turns the weight noise on."""

    def __init__(self, spaces: solorl.Spaces, args: Args) -> None:
        super().__init__()
        self.reward_normalizer = solorl.RewardNormalizer(args.gamma, enabled=args.norm_reward)
        self.trunk, features = convolutions(spaces)
        self.value = Stream(features, 1, args)
        self.advantage = Stream(features, spaces.action_choices[0], args)
        self.atoms = nn.Buffer(torch.linspace(args.v_min, args.v_max, args.n_atoms))
        with torch.no_grad():  # start narrow: a uniform distribution shrinks by only gamma^n per target update
            self.value.output.mean.bias.sub_(10 * torch.linspace(-1, 1, args.n_atoms).abs())
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, obs: Tensor, noisy: bool = False) -> Tensor:
        """The logits of each action's return, as [batch, action, atom]."""
        features = self.trunk(brightness(obs))
        advantage = self.advantage(features, noisy)
        return self.value(features, noisy) + advantage - advantage.mean(1, keepdim=True)

    def act(
        self, obs: Tensor, state: Tensor | None = None, mask: Tensor | None = None, stochastic: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        q_values = self(obs, noisy=stochastic).softmax(-1) @ self.atoms
        return allowed(q_values, mask).argmax(-1, keepdim=True), state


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


def project(returns: Tensor, probs: Tensor, v_min: float, v_max: float) -> Tensor:
    """Project `probs` at `returns` onto the atoms, both [batch, atom]: equation 7 of Bellemare et al., 2017.

    Each return's probability is split between the atom at or below it and the next. Using floor and ceiling, as their
    algorithm 1 does, would lose the probability of a return that lands exactly on an atom.
    """
    last = probs.shape[-1] - 1
    position = ((returns - v_min) * (last / (v_max - v_min))).clamp(0, last)
    below = position.long().clamp(0, last - 1)
    upper_share = probs * (position - below)
    return torch.zeros_like(probs).scatter_add(-1, below, probs - upper_share).scatter_add(-1, below + 1, upper_share)


def pick(per_action: Tensor, action: Tensor) -> Tensor:
    """From [batch, action, atom] to [batch, atom], for one action in each row."""
    return per_action.take_along_dim(action.view(-1, 1, 1), dim=1).squeeze(1)


def divergences(policy: Policy, target: Policy, window: solorl.Transition, args: Args) -> tuple[Tensor, Tensor]:
    """Each sample's KL from the projected n-step target to Z(s, a), and its Q(s, a).

    The online network chooses the next action, and the target network gives its distribution.
    """
    with torch.no_grad():
        reward_sum, discount, next_obs, next_mask = n_step_return(window, args.gamma)
        next_action, _ = policy.act(next_obs, mask=next_mask, stochastic=True)
        next_probs = pick(target(next_obs, noisy=True), next_action).softmax(-1)
        returns = reward_sum[:, None] + discount[:, None] * policy.atoms
        target_probs = project(returns, next_probs, args.v_min, args.v_max)
    log_probs = pick(policy(window.obs[0], noisy=True), window.action[0]).log_softmax(-1)
    divergence = (torch.xlogy(target_probs, target_probs) - target_probs * log_probs).sum(-1)
    return divergence, log_probs.detach().exp() @ policy.atoms


def importance_weights(chance: Tensor, beta: float) -> Tensor:
    """(N P)^-beta divided by the batch maximum, so N cancels (Schaul et al., 2016, arXiv:1511.05952)."""
    return (chance.min() / chance) ** beta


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
        optimizer = solorl.Adam(policy, lr=args.learning_rate, eps=1.5e-4)
        data = run.read_dataset(args.dataset)
        replay = solorl.Replay(envs, args.buffer_size, budget=args.total_timesteps, start_with=data)
        priorities = solorl.Priorities(replay)  # saved with the replay
        run.keep(policy, target=target, optimizer=optimizer, replay=replay)
        if not (args.clip_reward or args.norm_reward):
            run.warn(f"returns are still clipped to --v-min {args.v_min:g} and --v-max {args.v_max:g}.")

        @run.compile
        def update(window: solorl.Transition, weight: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            window.reward = policy.reward_normalizer(window)
            divergence, q_value = divergences(policy, target, window, args)
            loss = (weight * divergence).mean()
            solorl.minimize(loss, optimizer, args.max_grad_norm)
            priority = divergence.detach().clamp(min=0) ** args.prioritized_replay_alpha
            return priority, {
                "losses/loss": loss,
                "losses/q_values": policy.reward_normalizer.denormalize(q_value.mean()),
            }

        obs = envs.reset()
        while run.unfinished():
            with torch.inference_mode():
                if run.step >= args.learning_starts:
                    action, _ = policy.act(obs, mask=envs.mask, stochastic=True)
                elif envs.mask is None:
                    action = torch.randint(envs.spaces.action_choices[0], (envs.num_envs, 1), device=run.device)
                else:
                    action = solorl.any_allowed(envs.mask)
            step = envs.step(action)
            replay.add(step.transition(obs, action))
            obs = step.obs
            beta = args.prioritized_replay_beta + (1 - args.prioritized_replay_beta) * run.progress

            for n in run.new_updates(args.learning_starts, args.train_frequency):
                for _ in range(args.gradient_steps):
                    index, chance = priorities.draw(args.batch_size)
                    priority, metrics = update(replay.windows_at(index, args.n_step), importance_weights(chance, beta))
                    run.log(metrics)
                    priorities.set(index, priority)
                # True once in every --target-network-frequency steps.
                if n * args.train_frequency % args.target_network_frequency < args.train_frequency:
                    polyak_average(target_weights, weights, args.tau)
    return run.result


if __name__ == "__main__":
    solorl.main(train, Args)
