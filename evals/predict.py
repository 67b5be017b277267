"""`evals.load`: a model that maps NumPy observations to actions, without an environment."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Tuple
from gymnasium.vector.utils import concatenate, create_empty_array

from evals.layouts import schema_for
from evals.models import load_policy
from solorl.errors import UserError
from solorl.evaluation import ORIGIN, samples
from solorl.masks import MASK_KEY, MaskReader
from solorl.records import by_path, map_fields
from solorl.spaces import Spaces


def load(path: str | Path, *, script: str | Path | None = None) -> "Model":
    """Load a model file or run folder as a `Model`, which has `predict`.

    If an edited copy of a script trained the model, pass that file as `script`.
    """
    if not isinstance(path, str | os.PathLike):
        raise UserError(f"load takes a path, such as result.run_dir, not a {type(path).__name__}.")
    return Model(load_policy(path, script=script))


class Model:
    """A trained policy that acts on NumPy observations, without an environment. `evals.load` returns one."""

    policy: Any
    """The script's `Policy`."""

    def __init__(self, policy: Any) -> None:
        self.policy, self._origin = policy, getattr(policy, ORIGIN)
        self._spaces = spaces = Spaces.from_stored(self._origin["spaces"])
        if spaces.agents:
            raise UserError(
                "predict supports one agent only. For a multi-agent model, use solorl.Player or export the model."
            )
        self._schema = schema_for(spaces, self._origin["env"]["obs_form"], self._origin["env"].get("read_as", ()))
        self._masks = MaskReader(self._schema, spaces.action_choices, None)

    def __repr__(self) -> str:
        return f"A model of {self._origin['algorithm']}.py, for {self._spaces}"

    @torch.no_grad()
    def predict(
        self,
        obs: Any,
        state: np.ndarray | None = None,
        deterministic: bool | None = None,
        *,
        mask: Any = None,
        episode_start: Any = None,
    ) -> tuple[Any, np.ndarray | None]:
        """Return `(action, state)` for one observation or a batch. The action can go straight to `env.step`.

        In a batch, each part of the observation has a leading axis, as in a gymnasium vector environment. `state` is
        the recurrent state: pass None at first, and then the one that was last returned. It is always None for a policy
        without memory, and is reset in the rows where `episode_start` is true. A model that was trained with action
        masks needs `mask`, unless the observation contains it.
        """
        if not isinstance(deterministic, bool | np.bool_ | None):
            raise UserError("The third argument of predict is deterministic. Pass episode_start and mask by name.")
        obs = _with_text_keys(obs)
        rows = self._rows_of(obs)
        fields = self._schema.encode(obs, rows)
        if not all(np.isfinite(x).all() for x in by_path({"obs": fields}).values()):
            raise UserError("The observation has a NaN or an infinity.")
        inputs = map_fields(lambda x: torch.from_numpy(x if rows else x[None]), fields)
        memory = None if state is None else self._state_rows(state, episode_start, rows)
        allowed = self._mask_rows(obs, mask, rows)
        stochastic = samples(self.policy) if deterministic is None else not deterministic
        action, memory = self.policy.act(inputs, memory, allowed, stochastic=stochastic)
        actions, space = self._schema.decode(action.numpy()), self._schema.action_space
        state = None if memory is None else memory.numpy()
        if not rows:
            return actions[0], None if state is None else state[0]
        batch: Any = create_empty_array(space, len(actions))
        return concatenate(space, actions, batch), state

    def _rows_of(self, obs: Any) -> tuple[int, ...]:
        """Validate `obs`. Returns `(batch_size,)` for a batch, and `()` for a single observation."""
        found, space = set(), self._schema.observation_space
        if isinstance(obs, tuple) and len(obs) == 2 and isinstance(obs[1], dict) and not isinstance(space, Tuple):
            raise UserError("This is the pair that reset returns. Pass only the observation to predict.")
        if isinstance(space, Tuple) and isinstance(obs, tuple | list) and len(obs) != len(space):
            raise UserError(f"The observation has {len(obs)} parts. The model needs {self._spaces.obs_layout}.")
        for leaf in self._schema.parts:
            name, own = f"The observation {leaf.name}".strip(), leaf.space.shape
            try:
                shape = np.shape(leaf.of(obs)) if own is not None else ()
            except (LookupError, TypeError, ValueError) as error:
                raise UserError(f"{name} is missing. The model needs {self._spaces.obs_layout}.") from error
            if own is not None and own not in (shape, shape[1:]):
                raise UserError(f"{name} has the shape {shape}. The model needs {own}, or a batch of those.")
            found.add(shape[: len(shape) - len(own or ())])
        for table in self._schema.tables:
            try:
                found.add(() if table.is_one(value := table.leaf.of(obs)) else (len(value),))
            except (LookupError, TypeError) as error:
                raise UserError(f"The model needs {self._spaces}, not {obs!r}.") from error
        if len(found) > 1 or (0,) in found:
            raise UserError("Each part of a batch needs the same number of rows, and at least one.")
        return found.pop()

    def _state_rows(self, state: Any, episode_start: Any, rows: tuple[int, ...]) -> torch.Tensor:
        if np.ndim(state) <= len(rows) or np.shape(state)[: len(rows)] != rows:
            raise UserError("state takes None, or the state that predict last returned for the same batch size.")
        memory = torch.tensor(np.array(state if rows else [state], np.float32))
        if episode_start is not None:
            memory[torch.tensor(np.broadcast_to(episode_start, len(memory)).astype(bool))] = 0
        return memory

    def _mask_rows(self, obs: Any, mask: Any, rows: tuple[int, ...]) -> torch.Tensor | None:
        if mask is None and self._origin["has_masks"] and isinstance(obs, Mapping):
            mask = obs.get(MASK_KEY)
        if mask is None and self._origin["has_masks"]:
            raise UserError("This model was trained with action masks, so predict needs mask=.")
        if mask is None:
            return None
        if not self._spaces.action_choices:
            raise UserError("A mask cannot apply to continuous actions.")
        if rows and len(mask) != rows[0]:
            raise UserError(f"A batch of {rows[0]} observations needs as many masks, one for each.")
        each = [self._masks.checked([own], truncated=False) for own in (mask if rows else [mask])]
        return torch.from_numpy(np.stack(each))


def _with_text_keys(obs: Any) -> Any:
    """Convert dict keys to strings, as the stored layout has them."""
    if isinstance(obs, Mapping):
        return {str(key): _with_text_keys(part) for key, part in obs.items()}
    return tuple(map(_with_text_keys, obs)) if type(obs) is tuple else obs  # leaves a GraphInstance intact
