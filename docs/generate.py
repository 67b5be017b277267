"""Rewrite the parts of the manual that come from the scripts, the docstrings and the benchmark results.

python docs/generate.py

Such a part lies between `<!-- generated: KIND ARGUMENTS -->` and `<!-- end -->`. A test fails if one is out of date.
"""

import ast
import importlib
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import evals
import solorl

DOCS = Path(__file__).resolve().parent
sys.path.insert(0, str(DOCS.parent / "benchmarks"))

import score_pages  # noqa: E402

GENERATED = re.compile(r"(<!-- generated: (\w+) ?(.*?) -->\n).*?(<!-- end -->)", re.DOTALL)
FLAG = re.compile(r"--[a-z][a-z-]*(?: (?:\d[\d.e-]*|tanh|cso|ray|adam|rmsprop)\b)?")
PROPERTIES = (property, cached_property)
# Members that only the package itself uses. Listed, they would fall under the promise that names keep working.
INTERNAL = {
    "Envs.stats_type",
    "Envs.step_rows",
    "Dataset.has_masks",
    "Script.script_globals",
    "Replay.load_state_dict",
    "Hindsight.load",
    "Lineage.files",
    "Evaluation.lead_over",
    "Evaluation.standing",
    "Spaces.tables",
    "Evaluation.cancels_out",
}
INTERNAL |= {"Replay.attach", "Step.acted_mask", "Step.reached_mask"}
INTERNAL |= {f"Spaces.{name}" for name in ("obs_layout", "obs_fields", "frame_stack", "frame_shape")}
INTERNAL |= {f"Spaces.action_{name}" for name in ("layout", "fields", "shape", "start", "is_whole")}


def documented_fields(cls: type) -> Iterator[tuple[str, str]]:
    """The name and docstring of each attribute that the class itself annotates."""
    (tree,) = ast.parse(inspect.getsource(cls)).body
    for node, after in pairwise([*tree.body, None]):  # type: ignore[attr-defined]
        if isinstance(node, ast.AnnAssign) and not (name := ast.unparse(node.target)).startswith("_"):
            yield name, ast.literal_eval(after.value) if isinstance(after, ast.Expr) else ""


def prose(text: str) -> str:
    """On one line, with flags as code."""
    parts = " ".join(text.split()).split("`")
    parts[::2] = [FLAG.sub(r"`\g<0>`", part).replace("<", "&lt;") for part in parts[::2]]
    return "`".join(parts).replace("` `--", " --")


def shown(default: Any) -> str:
    if isinstance(default, tuple):
        return " ".join(map(shown, default))
    return f"{default:,}" if type(default) is int else "none" if default is None else str(default)


def scripts(page: Path, names: str) -> str:
    modules = {name: importlib.import_module(f"algos.{name}") for name in names.split()}
    text = ""
    if score_pages.tasks_with_curves([*modules]):
        text += f"![Learning curves]({page.stem}.png)\n\n"
    text += "## Papers, and departures from them\n\n"
    for name, module in modules.items():
        _, *paragraphs = (part for part in str(module.__doc__).split("\n\n") if not part.startswith("    "))
        text += f"### `{name}.py`\n\n" * (len(modules) > 1) + "".join(f"{prose(part)}\n\n" for part in paragraphs)
    return text


def flags(_: Path, name: str) -> str:
    defaults, table = getattr(solorl, name)(), "| Flag | Meaning | Default |\n|---|---|--:|\n"
    for field, meaning in documented_fields(type(defaults)):
        if meaning and field not in ("env", "eval_env") and (name == "Args" or field != "env_id"):
            table += f"| `--{field.replace('_', '-')}` | {prose(meaning)} | {shown(getattr(defaults, field))} |\n"
    return table


def signature(name: str, function: Any) -> str:
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return f"{name}{inspect.Signature([p for p in parameters if p.name != 'self'])}"


def members(cls: type) -> Iterator[str]:
    """Its fields, and the methods that it defines and documents."""
    fields = {name: text for name, text in documented_fields(cls) if f"{cls.__name__}.{name}" not in INTERNAL}
    if plain := [f"`{name}`" for name, text in fields.items() if not text]:
        yield f"Attributes: {', '.join(plain)}"
    yield from (f"`{name}`: {prose(text)}" for name, text in fields.items() if text)
    for name, member in vars(cls).items():
        is_public = not name.startswith("_") and f"{cls.__name__}.{name}" not in INTERNAL
        if is_public and (inspect.isfunction(member) or isinstance(member, PROPERTIES)) and member.__doc__:
            yield f"`{name if isinstance(member, PROPERTIES) else signature(name, member)}`: {prose(member.__doc__)}"


def reference(_: Path, names: str) -> str:
    """A name that ends in `()` is one that scripts call, and gets its parameters."""
    text = ""
    for word in names.split():
        value = getattr(evals if word.startswith("evals.") else solorl, (name := word.strip("()")).rpartition(".")[2])
        text += f"### `{name}`\n\n"
        if word != name:
            call = textwrap.fill(signature(name, value), 110, subsequent_indent="    ")
            text += f"```text\n{call}\n```\n\n"
        text += "".join(f"{prose(part)}\n\n" for part in value.__doc__.strip().split("\n\n"))
        if inspect.isclass(value) and (lines := [*members(value)]):
            text += "".join(f"- {line}\n" for line in lines) + "\n"
    return text


def scores(_: Path, name: str) -> str:
    return score_pages.table(name)


def regenerated(page: Path) -> str:
    kinds = {function.__name__: function for function in (scripts, flags, reference, scores)}

    def fill(part: re.Match[str]) -> str:
        return f"{part[1]}\n{kinds[part[2]](page, part[3]).strip()}\n\n{part[4]}"

    return GENERATED.sub(fill, page.read_text("utf-8"))


def main() -> None:
    for page in DOCS.rglob("*.md"):
        page.write_text(text := regenerated(page), "utf-8", newline="\n")
        for _, kind, names, _ in GENERATED.findall(text):
            if kind == "scripts" and score_pages.tasks_with_curves(names.split()):
                score_pages.draw_curves(names.split(), page.with_suffix(".png"))


if __name__ == "__main__":
    main()
