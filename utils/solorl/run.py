"""`Run`, the interface that scripts use. This module sets a run up, and loop.py takes over once its loop has begun."""

import inspect
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar, cast

import torch
from torch import Tensor, nn

from solorl.args import Args, check_limits, check_memory, evaluation_interval
from solorl.budget import Clock, fit_to_budget
from solorl.checkpoint import check_storable, restore, unkept_among
from solorl.device import CPU, fills_a_gpu, keep_freed_memory, pick_device, processes
from solorl.envs.backend import BackendRequest
from solorl.envs.make import EnvConfig, fit_args_to_env, settle_env_id
from solorl.envs.start import start_envs
from solorl.envs.vector import Envs
from solorl.errors import Interrupted, UserError, WorkerDied, is_out_of_memory, note
from solorl.evaluator import prepare_evaluation
from solorl.folder import claim, lock, refuse_used
from solorl.formats import to_stored
from solorl.integrations import integration
from solorl.logger import PendingMetrics
from solorl.loop import Loop
from solorl.masks import WAY_OUT
from solorl.model import Experience
from solorl.replay.dataset import Dataset
from solorl.result import Result
from solorl.resume import (
    fit_args_to_model,
    folder_to_resume,
    load_run,
    require_same_task,
    restore_randomness,
    start_from,
)
from solorl.schema import Schema
from solorl.script import Script
from solorl.seeding import Stream, derive_seed, generators_kept
from solorl.spaces import Spaces
from solorl.speedups import Speedups
from solorl.system import Signals, usable_cores
from solorl.threads import Crowding, threads_that_fit, torch_threads

Function = TypeVar("Function", bound=Callable[..., Any])

STEPS_BETWEEN_POINTS = 1000
OUT_OF_MEMORY = "The run is out of memory. Use smaller networks, batches or rollouts, or a larger machine."
GIVING_WAY = (
    "Note: other programs are using the cores, so this run takes one thread while they do. That changes floating-point "
    "rounding. For an exactly reproducible run, set --torch-threads."
)


