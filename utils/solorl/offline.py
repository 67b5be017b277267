"""A run that learns from a dataset, and counts updates."""

from contextlib import ExitStack
from dataclasses import replace
from typing import cast

from solorl.args import NO_ENV, OfflineArgs, flag
from solorl.envs.check import describe_reading, note_evaluation
from solorl.envs.make import EnvConfig
from solorl.errors import UserError, note
from solorl.evaluator import prepare_evaluation
from solorl.integrations import integration
from solorl.model import Experience
from solorl.replay.dataset import Dataset
from solorl.run import Run
from solorl.schema import Schema
from solorl.script import require_fit
from solorl.seeding import Stream, derive_seed, seed_globals

NO_EVALUATION = "Evaluation: none, as there is no environment. Name one with --env-id."
NEED_EVALUATION = ("stop_at_return", "patience", "keep_models", "capture_video", "eval_interval")


class OfflineRun(Run):
    """A `Run` with a `dataset` and no `envs`. Each iteration of its loop is one update, which `run.step` counts."""

    dataset: Dataset

    def _open_experience(self, cleanup: ExitStack) -> tuple[Experience, EnvConfig]:
        args, datasets = cast(OfflineArgs, self._args), integration("datasets")
        if not args.dataset:
            raise UserError("Name a dataset with --dataset. To record one, use python -m evals --save-dataset.")
        recorded = datasets.open_dataset(args.dataset)
        with datasets.damage_named(args.dataset):
            env_config = integration("dataset_tasks").config_for(recorded, EnvConfig.of(args, self._config["obs_form"]))
            first_obs = recorded[0].observations if recorded.total_steps else None
        args.env_id = env_config.env_id
        if has_env := env_config.env_id != NO_ENV or args.eval_env_id or args.eval_env:
            eval_config = prepare_evaluation(args, env_config)
            note(f"Evaluation: {eval_config} {eval_config.env_kwargs or ''}")
            example = eval_config.example()
            self._config["env_modules"] = eval_config.modules(example.env)
            schema, env_has_masks = example.schema, example.masks == "given"
            needed = eval_config.default_read_as(example.env, first_obs)
        else:
            _do_without_evaluation(args)
            eval_config, env_has_masks = env_config, False
            schema = Schema(recorded.observation_space, recorded.action_space, env_config.obs_form, env_config.read_as)
            schema.require_parts(env_config.read_as)
            needed = schema.words_needed(first_obs, env_config.read_as)
        if overrides := self._settle_read_as(needed):
            eval_config = eval_config.reading_also(overrides)
            schema = Schema(schema.observation_space, schema.action_space, env_config.obs_form, eval_config.read_as)
        require_fit(self._script, args.dataset, schema.spaces, env_has_masks, "OfflineArgs")
        for line in describe_reading(schema):
            note(line)
        self._leave_gpu_if_slower(schema.spaces)
        data = self._load_dataset(recorded, args.dataset, schema, args.action_mask and self._script.masks)
        self.dataset = replace(data, has_masks=data.has_masks or env_has_masks)  # the export takes masks if either does
        if has_env:
            note_evaluation(eval_config.env_id)
        self._config["args"] |= {"env_id": args.env_id, "eval_episodes": args.eval_episodes}
        seed_globals(derive_seed(args.seed, Stream.GLOBAL))
        return self.dataset, eval_config

    def unfinished(self) -> bool:
        is_unfinished = super().unfinished()
        self._steps.now += is_unfinished
        return is_unfinished


def _do_without_evaluation(args: OfflineArgs) -> None:
    for name in NEED_EVALUATION:
        if getattr(args, name) != getattr(OfflineArgs, name):
            raise UserError(f"{flag(name)} needs an environment to evaluate in. Name one with --env-id.")
    args.eval_episodes = 0
    note(NO_EVALUATION)
