"""alphazero.py: its search, the copies that it plays in, and the games that it refuses."""

import gc
import threading
from functools import partial
from typing import ClassVar

import numpy as np
import pettingzoo
import pytest
import torch
from game_probes import Table
from gymnasium.spaces import Discrete
from support import command, train

import evals
import solorl
from algos import alphazero
from evals import cli, search_eval
from solorl.envs.make import EnvConfig
from solorl.integrations.search import why_unsearchable
from solorl.schema import Reader, schema_of

TIC_TAC_TOE = {"env_id": "tictactoe_v3", "max_episode_steps": None, "log_info": ("win", "draw", "loss")}


class Nim(Table):
    """Take 1 or 2 stones, or 3 of exactly 6. Whoever takes the last wins. Taking 2 gives an extra turn."""

    spaces = Table.spaces[0], Discrete(3)

    def __init__(self, stones=7, prize=(1, -1), fault=""):
        self.start, self.prize, self.fault = stones, prize, fault
        self.lock, self.outside = threading.Lock() if fault == "lock" else None, (lambda shared=[0]: shared)

    def reset(self, seed=None, options=None):
        super().reset()
        self.stones, self.generator = self.start, np.random.default_rng(seed)
        self.deal = self.generator.random() * (self.fault == "deal")

    def action_masks(self):
        return [np.array([True, self.stones > 1, self.stones == 6])] * 2

    def step(self, action):
        assert self.action_masks()[0][action]
        mover, other = self.agents[:: 1 if self.agent_selection == "first" else -1]
        self.stones -= action + 1 + (self.fault == "dice" and self.stones > 4 and self.generator.integers(2))
        self.outside()[0] += self.fault == "shared"
        if not self.stones:
            self.rewards = dict(zip((mover, other), self.prize, strict=True))
            self.terminations = dict.fromkeys(self.agents, True)
        self.agent_selection = mover if action == 1 else other

    def observe(self, agent):
        return np.float32([self.stones, self.deal, self.outside()[0]])


class Sealed(Nim):
    """After many public moves, one is hidden, and the other player wins by matching it."""

    def reset(self, seed=None, options=None):
        super().reset(seed)
        self.moves = []

    def action_masks(self):
        return [np.ones(3, bool)] * 2

    def step(self, action):
        self.moves.append(action)
        self.agent_selection = self.agents[len(self.moves) % 2]
        if len(self.moves) == 14:
            wins = 1 if action == self.moves[-2] else -1
            self.rewards, self.terminations = {"first": -wins, "second": wins}, dict.fromkeys(self.agents, True)

    def observe(self, agent):
        return np.float32([len(self.moves), sum(move * 3**i for i, move in enumerate(self.moves[:12])), 0])


class Crowd(Nim):
    possible_agents: ClassVar = ["first", "second", "third"]


for game in (Nim, Sealed, Crowd):
    pettingzoo.register("aec", f"{game.__name__}-v0", game)


def wins(stones, move):
    left = stones - move - 1
    return left == 0 or any(map(partial(wins, left), range(min(left, 2) + (left == 6)))) == (move == 1)


def position_of(env_id, moves=(), **settings):
    args = alphazero.Args(env_id=env_id, hidden_size=8, **settings)
    (env := EnvConfig.of(args, "images").make()).reset(seed=0)
    for move in moves:
        env.step(move)
    return alphazero.Policy(schema_of(env).spaces, args), env.unwrapped.position(Reader(schema_of(env)))


@pytest.mark.parametrize("opening", [[], [0]], ids=["own seat", "other seat"])
@pytest.mark.parametrize("stones", range(1, 8))
def test_untrained_search_solves_a_game_with_masks_and_extra_turns(stones, opening):
    policy, position = position_of(
        "Nim-v0", opening, env_kwargs={"stones": stones + len(opening)}, eval_simulations=200
    )
    assert wins(stones, policy.plan(position).item()) == any(wins(stones, move) for move in position.moves)


@pytest.mark.parametrize(("moves", "best"), [([3, 0, 3, 0, 3, 1], 3), ([6, 0, 6, 0, 5, 0], 0), ([2, 0, 2, 0, 2], 2)])
def test_untrained_search_wins_and_blocks_in_connect_four(moves, best):
    policy, position = position_of("connect_four_v3", moves, eval_simulations=200)
    before = position.obs["observation"].copy()
    assert policy.plan(position).item() == best
    assert (position.after(4).obs["observation"].sum(), before.sum()) == (len(moves) + 1, len(moves))


def test_search_finds_a_winning_reply_that_the_network_overlooks():
    policy, position = position_of("connect_four_v3", [6, 0, 6, 0, 5, 0], considered_moves=1)
    policy.head.bias.data[0] = -20
    (root,) = alphazero.search(policy, [position], 100, stochastic=False)
    assert root.chosen != 0 and position.sign * root.q[root.chosen] < -0.5


def test_improved_policy_matches_the_papers_equations():
    _, position = position_of("Nim-v0", env_kwargs={"stones": 6})
    node, prior = alphazero.Node(position), np.array([0.2, 0.3, 0.5])
    node.logits, node.value, node.children = np.log(prior), 0.1, {0: None, 1: None}
    node.visits[:], node.q[:] = [3, 1, 0], [0.8, -0.2, 0]
    mixed = (0.1 + 4 / 0.5 * (0.2 * 0.8 + 0.3 * -0.2)) / 5
    expected = prior * np.exp((50 + 3) * 0.1 * np.array([1, 0, mixed + 0.2]))
    np.testing.assert_allclose(node.improved_policy(alphazero.Args()), expected / expected.sum())


