"""Train each script with its defaults, and keep the scores and learning curves in results/scores.jsonl.

python benchmarks/scores.py && python docs/generate.py

It skips a run whose score is in that file, unless the script's code has changed, so it can be stopped and go on, on
another machine too. On the same machine, runs that were in flight resume. After a change to solorl that moves scores,
delete their lines and runs/scores.
"""

import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import mixed_data
import numpy as np
import tyro
from score_results import RESULTS, ROOT, Score, add_score, code_of, is_current, read_scores
from score_tasks import SEEDS, TASKS, ZOO, Task

from solorl.system.machine import usable_cores
from solorl.tools.events import read_events

CURVE_POINTS = 20


def python(*words: object) -> None:
    env = os.environ | {"PYTHONPATH": os.pathsep.join(str(ROOT / name) for name in ("benchmarks", "utils", "."))}
    done = subprocess.run([sys.executable, *map(str, words)], env=env, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])


def curve_of(steps: np.ndarray, returns: np.ndarray, budget: int) -> list[float | None]:
    spans = np.ceil(steps * CURVE_POINTS / budget).clip(1, CURVE_POINTS)
    groups = (returns[spans == span] for span in range(1, CURVE_POINTS + 1))
    return [float(f"{group.mean():.4g}") if len(group) else None for group in groups]


def train(task: Task, seed: int, folder: Path) -> Score:
    words = ["--env-id", task.env_id, "--total-timesteps", task.budget]
    if task.has_data:
        words = ["--dataset", mixed_data.dataset_id(task.env_id), "--total-updates", task.budget]
    words += [*task.flags.split(), "--seed", seed, "--torch-threads", 1, "--run-dir", folder, "--auto-resume"]
    python("-m", f"algos.{task.script}", *words)
    evaluation = json.loads((folder / "eval.json").read_bytes())
    infos = {key: round(fmean(map(float, values)), 4) for key, values in evaluation.get("infos", {}).items()}
    tag = "eval/episodic_return" if task.has_data else "charts/episodic_return"
    steps, _, returns = read_events(folder, [tag]).points[tag].T
    curve = curve_of(steps, returns, task.budget)
    return Score(task.name, seed, round(evaluation["mean"], 3), infos, curve, code_of(task.script))


def train_peer(task: Task, seed: int, folder: Path) -> Score:
    words = ["--algo", task.script.removeprefix(ZOO), "--env", task.env_id, "--n-timesteps", task.budget]
    words += ["--seed", seed, "--num-threads", 1, "--device", "cpu", "--log-folder", folder]
    python("-m", "rl_zoo3.train", *words, "--eval-freq", task.budget, "--eval-episodes", 10)
    returns = np.load(max(folder.glob("*/*/evaluations.npz"), key=os.path.getmtime))["results"][-1]
    return Score(task.name, seed, round(float(returns.mean()), 3), code=code_of(task.script))


def main(
    scripts: tuple[str, ...] = (),
    env_ids: tuple[str, ...] = (),
    seeds: tuple[int, ...] = SEEDS,
    long: bool = False,
    out: Path = Path("runs/scores"),
    results: Path = RESULTS,
) -> None:
    """All tasks, or those of some scripts and environments. The longest are left out without --long.

    A run that fails is reported, and the rest go on.
    """
    tasks = [task for task in TASKS if task.script in (scripts or task) and task.env_id in (env_ids or task)]
    if not tasks:
        sys.exit("benchmarks/score_tasks.py has no such task.")
    if not (tasks := [task for task in tasks if long or not task.is_long]):
        sys.exit("These tasks are all long ones. Add --long to run them.")
    known = read_scores(results)
    due = [(task, seed) for seed in seeds for task in tasks]
    due = [(task, seed) for task, seed in due if not is_current(task.script, known.get((task.name, seed)))]
    for env_id in {task.env_id for task, _ in due if task.has_data}:
        mixed_data.record(env_id, out)

    def run(task: Task, seed: int) -> Score:
        folder = out / re.sub(r"\W+", "_", f"{task.name} {seed} {code_of(task.script)}")
        began = time.monotonic()
        score = (train_peer if task.script.startswith(ZOO) else train)(task, seed, folder)
        return replace(score, seconds=round(time.monotonic() - began))

    pool, has_failed = ThreadPoolExecutor(usable_cores()), False
    try:
        runs = {pool.submit(run, task, seed): f"{task.name}, seed {seed}" for task, seed in due}
        for finished in as_completed(runs):
            if error := finished.exception():
                has_failed = True
            else:
                add_score(finished.result(), results)
            print(f"{runs[finished]}: {error or finished.result().mean}", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    sys.exit(has_failed)


if __name__ == "__main__":
    tyro.cli(main)
