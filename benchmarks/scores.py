"""Does it learn? Train each script with its defaults, and keep the returns and curves in results/scores.jsonl.

python benchmarks/scores.py && python docs/generate.py

It skips a run whose score is in that file, unless its script or the package has changed since. So it can be stopped
and started again, on another machine too. On the same machine, runs that were in flight resume.
"""

import importlib
import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Literal

import mixed_data
import numpy as np
import tyro
from score_results import (
    RESULTS,
    ROOT,
    Score,
    add_score,
    code_of,
    current,
    has_learned,
    normalized,
    random_key,
    read_scores,
)
from score_tasks import PEER, TABLES, TASKS, Problem, Task, peer_of

import solorl
from solorl.cli import parse
from solorl.envs.make import EnvConfig
from solorl.events import read_events
from solorl.system import usable_cores
from solorl.tools.random_play import play

CURVE_POINTS, RANDOM_EPISODES = 20, 200


def python(*words: object) -> str:
    """The last line that it printed."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(str(ROOT / name) for name in ("benchmarks", "utils", "."))}
    done = subprocess.run([sys.executable, *map(str, words)], env=env, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    return done.stdout.splitlines()[-1]


def curve_of(steps: np.ndarray, returns: np.ndarray, budget: int) -> list[float | None]:
    spans = np.ceil(steps * CURVE_POINTS / budget).clip(1, CURVE_POINTS)
    groups = (returns[spans == span] for span in range(1, CURVE_POINTS + 1))
    return [float(f"{group.mean():.4g}") if len(group) else None for group in groups]


def flags_of(problem: Problem) -> list[str]:
    limit = [] if problem.cost_limit is None else ["--cost-limit", str(problem.cost_limit)]
    return ["--env-id", problem.env_id, *problem.flags.split(), *limit, "--eval-episodes", str(problem.episodes)]


def random_return(task: Task) -> float:
    """In the environment as the script sees it, within any masks. A team's is the mean over its agents."""
    if task.problem.cost_limit is not None:
        return 0.0
    script = importlib.import_module(f"algos.{task.script}")
    args = parse(solorl.Args if task.skilled else script.Args, words=flags_of(task.problem))
    source = EnvConfig.of(args, script.SCRIPT.obs_form)
    with closing(source.make()) as env:
        episodes = (play(env, source, episode, seed=episode) for episode in range(RANDOM_EPISODES))
        return fmean(sum(moment.rewards.mean() for moment in moments if moment.step) for moments in episodes)


def train(task: Task, seed: int, folder: Path) -> Score:
    words: list[object] = ["--total-timesteps", task.budget, "--env-workers", 1]
    if task.skilled:
        words = ["--dataset", mixed_data.dataset_id(task.problem.env_id, task.skilled), "--total-updates", task.budget]
        words += ["--eval-interval", task.budget // 5]
    words += [*flags_of(task.problem), "--seed", seed, "--torch-threads", 1, "--run-dir", folder, "--auto-resume"]
    python("-m", f"algos.{task.script}", *words, "--eval-episodes", task.episodes or task.problem.episodes)
    tag = "eval/episodic_return" if task.skilled else "charts/episodic_return"
    steps, _, returns = read_events(folder, [tag]).points[tag].T
    final, curve = json.loads((folder / "eval.json").read_bytes()), curve_of(steps, returns, task.budget)
    is_within_limit = final.get("excess_cost", 0) <= 0.05 * (task.problem.cost_limit or 0)
    return Score(
        task.name, seed, round(final["mean"], 3) if is_within_limit else 0.0, curve, warnings=final["warnings"]
    )


def train_peer(task: Task, seed: int, folder: Path) -> Score:
    words = ["--algorithm", task.script.removeprefix(PEER), "--total-timesteps", task.budget, "--seed", seed]
    return Score(task.name, seed, round(float(python("-m", "score_peer", *words, *flags_of(task.problem))), 3))


def main(
    scripts: tuple[str, ...] = (),
    titles: tuple[str, ...] = (),
    seeds: tuple[int, ...] = (),
    half: Literal["tuning", "held-out"] | None = None,
    long: bool = False,
    peer: bool = False,
    out: Path = Path("runs/scores"),
    results: Path = RESULTS,
) -> None:
    """All tasks, or some. --long adds the MuJoCo runs, and --peer those of Stable-Baselines3.

    It ends by listing the tasks that were not learned, and fails if there are any, or if a run did.
    """
    tasks = [task for task in TASKS if task.script in (scripts or task) and (long or not task.problem.is_long)]
    tasks = [task for task in tasks if task.problem.title in (titles or task.problem)]
    tasks = [task for task in tasks if half is None or task.problem.is_held_out == (half == "held-out")]
    if not tasks:
        sys.exit("benchmarks/score_tasks.py has no such task. The longest ones need --long.")
    for task in tasks:
        if random_key(task.problem) not in read_scores(results):
            add_score(Score(*random_key(task.problem), round(random_return(task), 3)), results)
    known = read_scores(results)
    peers = [peer_of(task) for task in tasks if peer and task in TABLES["Main scripts"]]
    due = [(task, seed) for task in tasks + peers for seed in task.seeds if seed in (seeds or task.seeds)]
    due = [(task, seed) for task, seed in due if seed not in {score.seed for score in current(task, known)}]
    for env_id, skilled in {(task.problem.env_id, task.skilled) for task, _ in due if task.skilled}:
        mixed_data.record(env_id, out, skilled=skilled)

    codes = {task.script: code_of(task.script) for task, _ in due}  # here, as parsing is not safe in threads

    def run(task: Task, seed: int) -> Score:
        folder = out / re.sub(r"\W+", "_", f"{task.name} {seed} {codes[task.script]}")
        began = time.monotonic()
        score = (train_peer if task.script.startswith(PEER) else train)(task, seed, folder)
        return replace(score, code=codes[task.script], seconds=round(time.monotonic() - began))

    pool, has_failed = ThreadPoolExecutor(usable_cores()), False
    try:
        # What has never run comes first, and every task has one seed before any has two.
        due.sort(key=lambda run: ((run[0].name, run[1]) in known, run[1]))
        runs = {pool.submit(run, task, seed): f"{task.name}, seed {seed}" for task, seed in due}
        for finished in as_completed(runs):
            if error := finished.exception():
                has_failed = True
            else:
                add_score(finished.result(), results)
            print(f"{runs[finished]}: {error or finished.result().mean}", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    known = read_scores(results)
    for task in tasks:
        if not task.problem.is_long and (own := normalized(task, known)) and not has_learned(task, own):
            has_failed = True
            print(f"Not learned: {task.name}, with", *(f"{score:.2f}" for score in own))
    sys.exit(has_failed)


if __name__ == "__main__":
    tyro.cli(main)
