"""Running a real project: environments from Python, held-out evaluation, ending early and files of flags."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import probes
import pytest
from support import (
    ASYNC,
    charts,
    evals_command,
    load,
    on_probe,
    same_weights,
    script_command,
    solorl_command,
    steps_of,
    train,
    words_of,
)
from test_flags import parsed

import evals
import solorl
from algos import dqn, mappo, pbt_ppo, ppo
from solorl import evaluator
from solorl.tools import advice
from solorl.tools.records import load_records

UNNAMED = {"env_id": None, "max_episode_steps": None}


@pytest.mark.parametrize("backend", ["sync", ASYNC])
def test_function_over_local_data_trains_resumes_and_replays(backend, capsys):
    table = np.array([3, 4])

    def make():
        return probes.Clock("discrete", length=table[0], bonus=1)

    train(ppo, **on_probe(ppo, "Clock", length=3, bonus=1), run_dir="by_id")
    result = train(ppo, **UNNAMED, env=make, env_backend=backend, env_workers=2, run_dir="run")
    assert same_weights("run", "by_id") and "evals.evaluate(" in capsys.readouterr().out
    assert evals.evaluate("run", env=make, eval_episodes=2) == result.evaluation and result.evaluation.env_id == "make"
    assert evals_command("--model-path", "run") == 2 and "env=..." in capsys.readouterr().err
    assert script_command(ppo, "--resume", "run") == 2 and "env=..." in capsys.readouterr().err
    ppo.train(ppo.Args(resume="run", env=make, total_timesteps=320, env_backend="sync"))
    assert load("run/model.pt")["step"] == 320


def test_one_object_is_one_copy_and_stays_open(monkeypatch):
    env = probes.Clock("discrete", length=7)
    monkeypatch.setattr(env, "close", lambda: pytest.fail("closed"))
    result = train(dqn, **UNNAMED, env=env, num_envs=None, eval_interval=100)
    points = charts(result.run_dir)
    assert points["charts/episodic_length"] == [(step, 7) for step in range(7, 257, 7)]
    assert steps_of(points["eval/episodic_return"]) == [100, 200, 256]
    assert evals.evaluate(result.run_dir, env=env, eval_episodes=2) == result.evaluation


def test_team_can_be_given_as_an_object():
    import team_probes

    assert train(mappo, **UNNAMED, env=team_probes.Shifts(), num_envs=None).evaluation.agents["late"] == [1200] * 2


SHARED = gym.make("CartPole-v1")


@pytest.mark.parametrize(
    ("script", "settings", "message"),
    [
        (ppo, {"env": SHARED}, "num_envs must be 1"),
        (pbt_ppo, {"env": SHARED, "num_envs": None}, "needs several environments"),
        (ppo, {"env": lambda: SHARED}, "the same environment object"),
        (ppo, {"env": "CartPole-v1"}, "write env_id="),
        (ppo, {"env": SHARED, "num_envs": 1, "env_kwargs": {"g": 1}}, "already built"),
        (ppo, {"env": lambda: gym.make("CartPole-v1"), "capture_video": True}, "render_mode="),
        (ppo, {"env_id": "CartPole-v1", "eval_env_id": "Acrobot-v1"}, "for evaluation, Acrobot-v1, has"),
        (ppo, {"env_id": "CartPole-v1", "eval_env_kwargs": {"g": 1}}, "Correct --eval-env-kwargs"),
    ],
)
def test_mistake_gets_a_message_and_leaves_nothing(script, settings, message):
    with pytest.raises(solorl.UserError, match=message):
        train(script, **UNNAMED | settings)
    assert not list(Path().iterdir())


def test_numpy_numbers_are_numbers_and_a_wrong_keyword_names_its_neighbour():
    args = ppo.Args(seed=np.int64(3), gamma=np.float32(0.5), total_timesteps=np.float64(1e3), norm_obs=np.False_)
    assert json.dumps([args.seed, args.gamma, args.total_timesteps, args.norm_obs]) == "[3, 0.5, 1000, false]"
    with pytest.raises(solorl.UserError, match=r"no learning_rat\. Did you mean learning_rate"):
        ppo.Args(learning_rat=1)


@pytest.mark.parametrize("held_out", [{"eval_env_kwargs": {"length": 5}}, {"eval_env": probes.Clock("discrete", 5)}])
def test_every_evaluation_is_of_the_held_out_environment(held_out):
    train(ppo, **on_probe(ppo, "Clock", length=2), **held_out, eval_interval=128, keep_models=True, run_dir="run")
    points, given = charts("run"), held_out.get("eval_env")
    assert {value for _, value in points["charts/episodic_return"]} == {20}
    assert points["eval/episodic_return"] == [(128, 50), (256, 50)] and load("run/models/best.pt")["score"] == 50
    assert evals.evaluate("run", env=given).mean == load_records([Path("run")], None, notes := [])[0].evaluation == 50
    assert "held-out" in notes[0]
    assert ppo.train(ppo.Args(resume="run", eval_env=given, total_timesteps=320)).evaluation.mean == 50


def test_naming_trainings_environment_brings_its_own_arguments(capsys):
    held_out = {"eval_env_id": "own_probes:Season-v0", "eval_env_kwargs": {"actions": "discrete", "length": 5}}
    train(ppo, **on_probe(ppo, "Clock", length=2), **held_out, run_dir="run")
    assert evals.evaluate("run", env_id="probes:Clock-v0").mean == 20 and "held-out" not in capsys.readouterr().err
    assert evals.evaluate("run", env_id="own_probes:Season-v0").mean == 50 and "held-out" in capsys.readouterr().err


def test_function_keeps_the_arguments_that_it_binds():
    kwargs = {"actions": "discrete", "length": 2}
    train(ppo, env=probes.Clock, **UNNAMED, env_kwargs=kwargs, run_dir="run")
    given = probes.Clock, partial(probes.Clock, length=5), lambda: probes.Clock("discrete", 7)
    assert [evals.evaluate("run", env=env).mean for env in given] == [20, 50, 70]


@pytest.fixture
def scores(monkeypatch):
    """Each evaluation's mean, by its step in 64s."""
    play = evaluator.Evaluator._play

    def scripted(own, *given):
        return replace(play(own, *given), mean=[0, 1, 5, 5, 2, 6, 9, 9, 9][own.experience.stats.clock.now // 64])

    monkeypatch.setattr(evaluator.Evaluator, "_play", scripted)


@pytest.mark.parametrize(
    ("rule", "step", "more", "later"),
    [("stop_at_return", 128, 6, 320), ("patience", 256, 3, 512)],
)
def test_run_ends_early_as_a_finished_one_and_stays_so(rule, step, more, later, scores, capsys):
    limit = {"stop_at_return": 5, "patience": 2}[rule]
    train(ppo, **{rule: limit}, total_timesteps=512, eval_interval=64, run_dir="run")
    assert f"Ended at step {step}" in capsys.readouterr().err and load_records([Path("run")], None, [])[0].is_finished
    assert script_command(ppo, "--resume", "run") == 0 and load("run/checkpoint.pt")["step"] == step
    assert steps_of(charts("run")["eval/episodic_return"]) == [*range(64, step + 1, 64), *[step] * (rule != "patience")]
    ppo.train(ppo.Args(resume="run", **{rule: more}))
    assert load("run/model.pt")["step"] == later


def test_rule_that_needs_evaluations_gets_some():
    assert load(train(dqn, stop_at_return=0, total_timesteps=400).run_dir / "model.pt")["step"] == 20


def test_seconds_are_of_training_and_add_up_over_resumes(monkeypatch):
    """Here a step takes a second, and so does a step of an evaluation."""
    probes.STEPS.clear()
    monkeypatch.setattr("solorl.evaluator.time", type("Time", (), {"monotonic": lambda: probes.STEPS["Clock"]}))
    train(dqn, **on_probe(dqn, "Clock", length=9), max_seconds=100, eval_interval=20, run_dir="run")
    assert load("run/model.pt")["step"] == 100 and Path("run/eval.json").exists()
    dqn.train(dqn.Args(resume="run", max_seconds=120))
    assert load("run/model.pt")["step"] == 120


def test_key_can_be_reported_if_it_was_ever_true():
    settings = {"env_id": "own_probes:Flicker-v0", "env_kwargs": {"actions": "discrete", "length": 4}}
    result = train(ppo, **settings, log_info=("is_success", "is_success:any"), num_envs=1, total_timesteps=16)
    assert [value for _, value in charts(result.run_dir)["info/is_success:any"]] == [1, 0, 1, 0]
    assert result.evaluation.infos == {"is_success": [0, 0], "is_success:any": [1, 0]}


CONFIGS = {
    "a.toml": 'learning-rate = 1e-4\nnorm_obs = false\nseed = 3\nlog-info = ["a"]\n[env_kwargs]\nrate = 1e-3\n',
    "a.yaml": "learning_rate: 1e-4 # low\nnorm-obs: no\nseed: 3\nlog_info: [a]\nenv-kwargs: {rate: 1e-3}\nexp_name:\n",
    "a.JSON": '{"--learning-rate": 1e-4, "no-norm-obs": true, "seed": 3, "log_info": "a", "env_kwargs":{"rate":1e-3}}',
}


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_config_is_read_and_flags_beside_it_win(name, encoding):
    Path(name).write_text(CONFIGS[name], encoding, newline="\r\n")
    args = parsed(ppo.Args, "--seed", 4, "--config", name, "--log-info", "b")
    assert args == ppo.Args(learning_rate=1e-4, norm_obs=False, seed=4, log_info=("b",), env_kwargs={"rate": 1e-3})


def test_yaml_is_read_as_version_1_2():
    Path("a.yaml").write_text("env_kwargs: {country: NO, opens: 9:30, code: 010, day: 2020-01-01, on: true, x: ~}")
    expected = {"country": "NO", "opens": "9:30", "code": 10, "day": "2020-01-01", "on": True, "x": None}
    assert parsed(ppo.Args, "--config", "a.yaml").env_kwargs == expected


def test_runs_own_config_repeats_it():
    train(ppo, gamma=0.5, env_kwargs={"sutton_barto_reward": True}, run_dir="first")
    assert script_command(ppo, "--config=first/config.json", "--run-dir", "again") == 0 and same_weights(
        "first", "again"
    )


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.toml", "learning-rat = 1", "Did you mean learning_rate?"),
        ("a.yaml", "seed: 1\nseed: 2", 'line 2: found duplicate key "seed"'),
        ("a.json", '{"num-envs": 1, "num_envs": 2}', "--num-envs twice"),
        ("a.yaml", "ppo:\n  seed: 1", "only section is tasks"),
        ("a.toml", "env_kwargs = {start = 2020-01-01}", "cannot hold the date"),
        ("a.json", '{"seed": 1,}', "line 1"),
        ("a.yaml", "", "holds no flags"),
        ("a.toml", "", "holds no flags"),
        ("a.yaml", "learning_rate:", "gives learning_rate no value"),
        ("a.ini", "", "ends in .toml"),
        ("a.toml", "gamma = 2", "between 0 and 1"),
    ],
)
def test_bad_config_names_its_cause(name, text, message, capsys):
    Path(name).write_text(text)
    assert script_command(ppo, "--config", name) == 2 and message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "status", "said"),
    [
        ("--env-id CartPole-v1 --num-envs 2 --n-step 2 --total-timesteps 64 --patience 2", 0, "algos.dqn"),
        ("--config a.toml --total-timesteps 64 --num-envs 1", 0, "camera: an image"),
        ('--env-id own_probes:Habit-v0 --env-kwargs {"habit":"alone"} --total-timesteps 64', 0, "--num-envs 1"),
        ("--env-id own_probes:Drive-v0 --total-timesteps 64 --num-envs 1", 0, "Start with ppo.py"),
        ("--env-id CartPole-v1 --learning-rat 1", 2, "Did you mean --learning-rate?"),
        ("--env-id CartPole-v1 --eval-env-id Acrobot-v1", 1, "for evaluation"),
    ],
)
def test_check_takes_a_scripts_flags_and_its_command_trains(line, status, said, capsys, monkeypatch):
    Path("a.toml").write_text('env-id = "own_probes:Cockpit-v0"')
    monkeypatch.setattr(advice, "_speed", lambda name, *_: 1e4 if name == "sync" else 1)
    monkeypatch.setattr("solorl.tools.planning._training_speed", lambda *_: 5000)
    assert solorl_command("check", *line.split()) == status
    out, err = capsys.readouterr()
    assert said in " ".join((out + err).split())
    if not status:
        _, _, module, *words = words_of(next(line for line in out.splitlines() if "-m algos." in line))
        assert script_command(__import__(module, fromlist=["train"]), *words, "--eval-episodes", 1) == 0
