"""Find and import the script that defines a model's Policy."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from solorl.envs.lookup import search_first
from solorl.errors import UserError
from solorl.formats import load
from solorl.provenance import Code, shipped_scripts


def shipped_script(algorithm: str) -> ModuleType | None:
    """Import one of solorl's own scripts. A model file must not be able to name any other code to run."""
    return importlib.import_module(f"algos.{algorithm}") if algorithm in shipped_scripts() else None


def import_script(path: Path) -> ModuleType:
    """Import the user's script, with its neighbouring modules importable as they were in training."""
    spec = importlib.util.spec_from_file_location("solorl_user_script", path)
    if not (path.is_file() and spec and spec.loader):
        raise UserError(f"--script takes a .py file, and {path} is not one.")
    search_first(Path.cwd())
    home, package = _place_of(path.resolve())
    sys.path[:] = dict.fromkeys([str(path.resolve().parent), str(home), *sys.path])
    code = Code.at(path)
    beside = {Path(name).parts[0].removesuffix(".py"): path.resolve().parent for name in code.helpers}
    _forget_namesakes({package.partition(".")[0]: home} | beside)
    script = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    script.__package__, script.__spec__ = package, None
    # Compile the source, because cached bytecode can miss an edit made within the same second.
    exec(compile(code.source, path, "exec"), vars(script))
    if not (hasattr(script, "Policy") and hasattr(script, "Args")):
        raise UserError(
            f"{path} does not define both Policy and Args. --script takes the script that trained the model."
        )
    return script


def _place_of(path: Path) -> tuple[Path, str]:
    """Return the import root and the script's package. For a run's script.py, config.json records the package."""
    if path.name == "script.py" and (config := path.with_name("config.json")).is_file():
        return path.parent, load(config, "config").get("script_package", "")
    home = next(folder for folder in path.parents if not (folder / "__init__.py").is_file())
    home = min(home, Path.cwd()) if path.is_relative_to(Path.cwd()) and home == path.parent else home
    return home, ".".join(path.parent.relative_to(home).parts)


def _forget_namesakes(homes: dict[str, Path]) -> None:
    """Unload same-named modules that came from elsewhere, or this script would import another run's version."""
    for name, module in reversed(list(sys.modules.items())):  # submodules before their package
        if (root := name.partition(".")[0]) in homes.keys() - {"solorl", "algos", "evals", *sys.stdlib_module_names}:
            place = Path([*getattr(module, "__path__", ()), getattr(module, "__file__", None) or "unknown"][0])
            if place.resolve().with_suffix("") != homes[root].joinpath(*name.split(".")):
                del sys.modules[name]
