"""Proximal Policy Optimization with a gated Transformer-XL, for tasks that need a memory of long ago.

Parisotto et al., 2020, "Stabilizing Transformers for Reinforcement Learning" (arXiv:1910.06764), with the relative
attention of Dai et al., 2019 (arXiv:1901.02860), trained by the PPO of Schulman et al., 2017 (arXiv:1707.06347). Each
layer attends to its inputs at the last --memory-length steps of the episode. No gradient enters an earlier rollout.

Departures from the paper: PPO takes the place of V-MPO, and the network is far smaller. Each head also learns a bias
for each distance, as in Raffel et al., 2020 (arXiv:1910.10683), since a few sinusoids are slow to single out one step.
The previous action and reward are not inputs. The attention's layer normalisation has no gain or bias, so the memory
can hold its outputs. A minibatch is the whole rollouts of some environments. Actor and critic share the transformer.
The other departures are those of ppo_lstm.py. The encoder's features are scaled by 0.25.

    python algos/ppo_transformer.py --env-id CartPole-v1
"""

import math
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

import solorl
from solorl import Count, Depth, Fraction, NonNegative, Repeats, Size, Width

SCRIPT = solorl.Script(
    globals(),
    family="ppo",
    actions=["discrete", "multi_discrete", "continuous", "mixed"],
    masks=True,
    memory=True,
    images=True,
)
BIAS_GAIN = 3  # a score must rise by several units to stand out, and Adam moves a weight by about its learning rate


@dataclass(kw_only=True)
class Args(solorl.Args):
    """PPO with a gated Transformer-XL, for discrete, continuous and mixed actions."""

    num_envs: Count = 16
    """parallel environments"""
    num_steps: Size = 64
    """steps from each environment in a rollout"""
    num_minibatches: Count = 4
    """minibatches that the environments are split into, up to one for each"""
    update_epochs: Repeats = 5
    """passes over each rollout"""
    learning_rate: NonNegative = 3e-3
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to zero"""
    gamma: Fraction = 0.99
    """the discount factor"""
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
    """centre and scale rewards by running statistics"""
    memory_length: Width = 128
    """earlier steps that each layer attends to"""
    hidden_size: Width = 32
    """the width of the transformer"""
    num_layers: Depth = 1
    """transformer layers"""
    num_heads: Width = 4
    """attention heads in each layer, which share --hidden-size equally"""
    gate_bias: float = 2.0
    """the higher this is, the closer each new layer is to the identity"""
    init_log_std: float = -0.5
    """for continuous actions, the initial log of the policy's standard deviation"""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hidden_size % self.num_heads:
            raise solorl.UserError("--hidden-size must be a multiple of --num-heads.")


class Gate(nn.Module):
    """The paper's GRU-type gate, which mixes a sublayer's output y into the stream x."""

    def __init__(self, width: int, bias: float) -> None:
        super().__init__()
        self.reset_and_update, self.candidate = (nn.Linear(2 * width, n * width, bias=False) for n in (2, 1))
        self.bias = nn.Parameter(torch.full((width,), float(bias)))

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        reset, update = self.reset_and_update(torch.cat([y, x], -1)).chunk(2, -1)
        candidate = self.candidate(torch.cat([y, reset.sigmoid() * x], -1)).tanh()
        return x + (update - self.bias).sigmoid() * (candidate - x)


def skewed(scores: Tensor) -> Tensor:
    """From [..., time, window] to [..., time, window + time - 1], with each row t moved t places to the right."""
    time, window = scores.shape[-2:]
    padded = nn.functional.pad(scores, (0, time), value=-1e30).flatten(-2)
    return padded[..., :-time].unflatten(-1, (time, window + time - 1))


