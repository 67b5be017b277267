"""A run's evaluations: those along the way, which may end it early, and the final one."""

import json
import math
import time
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import nn

from solorl.args import NO_ENV, Args, cost_limit_of, evaluation_interval
from solorl.baselines import baselines_of, play_within
from solorl.envs.make import EnvConfig, evaluation_config
from solorl.errors import command_line, note, rounded
from solorl.evaluation import Arena, Evaluation, Outcome
from solorl.events import read_events
from solorl.folder import BEST, RunFolder
from solorl.formats import load
from solorl.integrations import integration
from solorl.logger import Logger
from solorl.migrations import load_state
from solorl.model import Experience, describe_model
from solorl.result import Result
from solorl.seeding import Stream
from solorl.system import write_bytes
from solorl.verdict import EPSILON, TAGS, Evidence, excess_cost, warnings_of

EachStep = Callable[[], None]
BASELINES_SHARE, SECONDS_TO_START = 1 / 20, 5.0  # of a run's time, which is never taken for less than that
EARLIER = 2 / 3
OTHER_RETURNS = (
    "this run had finished, so nothing was trained, and {} keeps its mean of {}. The returns differ now. If you have "
    "changed the environment, train on it in another run folder."
)
ZERO_SUM = (
    "Warning: the agents' returns cancel, so their mean is 0 for any policy. --patience and --stop-at-return are "
    "ignored, and neither best.pt nor solorl tune can rank models. Go by each agent's return."
)


class EarlyStopping:
    """Ends a run before its budget is spent: at a return, for lack of progress, or by the time.

    `state` carries over resumes, so a run that has ended stays so until its flags allow more.
    """

    def __init__(self, args: Args, state: dict[str, Any]) -> None:
        self._target, self._patience, self._limit = args.stop_at_return, args.patience, args.max_seconds
        self.is_possible = (self._target, self._patience, self._limit) != (None, None, None)
        self._state: dict[str, Any] = {"latest": -math.inf, "best": -math.inf, "misses": 0, "seconds": 0.0} | state
        self._started_at = time.monotonic()

    def skip(self, seconds: float) -> None:
        """Leave time that was not training out of --max-seconds."""
        self._started_at += seconds

    def state(self) -> dict[str, Any]:
        return self._state | {"seconds": self._state["seconds"] + time.monotonic() - self._started_at}

    @property
    def time_fraction(self) -> float:
        """The share of --max-seconds."""
        return self.state()["seconds"] / self._limit if self._limit else 0.0

    @property
    def seconds_left(self) -> float:
        return math.inf if self._limit is None else self._limit - self.state()["seconds"]

    @property
    def is_out_of_patience(self) -> bool:
        return bool(self._patience) and self._state["misses"] >= self._patience

    def add(self, result: Evaluation, has_updated: bool) -> None:
        """Warm-up costs no patience."""
        state, latest = self._state, -math.inf if result.excess_cost else result.mean
        state |= {"latest": latest, "misses": state["misses"] + has_updated}
        if state["best"] == -math.inf or result.lead_over(state | {"score": state["best"]}) > 0:
            state |= result.standing | {"misses": 0}
            state["best"] = state.pop("score")

    def reason(self) -> str:
        """Empty while the run should go on."""
        state = self.state()
        if self._target is not None and state["latest"] >= self._target:
            return f"an evaluation of {rounded(state['latest'])} has reached --stop-at-return {self._target:g}"
        if self.is_out_of_patience:
            return f"--patience {self._patience} has run out, with no evaluation above {rounded(state['best'])}"
        if self._limit is not None and state["seconds"] >= self._limit:
            return f"training has used up --max-seconds {self._limit:g}"
        return ""


def prepare_evaluation(args: Args, trained_in: EnvConfig) -> EnvConfig:
    """The environment to evaluate in. Call it before any is built, as filming has to be set up first."""
    if args.capture_video:
        integration("video").prepare_to_film()
    eval_config = evaluation_config(trained_in, args)
    if args.capture_video:
        integration("video").require_frames(eval_config)
    eval_config.require_playable()
    return eval_config


