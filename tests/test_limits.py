"""Any value of any flag trains, or is refused with its cause."""

import dataclasses
import random
import shutil
import typing
from pathlib import Path

import pytest
import torch
from support import flags, needs_ray, sampled, script_command, small, train

import solorl
from algos import ars, dqn, ppo, sac, tqc, trpo
from solorl import system
from solorl.args import flag
from solorl.integrations.ray import connected

# The first values are for whole numbers. Nothing lies between small and absurd, as that would train for hours.
WHOLE = ["0", "1", "2", "3", "-1", "1e10", "1e30", "1e400", "1e999999999", "0.5", "nan", ""]
REAL = ["0", "1", "-1", "0.5", "1e-30", "1e-320", "1e30", "1e300", "1e400", "-1e30", "nan", "inf"]
AS_LONG_AS_ASKED = {
    ("total_timesteps", "1e10"),
    ("round_rollouts", "1e10"),
    ("total_timesteps", "1e30"),
    ("round_rollouts", "1e30"),
}


def numeric_cases(script):
    for name, hint in typing.get_type_hints(script.Args).items():
        kinds = {hint, *typing.get_args(hint)} if typing.get_origin(hint) is not tuple else set()
        values = WHOLE if int in kinds else REAL if float in kinds else []
        yield from ((name, value) for value in values if (name, value) not in AS_LONG_AS_ASKED)


def check_cases(script, cases, capsys):
    for name, value in cases:
        status = script_command(script, *flags(script, total_timesteps=96, run_dir="run"), f"{flag(name)}={value}")
        said = capsys.readouterr().err
        if status == 0:
            assert Path("run/model.pt").exists(), (name, value)
        elif status == 1:  # an absurd size of step or weight, which has made a number overflow
            assert "Error: " in said and ("finite" in said or "nan" in said or "inf" in said), (name, value, said)
        else:
            assert status == 2 and "--" in said and not Path("run").exists(), (name, value, said)
        shutil.rmtree("run", ignore_errors=True)


@sampled()
def test_some_odd_values_train_or_are_refused(script, capsys):
    check_cases(script, random.Random(0).sample(list(numeric_cases(script)), 15), capsys)


@pytest.mark.slow
@sampled()
def test_every_odd_value_trains_or_is_refused(script, capsys):
    check_cases(script, numeric_cases(script), capsys)


@pytest.mark.parametrize(
    ("script", "words", "message"),
    [
        (ppo, "--num-envs 1e7", "--num-envs can be 131,072 at most"),
        (ppo, "--num-steps 1e9", "--num-steps can be"),
        (ars, "--num-directions 1e9", "--num-directions can be"),
        (dqn, "--n-step 1e6", "--n-step can be"),
        (dqn, "--hidden-size 1e6", "--hidden-size can be"),
        (dqn, "--batch-size 1e9", "--batch-size can be"),
        (dqn, "--total-timesteps 1e400", "--total-timesteps is too large"),
        (dqn, "--torch-threads 1e10", "--torch-threads must be between"),
        (sac, "--tau 0", "--tau must be above 0"),
        (tqc, "--n-critics 1e7", "--n-critics can be"),
        (trpo, "--cg-steps 1e9", "--cg-steps can be"),
        (sac, "--buffer-size 31", "at least --batch-size"),
        (ppo, "--num-steps 1e6 --num-envs 64", "Lower --num-envs or --num-steps"),
        (dqn, "--batch-size 1e5 --n-step 1000", "Lower --batch-size or --n-step"),
        (ppo, "--hidden-size 16384 --num-layers 9", "Lower --hidden-size or --num-layers"),
    ],
)
def test_refusals(script, words, message, capsys, monkeypatch):
    monkeypatch.setattr("solorl.args.memory_bytes", lambda: 1e9)
    assert script_command(script, *flags(script), *words.split()) == 2
    assert message in capsys.readouterr().err and not list(Path().iterdir())


def test_failed_allocation_is_a_message(monkeypatch):
    monkeypatch.setattr(solorl, "minimize", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(solorl.UserError, match="out of memory"):
        train(ppo, run_dir="run")
    assert not Path("run").exists()


def test_stored_run_resumes_with_what_a_new_one_may_not_have(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("solorl.run.check_limits", lambda _: None)
        train(sac, tau=0, buffer_size=8, total_timesteps=72, run_dir="run")
    assert sac.train(sac.Args(resume="run", total_timesteps=80)).evaluation


def test_optional_flag_keeps_its_limit():
    mine = dataclasses.make_dataclass("Args", [("extra", solorl.Width | None, None)], bases=(ppo.Args,), kw_only=True)
    assert ppo.train(mine(**small(ppo))).evaluation
    with pytest.raises(solorl.UserError, match="--extra can be 16,384 at most"):
        ppo.train(mine(**small(ppo), extra=10**9))


@pytest.mark.parametrize("name", ["env_kwargs", "eval_env_kwargs", "reset_options"])
def test_json_text_is_no_dict_in_python(name):
    with pytest.raises(solorl.UserError, match="takes a dict in Python"):
        ppo.Args(**{name: '{"size": 8}'})


def test_stored_config_without_flags_is_refused(capsys):
    Path("config.json").write_text('{"format_version": 3, "args": null}')
    assert script_command(ppo, "--config", "config.json") == 2 and "not a flag" in capsys.readouterr().err


def test_copy_may_mean_something_larger_by_a_name():
    mine = dataclasses.make_dataclass("Args", [("gradient_steps", int, 10**6)], bases=(ppo.Args,), kw_only=True)
    assert ppo.train(mine(**small(ppo))).evaluation


@pytest.mark.parametrize(
    ("memberships", "limits", "cores", "memory"),
    [
        (
            "0::/job/step",
            {"job/cpu.max": "150000 100000", "job/step/cpu.max": "max 100000", "job/memory.max": "500"},
            1,
            500,
        ),
        ("0::/outside", {"cpu.max": "300000 100000", "memory.max": "max"}, 3, None),
        (
            "2:cpu,cpuacct:/\n1:memory:/a",
            {
                "cpu/cpu.cfs_quota_us": "200000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/a/memory.limit_in_bytes": "700",
            },
            2,
            700,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64, None),
    ],
)
def test_containers_limits_count(memberships, limits, cores, memory, monkeypatch):
    monkeypatch.setattr(system.os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(system.os, "cpu_count", lambda: 64)
    monkeypatch.setattr(system, "GROUPS", Path())
    monkeypatch.setattr(system, "MEMBERSHIPS", Path("memberships"))
    whole = system.memory_bytes()
    for name, text in (limits | {"memberships": memberships}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text + "\n")
    assert (system.usable_cores(), system.memory_bytes()) == (cores, memory or whole)


@needs_ray
@pytest.mark.parametrize("address", [None, "127.0.0.1:1"])
def test_ray_that_times_out_is_a_message(address, monkeypatch):
    def time_out(*_, **__):
        raise Exception("The current node timed out during startup.")

    monkeypatch.setattr("ray.init", time_out)
    with pytest.raises(solorl.UserError, match="timed out"), connected(address):
        pass
