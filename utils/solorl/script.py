"""`Script`, which declares what a script supports, and advice on which of the shipped scripts fit an environment."""

import ast
import importlib
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, InitVar, dataclass
from typing import Any

from solorl.errors import UserError
from solorl.masks import WAY_OUT
from solorl.provenance import Code, shipped_scripts
from solorl.spaces import UNBOUNDED, ActionKind, Spaces


@dataclass
class Script:
    """Declares what a script supports: `SCRIPT = solorl.Script(globals(), ...)`.

    A run rejects an environment whose actions or masks the script does not declare. The declarations also decide which
    scripts `solorl check` and error messages recommend.
    """

    script_globals: InitVar[dict[str, Any]]
    family: str
    """Selects the module that evaluates the model, `evals.<family>_eval`."""
    actions: Sequence[ActionKind]
    """The supported action kinds: any of "continuous", "discrete", "multi_discrete" and "mixed"."""
    _: KW_ONLY
    needs_bounds: bool = False
    """The script needs bounded continuous actions, so it is not recommended for unbounded ones."""
    masks: bool = False
    """The script applies `envs.mask`."""
    memory: bool = False
    """The policy carries a state from step to step."""
    images: bool = False
    """Each image, set and graph in an observation arrives as a separate field, and the other parts as one vector."""
    fields: bool = False
    """Each part of a Dict or Tuple observation arrives as a separate field."""
    goals: bool = False
    """The script relabels goals. It is recommended first for environments with goals, and never for others."""
    scales_rewards: bool | str = "norm_reward"
    """True if reward scale does not matter, or the name of the flag that makes it so.

    Otherwise extreme rewards warn.
    """
    calls_envs: bool = False
    """The script uses `envs.call`, `envs.set_attr`, `envs.apply` or `Hindsight`, which need Python environments."""
    overlaps: bool = False
    """The script updates between `envs.send` and `envs.receive`, so torch and the environments get separate cores."""
    distributed: bool = False
    """The script supports several processes under torchrun."""
    bfloat16: bool = False
    """The script is known to learn with its wide layers in bfloat16, so --precision auto may choose that."""
    first_choice: bool = False
    """The script is recommended before others that fit."""
    sample_efficient: bool = False
    """The script is recommended first when environment steps are scarce or slow."""
    sb3: str = ""
    """The algorithm's name in Stable-Baselines3, if the script can load RL Zoo files and that library's models."""

    def __post_init__(self, script_globals: dict[str, Any]) -> None:
        self.code = Code.of(script_globals)

    @property
    def obs_form(self) -> str:
        return "fields" if self.fields else "images" if self.images else "flat"

    def takes_actions(self, spaces: Spaces) -> bool:
        return spaces.action_kind in self.actions or bool(spaces.action_fields and "mixed" in self.actions)

    def fits(self, spaces: Spaces, has_masks: bool) -> bool:
        each = spaces.agents.values() or [spaces]
        can_mask = self.masks and any(own.action_choices for own in each)
        return all(map(self.takes_actions, each)) and (can_mask or not has_masks)


@dataclass(frozen=True)
class Entry:
    name: str
    args_base: str
    """The solorl class that its `Args` derives from, which decides how it sees an environment."""
    script: Script
    flags: set[str]
    """The flags that its `Args` adds or redefines."""

    def module(self) -> Any:
        """Import the script, for a tool that runs it in the tool's own process."""
        return importlib.import_module(f"algos.{self.name}")


def catalog() -> list[Entry]:
    """The shipped scripts: first choices first, and then the more specialised, which support fewer action kinds."""
    entries = [entry for name, path in shipped_scripts().items() if (entry := _read(name, path.read_bytes()))]
    return sorted(entries, key=lambda entry: (not entry.script.first_choice, len(entry.script.actions)))


def _read(name: str, source: bytes) -> Entry | None:
    try:
        body = ast.parse(source).body
        (args,) = (node for node in body if isinstance(node, ast.ClassDef) and node.name == "Args")
        calls = (node.value for node in body if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call))
        (call,) = (call for call in calls if ast.unparse(call.func) == "solorl.Script")
        declared = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
        flags = {ast.unparse(node.target) for node in args.body if isinstance(node, ast.AnnAssign)}
        return Entry(name, ast.unparse(args.bases[0]).removeprefix("solorl."), Script({}, **declared), flags)
    except (SyntaxError, TypeError, ValueError, IndexError):  # a user's own file in algos/ may not follow the pattern
        return None


def scripts_that_fit(args_base: str, spaces: Spaces, has_masks: bool) -> list[str]:
    """The names of the scripts that support these spaces. Images, sets and graphs need a script with an encoder."""
    entries = [entry for entry in catalog() if entry.args_base == args_base and entry.script.fits(spaces, has_masks)]
    if any(abs(bound) >= UNBOUNDED for bound in (*spaces.action_low, *spaces.action_high)):
        entries = [entry for entry in entries if not entry.script.needs_bounds]
    has_goals = all(f"{name}_goal: " in spaces.obs_layout for name in ("achieved", "desired"))
    entries = [e for e in entries if e.script.goals and has_goals] + [e for e in entries if not e.script.goals]
    needs_encoder = args_base != "PixelArgs" and spaces.needs_encoder
    return [entry.name for entry in entries if entry.script.images or not needs_encoder]


def listed(names: Iterable[str]) -> str:
    *others, last = [f"{name}.py" for name in names] or ["another script"]
    return f"{', '.join(others)} or {last}" if others else last


def advice(args_base: str) -> str:
    """Recommend scripts when the spaces are not known yet. If five or more qualify, only first choices are named."""
    entries = [entry for entry in catalog() if entry.args_base == args_base]
    return f"Use {listed(entry.name for entry in entries if entry.script.first_choice or len(entries) < 5)}."


def require_fit(script: Script, env_id: str, spaces: Spaces, has_masks: bool, args_base: str) -> None:
    """If `script` does not support the environment, raise an error that says why and lists the scripts that do."""
    if script.fits(spaces, has_masks):
        return
    name, each = script.code.name, spaces.agents.values() or [spaces]
    if has_masks and not any(own.action_choices for own in each):
        raise UserError(f"{env_id} gives action masks, which cannot apply to its continuous actions. {WAY_OUT}")
    instead = f"Use {listed(scripts_that_fit(args_base, spaces, has_masks))}."
    for own in each:
        if not script.takes_actions(own):
            found = f"{own.action_kind.replace('_', '-')} actions, {own.action_layout}"
            raise UserError(f"{env_id} has {found}, which {name}.py cannot learn. {instead}")
    raise UserError(f"{env_id} gives action masks, which {name}.py cannot honour. {instead} {WAY_OUT}")
