"""solorl bundle: pack a run into an archive that reproduces it without solorl installed."""

import ast
import io
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import tyro

from solorl.args import GIVEN
from solorl.errors import UserError, note
from solorl.formats import load
from solorl.privacy import PRIVATE
from solorl.provenance import Code
from solorl.system import write_bytes

PACKAGE = Path(__file__).parents[1]
FILES_OF_FLAGS = ("dataset", "init_from")
BRIEFLY = "--max-seconds 1 --eval-episodes {} --no-compile --torch-threads 1"
# Runs a script as `python` would, and records the files of the modules that it imported.
TRIAL = """
import atexit, json, runpy, sys
path, *sys.argv = sys.argv[1:]
files = lambda: {name: vars(module).get("__file__") for name, module in [*sys.modules.items()] if module}
atexit.register(lambda: open(path, "w").write(json.dumps(files())))
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
"""
README = """# {algorithm} on {env_id}

With Python {python}, from this folder:

    pip install -r requirements.txt
    python -m {module} --config flags.json

Extra flags, such as `--seed 2`, override `flags.json`, and `--help` lists them all. The run prints its final score.
`tensorboard --logdir runs` shows its metrics.

`{script}` is the algorithm. `solorl/` holds only the parts of that package that this run uses. It lacks the
evaluation command, and anything that only other flags need, such as video.
"""


@dataclass(kw_only=True)
class Flags:
    """Pack a run's code and flags, and the parts of solorl that it uses, into an archive that trains by itself.

    It runs the script for a second to find its imports, so use it only on runs that you trust, from the folder where
    the run was started. The archive has pinned requirements and a README, but no weights, metrics or data files.
    """

    run: tyro.conf.Positional[Path]
    """the run folder"""
    out: Path
    """the .zip file to write; it must not exist yet"""


def main(flags: Flags) -> int:
    if flags.out.suffix != ".zip" or flags.out.exists():
        raise UserError(f"--out must be a new file that ends in .zip, and {flags.out} is not one.")
    if not (flags.run / "config.json").is_file():
        raise UserError(f"solorl bundle takes a run's folder, with its config.json, and {flags.run} is not one.")
    config = load(flags.run / "config.json", "config")
    if GIVEN in (args := config["args"]).values() or not (flags.run / "script.py").is_file():
        raise UserError(
            f"Cannot bundle {flags.run}: its script or environment was given in Python, so no command reproduces it."
        )

    # A script needs its package only if it imports neighbouring modules.
    package = config.get("script_package", "") if config["modules_sha256"] else ""
    module = ".".join(filter(None, [package, config["algorithm"].replace(".", "_")]))
    files = {(script := f"{module.replace('.', '/')}.py"): (flags.run / "script.py").read_bytes()}
    files |= {name: _helper(flags.run, name) for name in config["modules_sha256"]}
    stored: dict[str, Any] = {
        name: config[name] for name in ("format_version", "algorithm", "budget_unit") if name in config
    }
    stored["args"] = {name: value for name, value in args.items() if name not in PRIVATE}
    files["flags.json"] = json.dumps(stored, indent=2).encode() + b"\n"

    episodes = min(1, args["eval_episodes"])
    imported, failure = _trial(files, module, episodes, start_in=Path.cwd())
    if failure:
        raise UserError(f"The run's script failed to start. Bundle it from the folder where it was started.\n{failure}")
    files = _users_modules(imported) | files | _parts_of_solorl(imported.values())
    versions = [config, *config["resumes"]][-1]["versions"]
    files["requirements.txt"] = "".join(f"{pin}\n" for pin in _requirements(imported, versions)).encode()
    facts = {"env_id": args["env_id"], "python": versions["python"], "module": module, "script": script}
    files["README.md"] = README.format(algorithm=config["algorithm"], **facts).encode()
    _write(flags.out, files)

    if failure := _trial(files, module, episodes)[1]:
        note(f"Warning: the archive does not train by itself. Add any files that it reads.\n{failure}")
    if config["resumes"]:
        note("Note: the run was resumed. The archive trains without interruption, so its final weights will differ.")
    if versions.get("solorl") != (own := metadata.version("solorl")):
        note(f"Warning: the run was trained with solorl {versions.get('solorl')}, and the archive has {own}.")
    for name in filter(args.get, FILES_OF_FLAGS):
        note(f"Warning: the run reads {args[name]}, which is not in the archive.")
    print(f"Archive: {flags.out}", *(f"  {name}" for name in sorted(files) if not name.startswith("solorl/")), sep="\n")
    print(f"  solorl/, with {sum(name.startswith('solorl/') for name in files)} files")
    return 0


