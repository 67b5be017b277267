"""What a script sees of its run: a front for the clock, the environments and the recorder."""

import inspect
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

import torch
from torch import Tensor, nn

from solorl.envs.making import started_envs
from solorl.envs.source import EnvSource, settle_env_id
from solorl.envs.tally import Tally
from solorl.flags.args import Args, evaluation_interval, to_stored
from solorl.flags.ranges import fit_to_budget
from solorl.runs import folder
from solorl.runs.clock import Clock
from solorl.runs.ending import Ending
from solorl.runs.examiner import Examiner, sources_of
from solorl.runs.limits import check_limits, check_memory
from solorl.runs.logged import Logged
from solorl.runs.loop import Loop
from solorl.runs.parts import check_storable, unkept_among
from solorl.runs.processes import processes
from solorl.runs.recorder import Recorder
from solorl.runs.result import Result
from solorl.scripts.script import Script
from solorl.spaces.masks import WAY_OUT
from solorl.system.errors import UserError, import_extra, is_out_of_memory, note
from solorl.system.hardware import keep_freed_memory, pick_device, threads_that_fit, torch_threads
from solorl.system.machine import usable_cores
from solorl.system.seeding import Stream, derive_seed, generators_kept
from solorl.system.signals import StopRequests

if TYPE_CHECKING:
    from solorl.data.dataset import Dataset

Function = TypeVar("Function", bound=Callable[..., Any])

STEPS_BETWEEN_POINTS = 1000
OUT_OF_MEMORY = "The run is out of memory. Use smaller networks, batches or rollouts, or a larger machine."


