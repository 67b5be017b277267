"""solorl sweep, with real processes that are killed."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import charts, load, needs_ray, processes_marked, script_command, solorl_command, steps_of, train, wait_for

from algos import ppo
from solorl import UserError, system
from solorl.envs.backend import BackendRequest
from solorl.tools import runner, sweep

TINY = ["--num-envs", "2", "--num-steps", "8", "--total-timesteps", "64", "--eval-episodes", "1"]
SIMULATOR = """
import os, pathlib, time, gymnasium, probes

class Sim(probes.Tripwire):
    def step(self, action):
        if probes.STEPS["Tripwire"] == 20 and pathlib.Path("hold").exists():
            pathlib.Path(f"held-{os.getpid()}").touch()
        time.sleep(0.5 * (probes.STEPS["Tripwire"] >= 20 and pathlib.Path("hold").exists()))
        return super().step(action)

gymnasium.register("Sim-v0", Sim, kwargs={"actions": "discrete"})
"""
# Stands in for a script where only the sweep's own conduct matters, and starts in no time.
FAKE = """
import hashlib, json, os, pathlib, sys
if asked := os.environ.get("_SOLORL_DESCRIBE"):
    kinds = {"--gamma": "FLOAT", f"--only-{pathlib.Path(__file__).stem}": "INT"}
    sys.exit(print(json.dumps({"kinds": kinds, "mistake": "Error: --gamma" * (json.loads(asked) == ["--gamma", "2"])})))
given = dict(zip(sys.argv[1:], sys.argv[2:]))
folder, case = pathlib.Path(given["--run-dir"]), given["--env-id"]
with open(f"call-{case}-{os.urandom(8).hex()}", "w") as call:
    cores = os.environ["OMP_NUM_THREADS"], os.environ["_SOLORL_CORES"]
    print(*cores, *sys.argv[1:], os.environ.get("CUDA_VISIBLE_DEVICES"), file=call)
if given.get("--gamma") == "2":
    sys.exit(print("Error: --gamma must be between 0 and 1, not 2.") or 2)
if case == "mistake":
    sys.exit(print("Error: no such thing.") or 2)
assert case != "bug"
folder.mkdir(exist_ok=True)
config = dict.fromkeys(["algorithm", "family", "run_id", "resumes"], "") | {"args": {"eval_episodes": 1}}
config |= {"format_version": 1, "script_sha256": hashlib.sha256(pathlib.Path(__file__).read_bytes()).hexdigest()}
(folder / "config.json").write_text(json.dumps(config))
if case == "doomed":
    os._exit(137)
if case != "idle":
    (folder / "model.pt").touch()
    (folder / "eval.json").write_text('{"mean": 7}')
