"""Each release's source, from its archive: its scripts stand for users' copies, and its package is the oracle.

Run as a program, with a release first on the path, this records what that release does. It uses public names alone.
"""

import dataclasses
import importlib
import inspect
import json
import shutil
import sys
import tarfile
from pathlib import Path

ARCHIVES = Path(__file__).resolve().parent / "fixtures" / "releases"
RELEASES = sorted(path.name.removesuffix(".tar.gz") for path in ARCHIVES.iterdir())
EVALUATORS = ("dqn_eval", "ppo_eval", "sac_eval", "td3_eval", "export", "cli")
TOOLS = ("check", "sweep", "tune", "report")


def scripts_of(release):
    with tarfile.open(ARCHIVES / f"{release}.tar.gz") as archive:
        return sorted(Path(name).stem for name in archive.getnames() if Path(name).match("algos/[!_]*.py"))


def unpack(release, folder):
    with tarfile.open(ARCHIVES / f"{release}.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def flags_of(flags_type):
    return [field.name for field in dataclasses.fields(flags_type)]


def surface(scripts):
    """The arguments of each public name and method, and each command's flags."""
    names = {}
    for package in map(importlib.import_module, ("solorl", "evals")):
        for name in package.__all__:
            public = getattr(package, name)
            names[f"{package.__name__}.{name}"] = parameters(public)
            for member in dir(public) if inspect.isclass(public) else ():
                if not member.startswith("_"):
                    names[f"{package.__name__}.{name}.{member}"] = parameters(getattr(public, member))
    flags = {name: flags_of(importlib.import_module(f"algos.{name}").Args) for name in scripts}
    for module in (*(f"evals.{name}" for name in EVALUATORS), *(f"solorl.tools.{name}" for name in TOOLS)):
        flags[module] = flags_of(importlib.import_module(module).Flags)
    return {"names": names, "flags": flags}


def parameters(function):
    try:
        return list(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return []


def doubled(settings):
    return {name: 2 * settings[name] for name in ("total_timesteps", "total_updates") if name in settings}


def record(settings):
    """Leaves first/SCRIPT, a finished run, and longer/SCRIPT, the same run resumed to twice its budget."""
    for name, own in settings.items():
        script = importlib.import_module(f"algos.{name}")
        script.train(script.Args(**own, run_dir=f"first/{name}"))
        shutil.copytree(f"first/{name}", f"longer/{name}")
        script.train(script.Args(resume=f"longer/{name}", **doubled(own)))
    Path("surface.json").write_text(json.dumps(surface(settings)))


if __name__ == "__main__":
    record(json.loads(sys.argv[1]))