@dataclass
class Evaluator:
    """It is given frozen copies of the policy. `each_step` is called in every step of an episode, and may raise."""

    args: Args
    env_config: EnvConfig
    experience: Experience
    folder: RunFolder
    logger: Logger
    stopping: EarlyStopping
    earlier_policy: nn.Module | None = None
    """As it was after EARLIER of the budget, unless the run resumed later."""
    _validated_step: int = -1
    _is_zero_sum: bool = False

    def evaluate_along_the_way(self, policy: nn.Module, step: int, has_updated: bool, each_step: EachStep) -> None:
        result = self._validate(policy, step, video := self._video(step), each_step)
        self._log(step, result, video)
        if result.cancels_out and not self._is_zero_sum:
            self._is_zero_sum = True
            note(ZERO_SUM)
        if not self._is_zero_sum:
            self.stopping.add(result, has_updated)

    def conclude(self, last: nn.Module, step: int, each_step: EachStep) -> Result:
        """Settle on the run's model, and give it the final evaluation."""
        policy, evaluation = self._chosen(last, step, each_step), None
        if self.args.eval_episodes:
            print(evaluation := self._evaluate_finally(policy, step, policy is last, each_step))
        return Result(self.folder.path, policy, evaluation, self._arena(Stream.EVALUATION))

    def hand_over(self, result: Result, step: int) -> None:
        """Say how to use the model, and upload it if that is asked for."""
        args, run_dir = self.args, self.folder.path
        if args.save_model:
            print(f"Model: {run_dir / 'model.pt'}\nEvaluate it with:\n  {self._command()}")
        if args.upload_model:
            video, run_id = run_dir / "videos" / f"step-{step}.mp4", self.folder.config["run_id"]
            address = integration("hub").publish(run_dir, args, run_id, result.policy, result.evaluation, video)
            print(f"Published, {'in public' if args.hf_public else 'privately'}: {address}")

    def _video(self, step: int) -> Path | None:
        return self.folder.path / "videos" / f"step-{step}.mp4" if self.args.capture_video else None

    def _arena(self, stream: Stream) -> Arena:
        return Arena(self.env_config, self.args.seed, stream, self.args.log_info, self.experience.longest_episode)

    def _play(self, policy: nn.Module, stream: Stream, video: Path | None, each_step: EachStep) -> Evaluation:
        started, trained_for = time.monotonic(), self.stopping.state()["seconds"]
        with replace(self._arena(stream), each_step=each_step).opened(policy, bool(video)) as arena:
            outcomes = [arena.play(policy, k, video=None if k else video) for k in range(self.args.eval_episodes)]
            result = arena.summary(self.folder.config["algorithm"], outcomes)
            if limit := cost_limit_of(self.args):
                result = replace(result, excess_cost=excess_cost(outcomes, limit))
            if stream is Stream.EVALUATION:
                seconds = max(trained_for + time.monotonic() - started, SECONDS_TO_START)
                result = self._judged(result, outcomes, policy, arena, BASELINES_SHARE * seconds)
        self.logger.skip(seconds := time.monotonic() - started)
        self.stopping.skip(seconds)
        return result

    def _judged(
        self, result: Evaluation, final: list[Outcome], policy: nn.Module, arena: Arena, seconds: float
    ) -> Evaluation:
        if result.cancels_out:
            return replace(result, baselines={}, warnings=[])
        spaces, metrics = self.experience.spaces, read_events(self.folder.path, TAGS).points
        contenders, so_far = baselines_of(spaces, arena), Evidence(self.args, spaces, final, metrics, {})
        if so_far.late_rise and self.earlier_policy:
            contenders["earlier"] = partial(arena.play, self.earlier_policy)
        if so_far.trained_better or result.excess_cost:
            epsilon = metrics[EPSILON][-1, 2] if len(metrics[EPSILON]) and spaces.action_choices else 0.0
            contenders["sampled"] = partial(arena.play, policy, stochastic=True, epsilon=epsilon)
        others = play_within(seconds, arena, contenders, len(final))
        evidence = Evidence(self.args, spaces, final, metrics, others, self.folder.config.get("met_cost_limit", False))
        return replace(result, baselines=evidence.baselines, warnings=warnings_of(evidence))

    def _validate(self, policy: nn.Module, step: int, video: Path | None, each_step: EachStep) -> Evaluation:
        """The best of many scores is the luckiest too, so these episodes are not the final evaluation's."""
        result, self._validated_step = self._play(policy, Stream.VALIDATION, video, each_step), step
        model = describe_model(policy, step, self.folder.config, self.env_config, self.experience)
        self.folder.keep_model(model, result)
        return result

    def _log(self, step: int, result: Evaluation, video: Path | None) -> None:
        infos = {f"eval/info/{key}": mean for key, mean in result.info_means().items()}
        agents = {f"eval/agents/{agent}/episodic_return": mean for agent, mean in result.agent_means().items()}
        scaled = {} if result.normalized_score is None else {"eval/normalized_score": result.normalized_score}
        self.logger.add_evaluation(step, {"eval/episodic_return": result.mean} | scaled | infos | agents, video)

    def _chosen(self, policy: nn.Module, step: int, each_step: EachStep) -> nn.Module:
        """The last policy, or the best one under a cost limit or if patience ran out. A finished run keeps its own."""
        args, run_dir, is_new = self.args, self.folder.path, not self.folder.has_result()
        compares = args.eval_episodes and (evaluation_interval(args) or args.keep_models)
        if compares and step != self._validated_step and is_new:
            self._validate(policy, step, None, each_step)
        path = run_dir / (BEST if is_new or not self.folder.saves_model else "model.pt")
        takes_best = self.stopping.is_out_of_patience or cost_limit_of(args) or (not is_new and self.folder.saves_model)
        if not (takes_best and (run_dir / BEST).exists()) or (model := load(path, "model"))["step"] == step:
            return policy
        load_state(policy := deepcopy(policy), model["policy"])
        if is_new:
            note(f"The run's model is its best one, from {args.budget_unit} {model['step']:,}.")
        if is_new and self.folder.saves_model:
            write_bytes(run_dir / "model.pt", path.read_bytes())
        return policy

    def _evaluate_finally(self, policy: nn.Module, step: int, is_last: bool, each_step: EachStep) -> Evaluation:
        """A finished run is only looked at again. Its eval.json gives way to nothing but more of the same episodes."""
        path, video, stored = self.folder.path / "eval.json", self._video(step), None
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):  # a damaged one is written again
            stored = list(json.loads(path.read_bytes())["returns"])
        video = None if stored and video and video.exists() else video
        result = self._play(policy, Stream.EVALUATION, video, each_step)
        if not stored and (is_last or cost_limit_of(self.args)):
            self._log(step, result, video)
        if not stored or (result.returns[: len(stored)] == stored and result.returns != stored):
            write_bytes(path, result.to_json().encode() + b"\n")
        elif result.returns != stored[: len(result.returns)]:
            note(f"Warning: {OTHER_RETURNS.format(path, rounded(fmean(stored)))}")
        return result

    def _command(self) -> str:
        code, config, model = self.folder.code, self.folder.config, self.folder.path / "model.pt"
        if self.env_config.given is not None:
            script = f", script={str(code.shown_path())!r}" if config["is_copy"] else ""
            wrappers = f", env_wrapper={list(self.env_config.env_wrapper)}" if self.env_config.env_wrapper else ""
            return f"evals.evaluate({str(model)!r}, env=...{script}{wrappers})"
        words = ["python", "-m", f"evals.{config['family']}_eval", "--model-path", model]
        words += ["--script", code.shown_path()] if config["is_copy"] else []
        return command_line(*words, *self.env_config.flags_that_run_code()) + " --env-id ID" * (
            self.env_config.env_id == NO_ENV
        )
