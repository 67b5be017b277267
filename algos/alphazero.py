"""Gumbel AlphaZero, which learns a two-player game of perfect information from a few simulations for each move.

Danihelka et al., 2022, "Policy improvement by planning with Gumbel" (openreview.net/forum?id=bERaNdoegnO), which
builds on Silver et al., 2018 (arXiv:1712.01815). One network plays both seats, from the view of the player to move.

Departures from the paper: the network is a small residual tower over any board, whose features are scaled by 0.25, and
then a residual MLP, with no batch normalisation. Below the root, moves are chosen by PUCT, as in the paper's variant
that is not "Full", with a quarter of the prior uniform. Some moves of self-play are random, as a search mostly asks
about positions after a mistake. The value's target is a discounted lambda-return on the search's values, cut at those
moves; the paper's is the game's result. Values are standardised, and Q-values are scaled by their range, so rewards can
have any units. Observations are standardised and clipped to +-10, the optimiser is Adam, and the learning rate falls to
zero. --c-scale is that of the authors' library, mctx. No symmetry of the board is used.

    python algos/alphazero.py --env-id connect_four_v3
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

import solorl
from solorl import Count, Depth, Fraction, NonNegative, Repeats, Size, Whole, Width

SCRIPT = solorl.Script(
    globals(), family="search", actions=["discrete"], masks=True, images=True, scales_rewards=True, bfloat16=True
)


@dataclass(kw_only=True)
class Args(solorl.SearchArgs):
    """Gumbel AlphaZero."""

    total_timesteps: Count = 500_000
    """the budget, in moves of both players summed over games"""
    eval_episodes: Whole = 40
    """games in each evaluation; 0 turns evaluation off"""
    num_simulations: Repeats = 16
    """simulations for each move in training"""
    eval_simulations: Whole = 256
    """simulations for each move in evaluation; 0 plays the network alone"""
    considered_moves: Count = 16
    """the most moves that the root of a search compares"""
    c_visit: NonNegative = 50.0
    """Q-values weigh (--c-visit + the most visits) times --c-scale against the logits"""
    c_scale: NonNegative = 0.1
    """see --c-visit"""
    c_puct: NonNegative = 1.25
    """the weight of exploration below the root, relative to the range of the tree's Q-values"""
    random_moves: Fraction = 0.1
    """the probability that a move of self-play is random"""
    num_envs: Count = 64
    """parallel games, whose searches share each call of the network"""
    num_steps: Size = 16
    """moves from each game in a rollout"""
    buffer_size: Count = 50_000
    """positions kept for replay"""
    batch_size: Size = 128
    """positions in each update"""
    train_frequency: Count = 16
    """moves between rounds of updates"""
    gradient_steps: Size = 1
    """updates for every --train-frequency moves"""
    learning_rate: NonNegative = 1e-3
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to zero"""
    gamma: Fraction = 0.99
    """the discount factor per move, which prefers a quick win"""
    td_lambda: Fraction = 0.8
    """how far the value's target looks ahead: 0 is the search's value after one move, 1 is the whole rollout"""
    norm_obs: bool = True
    """standardise observations by running statistics"""
    channels: Width = 32
    """the width of the convolutions over a board"""
    num_blocks: Depth = 3
    """residual blocks over a board, of two convolutions each"""
    hidden_size: Width = 128
    """the width of each hidden layer after those"""
    num_layers: Depth = 1
    """residual blocks after those, of two layers each"""


class Residual(nn.Sequential):
    """It starts as the identity, which lets a deep stack learn with no normalisation."""

    def __init__(self, first: nn.Linear | nn.Conv2d, second: nn.Linear | nn.Conv2d) -> None:
        super().__init__(first, nn.ReLU(), second)
        nn.init.kaiming_normal_(first.weight)
        nn.init.zeros_(second.weight)

    def forward(self, x: Tensor) -> Tensor:
        return (x + super().forward(x)).relu()


def tower(planes: int, height: int, width: int, features: int, args: Args) -> nn.Module:
    """Convolutions that keep every square of a board, so that a pattern learned in one place is known in all."""
    convolution = partial(nn.Conv2d, out_channels=args.channels, kernel_size=3, padding=1)
    blocks = [Residual(convolution(args.channels), convolution(args.channels)) for _ in range(args.num_blocks)]
    layers = convolution(planes), nn.ReLU(), *blocks, nn.Flatten(), nn.Linear(args.channels * height * width, features)
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)  # type: ignore[call-overload]


class Policy(nn.Module):
    """`act` is the network alone, and `plan` searches with it."""

    def __init__(self, spaces: solorl.Spaces, args: Args) -> None:
        super().__init__()
        self.args, self.simulations, width = args, args.eval_simulations, args.hidden_size
        self.normalizer = solorl.ObsNormalizer(spaces, enabled=args.norm_obs)
        self.value_normalizer = solorl.Normalizer()
        self.encoder = solorl.Encoder(spaces, features=width, image_network=partial(tower, args=args))
        self.distribution = solorl.ActionDistribution(spaces)
        blocks = [Residual(nn.Linear(width, width), nn.Linear(width, width)) for _ in range(args.num_layers)]
        self.torso = nn.Sequential(nn.Linear(self.encoder.size, width), nn.LayerNorm(width), nn.ReLU(), *blocks)
        self.head = nn.Linear(width, self.distribution.size + 1)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, obs: Tensor) -> Tensor:
        """The logits, and then the standardised value for the player to move."""
        return self.head(self.torso(self.encoder(self.normalizer(obs))))

    def act(
        self, obs: Tensor, state: Tensor | None = None, mask: Tensor | None = None, stochastic: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        return self.distribution.draw(self(obs)[..., :-1], mask, stochastic), state

    def plan(self, position: solorl.Position, stochastic: bool = False) -> Tensor:
        (root,) = search(self, [position], self.simulations, stochastic)
        return torch.tensor([[position.moves[root.chosen]]])


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


class Node:
    """A position in the tree. Arrays have an entry for each legal move, and values are for the seat whose sign is 1."""

    logits: np.ndarray
    chosen: int

    def __init__(self, position: solorl.Position) -> None:
        self.position, self.children, self.value = position, dict[int, Node](), 0.0
        self.visits, self.q = np.zeros((2, len(position.moves)))
        self.lowest, self.highest = math.inf, -math.inf  # at the root: of all Q-values in the tree

    def mean_value(self) -> float:
        return (self.value + self.visits @ self.q) / (1 + self.visits.sum())

    def sigma(self, args: Args) -> np.ndarray:
        """Equation 8, of the completed Q-values of equation 10. A move that was not tried gets appendix D's v_mix."""
        if not self.children:
            return np.zeros_like(self.q)
        prior, total = (softmax(self.logits) + 1e-30) * (self.visits > 0), self.visits.sum()
        mixed = (self.value + total * (prior @ self.q) / prior.sum()) / (1 + total)
        q = self.position.sign * np.where(self.visits > 0, self.q, mixed)
        q -= q.min()
        return (args.c_visit + self.visits.max()) * args.c_scale * q / (q.max() or 1)

    def improved_policy(self, args: Args) -> np.ndarray:
        """Equation 11."""
        return softmax(self.logits + self.sigma(args))

    def select(self, exploration: float) -> int:
        """PUCT. Equation 14 would never try a winning reply that a weak network overlooks."""
        prior = 0.75 * softmax(self.logits) + 0.25 / len(self.logits)
        q = self.position.sign * np.where(self.visits > 0, self.q, self.mean_value())
        return int(np.argmax(q + exploration * prior * math.sqrt(1 + self.visits.sum()) / (1 + self.visits)))


