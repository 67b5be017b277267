"""Each part of the package knows its place."""

import ast
import graphlib
import re

import pytest
from support import ALL_SCRIPTS, ROOT, flags, is_team, name_of, python, sees_pixels

from algos import ppo
from solorl.script import catalog

PACKAGE = ROOT / "utils/solorl"
# Each may import those before it. They stand in the first column of the architecture page's table.
TABLE = (ROOT / "docs/architecture.md").read_text().partition("| Modules | Job |")[2].partition("| `integrations/`")[0]
LAYERS = ["integrations", *re.findall(r"`(\w+)/?`", " ".join(re.findall(r"^\|[^|]*", TABLE, re.MULTILINE)))]
MODULES = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}

LAZY = {f"solorl.{name}" for name in ("formats", "events", "nn.compile", "envs.make")}


def imports_of(path):
    """Those inside functions too."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                yield from filter(None, [module := getattr(node, "module", ""), f"{module}.{alias.name}".lstrip(".")])


GRAPH = {name: set(imports_of(path)) & MODULES.keys() for name, path in MODULES.items()}


def test_there_is_no_cycle():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(MODULES)


def test_core_imports_downwards_and_reaches_integrations_through_their_table():
    assert {path.stem for path in PACKAGE.iterdir()} - {"__init__", "__main__", "__pycache__", "py", "tools"} == set(
        LAYERS
    )
    for name, imported in GRAPH.items():
        if (layer := name.split(".")[1]) in LAYERS and layer != "integrations":
            assert all(LAYERS.index(other.split(".")[1]) <= LAYERS.index(layer) for other in imported), name
            assert not [other for other in imported if other.startswith("solorl.integrations.")], name


def test_core_has_its_imports_at_the_top():
    """Some import a large library only when they need it."""
    for name, path in MODULES.items():
        if name.split(".")[1] not in ("integrations", "tools"):
            body = (tree := ast.parse(path.read_bytes())).body
            inner = [
                node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom) and node not in body
            ]
            assert not inner or name in LAZY, name


@pytest.mark.parametrize("folder", ["algos", "utils/solorl"])
def test_imports_run_one_way(folder):
    for path in (ROOT / folder).rglob("*.py"):
        modules = [node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.ImportFrom)]
        assert not {name.partition(".")[0] for name in imports_of(path)} & {"algos", "evals"}, path
        assert folder != "algos" or not any(node.module.startswith("solorl.") for node in modules), path
        assert folder != "algos" or "import solorl." not in path.read_text(), path


def test_package_names_no_script():
    """Help may give one as an example, and the migrations must."""
    names = re.compile(rf"\b({'|'.join(map(name_of, ALL_SCRIPTS))})\b")
    for path in set(MODULES.values()) - {MODULES["solorl.migrations"]}:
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
    assert "solorl.run" in loaded and not [name for name in loaded if re.match(r"solorl\.(tools|integrations\.)", name)]
    assert not loaded & {"torch._dynamo", "pettingzoo", "ale_py", "ray", "wandb", "envpool"}


@pytest.mark.parametrize("script", ALL_SCRIPTS, ids=name_of)
def test_default_environment_needs_no_checkout(script):
    assert not re.match(r"(benchmarks|tests)\b", script.Args.env_id)
