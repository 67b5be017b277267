"""solorl tune, mostly on a stand-in for training whose best flag is known."""

import itertools
import json
import shlex
import sys
from pathlib import Path

import optuna
import pytest
from support import python, solorl_command, words_of
from test_sweep import TINY

from solorl import formats
from solorl.errors import Interrupted
from solorl.logger import EventWriter
from solorl.tools import runner
from solorl.tools.jobs import Algo, flags_of
from solorl.tools.study import parse_space


@pytest.fixture(autouse=True)
def known_flags(monkeypatch):
    monkeypatch.setattr(runner, "mistake_in", lambda *_: "")
    for module in ("tune", "jobs"):
        monkeypatch.setattr(f"solorl.tools.{module}.flags_of", lambda *_: {"--x": "", "--n": "INT"})


@pytest.fixture
def launched(monkeypatch):
    """Returns peak at x = 3, and are a thousand times as large on Big, where they peak at 4.

    x above 9 is a mistake, and 8.5 starts well and collapses. Cost is least at 6, and only 1 succeeds.
    """
    runs = []

    def train(words, cwd, log, env, should_stop):
        runs.append(given := dict(itertools.pairwise(words)))
        if (x := float(given.get("--x", 0))) > 9:
            log.write_text("Error: --x is too large.")
            return 2
        (folder := Path(given["--run-dir"])).mkdir(exist_ok=True)
        config = dict.fromkeys(["algorithm", "family", "run_id", "script_sha256", "resumes"], "")
        formats.save(folder / "config.json", "config", config | {"args": {"save_model": False}})
        charts = EventWriter(folder, 0)
        for step in range(20, 101, 20):
            value = -1000 * (x - 4) ** 2 if given["--env-id"] == "Big" else -((x - 3) ** 2)
            value = -99 if x == 8.5 and step > 20 else 99 if x == 8.5 else value
            charts.add(step - 1, {"info/cost": (x - 6) ** 2})
            charts.add(step, {"eval/episodic_return": value - (100 - step) / 100, "eval/info/is_success": x == 1})
        charts.close()
        return 0

    monkeypatch.setattr(runner, "run_process", train)
    monkeypatch.setattr(runner, "TICK", 0.001)
    return runs


def tune(*words, env_ids=("Small",), search="x=0.0:8", passed_on=("--total-timesteps", "1e2")):
    shared = ["--algo", "ppo", "--env-ids", *env_ids, "--search", search, "--out", "out", "--jobs", 1]
    return solorl_command("tune", *shared, *words, "--", *passed_on)


def trials(storage="sqlite:///out/study.db"):
    return optuna.load_study(study_name="solorl", storage=storage).trials


@pytest.mark.thorough
def test_finds_the_peak_prunes_and_confirms_on_fresh_seeds(launched, capsys):
    assert tune("--trials", 25) == 0
    *_, winner, defaults, _, line = capsys.readouterr().out.splitlines()
    *words, x = words_of(line)
    assert (
        words == shlex.split("python -m algos.ppo --env-id Small --total-timesteps 1e2 --x") and abs(float(x) - 3) < 0.3
    )
    assert "winner: -0.0" in winner and defaults.endswith("defaults: -9.00 (-9.00 / -9.00 / -9.00)")
    assert [(run["--seed"], run.get("--x")) for run in launched[-6:]] == [(s, v) for v in (x, None) for s in "345"]
    pruned = sum(trial.state.name == "PRUNED" for trial in trials())
    assert pruned >= 5 and len(launched) == 2 * 25 - pruned + 6


@pytest.mark.thorough
def test_a_cut_off_trial_resumes_and_more_can_be_added(launched, monkeypatch):
    tick = runner.Runner.tick

    def cut_off(own):
        if len(launched) == 4:
            raise Interrupted(2)
        tick(own)

    with monkeypatch.context() as patch:
        patch.setattr(runner.Runner, "tick", cut_off)
        assert tune("--trials", 3, "--confirm-seeds", 0) == 130
    assert tune("--trials", 3, "--confirm-seeds", 0) == 0
    assert [trial.state.name for trial in trials()] == ["COMPLETE", "FAIL", "COMPLETE", "COMPLETE"]
    assert trials()[1].params == trials()[2].params and len(launched) == 6
    assert tune("--trials", 5, "--confirm-seeds", 0) == 0 and len({trial.params["--x"] for trial in trials()}) == 5


@pytest.mark.thorough
@pytest.mark.parametrize("ranges", [[], ["--score-ranges", "Small", -9, 0, "Big", -16000, 0]])
def test_an_environment_with_large_returns_does_not_outvote_another(ranges, launched, capsys):
    """Raw returns would pick 4."""
    assert tune("--trials", 6, "--seeds", 1, "--no-prune", *ranges, env_ids=("Small", "Big"), search="x=3.4,4") == 0
    assert capsys.readouterr().out.endswith("--x 3.4\n") and {t.params["--x"] for t in trials()} == {"3.4", "4"}


def test_machines_share_a_storage(launched):
    for count, out in ((2, "first"), (3, "second")):
        assert tune("--trials", count, "--storage", "sqlite:///shared.db", "--out", out, "--confirm-seeds", 0) == 0
    assert len(trials("sqlite:///shared.db")) == 3 and [p.name[:7] for p in Path("second").glob("trial*")] == [
        "trial-2"
    ]