class Attention(nn.Module):
    """Step i scores step j by (q_i + u) . k_j + (q_i + v) . r_{i-j}, as in Dai et al.'s section 3.3, plus b_{i-j}."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        width, self.heads = args.hidden_size, args.num_heads
        self.query, self.key, self.value, self.position, self.output = (
            nn.Linear(width, width, False) for _ in range(5)
        )
        self.u, self.v = (nn.Parameter(torch.zeros(self.heads, width // self.heads)) for _ in range(2))
        self.b = nn.Parameter(torch.zeros(self.heads, 1, args.memory_length + 1))
        distance = torch.arange(args.memory_length, -1, -1)
        angle = distance[:, None] * 10_000 ** -torch.linspace(0, 1, (width + 1) // 2)
        self.distance = nn.Buffer(distance, persistent=False)
        self.sinusoids = nn.Buffer(torch.cat([angle.sin(), angle.cos()], 1)[:, :width], persistent=False)

    def forward(self, inputs: Tensor, age: Tensor) -> Tensor:
        """`inputs` are [batch, memory + time, width]. `age` is [batch, time], the episode's steps before each."""
        query = self.query(inputs[:, -age.shape[1] :]).unflatten(-1, (self.heads, -1))
        position = self.position(self.sinusoids).unflatten(-1, (self.heads, -1))
        key, value = (own.weight.unflatten(0, (self.heads, -1)) for own in (self.key, self.value))
        scale = query.shape[-1] ** -0.5
        by_distance = torch.einsum("bthd,mhd->bhtm", scale * (query + self.v), position) + BIAS_GAIN * self.b
        by_distance = by_distance.masked_fill(self.distance > age[:, None, :, None], -1e30)
        # The keys' weights go on the query, and the values' on the mixture, so no step projects its memory again.
        probe = torch.einsum("bthd,hdw->bhtw", scale * (query + self.u), key).flatten(1, 2)
        weights = torch.baddbmm(skewed(by_distance).flatten(1, 2), probe, inputs.mT).softmax(-1)
        mixture = (weights @ inputs).unflatten(1, (self.heads, -1))
        return self.output(torch.einsum("bhtw,hdw->bthd", mixture, value).flatten(2))


