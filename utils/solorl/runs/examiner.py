"""A run's evaluations."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import nn

from solorl.envs.making import Started
from solorl.envs.source import EnvSource
from solorl.envs.tally import Tally
from solorl.flags.args import NO_ENV, Args, evaluation_interval
from solorl.models.evaluation import Evaluation, evaluate
from solorl.models.keeping import BEST, keep_model
from solorl.models.model import describe_model
from solorl.models.reading import load
from solorl.runs.ending import Ending
from solorl.runs.recorder import Recorder
from solorl.runs.result import Result
from solorl.system.errors import Interrupted, command_line, note, rounded
from solorl.system.files import write_bytes
from solorl.system.seeding import Stream

EachStep = Callable[[], None]
OTHER_RETURNS = (
    "this run had finished, so nothing was trained, and {} keeps its mean of {}. The returns differ now. If you have "
    "changed the environment, train on it in another run folder."
)
ZERO_SUM = (
    "Warning: the agents' returns cancel, so their mean is 0 for any policy. --patience and --stop-at-return are "
    "ignored, and neither best.pt nor solorl tune can rank models. Go by each agent's return."
)


@dataclass
class Examiner:
    args: Args
    source: EnvSource
    started: Started
    tally: Tally
    recorder: Recorder
    ending: Ending
    _validated_step: int = -1
    _is_zero_sum: bool = False

    def describe(self, policy: nn.Module, step: int) -> dict[str, Any]:
        return describe_model(policy, self.recorder.config, self.source, self.started.envs, step, self.tally.longest)

    def evaluate_along_the_way(self, policy: nn.Module, step: int, has_updated: bool, each_step: EachStep) -> None:
        def now() -> None:
            result = self._validate(policy, step, video := self._video(step), each_step)
            self._log(step, result, video)
            stakes = max((abs(own or 0) for returns in result.agents.values() for own in returns), default=0)
            if max(map(abs, result.returns)) < 1e-6 * stakes and not self._is_zero_sum:
                self._is_zero_sum = True
                note(ZERO_SUM)
            if not self._is_zero_sum:
                self.ending.add(result, has_updated)

        if hasattr(self.started.backend, "waiting"):  # the environment cannot be open twice
            self.started.backend.waiting = now
        else:
            now()

    def _video(self, step: int) -> Path | None:
        return self.recorder.dir / "videos" / f"step-{step}.mp4" if self.args.capture_video else None

    def _play(self, policy: nn.Module, stream: Stream, video: Path | None, each_step: EachStep) -> Evaluation:
        args, started = self.args, time.monotonic()
        task = (self.recorder.config["algorithm"], self.source, args.eval_episodes, args.seed, video)
        how: dict[str, Any] = {"log_info": args.log_info, "longest_episode": self.tally.longest, "stream": stream}
        result = evaluate(policy, *task, each_step=each_step, **how)
        self.recorder.charts.timed_from += (seconds := time.monotonic() - started)  # SPS is the speed of training
        self.ending.started_at += seconds
        return result

    def _validate(self, policy: nn.Module, step: int, video: Path | None, each_step: EachStep) -> Evaluation:
        """The best of many scores is the luckiest too, so these episodes are not the final evaluation's."""
        result, self._validated_step = self._play(policy, Stream.VALIDATION, video, each_step), step
        keep_model(self.recorder.dir, self.describe(policy, step), result, self.args.keep_models)
        return result

    def _log(self, step: int, result: Evaluation, video: Path | None) -> None:
        infos = {f"eval/info/{key}": mean for key, mean in result.info_means().items()}
        agents = {f"eval/agents/{agent}/episodic_return": mean for agent, mean in result.agent_means().items()}
        scaled = {} if result.normalized_score is None else {"eval/normalized_score": result.normalized_score}
        self.recorder.charts.add(step, {"eval/episodic_return": result.mean} | scaled | infos | agents)
        self.recorder.charts.flush()
        if video:
            self.recorder.add_video(step, video)

    def conclude(self, last: nn.Module, step: int, each_step: EachStep) -> Result:
        """Settle on the run's model, evaluate it, and say how to do that again."""
        args, run_dir, evaluation = self.args, self.recorder.dir, None
        self.started.close()  # some simulators allow one open copy
        try:
            policy = self._chosen(last, step, each_step)
            if args.eval_episodes:
                print(evaluation := self._evaluate_finally(policy, step, policy is last, each_step))
        except (Interrupted, Exception):
            self.recorder.say_how_to_resume(f"{args.budget_unit} {step:,}")
            raise
        if args.save_model:
            print(f"Model: {run_dir / 'model.pt'}\nEvaluate it with:\n  {self._command()}")
        if args.upload_model:
            from solorl.models.publishing import publish

            video = run_dir / "videos" / f"step-{step}.mp4"
            address = publish(run_dir, args, self.recorder.config["run_id"], policy, evaluation, video)
            print(f"Published, {'in public' if args.hf_public else 'privately'}: {address}")
        return Result(run_dir, policy, evaluation)

    def _chosen(self, policy: nn.Module, step: int, each_step: EachStep) -> nn.Module:
        """The last policy, or the best one if patience ran out. A run that had finished keeps the model that it has."""
        args, run_dir, is_new = self.args, self.recorder.dir, not self.recorder.has_result()
        compares = args.eval_episodes and (evaluation_interval(args) or args.keep_models)
        if compares and step != self._validated_step and is_new:
            self._validate(policy, step, None, each_step)
        path = run_dir / (BEST if is_new or not self.recorder.saves_model else "model.pt")
        takes_best = self.ending.is_out_of_patience or (not is_new and self.recorder.saves_model)
        if not (takes_best and (run_dir / BEST).exists()) or (model := load(path, "model"))["step"] == step:
            return policy
        (policy := deepcopy(policy)).load_state_dict(model["policy"])
        if is_new:
            note(f"The run's model is its best one, from {args.budget_unit} {model['step']:,}.")
        if is_new and self.recorder.saves_model:
            write_bytes(run_dir / "model.pt", path.read_bytes())
        return policy

    def _evaluate_finally(self, policy: nn.Module, step: int, is_last: bool, each_step: EachStep) -> Evaluation:
        """A finished run is only looked at again. Its eval.json gives way to nothing but more of the same episodes."""
        path, video, stored = self.recorder.dir / "eval.json", self._video(step), None
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):  # a damaged one is written again
            stored = list(json.loads(path.read_bytes())["returns"])
        video = None if stored and video and video.exists() else video
        result = self._play(policy, Stream.EVALUATION, video, each_step)
        if not stored and is_last:
            self._log(step, result, video)
        if not stored or result.returns[: len(stored)] == stored:
            write_bytes(path, result.to_json().encode() + b"\n")
        elif result.returns != stored[: len(result.returns)]:
            note(f"Warning: {OTHER_RETURNS.format(path, rounded(fmean(stored)))}")
        return result

    def _command(self) -> str:
        code, config, model = self.recorder.code, self.recorder.config, self.recorder.dir / "model.pt"
        if self.source.given is not None:
            script = f", script={str(code.shown_path())!r}" if config["is_copy"] else ""
            wrappers = f", env_wrapper={list(self.source.env_wrapper)}" if self.source.env_wrapper else ""
            return f"evals.evaluate({str(model)!r}, env=...{script}{wrappers})"
        words = ["python", "-m", f"evals.{config['family']}_eval", "--model-path", model]
        words += ["--script", code.shown_path()] if config["is_copy"] else []
        return command_line(*words, *self.source.flags_that_run_code()) + " --env-id ID" * (
            self.source.env_id == NO_ENV
        )


def sources_of(args: Args, source: EnvSource) -> tuple[EnvSource, EnvSource]:
    """For training, and for evaluation."""
    if args.capture_video:
        from solorl.models import video

        video.prepare_to_film()
    evaluated_in = source
    if any(getattr(args, name) is not None for name in ("eval_env", "eval_env_id", "eval_env_kwargs")):
        from solorl.envs.held_out import held_out

        evaluated_in = held_out(source, args)
    if args.capture_video:
        video.require_frames(evaluated_in)
    if (opponent := getattr(source, "opponent", "random")) not in ("random", "self"):
        from solorl.models.opponents import read_opponent

        read_opponent(opponent, evaluated_in.example().spaces)  # now, and not once the budget is spent
    return source, evaluated_in
