"""What a run does between the iterations of the script's training loop, and after the last one."""

import heapq
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from copy import deepcopy
from dataclasses import InitVar, asdict, dataclass
from functools import partial
from pathlib import Path
from signal import SIGINT
from typing import Any

import torch
from torch import nn

from solorl.args import EVALUATIONS, Args
from solorl.budget import OVER, Clock, end_warm_ups
from solorl.checkpoint import save_checkpoint
from solorl.device import ProcessGroup
from solorl.envs.make import EnvConfig
from solorl.envs.stats import Episode, mean_metrics
from solorl.envs.vector import Envs
from solorl.errors import CannotWrite, Interrupted, NonFiniteError, UserError, WorkerDied, note
from solorl.evaluation import with_origin
from solorl.evaluator import EARLIER, EarlyStopping, Evaluator
from solorl.folder import RunFolder
from solorl.integrations import integration
from solorl.logger import Logger, PendingMetrics
from solorl.model import Experience, describe_model, origin_of
from solorl.provenance import Code
from solorl.result import Result
from solorl.seeding import random_state
from solorl.system import Signals

TRAIN_TO_SAVE_RATIO = 25  # so that checkpoints take under 4% of the time, even while a replay grows
ADAPTIVE_FROM_SECONDS = 60  # a shorter --checkpoint-seconds is deliberate, so it is never lengthened
UNCHANGED = "Note: training changed none of the policy's weights. Is the learning rate 0, or the budget too short?"


