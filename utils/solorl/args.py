"""The flags that every script takes, and their validation."""

import dataclasses
import json
import math
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar, Union, get_args, get_origin, get_type_hints

from tyro.conf import Suppress

from solorl.budget import ByBudget
from solorl.errors import UserError, near_match
from solorl.system import memory_bytes

GIVEN = "given in Python"  # stored in place of an environment object or factory
NO_ENV = "none"  # the --env-id of an offline run that has no environment
EVALUATIONS = 20  # per run, if it needs periodic evaluations and has no --eval-interval
FLOAT32_MAX = 3e38
BYTES_PER_WEIGHT = 8  # float32, plus its gradient or its noise
BUDGET_FLAGS = {"step": "--total-timesteps", "update": "--total-updates"}
ResetOptions = dict[str, Any] | list[dict[str, Any]]
ITS_OWN = "dataset"
LOCATION = {"resume", "auto_resume", "run_dir"}
BUDGET = {"total_timesteps", "total_updates", "stop_at_return", "patience", "max_seconds"}
CONSENT = ("upload_model", "hf_public", "share_env_kwargs")  # valid for one command, never read from a stored run
# Flags that may change when a run resumes. They include the budget, so that a run can be extended.
ADJUSTABLE = {
    *BUDGET,
    *("env_backend", "env_workers", "ray_address", "device", "cuda", "compile", "torch_threads"),
    *("checkpoint_seconds", "save_model", "keep_models", "eval_episodes", "eval_interval", "capture_video", "log_info"),
    *("track", "wandb_project_name", "wandb_entity", "hf_entity", *CONSENT),
}


@dataclass(frozen=True)
class Range:
    low: float
    high: float = math.inf

    def __str__(self) -> str:
        return f"at least {self.low}" if self.high == math.inf else f"between {self.low} and {self.high}"


@dataclass(frozen=True)
class Limit:
    """A sanity bound, past which a run would never finish or learn nothing. Unlike a `Range`, only new runs get it."""

    most: float = math.inf
    above: float = -math.inf