class Layer(nn.Module):
    """The paper's equations 5 to 8. Normalisation is inside each branch, so the stream can pass unchanged."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        width, self.attention = args.hidden_size, Attention(args)
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
        self.attention_gate, self.mlp_gate = Gate(width, args.gate_bias), Gate(width, args.gate_bias)

    def forward(self, x: Tensor, memory: Tensor, age: Tensor) -> tuple[Tensor, Tensor]:
        """Also gives the memory after these steps."""
        inputs = torch.cat([memory, nn.functional.layer_norm(x, x.shape[-1:])], 1)
        x = self.attention_gate(x, self.attention(inputs, age).relu())
        return self.mlp_gate(x, self.mlp(x).relu()), inputs[:, -memory.shape[1] :]


def head(inputs: int, outputs: int, output_gain: float) -> nn.Sequential:
    hidden, last = nn.Linear(inputs, 2 * inputs), nn.Linear(2 * inputs, outputs)
    for layer, gain in ((hidden, math.sqrt(2)), (last, output_gain)):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(hidden, nn.Tanh(), last)


class Policy(nn.Module):
    """A state is one row: the episode's age in steps, and then each layer's memory. It starts as zeros."""

    def __init__(self, spaces: solorl.Spaces, args: Args) -> None:
        super().__init__()
        self.normalizer = solorl.ObsNormalizer(spaces, enabled=args.norm_obs)
        self.encoder = solorl.Encoder(spaces)
        self.distribution = solorl.ActionDistribution(spaces, args.init_log_std)
        self.embedding = nn.Linear(self.encoder.size, args.hidden_size)
        self.layers = nn.ModuleList(Layer(args) for _ in range(args.num_layers))
        self.actor = head(args.hidden_size, self.distribution.size, output_gain=0.01)
        self.memory_shape = args.num_layers, args.memory_length, args.hidden_size
        self.state_size = 1 + math.prod(self.memory_shape)

    def transform(self, obs: Tensor, state: Tensor, age: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The outputs for [batch, time] observations that follow `state`, and each layer's memory after them."""
        x, memories = self.embedding(self.encoder(self.normalizer(obs))), []
        for layer, memory in zip(self.layers, state[:, 1:].unflatten(1, self.memory_shape).unbind(1), strict=True):
            x, memory = layer(x, memory, age)
            memories.append(memory.flatten(1))
        return x, memories

    def step(self, obs: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """One step of each row, from `state` or else from zeros."""
        obs = solorl.map_fields(lambda field: field[:, None], obs)
        if state is None:
            first = next(iter(obs.values())) if isinstance(obs, dict) else obs
            state = self.embedding.weight.new_zeros(first.shape[0], self.state_size)
        x, memories = self.transform(obs, state, age := state[:, :1])
        return x[:, 0], torch.cat([age + 1, *memories], 1)

    def forward(self, obs: Tensor) -> Tensor:
        """The logits or the mean, at the start of an episode."""
        return self.actor(self.step(obs, None)[0])

    def act(
        self, obs: Tensor, state: Tensor | None = None, mask: Tensor | None = None, stochastic: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        x, state = self.step(obs, state)
        return self.distribution.to_bounds(self.distribution.draw(self.actor(x), mask, stochastic)), state


@dataclass
class Batch:
    """All are [env, time, ...], but `state`, which is that before the rollout."""

    obs: Tensor
    action: Tensor
    log_prob: Tensor
    advantage: Tensor
    value_target: Tensor
    mask: Tensor | None
    age: Tensor
    state: Tensor


@torch.no_grad()
def collect(
    policy: Policy, envs: solorl.Envs, obs: Tensor, state: Tensor, num_steps: int
) -> tuple[Any, Tensor, Tensor]:
    """A rollout of [num_steps, num_envs] transitions, and the next observation and state."""
    transitions = []
    for t in range(num_steps):
        (x, next_state), age = policy.step(obs, state), state[:, 0].clone()
        action = policy.distribution.draw(policy.actor(x), envs.mask, stochastic=True)  # stored unclipped
        step = envs.step(policy.distribution.to_bounds(action))
        # Where no row follows in the same episode, the last observation is valued with that episode's memory.
        is_cut = t == num_steps - 1 or step.truncated.any()
        last_x = policy.step(step.reached_obs, next_state)[0] if is_cut else x
        transitions.append(step.transition(obs, action, age=age, x=x, last_x=last_x))
        obs, state = step.obs, next_state
        state[:, 0] *= ~(step.terminated | step.truncated)  # at age 0, nothing in the memory is attended to
    return solorl.stack(transitions), obs, state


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
def make_batch(policy: Policy, critic: nn.Module, rollout: Any, state: Tensor, args: Args) -> Batch:
    """The rollout has the transformer's outputs, so its values and probabilities can be computed in one go."""
    value, next_value = critic(rollout.x).squeeze(-1), critic(rollout.last_x).squeeze(-1)
    next_value[:-1] = next_value[:-1].where(rollout.truncated[:-1], value[1:])
    advantage = advantages(rollout, value, next_value, args.gamma, args.gae_lambda)
    value_target = value + advantage
    if args.norm_adv:
        advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-30)
    log_prob, _ = policy.distribution.log_prob_and_entropy(policy.actor(rollout.x), rollout.action, rollout.mask)
    batch = Batch(rollout.obs, rollout.action, log_prob, advantage, value_target, rollout.mask, rollout.age, state.T)
    return solorl.map_fields(lambda field: field.transpose(0, 1), batch)


def ppo_loss(policy: Policy, critic: nn.Module, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the loss (the negative of PPO's equation 9) and its metrics."""
    x, _ = policy.transform(batch.obs, batch.state, batch.age)
    outputs, value = policy.actor(x), critic(x).squeeze(-1)
    log_prob, entropies = policy.distribution.log_prob_and_entropy(outputs, batch.action, batch.mask)
    log_ratio, entropy = log_prob - batch.log_prob, entropies.mean()
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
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
        critic = head(args.hidden_size, 1, output_gain=1.0).to(run.device)
        reward_normalizer = solorl.RewardNormalizer(args.gamma, enabled=args.norm_reward).to(run.device)
        optimizer = solorl.Adam(policy, critic, lr=args.learning_rate, eps=1e-5)
        run.keep(policy, critic=critic, reward_normalizer=reward_normalizer, optimizer=optimizer)

        @run.compile
        def update(minibatch: Batch) -> dict[str, Tensor]:
            loss, metrics = ppo_loss(policy, critic, minibatch, args)
            solorl.minimize(loss, optimizer, args.max_grad_norm)
            return metrics

        obs, state = envs.reset(), torch.zeros(envs.num_envs, policy.state_size, device=run.device)
        while run.unfinished():
            if args.anneal_lr:
                solorl.scale_lr(optimizer, 1 - run.progress)
            rollout, obs, next_state = collect(policy, envs, obs, state, args.num_steps)
            rollout.reward = reward_normalizer(rollout)
            batch, state = make_batch(policy, critic, rollout, state, args), next_state

            for _ in range(args.update_epochs):
                for rows in torch.randperm(envs.num_envs, device=run.device).chunk(args.num_minibatches):
                    metrics = update(solorl.map_fields(itemgetter(rows), batch))
                    run.log(metrics)
                if args.target_kl is not None and metrics["losses/approx_kl"] > args.target_kl:
                    break

            # Updated last, so that training normalises observations exactly as the rollout did.
            policy.normalizer.update(rollout.obs)
    return run.result


if __name__ == "__main__":
    solorl.main(train, Args)