@pytest.mark.parametrize(
    ("simulations", "visits"), [(200, [49] * 2 + [21] * 2 + [9] * 4 + [3] * 8), (16, [1] * 16), (2, [1, 1] + [0] * 14)]
)
def test_sequential_halving_spends_its_simulations_as_in_the_papers_figure(simulations, visits):
    policy, position = position_of("go_v6", env_kwargs={"board_size": 5})
    (root,) = alphazero.search(policy, [position], simulations, stochastic=True)
    assert sorted(root.visits, reverse=True)[:16] == visits and root.visits[root.chosen] == root.visits.max()


def test_one_simulation_samples_the_policy():
    np.random.seed(0)
    policy, position = position_of("Nim-v0", env_kwargs={"stones": 6})
    policy.head.bias.data[:3] = torch.tensor([0.2, 0.3, 0.5]).log()
    chosen = [root.chosen for root in alphazero.search(policy, [position] * 2000, 1, stochastic=True)]
    assert np.bincount(chosen) / 2000 == pytest.approx([0.2, 0.3, 0.5], abs=0.03)


@pytest.mark.parametrize(("random_moves", "tolerance"), [(0, 0), (1, 0.3)])
def test_value_targets_are_the_result_of_best_play_for_the_player_to_move(random_moves, tolerance, monkeypatch):
    batches, collect = [], alphazero.collect
    monkeypatch.setattr(alphazero, "collect", lambda *given: batches.append(collect(*given)) or batches[-1])
    settings = {"num_simulations": 100, "gamma": 1, "td_lambda": 1, "total_timesteps": 64, "c_scale": 10}
    train(alphazero, env_id="Nim-v0", env_kwargs={"stones": 4}, eval_episodes=0, random_moves=random_moves, **settings)
    ((batch, _),) = batches
    expected = [
        2 * any(wins(n, move) for move in range(min(n, 2))) - 1 for n in batch.obs[:12, :, 0].int().ravel().tolist()
    ]
    assert batch.value_target[:12].ravel().tolist() == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize(
    ("env_id", "kwargs", "reason"),
    [
        ("Crowd-v0", {}, "3 players"),
        ("Nim-v0", {"prize": (1, 0)}, "needs a zero-sum game"),
        ("Nim-v0", {"fault": "lock"}, "cannot be copied"),
        ("Nim-v0", {"fault": "shared"}, "changes the original"),
        ("Nim-v0", {"fault": "dice"}, "draws random numbers"),
        ("Sealed-v0", {}, "chance or hidden information"),
        ("Nim-v0", {"fault": "deal"}, "perfect_information"),
        ("game_probes:Bluff-v0", {}, "chance or hidden information"),
    ],
)
def test_game_that_cannot_be_searched_is_refused(env_id, kwargs, reason):
    with pytest.raises(solorl.UserError, match=f"Cannot search .*{reason}.*ppo_selfplay"):
        train(alphazero, env_id=env_id, env_kwargs=kwargs)


def test_evaluation_does_not_search_a_game_with_chance():
    with pytest.raises(solorl.UserError, match="draws random numbers"):
        train(alphazero, env_id="Nim-v0", eval_env_kwargs={"fault": "dice"})
    run_dir, settings = train(alphazero, env_id="Nim-v0").run_dir, {"env_kwargs": {"fault": "dice"}}
    with pytest.raises(solorl.UserError, match="draws random numbers"):
        evals.evaluate(run_dir, **settings)
    assert evals.evaluate(run_dir, **settings, simulations=0).returns


@pytest.mark.parametrize(
    ("env_id", "kwargs"), [("tictactoe_v3", {}), ("connect_four_v3", {}), ("go_v6", {"board_size": 5})]
)
def test_classic_board_games_can_be_searched(env_id, kwargs):
    assert not why_unsearchable(EnvConfig.of(alphazero.Args(env_id=env_id, env_kwargs=kwargs), "images"))


def test_evaluation_searches_unless_told_not_to(capsys):
    result = train(alphazero, **TIC_TAC_TOE, learning_rate=0, eval_simulations=64, eval_episodes=20)
    assert evals.evaluate(result.run_dir, eval_episodes=20) == result.evaluation
    assert result.evaluation.mean > 0.6 > evals.evaluate(result.run_dir, eval_episodes=20, simulations=0).mean
    words = ["--model-path", result.run_dir, "--simulations", 2, "--opponent", "self", "--stochastic"]
    assert command(partial(cli.main, search_eval.Flags, "search"), *words) == 0


def test_run_leaves_the_garbage_collector_as_it_was():
    before = gc.get_threshold()
    train(alphazero, env_id="tictactoe_v3", total_timesteps=64, eval_episodes=1)
    assert gc.get_threshold() == before


@pytest.mark.thorough
def test_network_alone_learns_to_play():
    run_dir = train(alphazero, env_id="Nim-v0", num_simulations=8, total_timesteps=3000, learning_rate=5e-3).run_dir
    for stones in (n for n in range(2, 8) if any(wins(n, move) for move in range(2 + (n == 6)))):
        move, _ = evals.load(run_dir).predict(np.float32([stones, 0, 0]), mask=[1, 1, stones == 6])
        assert wins(stones, move)
