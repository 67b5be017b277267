"""The replay buffer, which stores any record of tensors."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from solorl.device import CPU, to_array, to_tensor
from solorl.errors import UserError
from solorl.records import Fields, Transition, by_path, nested, record_of
from solorl.replay.dataset import Dataset
from solorl.replay.frames import SharedFrames
from solorl.replay.storage import Part, allocating, chunks_of, refill
from solorl.spaces import Spaces


class Vector(Protocol):
    """What a replay needs to know of the environments that fill it."""

    spaces: Spaces
    num_envs: int
    device: torch.device


class Replay:
    """A replay buffer of the latest `size` records. It stores every field of the first record, in preallocated tensors.

    The size is capped at `budget`, and rounded down to a multiple of the number of environments (one vector step at
    least). With `ordered=False`, `add` takes any number of records at a time, but windows cannot be sampled. Otherwise,
    stacked frames are stored once each, in main memory.

    `start_with` fills the buffer from a dataset. Those steps are added to `budget`, and are overwritten first.
    """

    def __init__(
        self, envs: Vector, size: int, budget: int, ordered: bool = True, start_with: Dataset | None = None
    ) -> None:
        self.num_envs = envs.num_envs if ordered else 1
        if start_with:
            budget += (needed := -(-len(start_with) // self.num_envs) * self.num_envs)
            if size < needed:
                raise UserError(f"The replay cannot hold the dataset. Raise --buffer-size to {needed:,} or more.")
        self.rows = max(1, min(size, budget) // self.num_envs)
        self.device = self._home = envs.device
        self.parts: list[Part] = []
        self._ordered, self._added = ordered, 0
        self._kind: type[Any] = Transition
        self._known_form: Any = None
        self._arrays: list[np.ndarray] = []
        self._rings: dict[str, Tensor] = {}
        self._flat: dict[str, Tensor] = {}
        spaces, capacity = envs.spaces, self.rows * self.num_envs
        # Store the standard fields in fixed dtypes, whatever dtype the script's arithmetic has produced.
        observed = by_path({"obs": spaces.obs, "next_obs": spaces.obs})
        self._dtypes = {name: getattr(torch, field.dtype) for name, field in observed.items()}
        self._dtypes |= {"reward": torch.float32, "terminated": torch.bool, "truncated": torch.bool}
        self._dtypes["action"] = torch.int64 if spaces.action_kind.endswith("discrete") else torch.float32
        if spaces.frame_stack and ordered:
            self._home = CPU
            self.parts.append(SharedFrames(self.rows, self.num_envs, spaces.frame_stack, spaces.frame_shape))
        else:  # observations take most of the memory, so check before the run starts that they fit
            with allocating(capacity, needed := 2 * capacity * spaces.obs_bytes, self._home):
                torch.empty(needed, dtype=torch.uint8, device=self._home)
        for rollout in start_with.rollouts(self.num_envs) if start_with else ():
            self._add_recorded(by_path(vars(rollout)))
        self._recorded = self._added

    def _add_recorded(self, fields: Fields) -> None:
        if self.parts:  # parts take one step at a time
            for t in range(len(fields["reward"])):
                self._add_step({name: field[t] for name, field in fields.items()})
            return
        self._prepare_for({name: field[0] for name, field in fields.items()}, self.num_envs)
        for name, field in fields.items():
            self._rings[name][self._added : self._added + len(field)] = field
        self._added += len(fields["reward"])

    def attach(self, part: Part) -> None:
        """Add a part, and replay to it the steps from `start_with`, with empty infos."""
        if self._added > self._recorded:
            raise UserError("Priorities and hindsight must see every step, so make them before adding any.")
        self.parts.append(part)
        for t in range(self._added):
            fields = {name: ring[t] for name, ring in self._rings.items()}
            part.add(t, fields | {"info": [{}] * self.num_envs}, self._rings)

    def __len__(self) -> int:
        return min(self._added, self.rows) * self.num_envs

    def add(self, transition: Any) -> None:
        """Store one vector step: a `Transition`, or any record or dict of tensors with a row for each environment."""
        self._kind = type(transition)
        fields = by_path(transition if isinstance(transition, dict) else vars(transition))
        if self._ordered:
            self._add_step(fields)
            return
        self._prepare_for(fields, count := len(next(iter(fields.values()))))
        kept = range(self._added + max(0, count - self.rows), self._added + count)
        for name, ring in self._rings.items():
            refill(ring, [fields[name].detach()[:, None].to(ring.dtype)], kept.start, kept.stop)
        for part in self.parts:
            for t in kept:
                part.add(t, {}, self._rings)
        self._added += count

    def _add_step(self, fields: Fields) -> None:
        for part in self.parts:
            part.add(self._added, fields, self._rings)
        row = self._added % self.rows
        form = [(name, getattr(field, "shape", 0), getattr(field, "dtype", 0)) for name, field in fields.items()]
        if form == self._known_form:  # fast path: nothing to check, and NumPy copies faster
            for array, field in zip(self._arrays, fields.values(), strict=True):
                array[row] = to_array(field)
        else:
            self._prepare_for(fields, self.num_envs)
            rings = [self._rings[name] for name in fields]
            for ring, field in zip(rings, fields.values(), strict=True):
                ring[row] = field.detach()
            if all(r.is_cpu and r.dtype == dtype != torch.bfloat16 for r, (*_, dtype) in zip(rings, form, strict=True)):
                self._known_form, self._arrays = form, [ring.numpy() for ring in rings]
        self._added += 1

    def _prepare_for(self, fields: Fields, count: int) -> None:
        """Allocate storage for the first record, and reject a later one that would not fit it without loss."""
        if not self._rings:
            for name, field in fields.items():
                if not (isinstance(field, Tensor) and field.shape[:1] == (count,)):
                    raise UserError(f"Replay stores tensors of {count} rows here, and the field {name} is {field!r}.")
            self._allocate({name: (field.shape[1:], field.dtype) for name, field in fields.items()})
        if fields.keys() != self._rings.keys():
            odd = ", ".join(sorted(fields.keys() ^ self._rings.keys()))
            raise UserError(f"Every record in a replay needs the same fields, but only some have: {odd}.")
        for name, ring in self._rings.items():
            field = fields[name]
            if field.shape != (shape := (count, *ring.shape[2:])):
                raise UserError(f"Replay holds the field {name} in the shape {shape}, not {tuple(field.shape)}.")
            if field.dtype != ring.dtype and not ring.is_floating_point() and (field.to(ring.dtype) != field).any():
                raise UserError(f"Replay holds the field {name} as {ring.dtype}, which cannot hold {field}.")

    def _allocate(self, layout: dict[str, tuple[torch.Size, torch.dtype]]) -> None:
        layout = {name: (shape, self._dtypes.get(name, dtype)) for name, (shape, dtype) in layout.items()}
        capacity, self._known_form = self.rows * self.num_envs, None
        needed = capacity * sum(shape.numel() * dtype.itemsize for shape, dtype in layout.values())
        with allocating(capacity, needed, self._home), torch.inference_mode(False):
            for name, (shape, dtype) in layout.items():
                self._flat[name] = torch.empty((capacity, *shape), dtype=dtype, device=self._home)
                self._rings[name] = self._flat[name].unflatten(0, (self.rows, -1))

    def sample(self, batch_size: int) -> Any:
        """Sample records uniformly, as [batch_size, ...]."""
        return self.at(self._draw(batch_size))

    def sample_windows(self, batch_size: int, steps: int) -> Any:
        """Sample windows of `steps` consecutive records uniformly, in the form that `windows_at` returns."""
        return self.windows_at(self._draw(batch_size), steps)

    def _draw(self, batch_size: int) -> Tensor:
        if not self._added:
            raise UserError("The replay is empty. Add to it before sampling.")
        return torch.randint(len(self), (batch_size,), device=self._home)

    def at(self, index: Tensor) -> Any:
        """The records at `index`, whose entries are from 0 to `len(self) - 1`, as [batch, ...]."""
        fields = self._gather(index := index.to(self._home))
        return self._to_record(fields | {name: window[0] for name, window in self._from_parts(index, 1).items()})

    def windows_at(self, index: Tensor, steps: int) -> Any:
        """The records at `index`, each followed by the next ones from the same environment, as [steps, batch, ...].

        An environment's newest transition is marked as truncated, since nothing follows it yet. Entries after a
        terminated or truncated one belong to another episode, and the caller must ignore them.
        """
        if not self._ordered:
            raise UserError("A Replay that is not ordered has no windows. Use sample.")
        stride, index = self.num_envs, index.to(self._home)
        places = (index + torch.arange(0, steps * stride, stride, device=self._home)[:, None]) % len(self)
        fields = self._gather(places)
        fields["truncated"] = (places // stride == (self._added - 1) % self.rows) | fields.get("truncated", False)
        return self._to_record(fields | self._from_parts(index, steps))

    def _gather(self, index: Tensor) -> Fields:
        # For 2-D fields, torch.embedding is several times faster than indexing.
        return {name: torch.embedding(x, index) if x.ndim == 2 else x[index] for name, x in self._flat.items()}

    def _from_parts(self, index: Tensor, steps: int) -> Fields:
        fields: Fields = {}
        for part in self.parts:
            row, env = np.divmod(to_array(index), self.num_envs)
            newest = self._added - 1
            fields |= part.windows(newest - (newest - row) % self.rows, env, steps, self.device)
        return fields

    def _to_record(self, fields: Fields) -> Any:
        if self._home != self.device:
            fields = {name: to_tensor(x.numpy(), self.device) if x.is_cpu else x for name, x in fields.items()}
        if self._kind is dict:
            return nested(fields)
        return record_of(self._kind, nested(fields))

    def state_dict(self) -> dict[str, Any]:
        held = range(max(0, self._added - self.rows), self._added)
        fields = {name: chunks_of(ring, held.start, held.stop) for name, ring in self._rings.items()}
        state = {"added": self._added, "fields": fields} | ({"holds_dicts": True} if self._kind is dict else {})
        for part in self.parts:
            part.save(state, held)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Keep the newest steps and renumber them from 0, which also works if a new budget has resized the buffer."""
        stored, self._kind = state["fields"], dict if "holds_dicts" in state else Transition
        self._added = min(self.rows, *(sum(map(len, chunks)) for chunks in stored.values())) if stored else 0
        for part in self.parts:
            part.load(state, self._added)
        if self._added:
            self._allocate({name: (chunks[0].shape[2:], chunks[0].dtype) for name, chunks in stored.items()})
        for name, ring in self._rings.items():
            refill(ring, stored[name], 0, self._added)
        if "truncated" in self._rings and self._ordered:
            self._rings["truncated"][self._added - 1] = True  # a resumed run starts new episodes