@pytest.mark.thorough
def test_failed_trials_stop_the_search_only_if_none_works(launched, capsys):
    assert tune(search="x=10:20") == 2 and len(launched) == 3
    assert "No trial has worked yet. FAILED. Error: --x is too large." in capsys.readouterr().err
    assert tune("--trials", 12, search="x=0.0:12") == 0
    assert [trial.state.name for trial in trials()].count("FAIL") and len(trials()) == 12
    assert tune("--seeds", 7, search="x=0.0:12") == 2 and "has seeds [1, 2], not [7]" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "winner"),
    [
        ([], 3),
        (["--minimize"], 6),
        (["--metric", "info/cost", "--minimize"], 6),
        (["--metric", "eval/info/is_success"], 1),
    ],
)
def test_any_figure_can_be_raised_or_lowered(words, winner, launched, capsys):
    assert tune("--trials", 8, "--seeds", 1, "--confirm-seeds", 1, "--no-prune", *words, search="x=1,3,6") == 0
    out = capsys.readouterr().out
    assert out.endswith(f"--x {winner}\n") and ("no better" in out) == (words == ["--minimize"])
    assert tune("--seeds", 1, "--metric", "other", search="x=1,3,6") == 2 and "has metric" in capsys.readouterr().err


def test_figure_that_is_not_charted_is_named(launched, capsys):
    assert tune("--metric", "eval/episodic_retrun", "--trials", 1) == 2
    assert "Did you mean eval/episodic_return?" in capsys.readouterr().err


def test_info_that_is_not_logged_starts_no_run(launched, capsys):
    assert tune("--metric", "info/cots", passed_on=["--total-timesteps", "100", "--log-info", "cost"]) == 2
    assert "Did you mean cost?" in capsys.readouterr().err and not launched
    assert tune("--metric", "info/won", passed_on=["--total-timesteps", "100", "--log-info", "won:any"]) == 2
    assert "Did you mean won:any?" in capsys.readouterr().err and not launched


def test_trial_is_pruned_by_its_latest_score_and_not_its_best(launched):
    words = ["--seeds", 1, 2, "--confirm-seeds", 0]
    assert tune("--trials", 3, *words, search="x=0.0:9") == 0
    optuna.load_study(study_name="solorl", storage="sqlite:///out/study.db").enqueue_trial({"--x": 8.5})
    assert tune("--trials", 4, *words, search="x=0.0:9") == 0
    assert (trials()[-1].state.name, list(trials()[-1].intermediate_values)) == ("PRUNED", [1, 2])


@pytest.mark.parametrize("name", ["lr%41", "lr#x"] + ["lr?x"] * (sys.platform != "win32"))
def test_study_lies_in_its_own_folder_whatever_its_name(name, launched):
    assert tune("--trials", 1, "--seeds", 1, "--confirm-seeds", 0, "--out", f"a/{name}") == 0
    assert [path.name for path in Path("a").iterdir()] == [name] and Path("a", name, "study.db").stat().st_size


def test_range_takes_its_kind_from_the_script():
    kinds = flags_of(Algo.named("ppo"))
    assert parse_space(["num-steps=1e1:1e2", "ent-coef=0:1"], [], kinds) == {
        "--num-steps": optuna.distributions.IntDistribution(10, 100),
        "--ent-coef": optuna.distributions.FloatDistribution(0, 1),
    }


def test_ranges():
    space = parse_space(["a=1e-4:1e-2:log", "b_c=16:256", "d=relu,tanh", "e=-1:1.5", "f=my:Wrapper,my:Other"], [], {})
    assert space == {
        "--a": optuna.distributions.FloatDistribution(1e-4, 1e-2, log=True),
        "--b-c": optuna.distributions.IntDistribution(16, 256),
        "--d": optuna.distributions.CategoricalDistribution(["relu", "tanh"]),
        "--e": optuna.distributions.FloatDistribution(-1, 1.5),
        "--f": optuna.distributions.CategoricalDistribution(["my:Wrapper", "my:Other"]),
    }


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"search": "x=2:1"}, "low <= high"),
        ({"search": "x=0.0:1:log"}, "low > 0"),
        ({"search": "x=1:2:3"}, "LOW:HIGH:log"),
        ({"search": "x=,"}, "at least one value"),
        ({"search": "n=1.5:9"}, "takes whole numbers"),
        ({"search": "xx=1:9"}, "has no --xx. Did you mean --x?"),
        ({"passed_on": ["--eval-interval", "1e400"]}, "must be a whole number"),
        ({"passed_on": []}, "--total-timesteps"),
    ],
)
def test_mistake_gets_a_message_and_leaves_nothing(given, message, capsys):
    assert tune(**given) == 2 and message in capsys.readouterr().err and not list(Path().iterdir())


@pytest.mark.thorough
def test_a_real_search_prints_the_command_that_trains_its_winner():
    words = ["--algo", "ppo", "--env-ids", "CartPole-v1", "--seeds", 1, "--trials", 1, "--confirm-seeds", 0]
    words += ["--search", "learning-rate=1e-4:1e-2:log", "--out", "out", "--", *TINY, "--env-backend", "sync"]
    line = python("-m", "solorl", "tune", *words).stdout.splitlines()[-1]
    python(*words_of(line)[1:], "--run-dir", "winner")
    assert json.loads(Path("winner/eval.json").read_text())["mean"] == trials()[0].value
    assert len(trials()[0].intermediate_values) == 4