"""


def run_sweep(*words):
    return solorl_command("sweep", "--out", "out", *words)


def calls(case):
    return [path.read_text() for path in Path().glob(f"call-{case}-*")]


def test_failures_are_told_and_only_deaths_are_retried(capsys):
    Path("fake.py").write_text(FAKE)
    cases = ["mistake", "bug", "doomed", "fine"]
    assert run_sweep("--algos", "fake.py", "--seeds", 1, "--env-ids", *cases) == 1
    assert [len(calls(case)) for case in cases] == [1, 1, 3, 1]
    out = capsys.readouterr().out
    for text in ("FAILED. Error: no such thing.", "FAILED. AssertionError", "died 3 times", "1 finished", "3 failed"):
        assert text in out


@pytest.mark.thorough
def test_misspelt_flag_is_told_in_one_line(capsys):
    words = ["--algos", "ppo", "--seeds", 1, 2, "--jobs", 1, "--env-ids", "CartPole-v1", "--", "--no-norm-obs"]
    assert run_sweep(*words, "--learning-rat", 1) == 2 and not Path("out").exists()
    assert capsys.readouterr().err == "Error: ppo has no --learning-rat. Did you mean --learning-rate?\n"
    assert run_sweep(*words, "--activation", "rleu") == 1
    first, second, _ = capsys.readouterr().out.splitlines()
    assert "rleu" in first and "not started" not in first and "not started" in second


def test_value_that_one_run_refuses_starts_no_other():
    Path("fake.py").write_text(FAKE)
    assert run_sweep("--algos", "fake.py", "--env-ids", "fine", "--jobs", 1, "--grid", "gamma=1,2") == 1
    assert sorted(call.split()[-2] for call in calls("fine")) == ["1", "1", "1", "2"]


def test_grid_varies_a_flag_in_the_scripts_that_have_it(capsys):
    for name in "ab":
        Path(f"{name}.py").write_text(FAKE)
    words = ["--algos", "a.py", "b.py", "--env-ids", "fine", "--seeds", 1]
    assert run_sweep(*words, "--", "--only-a", 1) == 2 and "use --grid only-a=VALUE" in capsys.readouterr().err
    assert run_sweep(*words, "--grid", "only-c=1") == 2 and not calls("fine")
    assert run_sweep(*words, "--grid", "only-a=1,2") == 0
    names = sorted(path.name for path in Path("out").glob("fine*"))
    assert names == ["fine__a.py__only-a=1__1", "fine__a.py__only-a=2__1", "fine__b.py__1"]


def test_run_that_leaves_no_model_has_failed(capsys):
    Path("fake.py").write_text(FAKE)
    assert run_sweep("--algos", "fake.py", "--env-ids", "idle", "--seeds", 1) == 1
    assert "FAILED. It ended with no model.pt." in capsys.readouterr().out


@pytest.mark.parametrize(
    "lost", ["fine__fake.py__1/model.pt", "fine__fake.py__1/eval.json", "logs/fine__fake.py__1.json"]
)
def test_run_whose_result_is_gone_is_resumed(lost, capsys):
    Path("fake.py").write_text(FAKE)
    assert run_sweep(*(words := ["--algos", "fake.py", "--env-ids", "fine", "--seeds", 1])) == 0
    Path("out", lost).write_text("") if lost.endswith("json") else Path("out", lost).unlink()
    assert run_sweep(*words) == 0 and len(calls("fine")) == 2
    assert capsys.readouterr().out.count("finished, return 7.00") == 2


def test_runs_are_spread_over_the_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    Path("fake.py").write_text(FAKE)
    assert run_sweep("--algos", "fake.py", "--env-ids", "fine", "--seeds", *range(4), "--jobs", 4) == 0
    assert sorted(call.split()[-1] for call in calls("fine")) == ["2", "2", "5", "5"]


@pytest.mark.thorough
@needs_ray
def test_ray_run_that_asks_for_no_gpu_sees_none(ray_address):
    Path("fake.py").write_text(FAKE)
    assert run_sweep("--algos", "fake.py", "--env-ids", "fine", "--seeds", 1, "--ray-address", ray_address) == 0
    assert calls("fine")[0].split()[-1] == "-1"


def test_real_run_saves_when_its_sweep_lets_go():
    """On Windows too, where no signal could ask it to."""
    Path("my_sim.py").write_text(SIMULATOR)
    Path("hold").touch()
    words = ["-m", "algos.ppo", "--env-id", "my_sim:Sim-v0", *TINY, "--total-timesteps", "1e6", "--run-dir", "run"]
    status = runner.run_process(words, Path(), Path("log"), {}, lambda: any(Path().glob("held-*")))
    assert status == 128 + signal.SIGTERM and load("run/checkpoint.pt")["step"] > 20


def test_second_time_it_skips_and_notices_what_has_changed(capsys):
    Path("fake.py").write_text(FAKE)
    words = ["--algos", "fake.py", "--seeds", 1, "--env-ids", "fine", "--"]
    assert run_sweep(*words, "--gamma", 0.5) == run_sweep(*words, "--gamma", 0.5) == 0
    assert len(calls("fine")) == 1 and "has changed" not in capsys.readouterr().err
    Path("fake.py").write_text(FAKE + "# edited")
    assert run_sweep(*words, "--gamma", 0.5) == 0 and len(calls("fine")) == 1
    assert "fake.py has changed since 1 of its runs" in capsys.readouterr().err
    assert run_sweep(*words) == 1 and "--gamma, which is now left out" in capsys.readouterr().out
    assert run_sweep(*words, "--gamma", 0.5, "--total-timesteps", 9) == 0 and len(calls("fine")) == 2


@pytest.mark.thorough
@pytest.mark.parametrize(("seeds", "words", "each"), [(2, [], 4), (9, [], 1), (9, ["--jobs", 2], 4)])
def test_cores_are_shared_out(seeds, words, each, monkeypatch):
    monkeypatch.setattr("solorl.tools.runner.usable_cores", lambda: 8)
    Path("fake.py").write_text(FAKE)
    assert run_sweep("--algos", "fake.py", "--env-ids", "fine", "--seeds", *range(seeds), *words) == 0
    assert [line.split()[:2] for line in calls("fine")] == [[str(each)] * 2] * seeds


@pytest.mark.parametrize(("overlaps", "workers"), [(False, 4), (True, 2)])
def test_run_keeps_to_its_share_of_the_cores(overlaps, workers, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr("os.cpu_count", lambda: 16)
    monkeypatch.setattr(system, "MEMBERSHIPS", Path("none"))
    monkeypatch.setenv(system.SHARE, "4")
    assert BackendRequest(ppo.Args(), None, None, overlaps=overlaps).workers(32) == workers


@pytest.fixture
def any_flag(monkeypatch):
    monkeypatch.setattr(sweep, "lacking", lambda *_: [])


def test_grid_gives_each_point_its_words_and_its_own_folder(any_flag):
    grid = ("norm_obs=true,false", 'env-kwargs=[{"a": [1, 2]}, {"a": [1,  2], "b": "/"}]', "gamma-range=0.8 0.9")
    jobs = sweep.plan(sweep.Flags(algos=("ppo",), env_ids=("a:B", "a/B"), seeds=(1, 1), grid=grid, out=Path()), ["--x"])
    assert len({job.folder for job in jobs}) == len(jobs) == 8 and {job.folder.parent for job in jobs} == {Path()}
    assert jobs[0].flags == (
        "--x",
        "--env-kwargs",
        '{"a": [1, 2]}',
        "--gamma-range",
        "0.8",
        "0.9",
        "--norm-obs",
        "true",
    )


def test_file_of_flags_is_spelt_out_so_that_an_edit_shows(any_flag):
    Path("a.toml").write_text("seed = 3\ngamma = 0.5\nno-norm-obs = true\nlearning_rate = 0.1")
    flags = sweep.Flags(algos=("ppo",), env_ids=("A",), grid=("gamma=0.9",), out=Path())
    words = sweep.plan(flags, ["--config", "a.toml"])[0].flags
    assert words == ("--norm-obs=False", "--learning-rate=0.1", "--gamma", "0.9")


@pytest.mark.parametrize(
    ("changes", "passed_on", "message"),
    [
        ({"algos": ("pppo",)}, [], "Did you mean ppo"),
        ({"grid": ("gamma",)}, [], "such as learning-rate="),
        ({"grid": ("seed=1,2",)}, [], "each run gets its own"),
        ({"grid": ("gamma=0,1",)}, ["--gamma=1"], "given twice"),
        ({}, ["--run_dir", "x"], "each run gets its own"),
        ({"grid": ("gamma=,",)}, [], "at least one value"),
        ({"seeds": ()}, [], "at least one value"),
    ],
)
def test_mistakes(changes, passed_on, message):
    with pytest.raises(UserError, match=message):
        sweep.plan(sweep.Flags(**{"algos": ("ppo",), "env_ids": ("A",), "out": Path()} | changes), passed_on)


def next_held_run(process):
    (mark,) = wait_for(lambda: list(Path().glob("held-*")), process)
    mark.unlink()
    return int(mark.name.split("-")[1])


def is_alive(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(")")[2].split()[0] != "Z"


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("where", ["local", "ray"])
def test_a_killed_run_a_killed_sweep_and_ctrl_c_lose_nothing_and_leave_nothing(where, request, monkeypatch):
    Path("my_sim.py").write_text(SIMULATOR)
    Path("hold").touch()
    words = [sys.executable, "-m", "solorl", "sweep", "--algos", "ppo", "--env-ids", "my_sim:Sim-v0", "--seeds", "1"]
    words += ["--ray-address", request.getfixturevalue("ray_address")] if where == "ray" else []
    words += ["--out", "out", "--", *TINY, "--total-timesteps", "128", "--checkpoint-seconds", "0"]
    monkeypatch.setenv("MARK", str(Path.cwd()))

    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        os.kill(next_held_run(process), signal.SIGKILL)
        pid = next_held_run(process)
        process.kill()
        wait_for(lambda: not is_alive(pid))
        said = process.stderr.read()
    assert "died; resuming it (retry 1 of 2)" in said and ": starting" in said
    (run_dir,) = Path("out").glob("my_sim*")
    assert (step := load(run_dir / "checkpoint.pt")["step"]) >= 32

    with subprocess.Popen(words, start_new_session=True) as process:
        pid = next_held_run(process)
        os.killpg(process.pid, signal.SIGINT)
    assert process.returncode == 130 and not is_alive(pid) and not processes_marked(f"MARK={Path.cwd()}")
    assert load(run_dir / "checkpoint.pt")["step"] > step + 20

    Path("hold").unlink()
    assert "1 finished, 0 were" in subprocess.check_output(words, text=True)
    total = load(run_dir / "model.pt")["step"]
    assert total >= 128 and steps_of(charts(run_dir)["charts/episodic_return"]) == list(range(1, total + 1))
    assert json.loads((run_dir / "config.json").read_text())["command"].startswith("python -m algos.ppo ")


def test_each_task_gets_its_own_settings_and_seeds_come_in_ranges(capsys):
    Path("a.toml").write_text("gamma = 0.9\n[tasks.Acrobot-v1]\ngamma = 0.5\nnum-envs = 2")
    flags = sweep.Flags(algos=("ppo",), env_ids=("Acrobot-v1", "CartPole-v1"), out=Path("out"), seeds=("2-4", 9))
    jobs = sweep.plan(flags, ["--config", "a.toml"])
    assert [job.seed for job in jobs[::2]] == [2, 3, 4, 9]
    assert {job.env_id: job.flags for job in jobs} == {
        "Acrobot-v1": ("--gamma=0.5", "--num-envs=2"),
        "CartPole-v1": ("--gamma=0.9",),
    }
    assert "nothing under tasks for CartPole-v1" in capsys.readouterr().err
    Path("zoo.yml").write_text("Acrobot-v1: {policy: MlpPolicy, n_epochs: 3}\ndefault: {policy: MlpPolicy}")
    first, second, *_ = sweep.plan(flags, ["--config", "zoo.yml"])
    assert "--update-epochs=3" in first.flags and "--update-epochs=10" in second.flags


@pytest.mark.parametrize("seeds", ["5-1", "1-", "one", "1-1000000"])
def test_bad_range_of_seeds_is_refused(seeds, capsys):
    assert run_sweep("--algos", "ppo", "--env-ids", "CartPole-v1", "--seeds", seeds) == 2
    assert "ranges such as 1-10" in capsys.readouterr().err


def test_resumed_run_takes_the_settings_of_its_own_task():
    train(ppo, env_id="Acrobot-v1", run_dir="run", eval_episodes=0)
    Path("a.toml").write_text("tasks.CartPole-v1.total-timesteps = 640\ntasks.Acrobot-v1.total-timesteps = 320")
    assert script_command(ppo, "--resume", "run", "--config", "a.toml") == 0 and load("run/model.pt")["step"] == 320
