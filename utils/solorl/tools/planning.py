"""Choose a script from a task's speed, budget and observability, and estimate how long its run would take."""

import io
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from solorl.args import ADJUSTABLE, LOCATION, Args, given_names
from solorl.budget import fit_to_budget
from solorl.formats import load
from solorl.script import Entry
from solorl.spaces import Spaces
from solorl.tools.hidden_state import TELLING

SMALL_BUDGET, LARGE_BUDGET = 100_000, 3_000_000
SLOW, FAST = 300, 10_000  # steps per second; below SLOW, a step takes about as long as an update
EFFICIENT = "it is the most sample-efficient"
HOUR, TRIAL_SECONDS = 3600, 3
KEPT_IN_A_TRIAL = {"total_timesteps", "env_backend", "env_workers", "device", "cuda", "torch_threads"}


@dataclass(frozen=True)
class Task:
    """What was measured about the environment, and the user's budget."""

    spaces: Spaces
    has_masks: bool
    speed: float
    budget: float | None
    history: tuple[str, float]
    """The result of `gain_from_history`."""

    @property
    def is_slow(self) -> bool:
        return self.speed < SLOW

    @property
    def hidden_state(self) -> str:
        what, gain = self.history
        return (
            f"earlier steps explain {gain:.0%} more of the variance of {what} than the latest one alone"
            if gain > TELLING
            else ""
        )


def choose(entries: list[Entry], task: Task) -> tuple[Entry, str]:
    """Choose among the scripts that fit, given in order of preference. Returns the script and the reason."""
    first, budget = entries[0], task.budget
    if first.script.goals:
        return first, "the observations have goals, and it uses hindsight relabelling"
    if task.hidden_state and (entry := next((own for own in entries if own.script.memory), None)):
        return entry, f"it has memory, and in random play {task.hidden_state}"
    if efficient := [entry for entry in entries if entry.script.sample_efficient]:
        if task.is_slow:
            return efficient[0], f"the simulator takes only {task.speed:,.0f} steps a second, and {EFFICIENT}"
        if budget and budget < SMALL_BUDGET:
            return efficient[0], f"a budget of {budget:,.0f} steps is small, and {EFFICIENT}"
    quick = [entry for entry in entries if entry.script.first_choice and not entry.script.sample_efficient]
    if quick and quick[0] != first and budget and budget >= LARGE_BUDGET and task.speed >= FAST:
        return quick[0], "steps are many and cheap, and it needs the least time per step"
    if first.args_base != "Args":
        made_for = {"TeamArgs": "agents that act at once", "GameArgs": "players who take turns", "PixelArgs": "frames"}
        return first, f"it is made for {made_for[first.args_base]}"
    kind = f"{task.spaces.action_kind.replace('_', '-')} actions"
    kind += " with masks" * task.has_masks + " from images" * bool(task.spaces.images)
    return (
        first,
        f"it is the first choice for {kind}" if first.script.first_choice else f"it takes {kind} and your flags",
    )


def flags_for_speed(entry: Entry, task: Task) -> dict[str, Any]:
    """For a slow simulator, suggest a budget of about an hour and, where it applies, one update per step."""
    if not task.is_slow:
        return {}
    budget = {} if task.budget else {"total_timesteps": int(float(f"{task.speed * HOUR:.1g}"))}
    return budget | ({"train_frequency": 1} if entry.script.sample_efficient and entry.args_base == "Args" else {})


def duration(entry: Entry, args: Args, task: Task) -> str:
    """Describe the expected run time, measured by a few seconds of training unless one rollout takes longer."""
    fit_to_budget(args)
    simulating, steps = args.total_timesteps / task.speed, f"Its {args.total_timesteps:,} steps"
    if args.num_envs * getattr(args, "num_steps", 1) / task.speed > TRIAL_SECONDS:
        return f"{steps} would take at least {in_words(simulating)}, counting only the simulator."
    seconds = max(simulating, args.total_timesteps / _training_speed(entry, args))
    limit = f" --max-seconds {args.max_seconds:g} may end it sooner." if args.max_seconds else ""
    share = f"{simulating / seconds:.0%} of it in the simulator"
    return (
        f"{steps} would take about {in_words(seconds)}, {share}, based on {TRIAL_SECONDS} seconds of training.{limit}"
    )


def _training_speed(entry: Entry, args: Args) -> float:
    left_out = (ADJUSTABLE | LOCATION) - KEPT_IN_A_TRIAL
    settings = {name: getattr(args, name) for name in given_names(args) - left_out}
    settings |= {"learning_starts": 0} if "learning_starts" in entry.flags else {}
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        entry.module().train(
            type(args)(**settings, max_seconds=TRIAL_SECONDS, eval_episodes=0, compile=False, run_dir=folder)
        )
        saved = load(Path(folder, "checkpoint.pt"), "checkpoint")
    return saved["step"] / saved["ending"]["seconds"]


def in_words(seconds: float) -> str:
    unit, size = next(
        pair
        for pair in (("days", 24 * HOUR), ("hours", HOUR), ("minutes", 60), ("seconds", 0))
        if seconds >= 2 * pair[1]
    )
    return f"{max(2, seconds / (size or 1)):,.0f} {unit}"