class Run:
    """One training run. Use as `with Run(args, script=SCRIPT) as run`, call `keep`, then loop `while run.unfinished()`.

    `envs` and `device` are ready when the block starts, and `dir` is the run's folder. When a run is resumed, `args` is
    filled in place with its stored values.
    """

    result: Result
    """Set when the block ends, after the last save and the final evaluation."""

    def __init__(self, args: Args, *, script: Script) -> None:
        self._args, self._script, self._ranks = args, script, processes()
        if self._ranks.count > 1 and not script.distributed:
            raise UserError(f"{script.code.name}.py trains in one process. Start it with python, not torchrun.")
        # The contents of config.json. On resume, `_settle_args` loads the stored config and the checkpoint.
        self._config: dict[str, Any] = {"algorithm": script.code.name, "family": script.family}
        self._config |= {"run_id": uuid.uuid4().hex, "obs_form": script.obs_form, "budget_unit": args.budget_unit}
        self._checkpoint: dict[str, Any] = {}
        self._resumed_dir: Path | None = None
        self._kept: dict[str, Any] = {}  # networks, optimisers and replays by name, from `keep`
        self._envs: Envs | None = None  # the same as `envs`, or None in an offline run
        self._loop: Loop | None = None
        self._crowding: Crowding | None = None
        self._signals, self._said = Signals(is_alone=self._ranks.count == 1), set[str]()
        self._thread_limit = min(torch.get_num_threads(), usable_cores())  # torch's follows OMP_NUM_THREADS

    def __enter__(self) -> Self:
        """Validate the flags and start the environments. Nothing is written yet."""
        args = self._args
        with ExitStack() as cleanup:
            cleanup.enter_context(generators_kept())
            self._settle_args(cleanup)
            self.device = pick_device(args.device, args.cuda, bool(args.compile))
            is_copy = not self._script.code.is_shipped_as(self._config["algorithm"])
            self._config |= {"args": to_stored(args), "processes": self._ranks.count, "is_copy": is_copy}
            if args.track:
                integration("tracking").require_library()
            if args.upload_model:
                integration("hub").check_can_publish(args)
            cleanup.enter_context(torch_threads(args.torch_threads or 1))
            keep_freed_memory()
            self._steps = Clock(args.total_timesteps, self._checkpoint.get("step", 0))
            self._pending = PendingMetrics(self._steps)
            self._experience, self._evaluated_in = self._open_experience(cleanup)
            self._config["device"], self._eval_interval = self.device.type, evaluation_interval(args)
            before = self._config if self._checkpoint else {}
            self._speedups = Speedups(
                args=args,
                device=self.device,
                kept=self._kept,
                pending=self._pending,
                allows_bfloat16=self._script.bfloat16 and before.get("precision") != "fp32",
                may_compile=self.device.type == "cpu" and self._ranks.count == 1,
                compiled=before.get("compiled", []),
                say=self._note,
                record=lambda **entries: self._loop.change_config(**entries) if self._loop else None,
            )
            check_memory(args, self._experience.spaces.obs_bytes / self._ranks.count)
            if self._checkpoint:
                require_same_task(self._checkpoint, self._experience.spaces)
            cleanup.enter_context(self._ranks.joined(self.device))
            self._cleanup = cleanup.pop_all()
        return self

    def _settle_args(self, cleanup: ExitStack) -> None:
        """Fill in the flags that depend on a stored run, the budget, an environment object or --init-from."""
        args = self._args
        if args.config:
            raise UserError("--config is for the command line. In Python, pass the values to Args directly.")
        settle_env_id(args)
        if folder := folder_to_resume(args):
            self._ranks.on_rank_0(cleanup.enter_context, lock(folder))
            self._resumed_dir, (self._config, self._checkpoint) = folder, load_run(folder, args, self._script.code)
        else:
            if args.run_dir:
                refuse_used(Path(args.run_dir))
            args.__post_init__()  # a flag may have been set since the constructor
            fit_to_budget(args)
            args.__post_init__()  # `fit_to_budget` may have changed some
            check_limits(args)
        if args.env is not None:
            fit_args_to_env(args)
        if args.init_from and not self._checkpoint:
            fit_args_to_model(args)

    def _open_experience(self, cleanup: ExitStack) -> tuple[Experience, EnvConfig]:
        """Open what the run learns from, and return it with the evaluation environment's config."""
        args, script = self._args, self._script
        example = (env_config := EnvConfig.of(args, self._config["obs_form"])).example()
        if overrides := self._settle_read_as(env_config.default_read_as(example.env, example.obs)):
            example = (env_config := env_config.reading_also(overrides)).example()
        eval_config = prepare_evaluation(args, env_config)
        self._leave_gpu_if_slower(example.spaces)
        request = BackendRequest(args, env_config, example, script.calls_envs, script.overlaps, self.device)
        share = self._ranks.share(args.num_envs)
        envs, backend, busy_cores = start_envs(request, script, eval_config, share, self._steps, self._signals)
        self.envs = self._envs = cleanup.enter_context(closing(envs))
        self.envs.stats.resume(self._checkpoint)
        self._schema = example.schema
        self._thread_limit = min(self._thread_limit, usable_cores() - busy_cores)
        self._config |= {"env_backend": backend, "env_modules": env_config.modules(example.env)}
        self._config["args"] |= env_config.settled_flags()
        return self.envs, eval_config

    def _leave_gpu_if_slower(self, spaces: Spaces) -> None:
        is_optional = self._args.device == "auto" and self.device.type == "cuda" and self._ranks.count == 1
        if is_optional and not fills_a_gpu(vars(self._args), has_images=bool(spaces.images or spaces.frame_stack)):
            self.device = CPU
            note("Note: these networks and batches are too small to gain from the GPU. --device cuda uses it anyway.")

    def _settle_read_as(self, needed: list[str]) -> list[str]:
        """Store and return the automatic --read-as values, such as "pressure=float64". A resumed run keeps its own."""
        return self._config.setdefault("read_as", needed)

    def read_dataset(self, name: str | None) -> Dataset | None:
        """Load a Minari dataset by id or folder, encoded like the run's own observations. Returns None for no name."""
        if not name:
            return None
        recorded = integration("datasets").open_dataset(name)
        data = self._load_dataset(recorded, name, self._schema, self.envs.has_masks)
        integration("dataset_tasks").warn_of_other_task(recorded, EnvConfig.of(self._args))
        if self.envs.has_masks and not data.has_masks:
            raise UserError(f"The environment gives action masks, but the dataset {name} has none. {WAY_OUT}")
        return data.with_clipped_rewards() if self.envs.clips_rewards else data

    def _load_dataset(self, recorded: Any, name: str, schema: Schema, takes_masks: bool) -> Dataset:
        data, checksum = integration("datasets").load_dataset(recorded, name, schema, takes_masks, self.device)
        if self._args.eval_episodes and not self._resumed_dir:
            integration("dataset_tasks").refuse_evaluation_episodes(recorded, self._args.seed)
        if self._config.setdefault("dataset_checksums", {}).setdefault(name, checksum) != checksum:
            raise UserError(f"The dataset {name} has changed since this run began. Put it back, or start a new run.")
        return data

    @property
    def team(self) -> Any:
        """The same object as `envs`, which is a `TeamEnvs` in a script with `TeamArgs`."""
        return self.envs

    @cached_property
    def dir(self) -> Path:
        """The run's folder. It is created on first use, so that an error during set-up leaves nothing behind."""
        if self._resumed_dir:
            return self._resumed_dir
        claimed = (
            None if self._ranks.rank else self._cleanup.enter_context(claim(self._args, self._config["algorithm"]))
        )
        return self._ranks.gather(claimed)[0]

    @property
    def step(self) -> int:
        """Steps taken so far, summed over environments."""
        return self._steps.now

    @property
    def new_steps(self) -> range:
        """The steps taken in this iteration of the loop, numbered from 1 over the whole run."""
        return range(self._steps.at_pass_start + 1, self._steps.now + 1)

    @property
    def progress(self) -> float:
        """The fraction of the budget that is used, or of --max-seconds if that is larger. Use it for schedules."""
        return self._steps.progress

    def new_updates(self, after: int, every: int, times: int = 1) -> range:
        """The updates to make in this iteration, as a range of their numbers, which count from 1 over the whole run.

        After the first `after` steps, `times` updates are due every `every` steps.
        """
        return self._steps.due(after, every, times)

    def keep(self, policy: nn.Module | None = None, **others: Any) -> None:
        """Register everything that training changes, for checkpoints. On resume, this call also restores it.

        Each part is a tensor or has a `state_dict`. When the loop starts, the caller's variables are checked for any
        that were left out. The learning rate of the first registered optimiser is logged.
        """
        if self._loop:
            raise RuntimeError("Call run.keep before the loop, or a resumed run could not restore these parts.")
        check_storable(parts := others if policy is None else {"policy": policy, **others})
        if "policy" in parts and "policy" not in self._kept:  # from here on there is something to save
            self._cleanup.enter_context(closing(self._signals)).listen(self._save_while_hung)
        self._kept |= parts
        self._scripts_frame = getattr(inspect.currentframe(), "f_back", None)  # for `_keep_or_refuse_the_rest`
        args, ranks = self._args, self._ranks
        fitting = threads_that_fit(self._kept.values(), self._thread_limit, args.num_envs // ranks.count)
        torch.set_num_threads(args.torch_threads or fitting)
        self._config["torch_threads"] = torch.get_num_threads()
        seed = derive_seed(args.seed, Stream.GLOBAL, self.step, ranks.rank, len(self._kept))
        ranks.align(parts.values(), seed)
        if self._checkpoint:
            restore(self._checkpoint, parts, self._kept, self.dir)
            restore_randomness(self._checkpoint, ranks.rank, ranks.count, seed)
        elif args.init_from and "policy" in self._kept:
            start_from(args.init_from, self._kept["policy"], parts.values(), self._experience.spaces)

    def average(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Average each tensor over torchrun's processes. Every process must call this."""
        return self._ranks.average(tensors)

    def compile(self, update: Function) -> Function:
        """Decorate an update function to apply --compile and --precision. If compiled, its results are detached."""
        return cast(Function, self._speedups.apply(update))

    def log(self, values: Mapping[str, Tensor | float]) -> None:
        """Log metrics. Values are averaged and written about every 1,000 steps. A NaN or an infinity stops the run."""
        if torch.compiler.is_compiling():
            torch._dynamo.graph_break()  # otherwise every new step count would trigger a recompile
        self._pending.add(values)

    def histogram(self, tag: str, values: Tensor) -> None:
        """Log a histogram of `values`. If it is called several times between two writes, only the last call is kept."""
        self._pending.histograms[tag] = values.detach().clone()

    def warn(self, message: str) -> None:
        """Print a warning. The same message is printed only once."""
        self._note(f"Warning: {message}")

    def _note(self, message: str) -> None:
        if message not in self._said and not self._ranks.rank:
            self._said.add(message)
            note(message)

    def unfinished(self) -> bool:
        """Whether to keep training. Also logs, evaluates and checkpoints. Call it once per iteration."""
        (loop := self._loop or self._start_loop()).leave_phase()
        if self._crowding and self._crowding.gives_way():
            self._note(GIVING_WAY)
        return loop.between_passes(STEPS_BETWEEN_POINTS, self._eval_interval)

    def updates(self, name: str, total: int) -> Iterator[int]:
        """Yield 1 to `total`, for a phase without environment steps, such as pretraining.

        It resumes where it stopped.
        """
        loop = self._loop or self._start_loop()
        return loop.count_updates(name, total, min(max(1, total // 100), STEPS_BETWEEN_POINTS))

    def stop_if_asked(self) -> None:
        """Save and stop here if a signal has arrived.

        `envs.step` does this too, so call it in long stretches of updates.
        """
        self._signals.check()

    def _save_while_hung(self, signal: int) -> None:
        (self._loop or self._start_loop()).save_while_hung(signal)

    def _start_loop(self) -> Loop:
        """End the set-up. From here on, the run writes to its folder."""
        if "policy" not in self._kept:
            raise RuntimeError("Call run.keep(policy, ...) before the loop.")
        self._keep_or_refuse_the_rest()
        self._evaluated_in.require_playable(self._kept["policy"])
        self._config |= self._speedups.settle(self._cleanup)
        if torch.get_num_threads() > 1 and not self._args.torch_threads:
            self._crowding = Crowding()
        saved, self._checkpoint = self._checkpoint, {}  # it may be large, and has been restored
        self._loop = Loop(
            args=self._args,
            path=self.dir,
            code=self._script.code,
            config=self._config,
            steps=self._steps,
            kept=self._kept,
            pending=self._pending,
            experience=self._experience,
            envs=self._envs,
            eval_config=self._evaluated_in,
            signals=self._signals,
            ranks=self._ranks,
            saved=saved,
            cleanup=self._cleanup,
        )
        return self._loop

    def _keep_or_refuse_the_rest(self) -> None:
        """Raise if something that training changes was not kept. Save other networks anyway, as they may be targets."""
        frame, self._scripts_frame = self._scripts_frame, None
        names, others = unkept_among(frame.f_locals if frame else {}, self._kept)
        if names and not self._resumed_dir:
            fix = f"Add run.keep({', '.join(f'{name}={name}' for name in names)}), and keep any optimiser in it too."
            raise UserError(f"A resumed run would start {' and '.join(names)} afresh. {fix}")
        if names:
            self.warn(f"the checkpoint lacks {' and '.join(names)}, which starts afresh.")
        self._kept |= others
        if saved := {name: part for name, part in others.items() if name in self._checkpoint.get("parts", ())}:
            restore(self._checkpoint, saved, self._kept, self.dir)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        """Let the loop save and run the final evaluation, and then close everything."""
        with self._cleanup:  # also cleans up if these lines raise
            if is_out_of_memory(error) and not (self._envs and error is self._envs.failure):
                raise UserError(OUT_OF_MEMORY) from error
            is_stopped = isinstance(error, Interrupted | WorkerDied)
            if not self._loop and self._steps.now > self._steps.at_start and (is_stopped or not error):
                self._start_loop()  # the script has taken steps outside any `unfinished` loop
            self._cleanup.__exit__(kind, error, traceback)
        if self._loop and self._loop.result:
            self.result = self._loop.result