def simulate(root: Node, move: int, args: Args) -> Iterator[Node]:
    """Descend from a move of the root, yield a new leaf for the network to evaluate, and back its value up."""
    path, exploration = [(node := root, move)], args.c_puct * (root.highest - root.lowest or 1)
    while (leaf := node.children.get(move)) and not (leaf.position.terminated or leaf.position.truncated):
        path.append((node := leaf, move := leaf.select(exploration)))
    if not leaf:
        leaf = node.children[move] = Node(node.position.after(node.position.moves[move]))
        if not leaf.position.terminated:
            yield leaf
    value = leaf.value
    for node, move in reversed(path):
        value = node.children[move].position.reward + args.gamma * value
        node.visits[move] += 1
        node.q[move] += (value - node.q[move]) / node.visits[move]
        root.lowest, root.highest = min(root.lowest, node.q[move]), max(root.highest, node.q[move])


def sequential_halving(root: Node, simulations: int, stochastic: bool, args: Args) -> Iterator[Node]:
    """Algorithm 2: sample moves without replacement, and drop the worse half after each equal share of simulations."""
    yield root
    scores = root.logits + (np.random.gumbel(size=len(root.logits)) if stochastic else 0)
    moves = np.argsort(-scores, kind="stable")[: min(args.considered_moves, simulations)]
    phases, left = max(1, math.ceil(math.log2(len(moves)))), simulations
    while left:
        for move in np.tile(moves, max(1, simulations // (phases * len(moves))))[:left]:
            yield from simulate(root, move, args)
            left -= 1
        moves = moves[np.argsort(-(scores + root.sigma(args))[moves], kind="stable")][: max(2, len(moves) // 2)]
    root.chosen = moves[0]


@torch.inference_mode()
def search(policy: Policy, positions: list[solorl.Position], simulations: int, stochastic: bool) -> list[Node]:
    """All searches advance together, so that one call of the network evaluates a leaf of each."""
    roots, device, scale = [*map(Node, positions)], policy.head.weight.device, policy.value_normalizer
    searches = [sequential_halving(root, simulations, stochastic, policy.args) for root in roots]
    while leaves := [leaf for own in searches if (leaf := next(own, None))]:
        obs = solorl.map_fields(
            lambda *rows: torch.from_numpy(np.array(rows)).to(device), *(x.position.obs for x in leaves)
        )
        outputs = policy(obs)
        values = (scale.mean + scale.std * outputs[:, -1]).tolist()
        for leaf, logits, value in zip(leaves, outputs.cpu().double().numpy(), values, strict=True):
            leaf.logits, leaf.value = logits[leaf.position.moves], leaf.position.sign * value
    return roots


@dataclass
class Batch:
    obs: Tensor
    policy_target: Tensor
    value_target: Tensor
    mask: Tensor | None = None


def lambda_returns(rollout: solorl.Transition, next_value: Tensor, gamma: float, lam: float) -> Tensor:
    """R_t = r_t + gamma (lam R_{t+1} + (1 - lam) V_t), where V_t is the search's value of s_{t+1}. All are [time, env].

    At a truncation or the rollout's end there is no R_{t+1}, and V_t takes its place. A termination drops both.
    """
    discount = gamma * ~rollout.terminated
    onward = gamma * lam * ~(rollout.terminated | rollout.truncated)
    returns = list(rollout.reward + discount * next_value)
    for t in reversed(range(len(returns) - 1)):
        returns[t] = returns[t] + onward[t] * (returns[t + 1] - next_value[t])
    return torch.stack(returns)


def collect(policy: Policy, envs: solorl.SearchEnvs, obs: Tensor, args: Args) -> tuple[Batch, Tensor]:
    """The targets of [num_steps, num_envs] moves, and the next observation."""
    transitions, shape = [], (args.num_steps, envs.num_envs)
    improved = np.zeros((*shape, policy.distribution.size), "f")
    sign, next_value, best_q = np.zeros((3, *shape), "f")
    is_random = np.random.random(shape) < args.random_moves
    for t in range(args.num_steps):
        moves = []
        for i, root in enumerate(search(policy, envs.positions(), args.num_simulations, stochastic=True)):
            improved[t, i, root.position.moves] = root.improved_policy(args)
            sign[t, i], best_q[t, i] = root.position.sign, root.q[root.chosen]
            next_value[t, i] = root.children[root.chosen].mean_value()
            moves.append(
                [np.random.choice(root.position.moves) if is_random[t, i] else root.position.moves[root.chosen]]
            )
        step = envs.step(action := torch.tensor(moves, device=envs.device))
        transitions.append(step.transition(obs, action))
        obs = step.obs
    rollout, arrays = solorl.stack(transitions), (improved, sign, next_value, best_q, is_random)
    policy_target, signs, values, best, is_cut = (torch.from_numpy(x).to(envs.device) for x in arrays)
    # What follows a random move says nothing of the position's value, so the return ends with the search's estimate.
    rollout.reward, rollout.terminated = best.where(is_cut, rollout.reward), rollout.terminated | is_cut
    returns = lambda_returns(rollout, values, args.gamma, args.td_lambda)
    return Batch(rollout.obs, policy_target, signs * returns, rollout.mask), obs


def alphazero_loss(policy: Policy, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """Equation 12 as a cross-entropy, which has the same gradient, and the value's squared error."""
    outputs = policy(batch.obs)
    logits = outputs[:, :-1] if batch.mask is None else outputs[:, :-1].masked_fill(~batch.mask, -1e30)
    policy_loss = nn.functional.cross_entropy(logits, batch.policy_target)
    value_loss = nn.functional.mse_loss(outputs[:, -1], policy.value_normalizer(batch.value_target))
    return policy_loss + value_loss, {"losses/policy_loss": policy_loss, "losses/value_loss": value_loss}


def train(args: Args) -> solorl.Result:
    with solorl.Run(args, script=SCRIPT) as run:
        envs = cast(solorl.SearchEnvs, run.envs)
        policy = Policy(envs.spaces, args).to(run.device)
        optimizer = solorl.Adam(policy, lr=args.learning_rate)
        replay = solorl.Replay(envs, args.buffer_size, budget=args.total_timesteps, ordered=False)
        run.keep(policy, optimizer=optimizer, replay=replay)

        @run.compile
        def update(batch: Batch) -> dict[str, Tensor]:
            loss, metrics = alphazero_loss(policy, batch)
            solorl.minimize(loss, optimizer)
            return metrics

        obs = envs.reset()
        while run.unfinished():
            if args.anneal_lr:
                solorl.scale_lr(optimizer, 1 - run.progress)
            batch, obs = collect(policy, envs, obs, args)
            policy.normalizer.update(batch.obs)
            policy.value_normalizer.update(batch.value_target)
            replay.add(solorl.map_fields(lambda field: field.flatten(0, 1), batch))
            for _ in run.new_updates(0, args.train_frequency, args.gradient_steps):
                run.log(update(replay.sample(args.batch_size)))
    return run.result


if __name__ == "__main__":
    solorl.main(train, Args)
