"""The flags that every script takes."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from tyro.conf import Suppress

from solorl.flags.ranges import Count, NonNegative, Whole, check_ranges, words_of
from solorl.flags.values import encoded
from solorl.system.errors import UserError, near_match

FORMAT_1 = "as in format 1"  # how its runs read observations: flat, text too, or as frames from 0 to 255
GIVEN = "given in Python"  # stands for an environment in a stored run
NO_ENV = "none"  # the id where a run on recorded data has no environment
EVALUATIONS = 20
BUDGET_FLAGS = {"step": "--total-timesteps", "update": "--total-updates"}
ResetOptions = dict[str, Any] | list[dict[str, Any]]


@dataclass(kw_only=True)
class Args:
    """The flags that every script takes."""

    env_adapter = ""  # no flag: a subclass names the package in envs/adapters that its environments go through
    budget_unit = "step"  # no flag either

    env: Suppress[Any] = None
    """from Python only: an environment, or a function that makes one; env_id is then only its name"""
    eval_env: Suppress[Any] = None
    """from Python only: the same, for evaluation"""
    config: str | None = None
    """a TOML, YAML or JSON file with flags as its keys, or a run's config.json; flags beside it win"""
    env_id: str = "CartPole-v1"
    """a gymnasium id, module:Class, or module:Name-v0 to import the module that registers it"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the environment's constructor"""
    reset_options: ResetOptions = field(default_factory=dict)
    """options for every reset, or a list with an entry for each environment"""
    env_wrapper: tuple[str, ...] = ()
    """wrappers as module:Class, innermost first, each followed by any arguments as JSON"""
    read_as: tuple[str, ...] = ()
    """how to read an observation or its parts, as [NAME=]hwc, chw, hw, thwc, tchw, vector, float64 or skip"""
    action_mask: bool = True
    """honour the environment's action masks, if it gives any"""
    log_info: tuple[str, ...] = ()
    """info entries to log and evaluate: KEY for its last step, or KEY:sum, :max, :min, :mean or :any of an episode"""
    max_episode_steps: Count | None = None
    """a time limit, in place of the registered one"""
    env_backend: Literal["auto", "envpool", "sync", "async", "native", "ray", "jax"] = "auto"
    """what steps the environments: envpool's threads, this process, worker processes, their vector class, Ray or JAX"""
    env_workers: Count | None = None
    """threads for envpool, or processes for async and ray; by default, as many as there are cores to spare"""
    ray_address: str | None = None
    """the cluster for --env-backend ray, as host:port or auto; a private one starts unless given"""
    num_envs: Count = 1
    """parallel environments"""
    total_timesteps: Count = 500_000
    """the budget, in steps summed over environments"""
    stop_at_return: float | None = None
    """end early, at an evaluation with this mean return or more"""
    patience: Count | None = None
    """end early with the best model, after this many evaluations in a row that are no better"""
    max_seconds: NonNegative | None = None
    """a second budget, in seconds of training; schedules follow whichever budget is further spent"""
    seed: Whole = 1
    """the seed of all randomness in the run"""

    run_dir: str | None = None
    """where the run's files go; a new folder under runs/ unless given"""
    exp_name: str | None = None
    """replaces the script's name in the name of a new run folder"""
    resume: str | None = None
    """a run folder to continue; needs no other flag"""
    auto_resume: bool = False
    """continue the run in --run-dir if there is one, else start it"""
    checkpoint_seconds: NonNegative = 60.0
    """seconds between checkpoints"""
    save_model: bool = True
    """write model.pt with every checkpoint"""
    keep_models: bool = False
    """keep the model of every evaluation in models/, and not only the best"""
    init_from: str | None = None
    """a model file or run folder, whose policy this run starts from"""
    eval_episodes: Whole = 10
    """episodes in each evaluation; 0 turns evaluation off"""
    eval_interval: Whole = 0
    """steps between evaluations; 0 evaluates at the end only"""
    eval_env_id: str | None = None
    """a held-out environment for every evaluation, in place of --env-id"""
    eval_env_kwargs: dict[str, Any] | None = None
    """arguments for the evaluation environment; if it has the same id, they override those of --env-kwargs"""
    capture_video: bool = False
    """record a video of the first episode of each evaluation"""
    track: bool = False
    """send the charts to Weights & Biases too"""
    wandb_project_name: str = "solorl"
    """the Weights & Biases project"""
    wandb_entity: str | None = None
    """the Weights & Biases team"""
    upload_model: bool = False
    """upload the finished model to a private repository on the Hugging Face Hub"""
    hf_public: bool = False
    """make that repository public"""
    hf_entity: str | None = None
    """the Hugging Face user or organisation to publish under; by default, the one that is logged in"""
    share_env_kwargs: bool = False
    """let text in the arguments of environments and wrappers go to the Hub and to Weights & Biases"""

    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """where the networks train; auto takes CUDA if it is there"""
    cuda: bool = True
    """--no-cuda keeps --device auto on the CPU"""
    compile: bool = False
    """run each update through torch.compile; on a CPU this needs a C++ compiler"""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """the precision of wide layers in updates; auto takes bf16 only in scripts tried with it, such as flash_sac.py"""
    torch_threads: Count | None = None
    """CPU threads for torch; by default, chosen from the networks' size. Set it to 1 if runs share cores"""

    def __new__(cls, **given: Any) -> Self:
        for name in given.keys() - cls.__dataclass_fields__.keys():
            raise UserError(f"Args has no {name}.{near_match(name, cls.__dataclass_fields__)}")
        # A resumed run must tell a value that was asked for from a default that happens to equal it.
        args = super().__new__(cls)
        vars(args)["_given"] = set(given)
        return args

    def __post_init__(self) -> None:
        check_ranges(self)
        self.env_wrapper, self.log_info = words_of(self.env_wrapper), words_of(self.log_info)
        if not self.eval_episodes and (self.stop_at_return is not None or self.patience):
            raise UserError("--stop-at-return and --patience need --eval-episodes of at least 1.")
        if isinstance(self.reset_options, list) and len(self.reset_options) != self.num_envs and not self.resume:
            count = len(self.reset_options)
            raise UserError(f"--reset-options lists {count} entries, one for each environment. Add --num-envs {count}.")
        if self.resume and self.run_dir and Path(self.resume).resolve() != Path(self.run_dir).resolve():
            raise UserError("A resumed run stays in its own folder: leave out --run-dir.")
        if self.auto_resume and not (self.run_dir or self.resume):
            raise UserError("--auto-resume needs --run-dir, to know where to look.")
        if not self.eval_episodes and (self.capture_video or self.eval_interval or self.keep_models):
            raise UserError("--capture-video, --keep-models and --eval-interval need --eval-episodes of at least 1.")
        if self.ray_address and self.env_backend != "ray" and not self.resume:
            raise UserError("--ray-address needs --env-backend ray.")
        if self.hf_public and not self.upload_model:
            raise UserError("--hf-public needs --upload-model.")
        if self.device == "cuda" and not self.cuda:
            raise UserError("--device cuda contradicts --no-cuda: leave one out.")


AnyArgs = TypeVar("AnyArgs", bound=Args)


def evaluation_interval(args: Args) -> int:
    """A rule for ending early that needs evaluations gets EVALUATIONS, unless an interval is given."""
    needs_some = args.stop_at_return is not None or args.patience
    needs_some = needs_some or (args.budget_unit == "update" and args.eval_episodes)  # it has no other returns to chart
    return args.eval_interval or (max(1, args.total_timesteps // EVALUATIONS) if needs_some else 0)


def to_stored(args: Args) -> dict[str, Any]:
    """Every flag, as JSON values."""
    given = {name: GIVEN for name in ("env", "eval_env") if getattr(args, name) is not None}
    return {f.name: encoded(given.get(f.name) or getattr(args, f.name), f.name) for f in dataclasses.fields(args)}
