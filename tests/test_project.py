"""The package as it is laid out and installed, and the long runs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, every_script, flags, on_probe, python, train

from algos import ppo_continuous
from solorl.tools.cli import COMMANDS

HEAVY = {"envpool", "mujoco", "ale_py", "pettingzoo", "tensorboard", "wandb", "ray", "optuna", "onnx", "matplotlib"}
HEAVY |= {"scipy", "sympy", "torch._dynamo", "solorl.run"}


def imported_by(*words):
    lines = python("-X", "importtime", "-m", *words).stderr.splitlines()
    names = {line.rpartition("|")[2].strip() for line in lines}
    return names | {name.partition(".")[0] for name in names}


@pytest.mark.parametrize(
    "words", ["solorl", *(f"solorl {name}" for name in COMMANDS), "evals", "evals.dqn_eval", "evals.export"]
)
def test_a_tools_help_imports_nothing_heavy(words):
    imported = imported_by(*words.split(), "--help")
    assert "solorl.args" in imported and not imported & {*HEAVY, "torch", "gymnasium"}


@pytest.mark.thorough
def test_a_scripts_help_and_evaluation_import_only_torch_and_gymnasium():
    run_dir = train(ppo_continuous, env_id="MountainCarContinuous-v0", env_backend="auto").run_dir
    for words in (["algos.ppo_continuous", "--help"], ["evals", "--model-path", run_dir]):
        assert "torch" in (imported := imported_by(*words)) and not imported & HEAVY


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_package_works_outside_the_checkout(origin, tmp_path):
    if origin == "wheel":
        python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", ROOT)
    package = next(Path("dist").iterdir()) if origin == "wheel" else f"git+{ROOT.as_uri()}"
    python("-m", "pip", "install", "--no-deps", "--target", "site", package)
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    where = python("-c", "import algos, evals, solorl; print(algos.__file__, evals.__file__, solorl.__file__)", env=env)
    assert where.stdout.count(str(tmp_path / "site")) == 3

    python("-m", "algos.ppo_continuous", *flags(ppo_continuous, run_dir="run"), env=env)
    by_module = python("-m", "evals", "--model-path", "run", "--json", env=env).stdout
    (installed,) = Path("site").glob("*/solorl-eval*")
    assert subprocess.check_output([installed, "--model-path", "run", "--json"], env=env, text=True) == by_module


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
@every_script
def test_memory_stays_flat_over_a_run_ten_times_as_long(script):
    def peak_kilobytes(steps):
        settings = flags(script, **on_probe(script, "Clock", length=5), total_timesteps=steps, buffer_size=10_000)
        code = f"import solorl, {script.__name__} as script; solorl.main(script.train, script.Args)"
        code += "; print(open('/proc/self/status').read())"
        return int(python("-c", code, *settings).stdout.split("VmHWM:")[1].split()[0])

    assert peak_kilobytes(100_000) < peak_kilobytes(10_000) + 3000


@pytest.mark.slow
def test_the_readmes_first_run_solves_pendulum():
    assert ppo_continuous.train(ppo_continuous.Args(env_id="Pendulum-v1", total_timesteps=3e5)).evaluation.mean > -200
