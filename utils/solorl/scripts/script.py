"""What a script says of itself."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, InitVar, dataclass
from typing import Any

from solorl.scripts.code import Code
from solorl.spaces.spaces import ActionKind, Spaces


@dataclass
class Script:
    """Declare it once, as `SCRIPT = solorl.Script(globals(), ...)`. A run refuses what it does not declare."""

    script_globals: InitVar[dict[str, Any]]
    family: str
    """Names the module that evaluates the model, `evals.<family>_eval`."""
    actions: Sequence[ActionKind]
    """Any of "continuous", "discrete", "multi_discrete" and "mixed"."""
    _: KW_ONLY
    needs_bounds: bool = False
    """It refuses continuous actions that are open on a side, so advice leaves it out for those."""
    masks: bool = False
    """It honours `envs.mask`."""
    memory: bool = False
    """Its policy carries a state from step to step."""
    images: bool = False
    """It takes each image in an observation as a field of its own, beside one vector of all the rest."""
    fields: bool = False
    """It takes each part of a Dict or Tuple observation as a field of its own."""
    goals: bool = False
    """It relabels goals, so advice names it first for an environment that has them, and else not at all."""
    scales_rewards: bool | str = "norm_reward"
    """True, or the name of a flag, if it is indifferent to the size of rewards. Else a run warns of extreme ones."""
    calls_envs: bool = False
    """It uses `envs.call`, `envs.set_attr`, `envs.apply` or `Hindsight`, which need Python environments."""
    overlaps: bool = False
    """It updates between `envs.send` and `envs.receive`, so torch and the environments each get their own cores."""
    distributed: bool = False
    """It can share its work under torchrun."""
    bfloat16: bool = False
    """It is known to learn with its wide layers in bfloat16, so --precision auto may take that."""
    first_choice: bool = False
    """Advice names it before the other scripts that fit."""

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
