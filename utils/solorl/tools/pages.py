"""One document, written as Markdown, HTML, CSV and LaTeX. User-supplied text is escaped in each."""

import base64
import csv
import html
import io
import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1a1a1a; background: white; max-width: 62rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: anywhere }
h2 { margin-top: 2.2rem } img { display: block; max-width: 100%; margin: 1rem 0 } div { overflow-x: auto }
table { font-size: 13px; border-collapse: collapse; border-block: 1.5px solid; font-variant-numeric: tabular-nums;
  margin: 1rem 0 }
th, td { padding: .3rem .8rem; text-align: left; overflow-wrap: normal }
td:last-child { white-space: nowrap }
th { border-bottom: 1px solid }
.number { text-align: right; white-space: nowrap }
"""
GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau phi chi psi omega"
LATEX = {
    **{letter: f"\\{letter}" for letter in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", '"': r"\texttt{\char34}", "`": r"\textasciigrave{}"},
    **{"[": "{[}", "*": "{*}", "-": "-{}"},  # after \\ the first two would be read as options, and hyphens merge
    # pdflatex has these only in math mode. Capitals that look like Latin ones have no command.
    **{unicodedata.lookup(f"greek small letter {name.replace('mb', 'm')}"): f"$\\{name}$" for name in GREEK.split()},
    **{
        unicodedata.lookup(f"greek capital letter {name.replace('mb', 'm')}"): f"$\\{name.title()}$"
        for name in ["gamma", "delta", "theta", "lambda", "xi", "pi", "sigma", "phi", "psi", "omega"]
    },
    **{"≤": r"$\leq$", "≥": r"$\geq$", "≈": r"$\approx$", "∞": r"$\infty$", "\N{MINUS SIGN}": "$-$"},
}


class Document:
    def __init__(self, title: str) -> None:
        self.files: dict[str, bytes] = {}
        self._markdown = [f"# {title}"]
        head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{title}</title>'
        self._html = [f'<!doctype html><html lang="en">{head}<style>{STYLE}</style><h1>{title}</h1>']

    def heading(self, text: str) -> None:
        self._add(f"## {_plain(text)}", f"<h2>{html.escape(text)}</h2>")

    def paragraph(self, text: str) -> None:
        self._add(_plain(text), f"<p>{html.escape(text)}</p>")

    def bullets(self, texts: Sequence[str]) -> None:
        items = "".join(f"<li>{html.escape(text)}</li>" for text in texts)
        self._add("\n".join(f"- {_plain(text)}" for text in texts), f"<ul>{items}</ul>")

    def figure(self, name: str, description: str, contents: dict[str, bytes]) -> None:
        self.files |= {f"{name}.{kind}": data for kind, data in contents.items()}
        source = "data:image/svg+xml;base64," + base64.b64encode(contents["svg"]).decode()
        self._add(f"![{description}]({name}.png)", f'<img alt="{description}" src="{source}">')

    def table(self, name: str, rows: Sequence[dict[str, Any]]) -> None:
        self.data(name, rows)
        self.latex(name, rows)
        is_number = [not any(isinstance(row[column], str) for row in rows) for column in rows[0]]
        lines = [list(rows[0]), *([_shown(value) for value in row.values()] for row in rows)]
        head, *body = (f"| {' | '.join(map(_plain, line))} |" for line in lines)
        rule = "|" + "".join("--:|" if number else "---|" for number in is_number)
        cells = [
            "".join(
                f"<{tag}{' class=number' * number}>{html.escape(text)}</{tag}>"
                for text, number in zip(line, is_number, strict=True)
            )
            for tag, line in zip(["th"] + ["td"] * len(rows), lines, strict=True)
        ]
        self._add("\n".join([head, rule, *body]), f"<div><table><tr>{'<tr>'.join(cells)}</table></div>")

    def data(self, name: str, rows: Sequence[dict[str, Any]]) -> None:
        writer = csv.writer(text := io.StringIO())
        writer.writerows([list(rows[0]), *(map(_no_formula, row.values()) for row in rows)])
        self.files[f"{name}.csv"] = text.getvalue().encode(errors="replace")

    def latex(self, name: str, rows: Sequence[dict[str, Any]]) -> None:
        """Write a table for \\input, which needs booktabs. A list cell is [value, optional margin, remark]."""
        alignment = "".join("l" if any(isinstance(row[column], str) for row in rows) else "r" for column in rows[0])
        head, *body = (" & ".join(map(_in_latex, line)) + r" \\" for line in (rows[0], *(row.values() for row in rows)))
        lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", head, r"\midrule", *body, r"\bottomrule"]
        self.files[f"{name}.tex"] = "\n".join([*lines, r"\end{tabular}", ""]).encode(errors="replace")

    def _add(self, markdown: str, markup: str) -> None:
        self._markdown.append(markdown)
        self._html.append(markup)

    def finished(self) -> dict[str, bytes]:
        pages = {"report.md": "\n\n".join(self._markdown), "report.html": "\n".join(self._html)}
        return self.files | {name: (text + "\n").encode(errors="replace") for name, text in pages.items()}


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return (
            f"{value:,.0f}"
            if abs(value) >= 1000
            else f"{value:.{1 if abs(value) >= 10 else 2}f}"
            if abs(value) >= 0.1
            else f"{value:.2g}"
        )
    return "" if value is None else f"{value:,}" if isinstance(value, int) else value


def _in_latex(value: Any) -> str:
    if isinstance(value, str) or value is None:
        return "".join(LATEX.get(letter, letter) for letter in " ".join((value or "").split()))
    if isinstance(value, list):
        *numbers, remark = value
        decimals = max(0, 2 - math.floor(math.log10(max(map(abs, numbers)) or 1)))
        text = r" \pm ".join(f"{number:,.{decimals}f}" for number in numbers) + rf" \; ({remark})" * bool(remark)
    else:
        text = re.sub(r"e(-\d+)", lambda power: rf" \times 10^{{{int(power[1])}}}", _shown(value))
    return f"${text.replace(',', '{,}')}$"


def _plain(text: str) -> str:
    """Escape Markdown. An underscore inside a word is not markup, so it is left unescaped."""
    return re.sub(r"[\\`*\[\]<>|&$~#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _no_formula(value: Any) -> Any:
    return "'" + value if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
