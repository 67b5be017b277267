"""Checking a Minari dataset, episode by episode, on its way into memory."""

import math
import zlib
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from solorl.data.dataset import CHUNK, Dataset
from solorl.data.opening import damage_named
from solorl.data.rows import EpisodeReader, Flaw, finite
from solorl.nn.bounds import ActionScaler
from solorl.spaces.fields import Fields, by_path, map_fields, put_rows
from solorl.spaces.leaves import leaves
from solorl.spaces.spaces import Pair, Spaces
from solorl.system.errors import UserError, note, rounded
from solorl.system.machine import memory_bytes


def load(recorded: Any, name: str, env: gym.Env | Pair, takes_masks: bool, device: torch.device) -> tuple[Dataset, int]:
    """A `MinariDataset` as a policy for `env` sees it, and a checksum of that."""
    reader = EpisodeReader(env)
    reader.require_parts(Pair(recorded.observation_space, recorded.action_space), name)
    with damage_named(name):
        if not recorded.total_steps:
            raise UserError(f"The dataset {name} is empty.")
        count, lengths, returns, at = recorded.total_steps + recorded.total_episodes, [], [], 0
        rows: Fields = {}
        for episode in _episodes(recorded):
            try:
                fields = _fields_of(episode, reader, takes_masks)
                rows = rows or _allocated(fields, count)
                if fields.keys() != rows.keys():
                    raise Flaw("differs from the first in whether it has action masks")
            except Flaw as flaw:
                raise UserError(f"Episode {episode.id} of the dataset {name} {flaw}.") from None
            put_rows(rows, slice(at, at := at + len(fields["reward"])), fields)
            lengths.append(len(episode.rewards))
            returns.append(np.sum(episode.rewards, dtype=float))
        if at != count:
            raise ValueError(f"it has {sum(lengths):,} of its {recorded.total_steps:,} steps")
    checksum, is_step = 0, np.ones(count, bool)
    for field in by_path(rows).values():
        checksum = zlib.crc32(field, checksum)
    is_step[np.cumsum(np.add(lengths, 1)) - 1] = False
    tensors, steps = map_fields(torch.from_numpy, rows), torch.from_numpy(is_step.nonzero()[0])
    note(
        f"Dataset: {len(steps):,} steps in {len(lengths):,} episodes, with a mean return of {rounded(fmean(returns))}. "
        f"{rows['terminated'][is_step].sum():,} terminate, and the others are truncated."
    )
    _warn_of_jpeg(recorded, name)
    if reader.spaces.action_low:
        _to_unit_bounds(tensors["action"], torch.from_numpy(is_step), reader.spaces)
    tensors = map_fields(lambda field: field.to(device), tensors)
    return Dataset(reader.spaces, torch.tensor(returns), torch.tensor(lengths), tensors, steps.to(device)), checksum


def _warn_of_jpeg(recorded: Any, name: str) -> None:
    from minari.dataset.minari_storage import is_image_space

    if recorded.storage.jpeg_encoding and any(is_image_space(x.space) for x in leaves(recorded.observation_space)):
        note(
            f"Warning: the images of {name} were stored as JPEG, so they differ from those that the policy will see. "
            "Minari stores them exactly with jpeg_encoding=False."
        )


def _episodes(recorded: Any, per_opening: int = 64) -> Iterator[Any]:
    """HDF5 keeps tens of kilobytes for each episode that it has read, until the file is closed."""
    for start in range(0, recorded.total_episodes, per_opening):
        yield from recorded.iterate_episodes(recorded.episode_indices[start : start + per_opening])


def _fields_of(episode: Any, reader: EpisodeReader, takes_masks: bool) -> Fields:
    """Each has a row for every observation."""
    count, choices = len(episode.rewards), reader.spaces.action_choices
    if not count or {np.size(x) for x in (episode.rewards, episode.terminations, episode.truncations)} != {count}:
        raise Flaw("needs one reward, termination and truncation for each step, and at least one step")
    endings = finite(np.array([np.ravel(episode.terminations), np.ravel(episode.truncations)]).T, "ending") != 0
    for step in np.flatnonzero(endings[:-1].any(1)):
        raise Flaw(f"ends at step {step}, and goes on. Split it there")
    endings[-1, 1] |= not endings[-1, 0]  # a log that just stops was cut off
    action = reader.actions(episode.actions, count)
    steps = {"action": action.astype(np.float32) if reader.spaces.action_low else action}
    steps |= {"reward": finite(np.ravel(episode.rewards), "reward"), "terminated": endings[:, 0]}
    fields = {name: np.concatenate([x, x[-1:]]) for name, x in (steps | {"truncated": endings[:, 1]}).items()}
    if takes_masks and (masks := reader.masks(episode, count + 1)) is not None:
        chosen = action[:, : len(choices)].astype(int) + np.cumsum([0, *choices[:-1]])
        for step in np.flatnonzero(~np.take_along_axis(masks[:-1], chosen, 1).all(1)):
            raise Flaw(f"takes an action at step {step} that its mask forbids. --no-action-mask ignores the masks")
        fields["mask"] = masks
    return fields | {"obs": reader.obs(episode.observations, count + 1)}


def _allocated(fields: Fields, count: int) -> Fields:
    if count * sum(math.prod(x.shape[1:]) * x.itemsize for x in by_path(fields).values()) > memory_bytes():
        raise MemoryError  # the system would promise it, and kill the run later
    return map_fields(lambda x: np.empty((count, *x.shape[1:]), x.dtype), fields)


def _to_unit_bounds(actions: torch.Tensor, is_step: torch.Tensor, spaces: Spaces) -> None:
    scaler = ActionScaler(spaces)
    chunks = zip(actions.split(CHUNK), is_step.split(CHUNK), strict=True)  # so that no copy of all actions is made
    if outside := sum(int(((x < scaler.low) | (x > scaler.high))[counted].any(1).sum()) for x, counted in chunks):
        note(f"Warning: {outside:,} of the dataset's actions lie outside their bounds, and are clipped to them.")
    actions.clamp_(scaler.low, scaler.high).sub_(scaler.centre).div_(scaler.radius.clamp(min=1e-30))
