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
    """VARIANT LABEL for each variant to rename, where VARIANT is its name in the report"""
    titles: Pairs = ()
    """ENV_ID TITLE for each environment to rename"""
    order: tuple[str, ...] = ()
    """variants and environments, by either name, that come first and in this order"""
    size: tuple[float, float] | None = None
    """WIDTH HEIGHT of the figures of curves, in inches; the other figures take the width"""
    font_size: Annotated[float, Range(3, 40)] = 9
    """of the figures' text, in points"""
    smoothing: Fraction = 0.0
    """the width of a centred moving average over each curve, as a share of its length"""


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
        from solorl.tools.figures import Layout  # only now, as --help needs no matplotlib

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
        raise UserError(f"{flag} would give two of them the same name, and so mix their runs.")
    return renamed


def _unknown(flag: str, name: str, names: list[str]) -> UserError:
    return UserError(
        f"{flag}: the report has no {name!r}.{near_match(name, names)} It has: {', '.join(map(repr, names))}."
    )