@dataclass(eq=False)
class Loop:
    """Logs, evaluates, checkpoints and stops. It follows one clock at a time: the run's `steps`, or a phase's updates.

    Under torchrun every process has a Loop, and all make the same calls in the same order. Only rank 0 has a real
    folder, logger and evaluator.
    """

    args: Args
    path: Path
    code: Code
    config: dict[str, Any]
    steps: Clock
    kept: dict[str, Any]
    pending: PendingMetrics
    experience: Experience
    """The environments, or an offline dataset."""
    envs: Envs | None
    """The same object as `experience`, or None if that is a dataset."""
    eval_config: EnvConfig
    signals: Signals
    ranks: ProcessGroup
    saved: InitVar[dict[str, Any]]
    """The checkpoint, or empty for a new run."""
    cleanup: InitVar[ExitStack]

    def __post_init__(self, saved: dict[str, Any], cleanup: ExitStack) -> None:
        """Start writing to the run's folder."""
        args, steps, path, config = self.args, self.steps, self.path, self.config
        self.result: Result | None = None
        self._clock, self._phase = steps, ""
        self._phases: dict[str, int] = saved.get("phases", {})  # the number of updates that each phase has made
        self._phases_begun: set[str] = set()
        # If the script has taken steps already, the policy may no longer be the initial one.
        self._first_policy = self._cpu_copy_of_policy() if steps.now == steps.at_start else None
        self._awaits_earlier = not self.ranks.rank and steps.progress < EARLIER
        self._stopping, self._why_it_ended = EarlyStopping(args, saved.get("ending", {})), ""
        self._failure: Exception | None = None  # the exception that an evaluation raised, if any
        self._seconds_between_saves = args.checkpoint_seconds

        tracker, on_rank_0 = None, self.ranks.on_rank_0
        if args.track and not self.ranks.rank:
            tracker = cleanup.enter_context(integration("tracking").tracking(path, config))
        has_ended_early = bool(saved and self._stopping.reason())
        self._folder: RunFolder = on_rank_0(RunFolder, path, self.code, config, steps.at_start, has_ended_early)
        returns = self.envs.stats.recent_returns if self.envs else ()
        self._logger: Logger = on_rank_0(Logger, path, steps, args.budget_unit, returns, tracker)
        cleanup.callback(self._logger.close)
        setting = (args, self.eval_config, self.experience, self._folder, self._logger, self._stopping)
        self._evaluator: Evaluator = on_rank_0(Evaluator, *setting)
        cleanup.push(self._close)
        steps.mark_saved()

    def between_passes(self, log_interval: int, eval_interval: int) -> bool:
        """Log, evaluate and checkpoint as due, and return whether to run another iteration. Raises on a signal."""
        clock, stopping = self._clock, self._stopping
        episodes = self._take_episodes()
        save_is_due = clock.has_run_for(self._seconds_between_saves)
        # Under torchrun, all ranks must stop or save in the same iteration.
        episodes, signal, save_is_due = self.ranks.agree(episodes, self.signals.received, save_is_due)
        if episodes:
            self._logger.add_episodes(episodes)
        if clock.is_spent:
            return False
        if self._awaits_earlier and self.steps.progress >= EARLIER:
            self._awaits_earlier, self._evaluator.earlier_policy = False, self._cpu_copy_of_policy()
        if clock.has_passed(log_interval):
            self._log()
        time_before = self.steps.time_fraction
        if stopping.is_possible:
            self._update_time_budget()
        if eval_interval and self._evaluation_is_due(eval_interval, time_before):
            self._evaluate()
        if stopping.is_possible and not self._phase and (reason := self.ranks.gather(stopping.reason())[0]):
            self._why_it_ended = reason
            return False
        if signal:
            raise Interrupted(signal)
        if save_is_due:
            self._save()
        clock.begin_pass()
        return True

    def _take_episodes(self) -> list[Episode]:
        return self.envs.stats.take_episodes() if self.envs else []

    def _log(self) -> None:
        """Write the finished episodes, and then one point with the mean of each pending metric."""
        if self.envs:
            self.envs.stats.flush()
        episodes = self.ranks.gather(self._take_episodes())
        means = mean_metrics(self.ranks.gather(self.pending.take_means()))
        self._logger.add_episodes(heapq.merge(*episodes))
        if means and (optimizer := next((x for x in self.kept.values() if hasattr(x, "param_groups")), None)):
            rate = float(optimizer.param_groups[0]["lr"])  # 0 if each population member has its own rate
            means = ({"charts/learning_rate": rate} if rate else {}) | means
        self._logger.add_point(self._clock.now, means | self.pending.take_histograms())

    def _update_time_budget(self) -> None:
        steps = self.steps
        steps.time_fraction = self.ranks.gather(self._stopping.time_fraction)[0]
        steps.seconds_left = self._stopping.seconds_left
        # This lowers a flag such as args.learning_starts in place, so a script must read it in each iteration.
        if (ended := end_warm_ups(self.args, steps.now, steps.time_fraction)) and not self.ranks.rank:
            self._folder.change_config(args=self._folder.config["args"] | ended)

    def _evaluation_is_due(self, interval: int, time_before: float) -> bool:
        """Without --eval-interval, evaluations follow the step budget or --max-seconds, whichever is further along."""
        clock = self.steps
        if (
            not self.args.eval_interval
            and clock.now > clock.at_pass_start
            and clock.time_fraction > clock.now / clock.total
        ):
            return int(EVALUATIONS * clock.time_fraction) > int(EVALUATIONS * time_before)
        return clock.has_passed(interval) or bool(self.args.init_from and not clock.now)

    def _evaluate(self) -> None:
        """Run a periodic evaluation. The training state is consistent, so on a failure every process saves first.

        If the evaluation has to wait for the environment to be free, any failure is raised later, from a step.
        """
        if self.envs:
            self.envs.stats.flush()  # an error in a deferred step must stop the run before a model is kept
        policy, failure = self._cpu_copy_of_policy(), None
        setting = (policy, self.steps.now, self._has_changed(policy), self.signals.check)
        job = partial(self._evaluator.evaluate_along_the_way, *setting)
        try:
            with self.signals.saves_if_hung:
                self.envs.when_free(job) if self.envs else job()
        except Exception as error:
            failure = error
        if any(self.ranks.gather(failure is not None)):
            self._failure = failure or RuntimeError("The evaluation failed in process 0.")
            raise self._failure

    def _cpu_copy_of_policy(self) -> nn.Module:
        origin = origin_of(self.config, self.eval_config, self.experience)
        return with_origin(deepcopy(self.kept["policy"]).cpu().eval(), origin, is_own=True)

    def _has_changed(self, policy: nn.Module) -> bool:
        first = self._first_policy
        return first is None or not all(map(torch.equal, policy.parameters(), first.parameters()))

    def _save(self) -> None:
        started, step = time.monotonic(), self.steps.now
        with suppress(CannotWrite):  # `save_checkpoint` reports it, after trying the other files
            self._log()
        self.ranks.require_equal(self.kept["policy"])
        header = {
            "step": step,
            "phases": self._phases | ({self._phase: self._clock.now} if self._phase else {}),
            "spaces": asdict(self.experience.spaces),
            "ending": self._stopping.state(),  # the state of early stopping
            "longest_episode": max(self.ranks.gather(self.experience.longest_episode)),
            "episodes_per_point": self.envs.stats.episodes_per_point if self.envs else 1,
            "random": self.ranks.gather(random_state()),
        }
        self.ranks.on_rank_0(save_checkpoint, self._folder, header, self.kept, self._model, self._logger.flush_to_disk)
        if (asked := self.args.checkpoint_seconds) >= ADAPTIVE_FROM_SECONDS:
            self._seconds_between_saves = max(asked, TRAIN_TO_SAVE_RATIO * (time.monotonic() - started))
        self._clock.mark_saved()

    def _model(self) -> dict[str, Any]:
        policy, config = self._cpu_copy_of_policy(), self._folder.config
        return describe_model(policy, self.steps.now, config, self.eval_config, self.experience)

    def change_config(self, **entries: Any) -> None:
        self._folder.change_config(**entries)

    def count_updates(self, phase: str, total: int, log_interval: int) -> Iterator[int]:
        self.leave_phase()
        has_just_finished = (self.steps.is_spent or self._why_it_ended) and self.steps.now > self.steps.at_start
        if has_just_finished and phase not in self._phases_begun:
            self._phases[phase] = 0  # the phase comes after the main loop, so an extended run repeats it
            self._save()
        if phase in self._phases_begun or not phase.isidentifier():
            raise UserError(f"run.updates needs a name of one word that no earlier call has used, not {phase!r}.")
        self._phases_begun.add(phase)
        if not (clock := Clock(total, self._phases.get(phase, 0))).is_spent:
            self._switch_clock(clock, phase)
            while self.between_passes(log_interval, 0):
                clock.now += 1
                yield clock.now
            self.leave_phase()

    def leave_phase(self) -> None:
        """End the current phase. After a `break` this waits for the next loop, as a generator cannot detect one."""
        if self._phase:
            self._phases[self._phase] = OVER
            self._switch_clock(self.steps, "")
            self._save()

    def _switch_clock(self, clock: Clock, phase: str) -> None:
        self._log()
        self._clock, self._phase = clock, phase
        self.pending.clock = clock
        self._logger.follow(clock, phase)

    def save_while_hung(self, signal: int) -> None:
        """Save and stop.

        The watchdog calls this if an environment hangs after a signal, when the state is consistent.
        """
        status = 1
        try:
            self._save()
            status = Interrupted(signal).exit_status
            note("The environment has not answered since the signal." + " Press Ctrl-C again." * (signal == SIGINT))
            self._say_how_to_resume()
        except Exception as error:
            note(f"Error: {error}")
        finally:
            if signal != SIGINT:  # SIGINT may come from a notebook, whose kernel must survive
                os._exit(status)

    def _say_how_to_resume(self) -> None:
        self._logger.progress.close()
        where = f"{f'{self._phase} update' if self._phase else self.args.budget_unit} {self._clock.now:,}"
        self.ranks.on_rank_0(note, f"Stopped at {where} and saved. To resume:\n  {self._folder.resume_command()}")

    def _close(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """When the script leaves its `with` block: save if the state is consistent, and evaluate unless it failed."""
        if isinstance(error, NonFiniteError):
            self.pending.take_means()  # raises if an earlier loss was not finite, which is the real cause
        if error is None:
            self.leave_phase()
            self._phases = {name: done for name, done in self._phases.items() if done == OVER}
        elif not self._can_save_after(error):
            with suppress(CannotWrite):  # the last episodes may show what went wrong
                self._logger.add_episodes(self._take_episodes())
            return
        if not self.ranks.gather(self._folder.has_result())[0]:  # reopening a finished run changes nothing
            self._save()
        self.result = Result(self.path, self._cpu_copy_of_policy(), None)
        if error:
            self._say_how_to_resume()
        else:
            self._conclude(self.result.policy)

    def _can_save_after(self, error: BaseException) -> bool:
        if isinstance(error, Interrupted) or error is self._failure:
            return True
        has_looped = self.steps.at_pass_start > self.steps.at_start
        env_failed = isinstance(error, WorkerDied) or bool(self.envs and error is self.envs.failure and has_looped)
        disk_failed = isinstance(error, CannotWrite) and not error.outcome  # a failed save has one; do not retry
        return (env_failed or disk_failed) and self.ranks.count == 1  # under torchrun, all ranks must save together

    def _conclude(self, policy: nn.Module) -> None:
        step = self.steps.now
        if self.ranks.rank:
            return
        if has_trained := step > self.steps.at_start:
            self._logger.progress.show()
        self._logger.progress.close()
        if self._why_it_ended:
            self._folder.change_config(ended_early=self._why_it_ended)
            note(f"Ended at {self.args.budget_unit} {step:,}: {self._why_it_ended}.")
        if has_trained and not self._has_changed(policy):
            note(UNCHANGED)
        with self.signals.saves_if_hung:
            if self.envs:
                self.envs.close()  # some simulators allow one open copy
            try:
                self.result = self._evaluator.conclude(policy, step, self.signals.check)
            except (Interrupted, Exception):
                self._say_how_to_resume()
                raise
            self._evaluator.hand_over(self.result, step)
