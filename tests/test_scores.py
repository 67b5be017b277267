"""benchmarks/scores.py, and the tables that the manual makes of its results."""

import importlib
from dataclasses import replace
from pathlib import Path

import pytest
from support import ALL_SCRIPTS, ROOT, name_of


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.mark.parametrize("script", ALL_SCRIPTS, ids=name_of)
def test_script_has_two_rows_and_one_is_held_out(script, benchmark):
    tasks = [task for task in benchmark("score_tasks").TASKS if task.script == name_of(script) and not task.is_long]
    assert len(tasks) >= 2 and any(task.is_held_out for task in tasks)


def test_only_missing_and_outdated_scores_are_run(benchmark, monkeypatch):
    scores, results, ran = benchmark("scores"), benchmark("score_results"), []
    short, long = scores.Task("ppo", "CartPole-v1", 1000), scores.Task("ppo", "Ant-v5", 1000)

    def train(task, seed, _):
        ran.append((task, seed))
        return results.Score(task.name, seed, 1.0, code=results.code_of("ppo"))

    def runs(**flags):
        ran.clear()
        with pytest.raises(SystemExit, match="False"):
            scores.main(results=Path("scores.jsonl"), **flags)
        return sorted(ran)

    monkeypatch.setattr(scores, "TASKS", [short, long])
    monkeypatch.setattr(scores, "train", train)
    assert runs(seeds=(1, 2)) == [(short, 1), (short, 2)]
    results.add_score(results.Score(short.name, 2, 1.0, code="earlier"), Path("scores.jsonl"))
    assert runs() == [(short, 2), (short, 3)]
    assert runs(long=True) == [(long, 1), (long, 2), (long, 3)]


def test_table_marks_a_score_of_earlier_code_and_a_missed_floor(benchmark):
    results, task = benchmark("score_results"), benchmark("score_tasks").Task("ppo", "CartPole-v1", 1000, 490)
    current = results.Score(task.name, 1, 500.0, code=results.code_of("ppo"))
    row = benchmark("score_pages").row(task, [current, replace(current, seed=2, mean=400.0, code="earlier")])
    assert "| **450** | 500 / 400° | 490, **missed** |" in row
