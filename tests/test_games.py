"""Turn-based games: whose reward is whose, seats, opponents and results."""

import json
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from support import ASYNC, charts, evals_command, flags, load, script_command, solorl_command, train
from test_probes import learn

import evals
import solorl
from algos import mappo, ppo, ppo_selfplay

TIC_TAC_TOE = {"env_id": "tictactoe_v3", "max_episode_steps": None, "log_info": ("win", "draw", "loss")}


@contextmanager
def scripted(env_backend="sync", max_episode_steps=None, **kwargs):
    settings = {"env_backend": env_backend, "max_episode_steps": max_episode_steps, "env_kwargs": kwargs}
    args = ppo_selfplay.Args(env_id="game_probes:Script-v0", num_envs=2, eval_episodes=0, save_model=False, **settings)
    with solorl.Run(args, script=ppo_selfplay.SCRIPT) as run:
        run.keep(torch.nn.Identity())
        run.envs.opponent = lambda obs, mask: torch.ones(len(obs), 1, dtype=torch.int64)
        yield run.envs


def play(envs, steps):
    """What the first game shows: (observation, reward, reached observation, ending). We play 0, and the others 1."""
    obs, rows = envs.reset(), []
    for _ in range(steps):
        step = envs.step(torch.zeros(2, 1, dtype=torch.int64))
        ending = "end" * bool(step.terminated[0]) + "cut" * bool(step.truncated[0])
        rows.append((obs[0].tolist(), step.reward[0].item(), step.reached_obs[0].tolist(), ending))
        obs = step.obs
    return rows


@pytest.mark.parametrize("backend", ["sync", ASYNC])
def test_reward_on_a_reply_goes_to_our_last_move_and_seats_alternate(backend):
    with scripted(backend) as envs:
        assert play(envs, 5) == [
            ([0, 0, -1], 11, [2, 0, 1], ""),
            ([2, 0, 1], 1100, [4, 0, 1], "end"),
            ([1, 1, 1], 220, [3, 1, 1], ""),
            ([3, 1, 1], 2000, [4, 1, 0], "end"),
            ([0, 0, -1], 11, [2, 0, 1], ""),
        ]


def test_seat_may_move_twice_in_a_row():
    with scripted(order=[0, 0, 1, 1, 0]) as envs:
        assert [row[1] for row in play(envs, 5)] == [1, 1110, 10_000, 200, 22_000]


def test_time_limit_waits_for_our_next_turn():
    with scripted(max_episode_steps=1) as envs:
        assert play(envs, 2) == [([0, 0, -1], 11, [2, 0, 1], "cut"), ([1, 1, 1], 220, [3, 1, 1], "cut")]


def test_game_goes_on_when_another_seat_is_out_and_is_skipped_if_we_never_move():
    with scripted(order=[0, 2, 0], drops_out=1) as envs:
        assert [(obs[1], reward) for obs, reward, *_ in play(envs, 4)] == [(0, 11), (0, 100), (2, 330), (0, 11)]


@pytest.mark.parametrize(("order", "returns"), [([0, 1, 0, 1], [1111, 2222]), ([0], [1, 2])])
def test_evaluation_counts_every_reward_and_every_game(order, returns):
    task = {"env_id": "game_probes:Script-v0", "env_kwargs": {"order": order}, "log_info": ("win", "draw", "loss")}
    result = train(ppo_selfplay, **task, eval_episodes=4).evaluation
    assert result.returns == returns * 2
    assert result.infos == {"win": [0, 1, 0, 1], "draw": [0] * 4, "loss": [1, 0, 1, 0]}


@pytest.mark.thorough
def test_learns_from_a_reward_that_comes_with_the_reply():
    run_dir = learn(ppo_selfplay, env_id="game_probes:Bluff-v0", ent_coef=0).run_dir
    assert evals.evaluate(run_dir, eval_episodes=20, opponent="self").returns == [1, -1] * 10
    assert set(evals.evaluate(run_dir, eval_episodes=40).returns[1::2]) == {1, -1}


def test_results_are_charted_without_a_flag():
    result = ppo_selfplay.train(ppo_selfplay.Args(total_timesteps=256, num_envs=4, hidden_size=8, eval_episodes=10))
    points = charts(result.run_dir)
    for prefix in ("info", "eval/info"):
        shares = torch.tensor([points[f"{prefix}/{name}"] for name in ("win", "draw", "loss")])[..., 1]
        assert shares.sum(0).tolist() == pytest.approx([1] * shares.shape[1])
    assert [win - loss for win, loss in zip(*map(result.evaluation.infos.get, ("win", "loss")), strict=True)] == (
        result.evaluation.returns
    )


