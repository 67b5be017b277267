"""How a report names, orders and draws what it compares."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Annotated, Any

from solorl.args import Fraction, Range
from solorl.errors import UserError, near_match
from solorl.tools.records import Record, grouped

Pairs = tuple[tuple[str, str], ...]
INCHES = Range(1, 60)


@dataclass(kw_only=True)
class PresentationFlags:
    labels: Pairs = ()
    """rename variants: pairs of VARIANT LABEL, where VARIANT is the name that the report gives it"""
    titles: Pairs = ()
    """rename environments: pairs of ENV_ID TITLE"""
    order: tuple[str, ...] = ()
    """variants and environments to show first, in this order, by their original or new names"""
    size: tuple[float, float] | None = None
    """width and height of the learning-curve figures in inches, each from 1 to 60; other figures use only the width"""
    font_size: Annotated[float, Range(3, 40)] = 9
    """font size in the figures, in points, from 3 to 40"""
    smoothing: Fraction = 0.0
    """width of a centred moving average over each curve, as a fraction of its length; scores are not affected"""


class Presentation:
    def __init__(self, flags: PresentationFlags, records: list[Record]) -> None:
        if flags.size and not all(INCHES.low <= side <= INCHES.high for side in flags.size):
            raise UserError(f"--size takes a width and a height in inches, each {INCHES}.")
        self.flags = flags
        self.labels = _new_names("--labels", flags.labels, grouped(records, lambda record: record.variant))
        self.titles = _new_names("--titles", flags.titles, grouped(records, lambda record: record.env_id))
        pairs = [*self.labels.items(), *self.titles.items()]
        for name in (name for name in flags.order if not any(name in pair for pair in pairs)):
            raise _unknown("--order", name, [new for _, new in pairs])

        def ranked(names: dict[str, str]) -> list[str]:
            first = [new for name in flags.order for old, new in names.items() if name in (old, new)]
            return [*dict.fromkeys([*first, *names.values()])]

        self.variants, self.env_ids = ranked(self.labels), ranked(self.titles)
        self.records = [replace(r, variant=self.labels[r.variant], env_id=self.titles[r.env_id]) for r in records]

    @property
    def layout(self) -> Any:
        from solorl.tools.figures import Layout  # imported late, so that --help does not load matplotlib

        return Layout(self.variants, self.flags.size, self.flags.font_size)

    def cells(self, keep: Callable[[Record], bool] = lambda _: True) -> dict[tuple[str, str], list[Record]]:
        """The runs of each environment and variant, in order."""
        groups = grouped(filter(keep, self.records), lambda record: (record.env_id, record.variant))
        return {
            key: groups[key] for env_id in self.env_ids for name in self.variants if (key := (env_id, name)) in groups
        }


def _new_names(flag: str, pairs: Pairs, names: Iterable[Any]) -> dict[str, str]:
    renamed = {name: name for name in names}
    for old, new in pairs:
        if old not in renamed:
            raise _unknown(flag, old, list(renamed))
        renamed[old] = new
    if len({*renamed.values()}) < len(renamed):
        raise UserError(f"{flag} would give two entries the same name, which would mix their runs. Use distinct names.")
    return renamed


def _unknown(flag: str, name: str, names: list[str]) -> UserError:
    return UserError(
        f"{flag}: the report has no {name!r}.{near_match(name, names)} It has: {', '.join(map(repr, names))}."
    )
