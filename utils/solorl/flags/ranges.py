"""The ranges that a flag's type can carry, and holding flags to them."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from solorl.flags.values import plain_number
from solorl.system.errors import UserError


@dataclass(frozen=True)
class Range:
    low: float
    high: float = math.inf

    def __str__(self) -> str:
        return f"at least {self.low}" if self.high == math.inf else f"between {self.low} and {self.high}"


Number = TypeVar("Number", int, float)
Count = Annotated[int, Range(1)]
Whole = Annotated[int, Range(0)]
Fraction = Annotated[float, Range(0, 1)]
NonNegative = Annotated[float, Range(0)]


class ByBudget:
    """Marks what `by_budget` gives. A number that is typed or stored is a plain one, and so stays as it is."""

    rule: tuple[float, float, int]


class _Integer(ByBudget, int): ...


class _Float(ByBudget, float): ...


def by_budget(value: Number, *, under: int, towards: Number) -> Number:
    """A flag's default: `value`, or for a budget `under` so many steps, one that goes linearly `towards` another.

    A new run settles and stores it, so extending the budget does not change it.
    """
    return _settled((value, towards, under), under)


def fit_to_budget(args: Any) -> None:
    for name, value in vars(args).items():
        if isinstance(value, ByBudget):
            setattr(args, name, _settled(value.rule, args.total_timesteps))


def end_warm_ups(args: Any, step: int, time_spent: float) -> dict[str, int]:
    """A default that goes to 0 with the budget is a share of it, and so is over at that share of a time limit too."""
    rules = {name: value.rule for name, value in vars(args).items() if isinstance(value, _Integer) and value > step}
    ended = {
        name: step for name, (value, towards, under) in rules.items() if not towards and time_spent >= value / under
    }
    vars(args).update(ended)
    return ended


def _settled(rule: tuple[float, float, int], budget: int) -> Any:
    value, towards, under = rule
    number = value if budget >= under else towards + (value - towards) * budget / under
    marked = _Integer(number) if isinstance(value, int) else _Float(f"{number:.3g}")
    marked.rule = rule  # so that the same Args can start a run with another budget
    return marked


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def words_of(given: str | Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def check_ranges(args: Any) -> None:
    """Hold each field of a dataclass to the range or the choices in its type, and turn 1e6 into an integer."""
    for name, hint in get_type_hints(type(args), include_extras=True).items():
        value = vars(args)[name] = plain_number(getattr(args, name))
        if get_origin(hint) in (Union, UnionType):
            kinds = [kind for kind in get_args(hint) if kind is not NoneType]
            if value is None or len(kinds) > 1:
                continue
            hint = kinds[0]
        if get_origin(hint) is Literal and value not in get_args(hint):
            raise UserError(f"{flag(name)} must be one of {', '.join(map(str, get_args(hint)))}, not {value!r}.")
        kind, *marks = get_args(hint) if get_origin(hint) is Annotated else (hint,)
        if isinstance(value, int) and abs(value) > sys.float_info.max:
            raise UserError(f"{flag(name)} is too large.")
        if kind in (int, float) and (not isinstance(value, int | float) or math.isnan(value)):
            raise UserError(f"{flag(name)} must be a number, not {value!r}.")
        if kind is bool and isinstance(value, str):
            raise UserError(f"{flag(name)} must be True or False, not the text {value!r}.")
        for allowed in (mark for mark in marks if isinstance(mark, Range)):
            if math.isinf(value) or not allowed.low <= value <= allowed.high:
                raise UserError(f"{flag(name)} must be {'finite' if math.isinf(value) else allowed}, not {value}.")
        if kind is int and isinstance(value, float):
            if not value.is_integer():
                raise UserError(f"{flag(name)} must be a whole number, not {value}.")
            setattr(args, name, int(value))
