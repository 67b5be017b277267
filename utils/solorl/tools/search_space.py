"""The flags that `solorl tune` searches, and the scale on which it compares environments."""

import math
import re
from collections.abc import Sequence
from typing import Any

from solorl.system.errors import UserError
from solorl.tools.jobs import flag_names, listed_values, split_setting

ScoreRanges = tuple[tuple[str, float, float], ...]
EXAMPLE = "learning-rate=1e-4:1e-2:log, num-steps=16:256 or activation=relu,tanh"


def parse_space(settings: Sequence[str], passed_on: Sequence[str], kinds: dict[str, str]) -> dict[str, Any]:
    """`kinds` says which flags take an INT or a FLOAT. For any other, a range is whole if it is written so."""
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    space: dict[str, Any] = {}
    for setting in settings:
        name, values = split_setting(setting, EXAMPLE)
        if name in space or name in flag_names(passed_on):
            raise UserError(f"{name} is given twice. Keep it in --search alone, once.")
        if not re.match(r"[-+.\deE]+:", values):
            space[name] = CategoricalDistribution(listed_values(values))
            continue
        low, high, *scale = values.split(":")
        try:
            if scale not in ([], ["log"]) or not math.isfinite(float(low) + float(high)):
                raise ValueError("a range is LOW:HIGH or LOW:HIGH:log")
            if kinds.get(name) == "INT" or (
                kinds.get(name) != "FLOAT" and re.fullmatch(r"-?\d+:-?\d+", f"{low}:{high}")
            ):
                if float(low) % 1 or float(high) % 1:
                    raise ValueError(f"{name} takes whole numbers")
                space[name] = IntDistribution(int(float(low)), int(float(high)), log=bool(scale))
            else:
                space[name] = FloatDistribution(float(low), float(high), log=bool(scale))
        except ValueError as error:
            raise UserError(f"--search {setting}: {error}") from error
    if not space:
        raise UserError(f"--search needs a flag to search, such as {EXAMPLE}.")
    return space


def as_settings(params: dict[str, Any]) -> dict[str, str]:
    """To the digits that are printed, so that the printed command trains what was tried."""
    return {name: f"{value:.4g}" if isinstance(value, float) else str(value) for name, value in sorted(params.items())}


def given_ranges(ranges: ScoreRanges, env_ids: Sequence[str]) -> dict[str, tuple[float, float]]:
    by_env = {env_id: (low, high) for env_id, low, high in ranges}
    if by_env and (missing := [env_id for env_id in env_ids if env_id not in by_env]):
        raise UserError(f"--score-ranges needs an entry for every environment, and has none for {missing[0]}.")
    if not all(-math.inf < low < high < math.inf for low, high in by_env.values()):
        raise UserError("--score-ranges takes ENV_ID LOW HIGH, with LOW below HIGH.")
    return by_env
