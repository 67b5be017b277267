"""solorl tune: tune a script's flags with Optuna, and confirm the best trial on fresh seeds."""

import re
import uuid
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, median
from typing import Any

from solorl.args import Count, Whole
from solorl.errors import UserError, command_line, import_extra, near_match, note
from solorl.events import EVALUATION, RETURN, read_events
from solorl.formats import load
from solorl.system import write_bytes
from solorl.tools.jobs import (
    Algo,
    Job,
    as_words,
    flag_names,
    flags_of,
    folder_name,
    lacking,
    listed_seeds,
    no_such_flag,
    spelt_out,
)
from solorl.tools.metric import MetricFlags, ScoreRanges, given_ranges, latest_value, not_logged, stops_early
from solorl.tools.runner import Runner, RunnerFlags
from solorl.tools.study import as_settings, check_definition, open_study, parse_space

TAKES_SCRIPT_FLAGS = True
EVALUATIONS = 5  # per run, unless --eval-interval is given
HOPELESS = 3  # give up after this many failed trials if none has succeeded
TICKS_BETWEEN_READINGS = 10
TRIALS_BEFORE_PRUNING, EVALUATIONS_BEFORE_PRUNING = 3, 2
DEFINING_FLAGS = ("algo", "env_ids", "search", "seeds", "score_ranges", "metric", "minimize")


@dataclass(kw_only=True)
class Flags(RunnerFlags, MetricFlags):
    """Tune a script's flags with Optuna's TPE sampler. A trial's score is the mean of its runs' final evaluations.

    Flags after -- are passed to the script. They must include --eval-interval or each run's budget,
    as in: -- --total-timesteps 1e5. Without --eval-interval, each run is evaluated 5 times.

    Run the same command again to resume.
    """

    algo: str
    """one of solorl's scripts by name, such as ppo, or your own by path"""
    env_ids: tuple[str, ...]
    """the environments that each trial trains on"""
    search: tuple[str, ...]
    """the flags to tune, each as NAME=LOW:HIGH, NAME=LOW:HIGH:log or NAME=A,B,C;
    for example, learning-rate=1e-4:1e-2:log num-steps=16:256 activation=relu,tanh;
    write choices that contain commas as a JSON list"""
    out: Path
    """the folder for the runs, and for the study (study.db) unless --storage is given"""
    seeds: tuple[int | str, ...] = (1, 2)
    """the seeds that each trial trains with, and ranges of seeds such as 1-3"""
    trials: Count = 30
    """total number of trials in the study; raise it to continue a finished search"""
    confirm_seeds: Whole = 3
    """number of fresh seeds on which to compare the best trial with the script's defaults; 0 skips this"""
    prune: bool = True
    """stop a trial whose latest score is worse than the median of the completed trials at the same point;
    this starts once 3 trials have completed, from a trial's second evaluation"""
    score_ranges: ScoreRanges = ()
    """ENV_ID LOW HIGH for every environment: the scores that are normalised to 0 and 1;
    with several environments and no ranges, the script's defaults are trained first to set the scale"""
    storage: str | None = None
    """an Optuna storage URL, to share the study between machines; each needs its own --out"""
    study_name: str = "solorl"
    """the study's name in the storage"""


class RunFailed(UserError):
    pass


def main(flags: Flags, passed_on: list[str]) -> int:
    import_extra("optuna", "tune", "solorl tune")
    search = Search(flags := replace(flags, seeds=tuple(listed_seeds(flags.seeds))), passed_on)
    with Runner(flags, flags.out, most_jobs=flags.trials * len(flags.seeds)) as runner:
        search.open(runner)
        search.run_trials()
        search.conclude()
    return 0


