"""What a run does between the passes of a loop that the script owns, and after the last one."""

import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import asdict, dataclass
from pathlib import Path
from signal import SIGINT
from statistics import fmean
from typing import Any

import torch
from torch import nn

from solorl.envs.source import EnvSource
from solorl.envs.tally import Tally
from solorl.envs.vector import Envs
from solorl.flags.args import EVALUATIONS, Args
from solorl.flags.ranges import end_warm_ups
from solorl.models.player import remember_training
from solorl.runs.clock import Clock
from solorl.runs.ending import Ending
from solorl.runs.examiner import Examiner
from solorl.runs.logged import Logged
from solorl.runs.recorder import Recorder
from solorl.runs.result import Result
from solorl.system.errors import CannotWrite, Interrupted, NonFiniteError, UserError, WorkerDied, note
from solorl.system.seeding import random_state
from solorl.system.signals import StopRequests, Watchdog

OVER = sys.maxsize
TRAINING_PER_SAVING = 25  # so that checkpoints take under 5% of the time, even while a replay grows
OFTEN = 60  # seconds; a shorter interval between checkpoints is asked for on purpose, and is kept
UNCHANGED = "Note: training changed none of the policy's weights. Is the learning rate 0, or the budget too short?"


@dataclass
class Loop:
    """It follows one clock at a time: the run's `steps`, or the updates of a phase."""

    args: Args
    dir: Path
    envs: Envs
    source: EnvSource
    tally: Tally
    ending: Ending
    parts: dict[str, Any]
    steps: Clock
    phases: dict[str, int]
    """The updates that each has made, or OVER."""
    ranks: Any
    stops: StopRequests
    logged: Logged
    recorder: Recorder
    examiner: Examiner

    def __post_init__(self) -> None:
        self._clock, self._phase, self._first_policy = self.steps, "", self._frozen_policy()
        self.result: Result | None = None
        self._reason = ""
        self._failure: Exception | None = None
        self._begun: set[str] = set()
        self._episodes: list[tuple[int, dict[str, float]]] = []
        self._seconds_between_saves = self.args.checkpoint_seconds
        self.steps.mark()
        self.watchdog = self.envs.waiting = Watchdog(self._rescue)

    def _rescue(self, signal: int) -> None:
        """The state is whole while the run waits for an environment."""
        status = 1
        try:
            self._save()
            status = Interrupted(signal).exit_status
            note("The environment has not answered since the signal." + " Press Ctrl-C again." * (signal == SIGINT))
            self._say_how_to_resume()
        except Exception as error:
            note(f"Error: {error}")
        finally:
            if signal != SIGINT:  # that may come from a notebook, which must live on
                os._exit(status)

    def _say_how_to_resume(self) -> None:
        unit = f"{self._phase} update" if self._phase else self.args.budget_unit
        self.recorder.say_how_to_resume(f"{unit} {self._clock.now:,}")

    def stop_if_asked(self) -> None:
        if self.ranks.count == 1:  # several stop together, and so only between passes
            self.stops.check()

    def before_step(self) -> None:
        self.stop_if_asked()
        self.recorder.progress.show(self._clock.now)

    def add_episode(self, step: int, charts: dict[str, float]) -> None:
        if self.ranks.count == 1:
            self.recorder.add_episode(step, charts)
        else:
            self._episodes.append((step, charts))

    def between_passes(self, chart_interval: int, eval_interval: int) -> bool:
        """Whether there is to be another."""
        clock, signal = self._clock, self.stops.received
        save_is_due = clock.has_run_for(self._seconds_between_saves)
        if self.ranks.count > 1:
            self.tally.catch_up()
            episodes, signal, save_is_due = self.ranks.agree(self._episodes, signal, save_is_due)
            for episode in episodes:
                self.recorder.add_episode(*episode)
        if clock.is_spent:
            return False
        if clock.has_passed(chart_interval):
            self._chart_logged()
        time_before = self.steps.time_spent
        if self.ending.is_possible:
            self.steps.time_spent = self.ranks.gather(self.ending.time_spent)[0]
            if ended := end_warm_ups(self.args, self.steps.now, self.steps.time_spent):
                self.recorder.change_flags(ended)
            self.recorder.progress.time_limit_left = math.inf if self._phase else self.ending.seconds_left
        if eval_interval and self._evaluation_is_due(eval_interval, time_before):
            self._evaluate()
        if self.ending.is_possible and not self._phase and (reason := self.ranks.gather(self.ending.reason())[0]):
            self._reason = reason
            return False
        if signal:
            raise Interrupted(signal)
        if save_is_due:
            self._save()
        clock.begin_pass()
        return True

    def _evaluation_is_due(self, interval: int, time_before: float) -> bool:
        """The default interval is a share of whichever budget is further spent."""
        clock = self.steps
        if not self.args.eval_interval and clock.now > clock.before and clock.time_spent > clock.now / clock.total:
            return int(EVALUATIONS * clock.time_spent) > int(EVALUATIONS * time_before)
        return clock.has_passed(interval) or bool(self.args.init_from and not clock.now)

    def _evaluate(self) -> None:
        """The state is whole meanwhile, so a failure saves the run first, in every process."""
        self.tally.catch_up()  # a fault in a step must stop the run before a model is kept
        policy, failure = self._frozen_policy(), None
        try:
            with self.watchdog:
                self.examiner.evaluate_along_the_way(policy, self.steps.now, self._is_new(policy), self.stop_if_asked)
        except Exception as error:
            failure = error
        if any(self.ranks.gather(failure is not None)):
            self._failure = failure or RuntimeError("The evaluation failed in process 0.")
            raise self._failure

    def _is_new(self, policy: nn.Module) -> bool:
        return not all(map(torch.equal, policy.parameters(), self._first_policy.parameters()))

    def count_updates(self, phase: str, total: int, chart_interval: int) -> Iterator[int]:
        self.leave_phase()
        if (self.steps.is_spent or self._reason) and self.steps.now > self.steps.first and phase not in self._begun:
            self.phases[phase] = 0  # it follows the steps, so an extended run has it again
            self._save()
        if phase in self._begun or not phase.isidentifier():
            raise UserError(f"run.updates needs a name of one word that no earlier call has used, not {phase!r}.")
        self._begun.add(phase)
        if not (clock := Clock(total, self.phases.get(phase, 0))).is_spent:
            self._follow(clock, phase)
            while self.between_passes(chart_interval, 0):
                clock.now += 1
                yield clock.now
                self.recorder.progress.show(clock.now)
            self.leave_phase()

    def leave_phase(self) -> None:
        """After a `break`, this comes only with the next loop: a generator cannot tell one from an exception."""
        if self._phase:
            self.phases[self._phase] = OVER
            self._follow(self.steps, "")
            self._save()

    def _follow(self, clock: Clock, phase: str) -> None:
        self._chart_logged()
        self._clock, self.logged.clock, self._phase = clock, clock, phase
        self.recorder.follow(clock.now, clock.total, phase)

    def _chart_logged(self) -> None:
        self.tally.catch_up()
        rows = self.ranks.gather(self.logged.take_means())
        means = {tag: fmean(row[tag] for row in rows if tag in row) for tags in rows for tag in tags}
        self.recorder.charts.add_with_speed(self._clock.now, means | self.logged.take_histograms())

    def _frozen_policy(self) -> nn.Module:
        return remember_training(deepcopy(self.parts["policy"]).cpu().eval(), self.envs.spaces, self.source)

    def _save(self) -> None:
        started = time.monotonic()
        with suppress(CannotWrite):  # saving reports it, after trying the other files
            self._chart_logged()
        self.ranks.require_equal(self.parts["policy"])
        step, phases = self.steps.now, self.phases | ({self._phase: self._clock.now} if self._phase else {})
        position = {"step": step, "phases": phases, "spaces": asdict(self.envs.spaces)}
        position |= {"ending": self.ending.state(), "longest_episode": max(self.ranks.gather(self.tally.longest))}
        position["episodes_per_point"] = self.tally.episodes_per_point
        position["random"] = self.ranks.gather(random_state())
        self.recorder.save(position, self.parts, lambda: self.examiner.describe(self._frozen_policy(), step))
        if (asked := self.args.checkpoint_seconds) >= OFTEN:
            self._seconds_between_saves = max(asked, TRAINING_PER_SAVING * (time.monotonic() - started))
        self._clock.mark()

    def close(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, NonFiniteError):
            self.logged.take_means()  # a loss that failed earlier is the cause, and raises in this error's place
        # The state is whole when an environment fails. But processes save together, and the others have moved on.
        has_looped = self.steps.before > self.steps.first
        env_failed = isinstance(error, WorkerDied) or (error is self.envs.failure and has_looped)
        disk_failed = isinstance(error, CannotWrite) and not error.outcome  # in anything but a save
        saves_alone = (env_failed or disk_failed) and self.ranks.count == 1
        if error is None:
            self.leave_phase()
            self.phases = {name: done for name, done in self.phases.items() if done == OVER}
        elif not (isinstance(error, Interrupted) or error is self._failure or saves_alone):
            return
        if not self.ranks.gather(self.recorder.has_result())[0]:
            self._save()
        self.result = Result(self.dir, policy := self._frozen_policy(), None)
        if error:
            self._say_how_to_resume()
            return
        if trained := self.steps.now > self.steps.first:
            self.recorder.progress.show(self.steps.now, force=True)
        self.recorder.progress.close()
        if self._reason:
            self.recorder.say_why_it_ended(self.steps.now, self._reason)
        if trained and not self._is_new(policy):
            self.ranks.on_rank_0(lambda: note(UNCHANGED))
        with self.watchdog:
            self.result = self.examiner.conclude(policy, self.steps.now, self.stops.check) or self.result
