"""benchmarks/scores.py, and the tables that the manual makes of its results."""

import importlib
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from support import ALL_SCRIPTS, ROOT, name_of


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.mark.parametrize("script", ALL_SCRIPTS, ids=name_of)
def test_script_has_a_task_in_each_half(script, benchmark):
    tasks = [task for task in benchmark("score_tasks").TASKS if task.script == name_of(script)]
    assert {task.problem.is_held_out for task in tasks if not task.problem.is_long} == {False, True}


def test_titles_tell_problems_apart(benchmark):
    problems = {task.problem for task in benchmark("score_tasks").TASKS}
    assert len({problem.title for problem in problems}) == len(problems)


def test_only_missing_and_outdated_scores_are_run_and_a_poor_seed_fails(benchmark, monkeypatch, capsys):
    scores, results, tasks, ran = benchmark("scores"), benchmark("score_results"), benchmark("score_tasks"), []
    short, long = tasks.Task("ppo", tasks.CARTPOLE, 1000), tasks.Task("ppo", tasks.CARTPOLE._replace(is_long=True), 9)

    def train(task, seed, _):
        ran.append((task.budget, seed))
        return results.Score(task.name, seed, 300.0 if seed == 5 else 500.0)

    def runs(fails=False, **flags):
        ran.clear()
        with pytest.raises(SystemExit, match=str(fails)):
            scores.main(results=Path("scores.jsonl"), **flags)
        return sorted(ran)

    monkeypatch.setattr(scores, "TASKS", [short, long])
    monkeypatch.setattr(scores, "train", train)
    assert runs(seeds=(1, 2)) == [(1000, 1), (1000, 2)]
    assert results.read_scores(Path("scores.jsonl"))["random CartPole", 0].mean == pytest.approx(22, abs=3)
    results.add_score(results.Score(short.name, 2, 1.0, code="earlier"), Path("scores.jsonl"))
    assert runs(seeds=(1, 2, 3)) == [(1000, 2), (1000, 3)]
    assert runs(fails=True, long=True) == [(9, 1), (9, 2), (9, 3), (1000, 4), (1000, 5)]
    assert "Not learned: ppo CartPole 1000, with 1.00 1.00 1.00 1.00 0.58" in capsys.readouterr().out


def test_scores_run_from_random_play_to_the_best_median_and_mark_earlier_code(benchmark):
    results, tasks = benchmark("score_results"), benchmark("score_tasks")
    task = next(task for task in tasks.TASKS if task.script == "ppo" and task.problem.best is None)
    ours = results.Score(task.name, 1, 0.0, code=results.code_of("ppo"))
    runs = [ours, replace(ours, seed=2, mean=-5.0), replace(ours, seed=3, mean=5.0, code="earlier")]
    runs += [results.Score(tasks.peer_of(task).name, 1, 10.0), results.Score(*results.random_key(task.problem), -10.0)]
    scores = {(score.task, score.seed): score for score in runs}
    assert benchmark("score_pages").row(task, scores, True)[3:] == ["**0.25**", "0.50", "1.00", "0.00 / -5.0 / 5.0°"]


@pytest.mark.parametrize(
    ("path", "addition", "is_stale"),
    [
        ("algos/ppo.py", "x = 1", True),
        ("utils/solorl/envs/vector.py", "x = 1", True),
        ("utils/solorl/envs/vector.py", "# a comment", False),
        ("utils/solorl/tools/report.py", "x = 1", False),
    ],
)
def test_score_goes_stale_with_its_script_and_with_the_package(path, addition, is_stale, benchmark, monkeypatch):
    results = benchmark("score_results")
    before = results.code_of("ppo")
    for name in ("algos", "utils"):
        shutil.copytree(ROOT / name, name)
    Path(path).write_bytes(Path(path).read_bytes() + addition.encode())
    monkeypatch.setattr(results, "ROOT", Path.cwd())
    assert (results.code_of.__wrapped__("ppo") != before) == is_stale
