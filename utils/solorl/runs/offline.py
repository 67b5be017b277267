"""A run that learns from a dataset, and counts updates."""

from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any, cast

from solorl.data.dataset import Dataset
from solorl.data.environment import source_for, spaces_alone
from solorl.data.opening import damage_named, open_dataset
from solorl.envs.making import Started, note_evaluation, reading_of, require_fit
from solorl.envs.source import EnvSource, Example
from solorl.envs.tally import Tally
from solorl.flags.args import NO_ENV
from solorl.flags.offline import OfflineArgs
from solorl.flags.ranges import flag
from solorl.runs.examiner import sources_of
from solorl.runs.limits import check_memory
from solorl.runs.run import Run
from solorl.system.errors import UserError, note
from solorl.system.seeding import Stream, derive_seed, seed_globals

NO_EVALUATION = "Evaluation: none, as there is no environment. --env-id names one."
NEED_EVALUATION = ("stop_at_return", "patience", "keep_models", "capture_video", "eval_interval")


class OfflineRun(Run):
    """A `Run` with a `dataset` and no `envs`. Each pass of its loop is one update, which `run.step` counts."""

    dataset: Dataset

    def _start_envs(self, cleanup: ExitStack) -> None:
        args = cast(OfflineArgs, self._args)
        if not args.dataset:
            raise UserError("Name the data with --dataset. python -m evals --save-dataset records some.")
        recorded = open_dataset(args.dataset)
        with damage_named(args.dataset):
            source = source_for(recorded, EnvSource.of(args, self._config["obs_form"]))
        args.env_id, has_env = source.env_id, source.env_id != NO_ENV or args.eval_env_id or args.eval_env
        if not has_env:
            _do_without_evaluation(args)
            self._eval_interval = 0
        _, self._evaluated_in = sources_of(args, source)
        note(f"Evaluation: {self._evaluated_in} {self._evaluated_in.env_kwargs or ''}" if has_env else NO_EVALUATION)
        example = (shown := self._evaluated_in if has_env else spaces_alone(recorded, source)).example()
        with damage_named(args.dataset):
            words = shown.default_read_as(example.env, recorded[0].observations) if recorded.total_steps else []
        if (precise := self._precise(shown, words)) is not shown:
            example, self._evaluated_in = precise.example(), self._precise(self._evaluated_in, words)
        require_fit(self._script, args.dataset, example, "OfflineArgs")
        for line in reading_of(example):
            note(line)
        self.dataset = self._load(recorded, args.dataset, example.env, args.action_mask and self._script.masks)
        check_memory(args, self.dataset.spaces, processes=1)
        note_evaluation(self._evaluated_in.env_id)
        self._config["args"] |= {"env_id": args.env_id, "eval_episodes": args.eval_episodes}
        self._stand_in_for_envs(example)
        seed_globals(derive_seed(args.seed, Stream.GLOBAL))

    def _stand_in_for_envs(self, example: Example) -> None:
        """The loop and the model file ask the environments for these."""
        latest = {"obs": example.spaces.blank_obs(1)}  # no row of the data goes into a model file
        seen: Any = SimpleNamespace(spaces=example.spaces, latest=latest, num_envs=1, failure=None, waiting=None)
        seen.has_masks = example.masks == "given" or next(self.dataset.batches()).mask is not None
        self._started = Started(seen, "", cast(Any, None), lambda: None, 0, example)
        self._tally = Tally(self._steps, range(1), 1, lambda *episode: None)
        self._tally.longest = int(self.dataset.lengths.max())

    def unfinished(self) -> bool:
        if goes_on := super().unfinished():
            self._loop.recorder.progress.show(self._steps.now)
            self._steps.now += 1
        return goes_on


def _do_without_evaluation(args: OfflineArgs) -> None:
    for name in NEED_EVALUATION:
        if getattr(args, name) != getattr(OfflineArgs, name):
            raise UserError(f"{flag(name)} needs an environment to evaluate in. Name one with --env-id.")
    args.eval_episodes = 0