class Search:
    """Makes every Optuna call from the main thread. Each trial is a generator that yields while it waits."""

    def __init__(self, flags: Flags, passed_on: list[str]) -> None:
        env_id = flags.env_ids[0] if len(flags.env_ids) == 1 else ""
        self._algo = Algo.named(flags.algo)
        passed_on = spelt_out(passed_on, flags.search, self._algo, env_id)
        self._seeds = listed_seeds(flags.seeds)
        if not (flags.env_ids and flags.seeds):
            raise UserError("--env-ids and --seeds need at least one value.")
        self._flags, self._passed_on = flags, passed_on
        self._metric, self._sign = flags.metric or EVALUATION, -1 if flags.minimize else 1
        self._ranges = given_ranges(flags.score_ranges, flags.env_ids)
        budget, interval = (_number_after(name, passed_on) for name in ("total-timesteps", "eval-interval"))
        budget = budget or _number_after("total-updates", passed_on)
        if not (budget or interval):
            raise UserError("Give each run's budget after --, as in: -- --total-timesteps 1e5 (or --total-updates)")
        if _number_after("eval-episodes", passed_on) == 0:
            raise UserError("Trials are scored by evaluation, so --eval-episodes cannot be 0.")
        _check_logged(self._metric, passed_on)
        self._interval = interval or max(1, (budget or 0) // EVALUATIONS)
        self._space = parse_space(flags.search, passed_on, flags_of(self._algo))
        for name in lacking(self._algo, [*self._space, *flag_names(passed_on)]):
            raise no_such_flag(self._algo, name)

    def open(self, runner: Runner) -> None:
        import optuna

        flags, self._runner = self._flags, runner
        if not (mark := flags.out / "worker.txt").exists():
            write_bytes(mark, uuid.uuid4().hex.encode())
        self._worker = mark.read_text()
        self._study = study = open_study(flags.storage, flags.out, flags.study_name, flags.minimize)
        # Vary the seed, so that neither machines that share a study nor a resumed search repeat the same samples.
        machine = int(self._worker[:8], 16) if flags.storage else 0
        study.sampler = optuna.samplers.TPESampler(seed=(len(study.trials) + machine) % 2**32, constant_liar=True)
        definition = {name: getattr(flags, name) for name in DEFINING_FLAGS} | {"flags": self._passed_on}
        check_definition(study, self._algo, definition)
        for trial in study.trials:  # a resumed study keeps its original distributions
            self._space |= trial.distributions
        for trial in study.get_trials(states=[optuna.trial.TrialState.RUNNING]):
            if trial.user_attrs.get("worker") == self._worker:  # interrupted, so queue it again to resume its runs
                study.enqueue_trial(trial.params, {"folder": trial.user_attrs["folder"]})
                study.tell(trial.number, state=optuna.trial.TrialState.FAIL)
        if len(flags.env_ids) > 1 and not self._ranges:
            self._ranges = (study.trials and study.user_attrs.get("ranges")) or self._ranges_from_the_defaults()
            study.set_user_attr("ranges", self._ranges)

    def _job(self, group: str, env_id: str, seed: int, settings: dict[str, str]) -> Job:
        words = ("--eval-interval", str(self._interval), *self._passed_on, *as_words(settings))
        return Job(self._algo, env_id, seed, words, self._flags.out / group / folder_name(env_id, seed))

    def _evaluations(self, job: Job) -> list[tuple[int, float]]:
        """Return (index, metric value) for each evaluation. The index is its step divided by the interval."""
        points = read_events(job.folder, [EVALUATION, self._metric]).points
        steps, logged = points[EVALUATION][:, 0].tolist(), points[self._metric]
        scored = (step for step in steps if len(logged) and step >= logged[0, 0])
        return [(int(step) // self._interval, latest_value(self._metric, logged, step)) for step in scored]

    def _score(self, job: Job) -> float:
        if not (evaluations := self._evaluations(job)):
            raise RunFailed(f"FAILED. {not_logged(self._metric, job.folder)}")
        if why := stops_early(self._metric, read_events(job.folder, [EVALUATION, RETURN, self._metric]).points):
            raise RunFailed(f"FAILED. {job.folder} has no score. {why}")
        if load(job.folder / "config.json", "config").get("met_cost_limit") is False:
            raise RunFailed(f"FAILED. {job.folder} never met its --cost-limit.")
        return evaluations[-1][1]

    def _is_behind(self, point: int, value: float) -> bool:
        """Optuna's MedianPruner uses a trial's best value so far, so it would never prune one that has collapsed."""
        others = [own[point] for trial in self._complete() if point in (own := trial.intermediate_values)]
        can_tell = len(others) >= TRIALS_BEFORE_PRUNING and point >= EVALUATIONS_BEFORE_PRUNING
        return self._flags.prune and can_tell and self._sign * value < self._sign * median(others)

    def _train_all(self, jobs: list[Job]) -> list[float]:
        tasks = [self._runner.submit(job) for job in jobs]
        while not all(task.ending.done() for task in tasks):
            self._runner.tick()
        for task in (task for task in tasks if task.ending.result().state == "failed"):
            raise UserError(f"{task.job.folder} failed. {task.ending.result().reason} See {task.job.log}")
        return list(map(self._score, jobs))

    def _ranges_from_the_defaults(self) -> dict[str, tuple[float, float]]:
        note("Training the script's defaults first, to put the environments on one scale.")
        jobs = [self._job("scale", env_id, self._seeds[0], {}) for env_id in self._flags.env_ids]
        ranges = {}
        for job, last in zip(jobs, self._train_all(jobs), strict=True):
            ranges[job.env_id] = (last, last + (max(abs(value) for _, value in self._evaluations(job)) or 1))
        return ranges

    def _scaled(self, env_id: str, value: float) -> float:
        low, high = self._ranges.get(env_id, (0, 1))
        return (value - low) / (high - low)

    def run_trials(self) -> None:
        under_way: list[Iterator[None]] = []
        failures: list[str] = []
        while True:
            while len(under_way) < self._runner.slots and self._trials_begun() < self._flags.trials:
                trial = self._study.ask(self._space)
                trial.set_user_attr(
                    "folder", trial.user_attrs.get("folder", f"trial-{trial.number}-{uuid.uuid4().hex[:4]}")
                )
                trial.set_user_attr("worker", self._worker)
                under_way.append(self._trial(trial, failures))
            if not under_way:
                return
            self._runner.tick()
            under_way = [trial for trial in under_way if next(trial, "ended") is None]
            if len(failures) >= min(HOPELESS, self._flags.trials) and not self._complete():
                raise UserError(f"No trial has worked yet. {failures[-1]}")

    def _complete(self) -> list[Any]:
        return [trial for trial in self._study.get_trials(deepcopy=False) if trial.state.name == "COMPLETE"]

    def _trials_begun(self) -> int:
        """Interrupted trials do not count."""
        trials = self._study.get_trials(deepcopy=False)
        failed = sum("has_failed" in trial.user_attrs for trial in trials)
        return failed + sum(trial.state.name in ("COMPLETE", "PRUNED", "RUNNING") for trial in trials)

    def _trial(self, trial: Any, failures: list[str]) -> Iterator[None]:
        from optuna.trial import TrialState

        try:
            score = yield from self._runs_of(trial)
            self._study.tell(trial, score, TrialState.PRUNED if score is None else TrialState.COMPLETE)
            outcome = "pruned" if score is None else f"score {score:.4g}"
        except RunFailed as error:
            trial.set_user_attr("has_failed", True)
            self._study.tell(trial, state=TrialState.FAIL)
            failures.append(outcome := str(error))
        note(f"Trial {trial.number}, {command_line(*as_words(as_settings(trial.params)))}: {outcome}")

    def _runs_of(self, trial: Any) -> Generator[None, None, float | None]:
        """Train a trial's runs in sequence, reporting the mean of the finished scores and the latest evaluation."""
        scores: list[float] = []
        for seed, env_id in ((seed, env_id) for seed in self._seeds for env_id in self._flags.env_ids):
            task = self._runner.submit(self._job(trial.user_attrs["folder"], env_id, seed, as_settings(trial.params)))
            is_last, reported, ended = (
                len(scores) + 1 == len(self._seeds) * len(self._flags.env_ids),
                set(),
                False,
            )
            while not ended:
                for _ in range(TICKS_BETWEEN_READINGS):
                    if not (ended := task.ending.done()):
                        yield
                if ended and (ending := task.ending.result()).state == "failed":
                    raise RunFailed(f"FAILED. {ending.reason} See {task.job.log}")
                for number, value in self._evaluations(task.job):
                    if number not in reported:
                        reported.add(number)
                        so_far, point = fmean([*scores, self._scaled(env_id, value)]), 1_000_000 * len(scores) + number
                        trial.report(so_far, point)
                        if self._is_behind(point, so_far) and not (ended and is_last):
                            task.stop.set()
                            return None
            scores.append(self._scaled(env_id, self._score(task.job)))
        return fmean(scores)

    def conclude(self) -> None:
        if not (complete := self._complete()):
            raise UserError("No trial has finished. Raise --trials, or wait for the other machines.")
        flags, best = self._flags, max(complete, key=lambda trial: self._sign * trial.value)
        settings = as_settings(best.params)
        print(f"Trial {best.number} is the best of {len(complete)} that completed, with a score of {best.value:.4g}.")
        if seeds := [max(self._seeds) + 1 + i for i in range(flags.confirm_seeds)]:
            groups = {"winner": (f"confirm-trial-{best.number}", settings), "defaults": ("confirm-defaults", {})}
            cases = [(env_id, name) for env_id in flags.env_ids for name in groups]
            jobs = [self._job(groups[n][0], env_id, seed, groups[n][1]) for env_id, n in cases for seed in seeds]
            returns, means = iter(self._train_all(jobs)), {}
            figure, digits = (flags.metric, ".4g") if flags.metric else ("return", ".2f")
            print(f"The best of many scores is optimistic. Mean {figure} on fresh seeds (each seed's in brackets):")
            for env_id, name in cases:
                own = [next(returns) for _ in seeds]
                means[env_id, name] = self._sign * fmean(own)
                print(f"  {env_id}, {name}: {fmean(own):{digits}} ({' / '.join(f'{value:{digits}}' for value in own)})")
            if lost := [env_id for env_id in flags.env_ids if means[env_id, "winner"] <= means[env_id, "defaults"]]:
                print(f"The winner did no better than the defaults on {', '.join(lost)}.")
        print("Train it with:")
        for env_id in flags.env_ids:
            words = (*self._algo.program, "--env-id", env_id, *self._passed_on, *as_words(settings))
            print(f"  {command_line('python', *words)}")


def _check_logged(metric: str, words: list[str]) -> None:
    """Check now that the metric will be logged, instead of failing after trials have trained."""
    if asked := re.fullmatch(r"(?:eval/)?info/(.+)", metric):
        keys = [word.removeprefix("--log-info=") for word in words]
        if "--log-info" in flag_names(words) and asked[1] not in keys:
            raise UserError(f"--metric {metric} needs {asked[1]} in --log-info.{near_match(asked[1], keys)}")


def _number_after(name: str, words: list[str]) -> int | None:
    values = re.findall(rf"--{name.replace('-', '[-_]')}[= ](\S+)", " ".join(words))
    try:
        return int(float(values[-1])) if values else None
    except (ValueError, OverflowError) as error:
        raise UserError(f"--{name} must be a whole number, not {values[-1]}.") from error
