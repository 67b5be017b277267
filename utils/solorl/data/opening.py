"""Finding a Minari dataset, and opening it without running anything that it names."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from filelock import FileLock

from solorl.system.errors import UserError, import_extra, is_out_of_memory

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
    """The `MinariDataset` in a folder, or with an id."""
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
            raise UserError(f"The dataset {name} lacks its spaces, and Minari would run its code to find them.")
        return minari.MinariDataset(homes[0])


def _download(minari: Any, dataset_id: str, folder: Path) -> None:
    """Minari downloads in place, where an interrupted download would pass for the dataset."""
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
        except Exception as error:  # each of Minari's remotes has errors of its own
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
