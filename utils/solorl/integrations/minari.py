"""Minari datasets: find one, open it without running any code that it names, then validate and load it."""

import math
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from filelock import FileLock
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from solorl.envs.frames import FrameSchema
from solorl.errors import UserError, import_extra, is_out_of_memory, note, rounded
from solorl.masks import MASK_KEY
from solorl.nn.distributions import ActionScaler
from solorl.records import Fields, by_path, map_fields, put_rows
from solorl.replay.dataset import CHUNK, Dataset
from solorl.schema import Schema
from solorl.spaces import Leaf, Spaces, action_leaves, choices_of, leaves
from solorl.system import memory_bytes

ID = re.compile(r"([\w-]{2,}/)*[\w-]+-v\d+")
ID_FORM = "such as mine/hopper-v0"


def minari_for(needed_by: str) -> Any:
    for module in ("h5py", "PIL"):
        import_extra(module, "offline", needed_by)
    return import_extra("minari", "offline", needed_by)


def folder_of(dataset_id: str) -> Path:
    from minari.storage.datasets_root_dir import get_dataset_path

    return get_dataset_path(dataset_id)


def open_dataset(name: str) -> Any:
    """Open a `MinariDataset` from a folder or an id. An id that is not stored locally is downloaded."""
    minari = minari_for("--dataset")
    from minari.dataset.minari_storage import MinariStorage

    folder = Path(name).expanduser()
    if not folder.exists():
        if not ID.fullmatch(name):
            raise UserError(f"--dataset takes a Minari id, {ID_FORM}, or a folder. There is no folder {name}.")
        if not (folder := folder_of(name)).exists():
            _download(minari, name, folder)
    if not (homes := [home for home in (folder / "data", folder) if (home / "metadata.json").is_file()]):
        raise UserError(
            f"{folder} is not a Minari dataset, which is a folder with data/metadata.json in it. The manual's page on "
            "recorded data shows how to make one from arrays or a table." + _how_to_fetch_again(name)
        )
    with damage_named(name):
        if not {"observation_space", "action_space"} <= MinariStorage.read_raw_metadata(homes[0]).keys():
            raise UserError(
                f"The dataset {name} lacks its spaces, and Minari would run its code to find them. "
                "Add observation_space and action_space to its metadata.json."
            )
        return minari.MinariDataset(homes[0])