def _helper(run: Path, name: str) -> bytes:
    path = (run / ("script.helper.py" if name == "script.py" else name)).resolve()
    if not (path.is_relative_to(run.resolve()) and path.is_file()):
        raise UserError(f"{run} is missing its copy of {name}.")
    return path.read_bytes()


def _trial(
    files: dict[str, bytes], module: str, episodes: int, start_in: Path | None = None
) -> tuple[dict[str, Path], str]:
    """Run these files briefly. Returns the other modules that they import, even lazily, and the error if they fail."""
    with tempfile.TemporaryDirectory() as name:
        for path, data in files.items():
            write_bytes((folder := Path(name)) / path, data)
        words = [folder / "modules.json", module, "--config", folder / "flags.json", "--run-dir", folder / "run"]
        env = os.environ | {"PYTHONPATH": os.pathsep.join([name, os.curdir, os.environ.get("PYTHONPATH", "")])}
        command = [sys.executable, "-P", "-c", TRIAL, *map(str, words), *BRIEFLY.format(episodes).split()]
        done = subprocess.run(command, cwd=start_in or folder, env=env, stdin=subprocess.DEVNULL, capture_output=True)
        if done.returncode:
            return {}, done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "It was killed."
        found = json.loads((folder / "modules.json").read_bytes())
        paths = {own: Path(path).resolve() for own, path in found.items() if isinstance(path, str)}
        return {own: path for own, path in paths.items() if not path.is_relative_to(folder.resolve())}, ""


def _users_modules(imported: dict[str, Path]) -> dict[str, bytes]:
    """Return the modules imported from the working directory, such as the environment's, and their own imports."""
    files: dict[str, bytes] = {}
    for name, path in imported.items():
        stem = Path.cwd().resolve().joinpath(*name.split("."))
        if path in (stem.with_suffix(".py"), stem / "__init__.py") and not path.is_relative_to(PACKAGE):
            code = Code.at(path, name + ".__init__" * (path.name == "__init__.py"))
            files |= {path.relative_to(Path.cwd().resolve()).as_posix(): code.source} | code.helpers
    return files


def _parts_of_solorl(imported: Iterable[Path]) -> dict[str, bytes]:
    """Also includes all backends that need no extra library, since another machine may choose a different one."""
    paths = [path for path in imported if path.is_relative_to(PACKAGE)] + sorted(PACKAGE.glob("envs/*.py"))
    for path in paths:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("solorl."):
                stem = PACKAGE.parent.joinpath(*str(node.module).split("."))
                found = [file for file in (stem.with_suffix(".py"), stem / "__init__.py") if file.is_file()]
                paths += [file for file in found if file not in paths]
    files = {
        path.relative_to(PACKAGE.parent).as_posix(): path.read_bytes() for path in (*paths, PACKAGE / "__init__.pyi")
    }
    return files | {"solorl/LICENSE": (metadata.distribution("solorl").read_text("licenses/LICENSE") or "").encode()}


def _requirements(imported: dict[str, Path], recorded: dict[str, Any]) -> list[str]:
    """Pin the versions that the run recorded, and otherwise the installed ones."""
    providers, pins = metadata.packages_distributions(), []
    names = {name for module in imported for name in providers.get(module.partition(".")[0], ())} - {
        "solorl",
        "pip",
        "setuptools",
    }
    for name in sorted(names, key=str.lower):
        if (package := metadata.distribution(name)).read_text("direct_url.json") and "+" not in package.version:
            note(f"Warning: {name} was installed from a file or a URL. Check that pip can find it by its name.")
        pins.append(f"{name}=={recorded.get(name, package.version).partition('+')[0]}")
    return pins


def _write(out: Path, files: dict[str, bytes]) -> None:
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name in sorted(files):  # no timestamps, so the same run gives the same archive
            (entry := zipfile.ZipInfo(f"{out.stem}/{name}")).external_attr = 0o644 << 16
            archive.writestr(entry, files[name], zipfile.ZIP_DEFLATED)
    write_bytes(out, data.getvalue())
