"""Values as JSON that gives them back as they were, where plain JSON would turn tuples to lists and keys to text."""

from enum import Enum
from pathlib import Path
from typing import Any

from solorl.system.errors import UserError

TAGS: dict[str, Any] = {"__tuple__": tuple, "__items__": dict, "__path__": Path}


def encoded(value: Any, name: str, is_whole_flag: bool = True) -> Any:
    """A whole flag needs no tag, as its type says what it is."""
    if is_whole_flag and isinstance(value, Enum | Path | tuple):
        value = value.value if isinstance(value, Enum) else str(value) if isinstance(value, Path) else list(value)
    if (value := plain_number(value)) is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, int | float) and not isinstance(value, Enum):
        return value + 0  # as the plain type
    if isinstance(value, Path):
        return {"__path__": str(value)}
    if type(value) in (list, tuple):
        entries = [encoded(entry, name, False) for entry in value]
        return entries if isinstance(value, list) else {"__tuple__": entries}
    if isinstance(value, dict) and not hasattr(value, "__missing__"):
        pairs = [[encoded(part, name, False) for part in pair] for pair in value.items()]
        return dict(pairs) if all(type(key) is str and key not in TAGS for key, _ in pairs) else {"__items__": pairs}
    raise UserError(
        f"A run stores its arguments as JSON, which cannot hold the {type(value).__name__} in {name}. Give it as text "
        "or numbers, or from Python build the environment yourself: Args(env=lambda: ...)."
    )


def decoded(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(decoded, value))
    if not isinstance(value, dict):
        return value
    entries = {key: decoded(entry) for key, entry in value.items()}
    return next((kind(entries[tag]) for tag, kind in TAGS.items() if entries.keys() == {tag}), entries)


def plain_number(value: Any) -> Any:
    """NumPy's scalars as Python's."""
    return value.item() if type(value).__module__ == "numpy" and getattr(value, "shape", None) == () else value