Count = Annotated[int, Range(1)]
Whole = Annotated[int, Range(0)]
Fraction = Annotated[float, Range(0, 1)]
NonNegative = Annotated[float, Range(0)]
Depth = Annotated[Count, Limit(256)]
Repeats = Annotated[Count, Limit(10_000)]
Width = Annotated[Count, Limit(16_384)]
Size = Annotated[Count, Limit(2**20)]
Rate = Annotated[Fraction, Limit(above=0)]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def words_of(given: str | Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def parse_wrappers(words: Sequence[str]) -> list[tuple[str, dict[str, Any]]]:
    """Each module:Class may be followed by its arguments as a JSON object, in the same word or the next."""
    wrappers: list[tuple[str, dict[str, Any]]] = []
    for word in words:
        name, brace, rest = word.strip().partition("{")
        if name:
            wrappers.append((name.strip(), {}))
        if brace and not wrappers:
            raise UserError("--env-wrapper takes module:Class first, and then its arguments.")
        if brace:
            try:
                wrappers[-1][1].update(json.loads(brace + rest))
            except json.JSONDecodeError as error:
                raise UserError(f"""--env-wrapper takes JSON such as '{{"stack_size": 4}}', not {word}""") from error
    return wrappers


def kinds_in(hint: Any) -> list[Any]:
    """The members of a union other than None, or the type itself if it is not a union."""
    is_union = get_origin(hint) in (Union, UnionType)
    return [kind for kind in get_args(hint) if kind is not NoneType] if is_union else [hint]


def check_ranges(args: Any) -> None:
    """Check each field of a dataclass against the range or choices in its type, and turn 1e6 into an integer."""
    for name, hint in get_type_hints(type(args), include_extras=True).items():
        value = vars(args)[name] = plain_number(getattr(args, name))
        if isinstance(value, str) and all(get_origin(kind) in (dict, list) for kind in kinds_in(hint)):
            raise UserError(f"{flag(name)} takes a dict in Python, not the text {value!r}.")
        if len(kinds_in(hint)) > 1 or (value is None and NoneType in get_args(hint)):
            continue
        (hint,) = kinds_in(hint)
        if get_origin(hint) is Literal and value not in get_args(hint):
            raise UserError(f"{flag(name)} must be one of {', '.join(map(str, get_args(hint)))}, not {value!r}.")
        kind, *marks = get_args(hint) if get_origin(hint) is Annotated else (hint,)
        if isinstance(value, int) and abs(value) > sys.float_info.max:
            raise UserError(f"{flag(name)} is too large.")
        if kind in (int, float) and (not isinstance(value, int | float) or math.isnan(value)):
            raise UserError(f"{flag(name)} must be a number, not {value!r}.")
        if kind is bool and isinstance(value, str):
            raise UserError(f"{flag(name)} must be True or False, not the text {value!r}.")
        for allowed in (mark for mark in marks if isinstance(mark, Range)):
            if math.isinf(value) or not allowed.low <= value <= allowed.high:
                raise UserError(f"{flag(name)} must be {'finite' if math.isinf(value) else allowed}, not {value}.")
        if kind is int and isinstance(value, float):
            if not value.is_integer():
                raise UserError(f"{flag(name)} must be a whole number, not {value}.")
            setattr(args, name, int(value))


def _as_bounds(given: Any) -> tuple[float, float]:
    with suppress(TypeError, ValueError):
        low, high = map(float, given)
        if -math.inf < low < high < math.inf:
            return low, high
    raise UserError(f"--action-bounds takes two finite numbers, the lower one first, not {given!r}.")


def check_limits(args: Any) -> None:
    """Check a new run's flags against each `Limit` in their types, including those declared in base classes."""
    for base in type(args).__mro__:
        for name, hint in get_type_hints(base, include_extras=True).items():
            marks = () if (value := getattr(args, name)) is None else get_args(kinds_in(hint)[0])
            for limit in (mark for mark in marks if isinstance(mark, Limit)):
                if value > limit.most:
                    raise UserError(f"{flag(name)} can be {limit.most:,} at most.")
                if value <= limit.above:
                    raise UserError(f"{flag(name)} must be above {limit.above}, or nothing would be learned.")
    for name in vars(args).keys() - Args.__dataclass_fields__.keys():
        if isinstance(value := getattr(args, name), int | float) and FLOAT32_MAX < abs(value) < math.inf:
            raise UserError(f"{flag(name)} is too large for the 32-bit numbers that networks use.")
    if getattr(args, "buffer_size", math.inf) < getattr(args, "batch_size", 0):
        raise UserError("--buffer-size must be at least --batch-size, or batches would repeat transitions.")


def check_memory(args: Any, obs_bytes: float) -> None:
    """Refuse a run that cannot fit in memory. The system would overcommit, and kill the run later.

    The estimates are lower bounds. They are products of several flags, so they go by the flags' usual names.
    """
    given = {name: value for name, value in vars(args).items() if isinstance(value, int)}
    needs: dict[tuple[str, ...], float] = {
        names: 2 * obs_bytes * math.prod(given.get(name, 1) for name in names)
        for names in (("num_envs", "num_steps"), ("batch_size", "n_step"))
    }
    copies = given.get("population_size", 1) * given.get("num_directions", 1)
    for width in ("hidden_size", "critic_hidden_size"):
        weights = given.get(width, 0) ** 2 * (given.get("num_layers", 1) - 1) * copies
        needs[width, "num_layers", "population_size", "num_directions"] = BYTES_PER_WEIGHT * weights
    for names, needed in needs.items():
        if needed > (memory := memory_bytes()):
            raise UserError(
                f"This run needs over {needed / 1e9:,.0f} GB of memory, and the limit here is {memory / 1e9:,.1f} GB. "
                f"Lower {' or '.join(flag(name) for name in names if name in given)}."
            )


@dataclass(kw_only=True)
class Args:
    """The flags that every script takes."""

    env_adapter = ""  # not a flag: the adapter in integrations/ that a subclass's environments go through
    budget_unit = "step"  # not a flag
    _given = frozenset[str]()  # see `given_names`

    env: Suppress[Any] = None
    """Python only: an environment, or a function that makes one; env_id is then only a label"""
    eval_env: Suppress[Any] = None
    """Python only: like env, for evaluation"""
    config: str | None = None
    """a TOML, YAML or JSON file with flags as its keys, or a run's config.json; command-line flags override it"""
    env_id: str = "CartPole-v1"
    """a gymnasium id, module:Class, or module:Name-v0 to import the module that registers it"""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """keyword arguments for the environment's constructor"""
    reset_options: ResetOptions = field(default_factory=dict)
    """the options passed to every reset, or a list with one entry for each environment"""
    env_wrapper: tuple[str, ...] = ()
    """wrappers as module:Class, innermost first, each followed by any arguments as JSON"""
    read_as: tuple[str, ...] = ()
    """how to read observations: [NAME=]hw, [t]hwc, [t]chw, vector, float64, skip, set[:SIZE] or graph:NODES:EDGES"""
    action_mask: bool = True
    """use the environment's action masks, if it provides any"""
    action_bounds: tuple[float, float] | None = None
    """LOW HIGH: narrow the bounds of continuous actions to this range"""
    log_info: tuple[str, ...] = ()
    """info keys to log and evaluate: KEY at an episode's end, or KEY:sum, :max, :min, :mean or :any over its steps"""
    max_episode_steps: Count | None = None
    """the episode time limit; overrides the registered one"""
    env_backend: Literal["auto", "envpool", "sync", "async", "native", "ray", "jax"] = "auto"
    """what steps the environments: envpool, this process (sync), workers (async), their vector class, Ray or JAX"""
    env_workers: Annotated[int, Range(1, 1024)] | None = None
    """threads for envpool, or processes for async and ray; by default, one for each available core"""
    ray_address: str | None = None
    """the cluster for --env-backend ray, as host:port or auto; by default, a private one is started"""
    num_envs: Annotated[Count, Limit(131_072)] = 1
    """number of parallel environments"""
    total_timesteps: Count = 500_000
    """the training budget, in steps summed over all environments"""
    stop_at_return: float | None = None
    """stop early once an evaluation's mean return reaches this value"""
    patience: Count | None = None
    """stop early, and keep the best model, after this many evaluations in a row without improvement"""
    max_seconds: NonNegative | None = None
    """a limit on training time, in seconds; schedules follow this or the budget, whichever is closer to its end"""
    seed: Whole = 1
    """the seed of all randomness in the run"""

    run_dir: str | None = None
    """the folder for the run's files; by default, a new one under runs/"""
    exp_name: str | None = None
    """replaces the script's name in the name of a new run folder"""
    resume: str | None = None
    """the folder of a run to resume; no other flag is needed"""
    auto_resume: bool = False
    """resume the run in --run-dir if there is one, or else start it"""
    checkpoint_seconds: NonNegative = 60.0
    """seconds between checkpoints; from 60 up, lengthened if saving would take over 4% of the time"""
    save_model: bool = True
    """write model.pt with every checkpoint"""
    keep_models: bool = False
    """keep the model from every evaluation in models/, not only the best"""
    init_from: str | None = None
    """a model file or run folder to initialise the policy from"""
    eval_episodes: Annotated[Whole, Limit(131_072)] = 10
    """episodes in each evaluation; 0 turns evaluation off"""
    eval_interval: Whole = 0
    """steps between evaluations; 0 evaluates only at the end, or 20 times with early stopping or a cost limit"""
    eval_env_id: str | None = None
    """a held-out environment to evaluate in, instead of --env-id"""
    eval_env_kwargs: dict[str, Any] | None = None
    """keyword arguments for the evaluation environment; if it has the same id, they are merged over --env-kwargs"""
    capture_video: bool = False
    """record a video of the first episode of each evaluation"""
    track: bool = False
    """also log the metrics to Weights & Biases"""
    wandb_project_name: str = "solorl"
    """the Weights & Biases project"""
    wandb_entity: str | None = None
    """the Weights & Biases team"""
    upload_model: bool = False
    """upload the finished model to a private repository on the Hugging Face Hub"""
    hf_public: bool = False
    """make the uploaded repository public"""
    hf_entity: str | None = None
    """the Hugging Face user or organisation to publish under; by default, the one that is logged in"""
    share_env_kwargs: bool = False
    """include string arguments of environments and wrappers in what is sent to the Hub and Weights & Biases"""

    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """the training device; auto uses CUDA if it is available and the networks or batches are large enough"""
    cuda: bool = True
    """--no-cuda makes --device auto use the CPU"""
    compile: bool | None = None
    """use torch.compile for updates; by default, only on a CPU with a C++ compiler, if the run is long enough"""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """the precision of wide hidden layers during updates; auto uses bf16 if the CPU and the script support it"""
    torch_threads: Annotated[int, Range(1, 1024)] | None = None
    """CPU threads for torch; by default, chosen from the network size, and 1 while other programs use the cores"""

    def __new__(cls, **given: Any) -> Self:
        for name in given.keys() - cls.__dataclass_fields__.keys():
            raise UserError(f"Args has no {name}.{near_match(name, cls.__dataclass_fields__)}")
        # On resume, a value that was passed must be told apart from a default that happens to equal it.
        args = super().__new__(cls)
        args._given = frozenset(given)
        return args

    def __post_init__(self) -> None:
        check_ranges(self)
        self.env_wrapper, self.log_info = words_of(self.env_wrapper), words_of(self.log_info)
        if self.action_bounds is not None:
            self.action_bounds = _as_bounds(self.action_bounds)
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
    """--eval-interval, or by default the interval that gives EVALUATIONS if the run needs them, and otherwise 0."""
    needs_some = args.stop_at_return is not None or args.patience
    needs_some = needs_some or (args.budget_unit == "update" and args.eval_episodes)  # its only source of returns
    needs_some = needs_some or (cost_limit_of(args) and args.eval_episodes)  # the last model may be over the limit
    return args.eval_interval or (max(1, args.total_timesteps // EVALUATIONS) if needs_some else 0)


@dataclass(kw_only=True)
class CostArgs(Args):
    """The flags of a script with a cost constraint.

    Evaluations rank models by excess cost first, and then by return.
    """

    env_id: str = "solorl.tasks:Delivery-v0"
    """a gymnasium id, module:Class, or module:Name-v0 to import the module that registers it"""
    cost_limit: float = 25.0
    """the limit on the mean episode cost, which is summed over steps; inf sets no limit"""
    cost_key: str = "cost"
    """the key in each step's info that holds its cost"""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cost_limit == -math.inf:
            raise UserError("No policy can meet --cost-limit -inf.")
        if (limit := cost_limit_of(self)) and limit.key not in self.log_info:
            self.log_info += (limit.key,)


class CostLimit(NamedTuple):
    key: str
    """The --log-info key of an episode's total cost."""
    most: float


def cost_limit_of(args: Args) -> CostLimit | None:
    if isinstance(args, CostArgs) and args.cost_limit < math.inf:
        return CostLimit(f"{args.cost_key}:sum", args.cost_limit)
    return None


@dataclass(kw_only=True)
class OfflineArgs(Args):
    """The flags of a script that learns from a dataset."""

    budget_unit = "update"

    dataset: str = ""
    """a Minari id, such as mine/hopper-v0, or a dataset's folder"""
    total_updates: Count = 100_000
    """the training budget, in gradient updates"""
    env_id: str = ITS_OWN
    """the evaluation environment: a gymnasium id, none, or dataset for the one that the dataset names, if any"""
    eval_interval: Whole = 0
    """updates between evaluations; 0 uses a twentieth of the budget"""

    # Not flags here, since training steps no environment.
    total_timesteps: int = field(init=False, default=1)
    num_envs: int = field(init=False, default=1)
    env_backend: Literal["sync"] = field(init=False, default="sync")
    env_workers: None = field(init=False, default=None)
    ray_address: None = field(init=False, default=None)
    action_bounds: None = field(init=False, default=None)

    def __post_init__(self) -> None:
        if isinstance(self.reset_options, list):
            raise UserError("--reset-options takes one set of options in this script, not a list.")
        super().__post_init__()
        self.total_timesteps = self.total_updates  # the run's clock and the tools read this
        if self.env_id == ITS_OWN:
            self._given -= {"env_id"}  # a resumed run uses its stored id


DERIVED = [name for name, field in OfflineArgs.__dataclass_fields__.items() if not field.init]


def given_names(args: Args) -> set[str]:
    """The flags that were typed, passed to the constructor or set afterwards."""
    defaults = type(args)()
    changed = {f.name for f in dataclasses.fields(args) if getattr(args, f.name) != getattr(defaults, f.name)}
    return {name for name in changed | args._given if not isinstance(getattr(args, name), ByBudget)}


def plain_number(value: Any) -> Any:
    """Convert a NumPy scalar to a Python one. Any other value is returned unchanged."""
    return value.item() if type(value).__module__ == "numpy" and getattr(value, "shape", None) == () else value
