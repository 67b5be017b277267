"""The code that a run comes from: a script, the user's modules that it imports, and packages' versions."""

import ast
import hashlib
import json
import platform
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

PACKAGES = ("solorl", "torch", "gymnasium", "numpy", "envpool", "mujoco", "ale-py", "pettingzoo")


@dataclass(frozen=True)
class Code:
    path: Path | None = None
    """None for code typed into a notebook."""
    module: str | None = None
    source: bytes = b""
    helpers: dict[str, bytes] = field(default_factory=dict)
    """The user's modules that the script imports, by their paths relative to the import root."""

    @classmethod
    def of(cls, script_globals: dict[str, Any]) -> Self:
        path = Path(script_globals.get("__file__", ""))
        return cls.at(path, getattr(script_globals.get("__spec__"), "name", None)) if path.is_file() else cls()

    @classmethod
    def at(cls, path: Path, module: str | None = None) -> Self:
        sources = {(path := path.resolve()): path.read_bytes()}
        root = path.parents[(module or "").count(".")]
        home = path.parent if root.name.endswith("-packages") else root  # the rest of site-packages is not user code
        for importer in (queue := [path]):
            for file in _imported_files(importer, sources[importer], root):
                if file.is_relative_to(home) and file not in sources and file.is_file():
                    sources[file] = file.read_bytes()
                    queue.append(file)
        return cls(path, module, sources[path], {f.relative_to(root).as_posix(): sources[f] for f in queue[1:]})

    @property
    def name(self) -> str:
        return self.path.stem if self.path else "notebook"

    def hashes(self) -> dict[str, Any]:
        """The hashes of the script and its modules, as config.json stores them."""
        return {"script_sha256": sha256(self.source), "modules_sha256": {n: sha256(s) for n, s in self.helpers.items()}}

    def is_version(self, version: str) -> bool:
        """Whether `version` identifies this code: it is the hash of the script alone, or with its modules."""
        return version in (sha256(self.source), version_of(self.hashes()))

    def git_commit(self) -> str | None:
        """The commit of the repository that tracks the script, if one does."""
        if not self.path:
            return None
        try:
            for command in (["ls-files", "--error-unmatch", "--", self.path.name], ["rev-parse", "HEAD"]):
                done = subprocess.run(["git", *command], cwd=self.path.parent, capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError):
            return None
        return done.stdout.decode().strip()

    def is_shipped_as(self, algorithm: str) -> bool:
        """Whether this is solorl's own script of that name, and not an edited copy."""
        twin = shipped_scripts().get(algorithm)
        return bool(twin and twin.read_bytes() == self.source)

    def shown_path(self) -> Path:
        path = self.path or Path("SCRIPT")
        return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def version_of(hashes: dict[str, Any]) -> str:
    """One hash for a script and its modules."""
    script, modules = hashes["script_sha256"], hashes["modules_sha256"]
    return sha256(json.dumps([script, modules], sort_keys=True).encode()) if modules else script


@cache
def versions_with(*modules: str) -> dict[str, str]:
    """The versions of Python, the PACKAGES, and the installed packages that provide these imported modules."""
    names, versions = [*PACKAGES], {"python": platform.python_version()}
    for top in sorted({module.partition(".")[0] for module in modules} - {name.replace("-", "_") for name in PACKAGES}):
        # The lookup takes a second and misses editable installs, which are usually named after their module.
        is_installed = "-packages" in str(getattr(sys.modules.get(top), "__spec__", ""))
        names += metadata.packages_distributions().get(top, [top]) if is_installed else [top]
    for name in names:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def shipped_scripts() -> dict[str, Path]:
    package = find_spec("algos")
    paths = Path(package.origin).parent.glob("[!_]*.py") if package and package.origin else ()
    return {path.stem: path for path in sorted(paths)}


def _imported_files(path: Path, source: bytes, root: Path) -> Iterator[Path]:
    """The files that the import statements in `source` could refer to. They need not exist."""
    try:
        nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
    except (SyntaxError, ValueError):  # Python reports it, if the file is ever run
        return
    for node in nodes:
        level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
        base = path.parents[level - 1] if level else root
        yield from [base / "__init__.py"] if level else []
        for alias in node.names:
            parts = filter(None, f"{module}.{alias.name}".split("."))
            for place in [*accumulate(parts, Path.joinpath, initial=base)][1:]:
                yield from (place.with_suffix(".py"), place / "__init__.py")
