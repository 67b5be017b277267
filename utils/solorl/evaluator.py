"""A run's periodic evaluations, early stopping, and the final evaluation."""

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
from solorl.evaluation import ORIGIN, Arena, Evaluation, Outcome, samples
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
BASELINES_SHARE, SECONDS_TO_START = 1 / 20, 5.0  # baselines get this share of the run's time, counted as 5 s or more
EARLIER = 2 / 3  # the progress at which the policy is copied, to check later whether it was still improving
OTHER_RETURNS = (
    "this run had finished, so nothing was trained, and {} keeps its mean of {}. The returns differ now. If you have "
    "changed the environment, train on it in another run folder."
)
ZERO_SUM = (
    "Warning: the agents' returns cancel, so their mean is 0 for any policy. --patience and --stop-at-return are "
    "ignored, and neither best.pt nor solorl tune can rank models. Look at each agent's return instead."
)


class EarlyStopping:
    """Decides when to stop before the budget is used up: for --stop-at-return, --patience or --max-seconds.

    `state` is saved in checkpoints, so a run that has stopped early stays stopped until its flags allow more training.
    """

    def __init__(self, args: Args, state: dict[str, Any]) -> None:
        self._target, self._patience, self._limit = args.stop_at_return, args.patience, args.max_seconds
        self.is_possible = (self._target, self._patience, self._limit) != (None, None, None)
        self._state: dict[str, Any] = {"latest": -math.inf, "best": -math.inf, "misses": 0, "seconds": 0.0} | state
        self._started_at = time.monotonic()

    def skip(self, seconds: float) -> None:
        """Exclude time that was not spent training from --max-seconds."""
        self._started_at += seconds

    def state(self) -> dict[str, Any]:
        return self._state | {"seconds": self._state["seconds"] + time.monotonic() - self._started_at}

    @property
    def time_fraction(self) -> float:
        """The fraction of --max-seconds that is used, or 0 without that flag."""
        return self.state()["seconds"] / self._limit if self._limit else 0.0

    @property
    def seconds_left(self) -> float:
        return math.inf if self._limit is None else self._limit - self.state()["seconds"]

    @property
    def is_out_of_patience(self) -> bool:
        return bool(self._patience) and self._state["misses"] >= self._patience

    def add(self, result: Evaluation, has_updated: bool) -> None:
        """Record an evaluation. Those before the first update do not count against --patience."""
        state, latest = self._state, -math.inf if result.excess_cost else result.mean
        state |= {"latest": latest, "misses": state["misses"] + has_updated}
        if state["best"] == -math.inf or result.lead_over(state | {"score": state["best"]}) > 0:
            state |= result.standing | {"misses": 0}
            state["best"] = state.pop("score")

    def reason(self) -> str:
        """Why the run should stop, or "" if it should continue."""
        state = self.state()
        if self._target is not None and state["latest"] >= self._target:
            return f"an evaluation of {rounded(state['latest'])} has reached --stop-at-return {self._target:g}"
        if self.is_out_of_patience:
            return f"--patience {self._patience} has run out, with no evaluation above {rounded(state['best'])}"
        if self._limit is not None and state["seconds"] >= self._limit:
            return f"training has used up --max-seconds {self._limit:g}"
        return ""


def prepare_evaluation(args: Args, trained_in: EnvConfig) -> EnvConfig:
    """Return the evaluation environment's config. Call it before building any, as video needs to be set up first."""
    if args.capture_video:
        integration("video").prepare_to_film()
    eval_config = evaluation_config(trained_in, args)
    if args.capture_video:
        integration("video").require_frames(eval_config)
    eval_config.require_playable()
    return eval_config


