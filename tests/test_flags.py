"""How flags parse, and what a mistake in them gets."""

import enum
import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from support import (
    ALL_SCRIPTS,
    SCRIPTS,
    command,
    every_script,
    flags,
    has_flag,
    load,
    name_of,
    on_probe,
    sampled,
    script_command,
    scripts_where,
    sees_rows,
    small,
    takes_pettingzoo,
    train,
)

import evals
import solorl
from algos import crossq, dqn, ppo, ppo_atari, pqn, sac
from solorl.cli import parse


def parsed(args_type, *words):
    seen = []
    assert command(lambda: solorl.main(seen.append, args_type), *words) == 0
    return seen[0]


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("", "save_model", True),
        ("--save-model", "save_model", True),
        ("--save-model True --seed 1", "save_model", True),
        ("--save-model False", "save_model", False),
        ("--save_model=false", "save_model", False),
        ("--no-save-model", "save_model", False),
        ("--track 1", "track", True),
        ("--track --seed 0", "track", True),
        ("--no-cuda", "cuda", False),
        ("--exp-name False", "exp_name", "False"),
        ("--total-timesteps 1e6", "total_timesteps", 1_000_000),
        ("--total-timesteps 2.5e3", "total_timesteps", 2500),
        ("--total-timesteps 1_000", "total_timesteps", 1000),
        ("--max-episode-steps 1e2", "max_episode_steps", 100),
        ('--env-kwargs {"a":[1,{"b":null}]}', "env_kwargs", {"a": [1, {"b": None}]}),
    ],
)
def test_parses(line, name, value):
    result = getattr(parsed(ppo.Args, *line.split()), name)
    assert result == value and type(result) is type(value)