def _download(minari: Any, dataset_id: str, folder: Path) -> None:
    """Download to a scratch folder first. Minari writes in place, so a partial download would look complete."""
    from minari.namespace import create_namespace, list_local_namespaces

    scratch = (root := folder_of("")) / ".downloading"
    with FileLock(root / ".downloading.lock"):  # a sweep's runs all start at once
        if folder.exists():
            return
        shutil.rmtree(scratch, ignore_errors=True)
        try:
            with patch.dict(os.environ, MINARI_DATASETS_PATH=str(scratch)):
                minari.download_dataset(dataset_id)
            if (namespace := dataset_id.rpartition("/")[0]) and namespace not in list_local_namespaces():
                create_namespace(namespace)
            (scratch / dataset_id).rename(folder)
        except Exception as error:  # each Minari remote raises different errors
            raise UserError(f"There is no dataset at {folder}, and Minari could not download it: {error}") from error
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def damage_named(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # a damaged file can fail anywhere inside the reader
        if is_out_of_memory(error):
            raise UserError(f"The dataset {name} does not fit in memory.") from error
        if isinstance(error, ImportError):
            raise UserError(f"The dataset {name} needs a package to be read: {error}") from error
        detail = f"{type(error).__name__}: {error}"
        raise UserError(f"The dataset {name} is damaged or cut short ({detail}).{_how_to_fetch_again(name)}") from error


def _how_to_fetch_again(name: str) -> str:
    is_id = ID.fullmatch(name) and not Path(name).exists()
    return f" If it is a download, delete {folder_of(name)} to fetch it again." if is_id else ""


class Flaw(Exception):
    """A problem with an episode. The text completes the sentence "Episode N of the dataset X ..."."""


class EpisodeReader:
    """Converts a recorded episode into the fields that online training would have stored."""

    def __init__(self, schema: Schema, recorded_space: Any) -> None:
        self.spaces, self._schema, space = schema.spaces, schema, schema.observation_space
        self._actions = action_leaves(schema.action_space)
        self._stack = schema.stacks_of if isinstance(schema, FrameSchema) and schema.takes(recorded_space) else None
        self._mask_is_observed = isinstance(space, Dict) and MASK_KEY in space.spaces

    def require_parts(self, recorded: Any, name: str) -> None:
        """Match parts by name. The data may have extra observation parts, and may lack those that are skipped."""
        seen, acted = self._schema.parts, list(leaves(recorded.action_space))
        observed = {leaf.keys: _form_of(leaf.space) for leaf in leaves(recorded.observation_space)}
        fits = self._stack or all(observed.get(leaf.keys) == _form_of(leaf.space) for leaf in seen)
        if not fits or _bounded_forms(acted) != _bounded_forms(self._actions):
            images = getattr(self._schema, "image_space", None)
            hint = (
                f" Its frame stacks are made from {images}, according to --frame-stack and --frame-size."
                if images
                else ""
            )
            raise UserError(
                f"The dataset {name} does not match the environment. It has observations in "
                f"{recorded.observation_space} and actions in {recorded.action_space}, but the environment has "
                f"{self.spaces}. Check --env-id, --env-kwargs and --env-wrapper.{hint}"
            )

    def obs(self, observations: Any, count: int) -> Any:
        observations = self._stack(observations) if self._stack else observations
        images = [leaf for leaf, field in self._schema.own.values() if field.dtype == "uint8"]
        for leaf in self._schema.parts:  # checked first, so that an error names the step
            (_values if leaf in images or self.spaces.frame_stack else _checked)(
                leaf, observations, count, "observation"
            )
        try:
            encoded = self._schema.encode(observations, (count,))
        except UserError as error:
            raise Flaw("has an image whose values or shape do not match its uint8 space") from error
        if isinstance(self._schema, FrameSchema) and not self._schema.are_stacks(encoded):
            raise Flaw(
                "has invalid frame stacks. They must start with the first frame repeated, and shift by one each step"
            )
        return encoded

    def actions(self, actions: Any, count: int) -> np.ndarray:
        """Return the discrete indices, counted from 0, followed by the continuous dimensions in environment units."""
        return np.hstack([_checked(leaf, actions, count, "action") for leaf in self._actions])

    def masks(self, episode: Any, count: int) -> np.ndarray | None:
        in_info, choices = (episode.infos or {}).get(MASK_KEY), self.spaces.action_choices
        given = episode.observations[MASK_KEY] if in_info is None and self._mask_is_observed else in_info
        if given is None or not choices:
            return None
        if np.shape(given)[:1] != (count,) or np.size(given) != count * sum(choices):
            raise Flaw(f"needs a mask of {sum(choices)} entries for each observation, and has {np.shape(given)}")
        masks = np.array(given, bool).reshape(count, -1)
        has_choice = np.logical_or.reduceat(masks[-1], np.cumsum([0, *choices[:-1]]))
        masks[-1] |= np.repeat(~has_choice, choices) | bool(episode.terminations[-1])  # as `MaskReader` does
        return masks


def load_dataset(
    recorded: Any, name: str, schema: Schema, takes_masks: bool, device: torch.device
) -> tuple[Dataset, int]:
    """Load a `MinariDataset` in the form that the policy sees. Also returns a checksum of the loaded data."""
    reader = EpisodeReader(schema, recorded.observation_space)
    reader.require_parts(recorded, name)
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
                    raise Flaw("differs from the first episode in whether it has action masks")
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
    episodes = torch.tensor(returns), torch.tensor(lengths)
    return Dataset(reader.spaces, *episodes, tensors, steps.to(device), "mask" in rows), checksum


def _warn_of_jpeg(recorded: Any, name: str) -> None:
    from minari.dataset.minari_storage import is_image_space

    if recorded.storage.jpeg_encoding and any(is_image_space(x.space) for x in leaves(recorded.observation_space)):
        note(
            f"Warning: the images of {name} were stored as JPEG, so they differ from those that the policy will see. "
            "Minari stores them exactly with jpeg_encoding=False."
        )


def _episodes(recorded: Any, per_opening: int = 64) -> Iterator[Any]:
    """Read in chunks, because HDF5 holds tens of kilobytes per episode read until the file is closed."""
    for start in range(0, recorded.total_episodes, per_opening):
        yield from recorded.iterate_episodes(recorded.episode_indices[start : start + per_opening])


def _fields_of(episode: Any, reader: EpisodeReader, takes_masks: bool) -> Fields:
    """Every field has one row per observation, so the last row of the per-step fields is padding."""
    count, choices = len(episode.rewards), reader.spaces.action_choices
    if not count or {np.size(x) for x in (episode.rewards, episode.terminations, episode.truncations)} != {count}:
        raise Flaw("needs one reward, termination and truncation for each step, and at least one step")
    done = finite(np.array([np.ravel(episode.terminations), np.ravel(episode.truncations)]).T, "done flag") != 0
    for step in np.flatnonzero(done[:-1].any(1)):
        raise Flaw(f"ends at step {step}, but has more steps. Split it there")
    done[-1, 1] |= not done[-1, 0]  # a last step with neither flag is a truncation
    action = reader.actions(episode.actions, count)
    steps = {"action": action.astype(np.float32) if reader.spaces.action_low else action}
    steps |= {"reward": finite(np.ravel(episode.rewards), "reward"), "terminated": done[:, 0]}
    fields = {name: np.concatenate([x, x[-1:]]) for name, x in (steps | {"truncated": done[:, 1]}).items()}
    if takes_masks and (masks := reader.masks(episode, count + 1)) is not None:
        chosen = action[:, : len(choices)].astype(int) + np.cumsum([0, *choices[:-1]])
        for step in np.flatnonzero(~np.take_along_axis(masks[:-1], chosen, 1).all(1)):
            raise Flaw(f"takes an action at step {step} that its mask forbids. --no-action-mask ignores the masks")
        fields["mask"] = masks
    return fields | {"obs": reader.obs(episode.observations, count + 1)}


def _allocated(fields: Fields, count: int) -> Fields:
    if count * sum(math.prod(x.shape[1:]) * x.itemsize for x in by_path(fields).values()) > memory_bytes():
        raise MemoryError  # the OS would overcommit, and kill the run later
    return map_fields(lambda x: np.empty((count, *x.shape[1:]), x.dtype), fields)


def _to_unit_bounds(actions: torch.Tensor, is_step: torch.Tensor, spaces: Spaces) -> None:
    scaler = ActionScaler(spaces)
    chunks = zip(actions.split(CHUNK), is_step.split(CHUNK), strict=True)  # in chunks, to avoid copying all actions
    if outside := sum(int(((x < scaler.low) | (x > scaler.high))[counted].any(1).sum()) for x, counted in chunks):
        note(f"Warning: {outside:,} of the dataset's actions lie outside their bounds, and are clipped to them.")
    actions.clamp_(scaler.low, scaler.high).sub_(scaler.centre).div_(scaler.radius.clamp(min=1e-30))


def _form_of(space: Any) -> tuple[Any, ...]:
    if isinstance(space, Discrete | MultiDiscrete | MultiBinary):
        return type(space), choices_of(space).tolist(), np.ravel(getattr(space, "start", 0)).tolist()
    return Box if isinstance(space, Box) else type(space), space.shape


def _bounded_forms(parts: list[Leaf]) -> dict[Any, Any]:
    def bounds(space: Any) -> list[Any]:
        return np.array([space.low, space.high], np.float32).tolist() if isinstance(space, Box) else []

    return {leaf.keys: (_form_of(leaf.space), bounds(leaf.space)) for leaf in parts}


def _values(leaf: Leaf, whole: Any, count: int, what: str) -> np.ndarray:
    if not isinstance(leaf.space, Box | Discrete | MultiDiscrete | MultiBinary):
        raise UserError(f"A dataset's {what}s cannot be in {leaf.space}. Leave that part out with --read-as.")
    if len(values := np.asarray(leaf.of(whole))) != count:
        hint = ". It needs one more observation than actions: the one that the last action led to"
        raise Flaw(f"has {len(values)} {what}s instead of {count}{hint * (what == 'observation')}")
    if values.size != count * np.prod(shape := leaf.space.shape or ()) or (
        len(shape) > 1 and values.shape[1:] != shape
    ):
        raise Flaw(f"has {what}s of shape {values.shape[1:]}, but their space has {shape}")
    return values.reshape(count, -1)


def finite(values: np.ndarray, what: str, dtype: str = "float32") -> np.ndarray:
    with np.errstate(over="ignore"):
        numbers = np.asarray(values, dtype)
    if not np.isfinite(numbers).all():
        where = tuple(np.argwhere(~np.isfinite(numbers))[0])
        raise Flaw(f"has {values[where]} in the {what} of step {where[0]}")
    return numbers


def _checked(leaf: Leaf, whole: Any, count: int, what: str) -> np.ndarray:
    """Validate a leaf's values. Returns floats for a Box, and indices for any other space."""
    values = _values(leaf, whole, count, what)
    if isinstance(leaf.space, Box):
        return finite(values, f"{what} {leaf.name}".strip(), leaf.dtype)
    index, is_valid = leaf.indices(whole, (count,))
    for where in np.argwhere(~is_valid):
        raise Flaw(f"has {values[tuple(where)]} in the {what} of step {where[0]}, which is outside {leaf.space}")
    return index.astype(np.int64)
