"""Each part of the package knows its room."""

import ast
import graphlib
import re

import pytest
from support import ALL_SCRIPTS, ROOT, flags, is_team, name_of, python, sees_pixels

from algos import ppo
from solorl.scripts.catalog import catalog

PACKAGE = ROOT / "utils/solorl"
# A room may import those before it.
ROOMS = ["system", "flags", "spaces", "scripts", "nn", "envs", "data", "replay", "models", "runs", "tools"]
MODULES = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}


def imports_of(path):
    """Those inside functions too."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                yield from filter(None, [module := getattr(node, "module", ""), f"{module}.{alias.name}".lstrip(".")])


GRAPH = {name: set(imports_of(path)) & MODULES.keys() for name, path in MODULES.items()}


def test_there_is_no_cycle():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(MODULES)


def test_rooms_import_downwards_and_none_lies_loose():
    assert {path.stem for path in PACKAGE.iterdir()} - {"__init__", "__main__", "__pycache__", "py"} == set(ROOMS)
    for name, imported in GRAPH.items():
        if (room := name.split(".")[1]) in ROOMS:
            assert all(ROOMS.index(other.split(".")[1]) <= ROOMS.index(room) for other in imported), name


@pytest.mark.parametrize("folder", ["algos", "utils/solorl"])
def test_imports_run_one_way(folder):
    for path in (ROOT / folder).rglob("*.py"):
        modules = [node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.ImportFrom)]
        assert not {name.partition(".")[0] for name in imports_of(path)} & {"algos", "evals"}, path
        assert folder != "algos" or not any(node.module.startswith("solorl.") for node in modules), path
        assert folder != "algos" or "import solorl." not in path.read_text(), path


def test_package_names_no_script():
    """Help may give one as an example, and the history of their flags must."""
    names = re.compile(rf"\b({'|'.join(map(name_of, ALL_SCRIPTS))})\b")
    for path in set(MODULES.values()) - {MODULES["solorl.flags.history"]}:
        assert not names.search(re.sub("such as .*", "", path.read_text())), path


def test_catalogue_reads_what_each_script_declares():
    found = {entry.name: (entry.args_base, entry.script) for entry in catalog()}
    assert found == {name_of(script): (script.Args.__base__.__name__, script.SCRIPT) for script in ALL_SCRIPTS}


def test_readme_says_what_each_script_declares():
    rows = re.findall(r"^\| \[`algos/(\w+)\.py`\].*?\|.*?\| (.*) \|$", (ROOT / "README.md").read_text(), re.MULTILINE)
    expected = {}
    for script in ALL_SCRIPTS:
        declared = script.SCRIPT
        actions = ", ".join(declared.actions).replace("_", "-")
        more = {
            "frame stacks": sees_pixels(script),
            "images": declared.images,
            "several agents": is_team(script),
            "masks": declared.masks,
        }
        more |= {"memory": declared.memory, "`torchrun`": declared.distributed}
        expected[name_of(script)] = f"{actions} | {', '.join(name for name in more if more[name])}"
    assert dict(rows) == expected


def test_plain_run_loads_no_edge():
    code = "import sys, solorl, algos.ppo as s; solorl.main(s.train, s.Args); print(*sys.modules)"
    loaded = set(python("-c", code, *flags(ppo)).stdout.splitlines()[-1].split())
    edges = "adapters|data|hub|replay|tools|torchrun|tracking|resume|video|"
    edges += "compiling|ray|native|shards|catalog|lookup"
    assert "solorl.runs.run" in loaded and not [name for name in loaded if re.match(rf"solorl\..*\b({edges})\b", name)]
    assert not loaded & {"torch._dynamo", "pettingzoo", "ale_py", "ray", "wandb", "envpool"}