@every_script
def test_help_describes_the_flags(script, capsys):
    assert script_command(script, "--help") == 0
    assert "the budget" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--env-id Cartpole-v1", "Did you mean CartPole-v1"),
        ("--env-id LunarLander-v2", "Did you mean LunarLander-v3"),
        ("--env-id nowhere.sim:Sim-v0", "no module nowhere.sim"),
        ("--env-id envs/sim.py:Sim-v0", "not a module's name"),
        ("--env-id probes:Cu-v0", "Did you mean Cue-v0"),
        ("--env-id Ant-v3", "no longer has Ant-v3"),
        ("--env-id ALE/Pong-v5", "Use ppo_atari.py, dqn_atari.py"),
        ("--env-id Pendulum-v1", "Use flash_sac.py, ppo_continuous.py"),
        ('--env-id probes:Cue-v0 --env-kwargs {"actions":"multi_discrete"}', "Use ppo.py"),
        ('--env-id probes:Awkward-v0 --env-kwargs {"part":"actions"}', "No script acts in Text"),
        ('--env-id probes:Awkward-v0 --env-kwargs {"part":"observations"}', "no fixed size"),
        ('--env-id probes:Cue-v0 --env-kwargs {"actions":"discrete"} --capture-video', "cannot record"),
        ('--env-id probes:Old-v0 --env-kwargs {"habit":"no_seed"}', "must return (obs, info)"),
        ('--env-id probes:Old-v0 --env-kwargs {"habit":"no_info"}', "must return (obs, info)"),
        ('--env-id probes:Old-v0 --env-kwargs {"habit":"done"} --run-dir run', "terminated, truncated, info)"),
        ("--env-id probes:Cue-v0", "--env-kwargs"),
        ('--env-kwargs {"gravity":1}', "takes no argument 'gravity'"),
        ("--env-kwargs {gravity:1}", "expected a JSON object"),
        ("--env-kwargs [1]", "expected a JSON object"),
        (
            '--env-id probes:Cue-v0 --env-kwargs {"actions":"discrete"} --env-backend envpool',
            "not known to match gymnasium",
        ),
        ('--reset-options {"low":0} --env-backend envpool', "--reset-options needs gymnasium"),
        ("--gamma 1.5", "--gamma must be between 0 and 1"),
        ("--learning-rate nan", "--learning-rate must be a number"),
        ("--learning-rate inf", "--learning-rate must be finite"),
        ("--num-envs 0", "--num-envs must be at least 1"),
        ("--seed -1", "--seed must be at least 0"),
        ("--total-timesteps 1.5", "expected a whole number"),
        ("--buffer-size 1e13 --total-timesteps 1e13", "Lower --buffer-size"),
        ("--auto-resume", "needs --run-dir"),
        ("--resume nowhere", "takes a run's folder"),
        ("--eval-episodes 0 --eval-interval 10", "need --eval-episodes"),
        ("--learning-rat 1", "--learning-rate"),
    ],
)
def test_mistake_gets_a_message_and_leaves_nothing(line, message, capsys):
    assert script_command(dqn, "--env-backend", "sync", *line.split()) == 2
    assert message in " ".join(capsys.readouterr().err.replace("│", "").split())
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("module", "words", "extra"),
    [
        ("wandb", ["--track"], "wandb"),
        ("imageio_ffmpeg", ["--capture-video"], "video"),
        ("ale_py", ["--env-id", "Pong-v5"], "atari"),
        ("cv2", [], "atari"),
        ("Box2D", ["--env-id", "LunarLander-v3"], "box2d"),
    ],
)
def test_missing_extra_gets_its_install_command(module, words, extra, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, module, None)
    assert script_command(ppo_atari if extra == "atari" else ppo, *words) == 2
    assert f'pip install ".[{extra}]"' in capsys.readouterr().err
    assert not list(Path().iterdir())


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_missing_device(device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(solorl.UserError, match=f"--device {device}"):
        train(ppo, device=device)


def test_compile_without_a_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(solorl.UserError, match=r"needs a C\+\+ compiler"):
        train(ppo, compile=True)
    assert len(train(ppo).evaluation.lengths) == 2


def test_momentum_of_one_is_refused():
    with pytest.raises(solorl.UserError, match="below 1"):
        train(crossq, adam_beta1=1)


def test_rollout_smaller_than_a_batch_gets_a_warning(capsys):
    train(pqn, num_envs=1, num_steps=8, batch_size=32, num_minibatches=None)
    assert "Raise --num-steps" in capsys.readouterr().err


def test_run_dir_that_is_a_file(capsys):
    Path("run").write_text("mine")
    assert script_command(ppo, *flags(ppo, run_dir="run")) == 2
    assert "Cannot create run" in capsys.readouterr().err and Path("run").read_text() == "mine"


def test_values_from_python_are_checked_too():
    assert type(ppo.Args(total_timesteps=1e3).total_timesteps) is int
    args = ppo.Args()
    args.env_backend = "threads"
    with pytest.raises(solorl.UserError, match="--env-backend must be one of"):
        ppo.train(args)


@scripts_where(lambda script: has_flag(script, "num_minibatches") and not has_flag(script, "memory_length"))
def test_more_minibatches_than_steps_are_refused(script):
    with pytest.raises(solorl.UserError, match="--num-minibatches"):
        train(script, num_minibatches=65, run_dir="run")
    assert not Path("run").exists()


def test_budget_that_ends_in_warm_up_is_noted(capsys):
    train(dqn, total_timesteps=64)
    assert "changed none of the policy's weights" in capsys.readouterr().err


@pytest.mark.parametrize(("actions", "script"), [("continuous", dqn), ("discrete", sac), ("multi_discrete", dqn)])
def test_messages_name_every_script_that_fits(actions, script, capsys):
    assert script_command(script, *flags(script, **on_probe(script, "Cue", actions))) == 2
    named = re.findall(r"(\w+)\.py", capsys.readouterr().err.partition("Use ")[2])
    fitting = {name_of(s) for s in SCRIPTS if sees_rows(s) and not takes_pettingzoo(s) and actions in s.SCRIPT.actions}
    fitting -= {name_of(s) for s in SCRIPTS if s.SCRIPT.goals or issubclass(s.Args, solorl.CostArgs)}
    assert set(named) == fitting and named[0] == ("flash_sac" if actions == "continuous" else "ppo")


class Shape(enum.Enum):
    WIDE = "wide"
    DEEP = "deep"


@dataclass(kw_only=True)
class OwnArgs(ppo.Args):
    widths: tuple[int, ...] = (8,)
    shape: Shape = Shape.WIDE
    data: Path | None = None


def test_a_copys_own_flags_keep_their_types_on_resume():
    ppo.train(OwnArgs(**small(ppo, run_dir="run"), widths=(1, 2), shape=Shape.DEEP, data=Path("x")))
    ppo.train(args := parsed(OwnArgs, "--resume", "run"))
    assert (args.widths, args.shape, args.data) == ((1, 2), Shape.DEEP, Path("x"))


def test_config_records_the_run():
    run_dir = train(ppo, save_model=False, gamma=0.5).run_dir
    config = json.loads((run_dir / "config.json").read_text())
    assert (config["format_version"], config["algorithm"], config["args"]["gamma"]) == (3, "ppo", 0.5)
    assert config["versions"]["torch"].split("+")[0] == torch.__version__.split("+")[0]
    assert len(config["script_sha256"]) == 64
    assert {"command", "git_commit"} <= config.keys()
    assert not (run_dir / "model.pt").exists()


@sampled()
def test_num_layers_deepens_every_network_and_the_model_reloads(script):
    deepened = {"policy"} if has_flag(script, "memory_length") else {"policy", "critic"}  # that critic is only a head

    def layers(count):
        result = train(script, num_layers=count, total_timesteps=80, eval_episodes=0)
        parts = load(result.run_dir / "checkpoint.pt")["parts"]
        torch.testing.assert_close(evals.load_policy(result.run_dir).state_dict(), parts["policy"])
        return [sum(key.endswith("bias") for key in parts[name]) for name in parts.keys() & deepened]

    assert all(deep >= shallow + 2 for shallow, deep in zip(layers(1), layers(3), strict=True))


@scripts_where(lambda script: hasattr(script.Args, "clip_coef") and has_flag(script, "target_kl"))
@pytest.mark.parametrize(("target_kl", "epochs"), [(1e-12, 1), (10, 4)])
def test_target_kl_ends_a_rollouts_epochs(script, target_kl, epochs):
    run_dir = train(script, target_kl=target_kl, total_timesteps=64, population_size=2, learning_rate=0.01).run_dir
    assert load(run_dir / "checkpoint.pt")["parts"]["optimizer"]["count"] == 2 * epochs


@pytest.mark.parametrize("script", ALL_SCRIPTS, ids=name_of)
def test_default_that_follows_the_budget_may_equal_another_flags(script, monkeypatch):
    """tyro caches by a default's value, and under pytest it checks a random sample of the hits."""
    monkeypatch.setattr("random.random", lambda: 0.0)
    assert parse(script.Args, words=["--seed", "7"]).seed == 7
