"""solorl sweep: train every script on every environment with every seed."""

import itertools
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from solorl.errors import UserError, command_line, note, rounded
from solorl.tools.jobs import (
    Algo,
    Job,
    as_words,
    check_passed_on,
    flag_names,
    folder_name,
    lacking,
    listed_seeds,
    listed_values,
    no_such_flag,
    spelt_out,
    split_setting,
)
from solorl.tools.runner import Ending, Runner, RunnerFlags

TAKES_SCRIPT_FLAGS = True


@dataclass(kw_only=True)
class Flags(RunnerFlags):
    """Train every combination of scripts, environments, seeds and --grid values.

    Flags after -- are passed to every script, as in: -- --total-timesteps 1e5. Run the same command again to skip
    finished runs and resume the others; a larger budget extends them. Exits with status 1 if any run fails.
    """

    algos: tuple[str, ...]
    """solorl's scripts by name, such as ppo, and your own by path, such as my_ppo.py"""
    env_ids: tuple[str, ...]
    """the environments to train on"""
    out: Path
    """the folder for the runs; each run's output goes to its logs/ subfolder"""
    seeds: tuple[int | str, ...] = (1, 2, 3)
    """seeds, and ranges of seeds such as 1-10"""
    grid: tuple[str, ...] = ()
    """flags to vary, as in learning-rate=1e-3,3e-4 norm-obs=true,false;
    write values that contain commas as a JSON list, as in 'env-kwargs=[{"size": 4}, {"size": 8}]';
    a script that lacks a flag is trained without it"""


def main(flags: Flags, passed_on: list[str]) -> int:
    jobs = plan(flags, passed_on)
    for name, count in Counter(job.algo.given for job in jobs if job.script_has_changed()).items():
        note(
            f"Warning: {name} has changed since {count} of its runs were trained. Finished ones stay as they are, and "
            "the others resume with the new code. For a clean comparison, delete their folders or use another --out."
        )
    endings: dict[Job, Ending] = {}
    with Runner(flags, flags.out, most_jobs=max(1, sum(not job.is_finished() for job in jobs))) as runner:
        tasks = [runner.submit(job) for job in jobs]
        while len(endings) < len(jobs):
            runner.tick()
            for task in tasks:
                if task.job not in endings and task.ending.done():
                    endings[task.job] = ending = task.ending.result()
                    if ending.state != "skipped":
                        note(f"[{len(endings)}/{len(jobs)}] {task.job.folder.name}: {_describe(task.job, ending)}")

    width = max(len(job.folder.name) for job in jobs)
    for job in jobs:
        print(f"{job.folder.name:{width}}  {_describe(job, endings[job])}")
    counts = Counter(ending.state for ending in endings.values())
    print(f"{counts['finished']} finished, {counts['skipped']} were finished already, {counts['failed']} failed.")
    if counts["failed"] < len(jobs):
        print(f"Compare them with:\n  {command_line('solorl', 'report', flags.out, '--out', flags.out / 'report')}")
    return int(bool(counts["failed"]))


def plan(flags: Flags, passed_on: list[str]) -> list[Job]:
    """The seed varies slowest, so that an unfinished sweep has some runs of every combination."""
    check_passed_on(passed_on)
    grid: dict[str, list[str]] = {}
    for setting in flags.grid:
        name, values = split_setting(setting, "learning-rate=1e-3,3e-4")
        if name in grid or name in flag_names(passed_on):
            raise UserError(f"{name} is given twice. Give it only once, in --grid.")
        grid[name] = listed_values(values)
    algos, jobs = [Algo.named(given) for given in flags.algos], {}
    points, left_out = itertools.product(*grid.values()), _flags_that_some_lack(algos, grid, flag_names(passed_on))
    own = {task: spelt_out(passed_on, flags.grid, *task) for task in itertools.product(algos, flags.env_ids)}
    for seed, env_id, algo, point in itertools.product(listed_seeds(flags.seeds), flags.env_ids, algos, points):
        settings = {name: value for name, value in sorted(zip(grid, point, strict=True)) if name not in left_out[algo]}
        name = folder_name(env_id, algo.given, *(f"{name[2:]}={value}" for name, value in settings.items()), seed)
        jobs[name] = Job(algo, env_id, seed, (*own[algo, env_id], *as_words(settings)), flags.out / name)
    if not jobs:
        raise UserError("--algos, --env-ids, --seeds and each flag of --grid need at least one value.")
    return list(jobs.values())


def _flags_that_some_lack(algos: list[Algo], grid: Collection[str], passed_on: set[str]) -> dict[Algo, list[str]]:
    """Return the --grid flags that each script lacks. It is trained without them."""
    lacks = {algo: lacking(algo, [*grid, *passed_on]) for algo in algos}
    for algo, names in lacks.items():
        for name in names:
            if all(name in others for others in lacks.values()):
                raise no_such_flag(algo, name)
            if name in passed_on:
                raise no_such_flag(algo, name, f" To give it to the scripts that do, use --grid {name[2:]}=VALUE.")
    return lacks


def _describe(job: Job, ending: Ending) -> str:
    if ending.state == "failed":
        return f"FAILED. {ending.reason} See {job.log}"
    return "finished" if (mean := job.mean_return()) is None else f"finished, return {rounded(mean)}"
