"""--save-dataset: record the played episodes as a Minari dataset."""

import errno
import os
import pickle
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, WrapperSpec
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from solorl.envs.make import EnvConfig
from solorl.envs.wrappers import load_wrappers
from solorl.errors import CannotWrite, UserError, note
from solorl.integrations.minari import ID, ID_FORM, folder_of, minari_for
from solorl.integrations.minari_tasks import RECORDED_WITH, task_flags
from solorl.masks import MASK_KEY
from solorl.schema import Reader, schema_of
from solorl.spaces import assembled, leaves

HDF5_OVERHEAD = 2**20  # bytes per episode, a generous upper bound


@contextmanager
def recording(dataset_id: str, config: EnvConfig, algorithm: str) -> Iterator[Callable[[gym.Env], gym.Env]]:
    """Yields a function that wraps the environment in a recorder. The dataset appears only once it is complete."""
    minari = minari_for("--save-dataset")
    from minari.dataset.minari_storage import MinariStorage
    from minari.namespace import create_namespace, list_local_namespaces

    if config.adapter in ("teams", "games", "search"):
        raise UserError("--save-dataset supports single-agent environments only, not teams or turn-based games.")
    if not ID.fullmatch(dataset_id):
        raise UserError(f"--save-dataset takes a Minari id that ends in a version, {ID_FORM}, not {dataset_id}.")
    recorders: list[EpisodeRecorder] = []

    def wrap(env: gym.Env) -> gym.Env:
        declared = env.get_wrapper_attr("declared_space") if config.action_bounds else env.action_space
        spaces = _storable(env.observation_space), _storable(declared)
        _require_room(whole / "room", 0)
        (whole / "room").unlink()
        storage = MinariStorage.new(whole / "data", *spaces, spec := _spec_of(config), jpeg_encoding=False)
        about = {"dataset_id": dataset_id, "algorithm_name": algorithm, "minari_version": minari.__version__}
        storage.update_metadata(about | ({} if spec else {RECORDED_WITH: task_flags(config)}))
        recorders.append(EpisodeRecorder(env, storage, config.action_mask))
        return recorders[0]

    try:
        if (folder := folder_of(dataset_id)).exists():
            raise UserError(f"There is already a dataset at {folder}. Give another name or version.")
        with tempfile.TemporaryDirectory(prefix=".", dir=folder_of("")) as scratch:
            (whole := Path(scratch, "dataset")).mkdir()
            yield wrap
            recorders[0].write_episode()
            if (namespace := dataset_id.rpartition("/")[0]) and namespace not in list_local_namespaces():
                create_namespace(namespace)
            whole.rename(folder)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise  # probably raised by the environment, not by the recording
        raise CannotWrite(error.errno, error.strerror, error.filename or folder_of(dataset_id)) from error
    note(f"Dataset: {folder}")


class EpisodeRecorder(gym.Wrapper):
    """Buffers one episode at a time, and writes it to the storage."""

    def __init__(self, env: gym.Env, storage: Any, takes_masks: bool) -> None:
        super().__init__(env)
        self._storage, self._masks = storage, Reader(schema_of(env), None if takes_masks else "ignored", env).masks
        self._seen: list[tuple[Any, np.ndarray | None]] = []
        self._steps: list[tuple[Any, float, bool, bool]] = []

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        self.write_episode()
        obs, info = self.env.reset(seed=seed, options=options)
        self._seen, self._seed = [(deepcopy(obs), self._masks.read(obs, info))], seed
        return obs, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict]:
        taken = deepcopy(action)  # the environment may mutate the action or the observation
        obs, reward, terminated, truncated, info = outcome = self.env.step(action)
        self._seen.append((deepcopy(obs), self._masks.read(obs, info, terminated, truncated)))
        self._steps.append((taken, np.asarray(reward, float).item(), bool(terminated), bool(truncated)))
        return outcome

    def write_episode(self) -> None:
        from minari.data_collector import EpisodeBuffer

        if not self._steps:
            return
        observations, masks = zip(*self._seen, strict=True)
        actions, rewards, terminations, truncations = zip(*self._steps, strict=True)
        episode = EpisodeBuffer(
            seed=self._seed,
            observations=_columns(self._storage.observation_space, observations),
            actions=_columns(self._storage.action_space, actions),
            rewards=list(rewards),
            terminations=list(terminations),
            truncations=[*truncations[:-1], truncations[-1] or not terminations[-1]],
            infos={} if masks[0] is None else {MASK_KEY: np.array(masks)},
        )
        _require_room(self._storage.data_path / "main_data.hdf5", len(pickle.dumps(episode)))
        self._storage.update_episodes([episode])
        self._steps = []


def _require_room(path: Path, size: int) -> None:
    """Check that the file can grow, allowing for padding and indexes. HDF5 crashes the process if a write fails."""
    with path.open("ab") as file:
        end = file.tell()
        try:
            file.write(bytes(2 * size + HDF5_OVERHEAD))
            file.flush()
        finally:
            os.truncate(path, end)


def _columns(space: gym.Space, values: tuple[Any, ...]) -> Any:
    def column(leaf: Any) -> np.ndarray:
        return np.array([np.reshape(leaf.of(value), leaf.space.shape) for value in values])

    return assembled(space, {leaf.keys: column(leaf) for leaf in leaves(space)})


def _storable(space: gym.Space) -> gym.Space:
    """Drop a Dict's text parts, which no script reads, and refuse spaces that Minari cannot store."""
    if isinstance(space, Dict):
        kept = {key: part for key, part in space.spaces.items() if getattr(part.dtype, "kind", "") != "U"}
        for key in (key for key in kept if not isinstance(key, str) or "/" in key):
            raise UserError(f"Minari cannot store the key {key!r}. Rename it to a string with no slash.")
        return Dict([(key, _storable(part)) for key, part in kept.items()])
    if isinstance(space, Tuple):
        return Tuple(map(_storable, space.spaces))
    if not isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
        raise UserError(f"--save-dataset cannot store values in {space}.")
    return space


def _spec_of(config: EnvConfig) -> EnvSpec | None:
    """Return a spec only if gymnasium could make the same environment from it."""
    if config.adapter or (spec := config.spec()).id not in gym.registry:
        return None
    wrappers = [
        WrapperSpec(w.__name__, f"{w.__module__}:{w.__name__}", k) for w, k in load_wrappers(config.env_wrapper)
    ]
    entry_point = spec.entry_point if isinstance(spec.entry_point, str) else None
    return replace(spec, entry_point=entry_point, vector_entry_point=None, additional_wrappers=tuple(wrappers))