@dataclass
class Evaluator:
    """Evaluates frozen copies of the policy. The methods call `each_step` at every step, and it may raise to stop."""

    args: Args
    env_config: EnvConfig
    experience: Experience
    folder: RunFolder
    logger: Logger
    stopping: EarlyStopping
    earlier_policy: nn.Module | None = None
    """The policy at the fraction EARLIER of the budget, or None if the run resumed after that point."""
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
        """Choose the run's model, and run the final evaluation on it."""
        policy, evaluation = self._chosen(last, step, each_step), None
        if self.args.eval_episodes:
            print(evaluation := self._evaluate_finally(policy, step, policy is last, each_step))
        return Result(self.folder.path, policy, evaluation, self._arena(Stream.EVALUATION))

    def hand_over(self, result: Result, step: int) -> None:
        """Print how to evaluate the model, and upload it if the user asked for that."""
        args, run_dir = self.args, self.folder.path
        if args.save_model:
            print(f"Model: {run_dir / 'model.pt'}\nEvaluate it with:\n  {self._command()}")
        if args.upload_model:
            video, run_id = run_dir / "videos" / f"step-{step}.mp4", self.folder.config["run_id"]
            address = integration("hub").publish(run_dir, args, run_id, result.policy, result.evaluation, video)
            print(f"Published, {'publicly' if args.hf_public else 'privately'}: {address}")

    def _video(self, step: int) -> Path | None:
        return self.folder.path / "videos" / f"step-{step}.mp4" if self.args.capture_video else None

    def _arena(self, stream: Stream) -> Arena:
        return Arena(self.env_config, self.args.seed, stream, self.args.log_info, self.experience.longest_episode)

    def _play(self, policy: nn.Module, stream: Stream, video: Path | None, each_step: EachStep) -> Evaluation:
        started, trained_for = time.monotonic(), self.stopping.state()["seconds"]
        with replace(self._arena(stream), each_step=each_step).opened(policy, bool(video)) as arena:
            result, outcomes = self._episodes(arena, policy, samples(policy), video)
            if stream is Stream.VALIDATION and cost_limit_of(self.args):
                # The best policy under a limit may be a random one. A deterministic one is preferred, as it exports.
                sampled, _ = self._episodes(arena, policy, True, None)
                is_better = result.excess_cost or (result.ci95 and sampled.mean > result.ci95[1])
                if is_better and not sampled.excess_cost:
                    result = sampled
            if stream is Stream.EVALUATION:
                seconds = max(trained_for + time.monotonic() - started, SECONDS_TO_START)
                result = self._judged(result, outcomes, policy, arena, BASELINES_SHARE * seconds)
        self.logger.skip(seconds := time.monotonic() - started)
        self.stopping.skip(seconds)
        return result

    def _episodes(
        self, arena: Arena, policy: nn.Module, stochastic: bool, video: Path | None
    ) -> tuple[Evaluation, list[Outcome]]:
        outcomes = [
            arena.play(policy, k, stochastic, video=None if k else video) for k in range(self.args.eval_episodes)
        ]
        excess = excess_cost(outcomes, limit) if (limit := cost_limit_of(self.args)) else None
        result = arena.summary(self.folder.config["algorithm"], outcomes)
        return replace(result, excess_cost=excess, stochastic=stochastic), outcomes

    def _judged(
        self, result: Evaluation, final: list[Outcome], policy: nn.Module, arena: Arena, seconds: float
    ) -> Evaluation:
        if result.cancels_out:
            return replace(result, baselines={}, warnings=[])
        spaces, metrics = self.experience.spaces, read_events(self.folder.path, TAGS).points
        contenders, so_far = baselines_of(spaces, arena), Evidence(self.args, spaces, final, metrics, {})
        if so_far.late_rise and self.earlier_policy:
            contenders["earlier"] = partial(arena.play, self.earlier_policy)
        if so_far.trained_better and not cost_limit_of(self.args):
            epsilon = metrics[EPSILON][-1, 2] if len(metrics[EPSILON]) and spaces.action_choices else 0.0
            contenders["sampled"] = partial(arena.play, policy, stochastic=True, epsilon=epsilon)
        others = play_within(seconds, arena, contenders, len(final))
        has_met_limit = self.folder.config.get("met_cost_limit", False)
        evidence = Evidence(self.args, spaces, final, metrics, others, has_met_limit, result.stochastic)
        return replace(result, baselines=evidence.baselines, warnings=warnings_of(evidence))

    def _validate(self, policy: nn.Module, step: int, video: Path | None, each_step: EachStep) -> Evaluation:
        """Evaluate for model selection. The best of many scores is biased, so the final evaluation has other seeds."""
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
        """The last policy, or the best under a cost limit or when patience ran out. A finished run keeps its model."""
        args, run_dir, is_new = self.args, self.folder.path, not self.folder.has_result()
        compares = args.eval_episodes and (evaluation_interval(args) or args.keep_models)
        if compares and step != self._validated_step and is_new:
            self._validate(policy, step, None, each_step)
        path = run_dir / (BEST if is_new or not self.folder.saves_model else "model.pt")
        takes_best = self.stopping.is_out_of_patience or cost_limit_of(args) or (not is_new and self.folder.saves_model)
        if not (takes_best and (run_dir / BEST).exists()):
            return policy
        if (model := load(path, "model"))["step"] != step:
            load_state(policy := deepcopy(policy), model["policy"])
            if is_new:
                note(f"The run's model is its best one, from {args.budget_unit} {model['step']:,}.")
        getattr(policy, ORIGIN)["stochastic"] = model.get("stochastic", False)
        if is_new and self.folder.saves_model:
            write_bytes(run_dir / "model.pt", path.read_bytes())
        return policy

    def _evaluate_finally(self, policy: nn.Module, step: int, is_last: bool, each_step: EachStep) -> Evaluation:
        """Run the final evaluation. An existing eval.json is replaced only by one that adds to the same episodes."""
        path, video, stored = self.folder.path / "eval.json", self._video(step), None
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):  # a damaged file is rewritten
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