class Run:
    """Use as `with Run(args, script=SCRIPT) as run`, call `keep`, then loop `while run.unfinished()`.

    `envs` and `device` are ready when the block starts, and `dir` is the run's folder. When `args` resumes a run, it is
    filled in with that run's values.
    """

    result: Result
    """Set when the block ends, after the last save and the closing evaluation."""

    def __init__(self, args: Args, *, script: Script) -> None:
        self._args, self._script, self._ranks = args, script, processes()
        if self._ranks.count > 1 and not script.distributed:
            raise UserError(f"{script.code.name}.py trains in one process. Start it with python, not torchrun.")
        self._config: dict[str, Any] = {"algorithm": script.code.name, "family": script.family}
        self._config |= {"run_id": uuid.uuid4().hex, "obs_form": script.obs_form, "budget_unit": args.budget_unit}
        self._parts: dict[str, Any] = {}
        self._checkpoint: dict[str, Any] = {}
        self._thread_limit = torch.get_num_threads()  # the physical cores, or OMP_NUM_THREADS
        self._noted: set[str] = set()
        self._compiles = False

    def __enter__(self) -> Self:
        """Check all that can be checked and start the environments. Nothing is written yet."""
        args, code, self._resumed_dir = self._args, self._script.code, None
        with ExitStack() as cleanup:
            cleanup.enter_context(generators_kept())
            if args.config:
                raise UserError("--config is for the command line. In Python, give Args the values themselves.")
            settle_env_id(args)
            if args.resume is not None or args.auto_resume:
                from solorl.runs.resume import folder_to_resume, load_run

                if run_dir := folder_to_resume(args):
                    self._ranks.on_rank_0(lambda: cleanup.enter_context(folder.lock(run_dir)))
                    self._resumed_dir, (self._config, self._checkpoint) = run_dir, load_run(run_dir, args, code)
            if args.run_dir and not self._resumed_dir:
                folder.refuse_used(Path(args.run_dir))
            args.__post_init__()
            if not self._resumed_dir:
                fit_to_budget(args)
                args.__post_init__()
            check_limits(args, is_new=not self._resumed_dir)
            if args.env is not None:
                from solorl.envs.given import fit_args_to_env

                fit_args_to_env(args)
            if args.init_from and not self._checkpoint:
                from solorl.runs.warm_start import fit_args_to_model

                fit_args_to_model(args)
            self.device, stored_args = pick_device(args.device, args.cuda, args.compile), to_stored(args)
            if args.track:
                import_extra("wandb", "wandb", "--track")
            if args.upload_model:
                from solorl.models.publishing import check_can_publish

                check_can_publish(args)
            cleanup.enter_context(torch_threads(args.torch_threads or 1))
            keep_freed_memory()
            self._steps = Clock(args.total_timesteps, self._checkpoint.get("step", 0))
            self._logged, self._eval_interval = Logged(self._steps), evaluation_interval(args)
            self._config |= {"args": stored_args, "processes": self._ranks.count, "device": self.device.type}
            self._config["precision"] = "fp32"
            self._config["is_copy"] = not code.is_shipped_as(self._config["algorithm"])
            self._start_envs(cleanup)
            cleanup.enter_context(self._ranks.joined(self.device))
            self._cleanup = cleanup.pop_all()
        return self

    def _start_envs(self, cleanup: ExitStack) -> None:
        args = self._args
        source = EnvSource.of(args, self._config["obs_form"])
        example = source.example()
        if (precise := self._precise(source, source.default_read_as(example.env, example.obs))) is not source:
            source, example = precise, precise.example()
        source, self._evaluated_in = sources_of(args, source)
        share = self._ranks.share(args.num_envs)
        self._tally = Tally(self._steps, share, args.num_envs, lambda *episode: self._loop.add_episode(*episode))
        self._tally.longest = self._checkpoint.get("longest_episode", 0)
        self._tally.episodes_per_point = self._checkpoint.get("episodes_per_point", 1)
        setting = (self.device, self._tally, lambda: self._loop.before_step(), self._evaluated_in)
        self._started = cleanup.enter_context(started_envs(args, self._script, source, example, *setting))
        self.envs, self._config["env_backend"] = self._started.envs, self._started.backend_name
        check_memory(args, self.envs.spaces, self._ranks.count)
        self._config["args"] |= source.settled_flags()

    def _precise(self, source: EnvSource, words: list[str]) -> EnvSource:
        """The source with further words for --read-as. A resumed run keeps those that it began with."""
        words = self._config.setdefault("read_as", words)
        return replace(source, read_as=(*source.read_as, *words)) if words else source

    def read_dataset(self, name: str | None) -> "Dataset | None":
        """The Minari dataset with this id or in this folder, as if the run's environment had given it."""
        if not name:
            return None
        from solorl.data.environment import warn_of_other_task
        from solorl.data.opening import open_dataset

        data = self._load(recorded := open_dataset(name), name, self._started.example.env, self.envs.has_masks)
        warn_of_other_task(recorded, EnvSource.of(self._args))
        if self.envs.has_masks and next(data.batches()).mask is None:
            raise UserError(f"The environment gives action masks, but the dataset {name} has none. {WAY_OUT}")
        return data

    def _load(self, recorded: Any, name: str, env: Any, takes_masks: bool) -> "Dataset":
        from solorl.data.environment import refuse_evaluation_episodes
        from solorl.data.loading import load

        data, checksum = load(recorded, name, env, takes_masks, self.device)
        if self._args.eval_episodes and not self._resumed_dir:
            refuse_evaluation_episodes(recorded, self._args.seed)
        if self._config.setdefault("dataset_checksums", {}).setdefault(name, checksum) != checksum:
            raise UserError(f"The dataset {name} has changed since this run began. Put it back, or start a new run.")
        return data

    @property
    def team(self) -> Any:
        """`envs`, which under `TeamArgs` are `TeamEnvs`."""
        return self.envs

    @cached_property
    def dir(self) -> Path:
        """The run's folder. It is made on first use, so that a mistake in the set-up leaves nothing behind."""
        claim = folder.claim(self._args, self._config["algorithm"])
        return self._resumed_dir or self._ranks.gather(self._ranks.rank or self._cleanup.enter_context(claim))[0]

    @property
    def step(self) -> int:
        """Steps taken so far, summed over environments."""
        return self._steps.now

    @property
    def new_steps(self) -> range:
        """The numbers, counted from 1, of the steps taken in this pass of the loop."""
        return range(self._steps.before + 1, self._steps.now + 1)

    @property
    def progress(self) -> float:
        """The share of the budget that is spent, or of --max-seconds if that is more. Schedules follow this."""
        return self._steps.progress

    def new_updates(self, after: int, every: int, times: int = 1) -> range:
        """The numbers, counted from 1, of the updates due in this pass: `times` at each `every`th step past `after`."""
        return self._steps.due(after, every, times)

    def keep(self, policy: nn.Module | None = None, **others: Any) -> None:
        """Name all that training changes, as tensors or things with a `state_dict`. A resumed run restores it here."""
        if "_loop" in vars(self):
            raise RuntimeError("Call run.keep before the loop, or a resumed run could not restore what it names.")
        check_storable(parts := others if policy is None else {"policy": policy, **others})
        self._parts |= parts
        self._scripts_frame = getattr(inspect.currentframe(), "f_back", None)
        args, ranks, envs = self._args, self._ranks, self._started.envs
        limit = min(self._thread_limit, usable_cores() - self._started.busy_cores)
        torch.set_num_threads(args.torch_threads or threads_that_fit(self._parts.values(), limit, envs.num_envs))
        self._config["torch_threads"] = torch.get_num_threads()
        seed = derive_seed(args.seed, Stream.GLOBAL, self.step, ranks.rank, len(self._parts))
        ranks.align(parts.values(), seed)
        if self._checkpoint:
            from solorl.runs.resume import restore, restore_randomness

            restore(self._checkpoint, parts, self._parts, envs.spaces, self.dir)
            restore_randomness(self._checkpoint, ranks.rank, ranks.count, seed)
        elif args.init_from and "policy" in self._parts:
            from solorl.runs.warm_start import start_from

            start_from(args.init_from, self._parts["policy"], parts.values(), envs.spaces)

    def average(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Each tensor's mean over the processes of torchrun, which must all call this."""
        return self._ranks.average(tensors)

    def compile(self, update: Function) -> Function:
        """Decorate an update, to apply --compile and --precision to it. Compiled, it returns no gradient."""
        self._compiles, asked = True, self._args.precision
        if self._args.compile:
            from solorl.nn.compiling import compile_update

            update = cast(Function, compile_update(update, self.device, self._parts))
        if asked == "bf16" or (asked == "auto" and self._script.bfloat16):
            from solorl.nn.precision import has_fast_bfloat16, lowered_forwards, with_forwards

            if (asked == "bf16" or has_fast_bfloat16(self.device)) and (wide := lowered_forwards(self._parts.values())):
                self._config["precision"], update = "bf16", cast(Function, with_forwards(update, wide))
        return update

    def log(self, values: Mapping[str, Tensor | float]) -> None:
        """Chart each value's mean over the interval between points. One that is not finite stops the run."""
        self._logged.add(values)

    def histogram(self, tag: str, values: Tensor) -> None:
        """Chart how `values` are spread. Of several calls between two points, the last one counts."""
        self._logged.spreads[tag] = values.detach().clone()

    def warn(self, message: str) -> None:
        """Tell the user, once."""
        if message not in self._noted and not self._ranks.rank:
            self._noted.add(message)
            note(f"Warning: {message}")

    def unfinished(self) -> bool:
        """Whether budget is left. The state is whole between passes, so this also charts, evaluates and saves."""
        self._loop.leave_phase()
        return self._loop.between_passes(STEPS_BETWEEN_POINTS, self._eval_interval)

    def updates(self, name: str, total: int) -> Iterator[int]:
        """Count from 1 to `total`, for a phase that takes no steps, such as pretraining. A resumed run counts on."""
        return self._loop.count_updates(name, total, min(max(1, total // 100), STEPS_BETWEEN_POINTS))

    def stop_if_asked(self) -> None:
        """Let a signal save and stop the run here. `envs.step` does so too."""
        if "_loop" in vars(self):
            self._loop.stop_if_asked()

    def _require_all_kept(self) -> None:
        """What training changes must be kept. Other networks, which might be targets, are saved without asking."""
        frame, self._scripts_frame = self._scripts_frame, None
        names, others = unkept_among(frame.f_locals if frame else {}, self._parts)
        if names and not self._resumed_dir:
            fix = f"Add run.keep({', '.join(f'{name}={name}' for name in names)}), and keep any optimiser in it too."
            raise UserError(f"A resumed run would start {' and '.join(names)} afresh. {fix}")
        if names:
            self.warn(f"the checkpoint lacks {' and '.join(names)}, which starts afresh.")
        self._parts |= others
        if saved := {name: part for name, part in others.items() if name in self._checkpoint.get("parts", ())}:
            from solorl.runs.resume import restore

            restore(self._checkpoint, saved, self._parts, self._started.envs.spaces, self.dir)

    @cached_property
    def _loop(self) -> Loop:
        """The first use of this takes the folder and starts to listen for signals."""
        if "policy" not in self._parts:
            raise RuntimeError("Call run.keep(policy, ...) before the loop.")
        self._require_all_kept()
        if self._args.compile and not self._compiles:
            self.warn("--compile does nothing in this script.")
        if self._args.precision == "bf16" and self._config["precision"] == "fp32":
            self.warn("--precision bf16 does nothing here: no update goes through a wide layer in an nn.Sequential.")
        args, cleanup, saved, self._checkpoint = self._args, self._cleanup, self._checkpoint, {}
        stops, ending = cleanup.enter_context(closing(StopRequests())), Ending(args, saved.get("ending", {}))
        stops.listen()
        setting = (self.dir, self._script.code, self._config, self.step, bool(saved and ending.reason()), cleanup)
        recorder = self._ranks.on_rank_0(lambda: Recorder(*setting))
        examiner = self._ranks.on_rank_0(
            lambda: Examiner(args, self._evaluated_in, self._started, self._tally, recorder, ending)
        )
        loop = Loop(
            args=args,
            dir=self.dir,
            envs=self._started.envs,
            source=self._evaluated_in,
            tally=self._tally,
            ending=ending,
            parts=self._parts,
            steps=self._steps,
            phases=saved.get("phases", {}),
            ranks=self._ranks,
            stops=stops,
            logged=self._logged,
            recorder=recorder,
            examiner=examiner,
        )
        if self._ranks.count == 1:  # several can only save together
            cleanup.enter_context(closing(loop.watchdog)).start()
        cleanup.callback(lambda: setattr(self, "result", loop.result))
        cleanup.push(loop.close)
        return loop

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if is_out_of_memory(error) and error is not self._started.envs.failure:
            with self._cleanup:
                raise UserError(OUT_OF_MEMORY) from error
        self._cleanup.__exit__(kind, error, traceback)