def test_pool_holds_snapshots_and_each_rollout_meets_one_or_the_policy(monkeypatch):
    act, met = ppo_selfplay.Policy.act, []
    monkeypatch.setattr(ppo_selfplay.Policy, "act", lambda self, *a, **k: met.append(id(self)) or act(self, *a, **k))
    sizes = {"pool_size": 3, "snapshot_frequency": 512, "total_timesteps": 1024, "num_steps": 4, "update_epochs": 1}
    train(ppo_selfplay, **TIC_TAC_TOE, **sizes, eval_episodes=0, save_model=False, run_dir="run")
    parts = load("run/checkpoint.pt")["parts"]
    first, middle, last = (parts["pool"][f"{i}.actor.0.bias"] for i in range(3))
    assert not first.any() and middle.any() and torch.equal(last, parts["policy"]["actor.0.bias"])
    assert not torch.equal(middle, last) and len(set(met)) == 3  # the last snapshot came too late to play


def test_another_model_can_be_the_opponent(capfd):
    rival = train(ppo_selfplay, **TIC_TAC_TOE, hidden_size=8, learning_rate=0.1, run_dir="rival")
    result = train(ppo_selfplay, **TIC_TAC_TOE, opponent="rival", eval_episodes=20, run_dir="run")
    assert evals.evaluate("run", eval_episodes=20) == result.evaluation
    assert evals.evaluate("run", eval_episodes=20, opponent="random") != result.evaluation
    itself, by_path = (evals.evaluate(rival.run_dir, opponent=whom) for whom in ("self", "rival/model.pt"))
    assert itself == by_path
    capfd.readouterr()
    assert evals_command("--model-path", "rival", "--opponent", "self") == 0
    assert str(itself) in capfd.readouterr().out


@pytest.mark.parametrize("env_id", ["connect_four_v3", "pettingzoo.classic.tictactoe_v3", "game_probes:Bluff"])
def test_games_by_name_module_and_class(env_id):
    result = train(ppo_selfplay, env_id=env_id, total_timesteps=64)
    assert json.loads((result.run_dir / "eval.json").read_text())["env_id"] == env_id


@pytest.mark.parametrize(
    ("script", "settings", "message"),
    [
        (ppo_selfplay, {"env_id": "CartPole-v1"}, "has one agent"),
        (ppo_selfplay, {"env_id": "mpe2.simple_spread_v4"}, "Use mappo.py"),
        (ppo_selfplay, {"env_id": "game_probes:Unequal-v0"}, "need the same spaces"),
        (ppo_selfplay, {"opponent": "minimax"}, "there is no minimax"),
        (ppo, {"env_id": "tictactoe_v3"}, "Use ppo_selfplay.py"),
        (mappo, {"env_id": "tictactoe_v3"}, "Use ppo_selfplay.py"),
    ],
)
def test_refusals(script, settings, message, capsys):
    assert script_command(script, *flags(script, **settings)) == 2
    assert message in capsys.readouterr().err


def test_opponent_must_fit():
    train(ppo_selfplay, **TIC_TAC_TOE, run_dir="run")
    train(ppo, run_dir="other")
    with pytest.raises(solorl.UserError, match="has other spaces"):
        evals.evaluate("run", opponent="other")
    with pytest.raises(solorl.UserError, match="is for the models of turn-based games"):
        evals.evaluate("other", opponent="self")
    with pytest.raises(solorl.UserError, match="has other spaces"):
        train(ppo_selfplay, **TIC_TAC_TOE, opponent="other", eval_episodes=0, run_dir="refused")
    assert not Path("refused").exists()


def test_opponent_from_other_code_is_refused_before_training():
    train(ppo_selfplay, **TIC_TAC_TOE, run_dir="rival")
    model = load("rival/model.pt")
    model["fingerprint"]["outputs"] += 1
    torch.save(model, "rival/model.pt")
    with pytest.raises(solorl.UserError, match="comes from other code"):
        train(ppo_selfplay, **TIC_TAC_TOE, opponent="rival", run_dir="refused")
    assert not Path("refused").exists()


def test_first_opponent_is_the_model_that_the_run_starts_from():
    start = train(ppo_selfplay, **TIC_TAC_TOE, run_dir="old").policy
    train(ppo_selfplay, **TIC_TAC_TOE, init_from="old", seed=2, run_dir="new")
    pool = load("new/checkpoint.pt")["parts"]["pool"]
    assert all(torch.equal(pool[f"0.{name}"], weights) for name, weights in start.state_dict().items())


@pytest.mark.thorough
def test_check_recommends_it(capsys):
    assert solorl_command("check", "--env-id", "tictactoe_v3") == 0
    assert "python -m algos.ppo_selfplay" in capsys.readouterr().out
