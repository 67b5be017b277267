"""Judges whether a run has learned, and suggests the likely cause if not. docs/troubleshooting.md lists the rules."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

import numpy as np

from solorl.args import BUDGET_FLAGS, Args, CostLimit, cost_limit_of
from solorl.errors import UserError, rounded
from solorl.evaluation import BASELINES, Outcome
from solorl.events import EVALUATION, RETURN
from solorl.spaces import UNBOUNDED, Spaces

KL, Q_VALUES, EPSILON = "losses/approx_kl", "losses/q_values", "charts/epsilon"
TAGS = (RETURN, EVALUATION, KL, Q_VALUES, EPSILON)
FEW = 5  # episodes
SPANS = 10  # the number of segments in a learning curve
LARGE_KL, SMALL_KL = 0.1, 1e-4
ROUNDING = 1e-6  # metrics are stored in float32


class Mean(NamedTuple):
    value: float
    error: float
    """Its standard error."""

    @classmethod
    def of(cls, values: np.ndarray | list[float], spread: float = 0.0) -> "Mean":
        """`spread` is used as the standard deviation if there is only one value."""
        return cls(fmean(values), float(np.std(values, ddof=1) if len(values) > 1 else spread) / math.sqrt(len(values)))

    def exceeds(self, other: "Mean", by: float = 0.0, errors: float = 2.0) -> bool:
        return self.value - other.value > by + errors * math.hypot(self.error, other.error) + ROUNDING * abs(self.value)


def _returns(outcomes: list[Outcome]) -> np.ndarray:
    return np.array([own.total for own in outcomes])


def _costs(outcomes: list[Outcome], limit: CostLimit) -> list[float]:
    costs = [own.last_infos[0].get(limit.key) for own in outcomes]
    if None in costs:
        raise UserError(f"In evaluation, no step's info has the {limit.key.removesuffix(':sum')!r} of --cost-key.")
    return costs


def excess_cost(outcomes: list[Outcome], limit: CostLimit) -> float:
    return max(0.0, fmean(_costs(outcomes, limit)) - limit.most)


@dataclass
class Evidence:
    args: Args
    spaces: Spaces
    final: list[Outcome]
    metrics: dict[str, np.ndarray]
    """For each of TAGS, rows of step, seconds and value."""
    others: dict[str, list[Outcome]]
    """Results on the first of the same episodes for the baselines, the "sampled" policy and the "earlier" policy."""
    has_met_limit: bool = False
    """Whether any periodic evaluation was within --cost-limit."""
    is_stochastic: bool = False
    """Whether the final episodes sampled their actions."""

    @property
    def is_held_out(self) -> bool:
        return any(getattr(self.args, name) is not None for name in ("eval_env", "eval_env_id", "eval_env_kwargs"))

    @cached_property
    def score(self) -> Mean:
        return Mean.of(_returns(self.final))

    @property
    def _history(self) -> np.ndarray:
        return self.metrics[EVALUATION if self.args.budget_unit == "update" else RETURN]

    @cached_property
    def spread(self) -> float:
        """The standard deviation of one training return about the trend."""
        return float(np.std(np.diff(values))) / math.sqrt(2) if len(values := self._history[:, 2]) > 1 else 0.0

    @cached_property
    def curve(self) -> list[Mean]:
        """The mean return in each tenth of training that has episodes. An offline run uses its evaluations."""
        steps, _, values = self._history.T
        spans = np.ceil(SPANS * steps / steps.max(initial=1)).clip(min=1)
        groups = [values[spans == span] for span in np.unique(spans)]
        return [Mean.of(group, self.spread) for group in groups]

    @property
    def baselines(self) -> dict[str, float]:
        """Each baseline's mean return. Those that exceed the cost limit are left out."""
        played, limit = {name: own for name, own in self.others.items() if name in BASELINES}, cost_limit_of(self.args)
        return {name: fmean(_returns(own)) for name, own in played.items() if not (limit and excess_cost(own, limit))}

    @property
    def range(self) -> float:
        """The best return minus the worst, including random play's. Differences are judged relative to this."""
        values = [own.value for own in (*self.curve, self.score)]
        return max(values) - min(*values, self.baselines.get("random", math.inf))

    @property
    def trained_better(self) -> bool:
        """Whether training ended far above the final evaluation."""
        return bool(self.curve) and self.curve[-1].exceeds(self.score, by=0.3 * self.range)

    @property
    def never_improved(self) -> bool:
        is_fresh = len(self.curve) >= SPANS / 2 and not self.args.init_from
        return is_fresh and not any(own.exceeds(self.curve[0], 0.1 * self.range) for own in self.curve)

    @property
    def late_rise(self) -> tuple[float, float] | None:
        """The mean returns of training's second and last third, if they rose and did not fall back."""
        if len(self.curve) < SPANS / 2:
            return None
        third = len(self.curve) // 3
        before, late = (
            Mean(fmean(own.value for own in part), math.hypot(*(own.error for own in part)) / third)
            for part in (self.curve[-2 * third : -third], self.curve[-third:])
        )
        reach = np.ptp([own.value for own in self.curve])
        has_risen = late.exceeds(before) and late.value - before.value > 0.1 * reach
        return (before.value, late.value) if has_risen and not late.exceeds(self.curve[-1], errors=1) else None

    def lead_over(self, name: str) -> Mean:
        """The final policy's mean lead over `name`. Pairing the episodes by seed cancels much of the noise."""
        ours, theirs = _returns(self.final), _returns(self.others[name])
        if len(theirs) >= max(FEW, min(len(ours), 10)):
            return Mean.of(ours[: len(theirs)] - theirs)
        # Too few pairs to estimate their variance. Use the returns' own, or infinity if that is unknown too.
        known = len(ours) >= FEW or len(self._history) >= FEW
        spread = max(ours.std(), theirs.std(), self.spread * (len(ours) < FEW)) if known else math.inf
        return Mean(fmean(ours) - fmean(theirs), float(spread) * math.sqrt(1 / len(ours) + 1 / len(theirs)))


def warnings_of(run: Evidence) -> list[str]:
    """List symptoms, and then causes. Causes that are also common in healthy runs are named only with a symptom."""
    failures = [*_below_a_baseline(run), *_collapsed(run)]
    has_failed = bool(failures) or run.never_improved  # an untrained network can beat random play by luck
    causes = [*_escapes_costs(run), *_bounds_too_wide(run), *_steps_of_wrong_size(run, has_failed)]
    if failures and not causes:
        causes = [*_never_rewarded(run), *_order_is_ignored(run), *_short_horizon(run), *_small_budget(run)]
    return [*_over_the_limit(run), *failures, *_worse_than_in_training(run), *causes, *_still_rising(run)]


def _over_the_limit(run: Evidence) -> Iterator[str]:
    if run.is_stochastic:
        yield (
            "These results need sampled actions, so this model samples in evaluation and in predict. An export cannot "
            "sample, and the deterministic policy had a higher cost or a lower return."
        )
    if not ((limit := cost_limit_of(run.args)) and excess_cost(run.final, limit)):
        return
    cost = Mean.of(_costs(run.final, limit))
    found = f"The mean cost is {cost.value:.4g} (standard error {cost.error:.2g}), over --cost-limit {limit.most:g}."
    if run.has_met_limit:
        yield (
            f"{found} The model met it in other episodes. More --eval-episodes would make model selection more "
            "reliable."
        )
    else:
        yield f"{found} No evaluation met it. Train for longer, or check that any policy can."


def _below_a_baseline(run: Evidence) -> Iterator[str]:
    """Warn unless the policy clearly beats each baseline.

    A lead that is tiny next to the returns' spread is ignored.
    """
    rounding, slight = ROUNDING * abs(run.score.value), 0.05 * float(_returns(run.final).std())
    for name, value in sorted(run.baselines.items(), key=lambda item: -item[1]):
        if (lead := run.lead_over(name)).value <= max(1.5 * lead.error, slight) + rounding:
            how = "worse than" if lead.value < -2 * lead.error - rounding else "not clearly better than"
            more = " More --eval-episodes would tell." * (
                len(run.final) < FEW or lead.value > max(lead.error / 2, slight) + rounding
            )
            yield (
                f"The policy is {how} {BASELINES[name]}: it scores {rounded(run.score.value)} against "
                f"{rounded(value)}.{more}"
            )
            return


def _collapsed(run: Evidence) -> Iterator[str]:
    if len(run.curve) >= SPANS / 2 and not cost_limit_of(run.args):  # meeting a limit may cost much of the return
        best, last = max(run.curve, key=lambda own: own.value - own.error), run.curve[-1]
        has_fallen = best.exceeds(last, 0.3 * run.range) and (
            run.is_held_out or best.exceeds(run.score, 0.3 * run.range)
        )
        if has_fallen and best.exceeds(run.curve[0]):
            yield (
                f"The return collapsed, from {rounded(best.value)} to {rounded(last.value)}. Lower --learning-rate, or "
                "keep the best model with --patience."
            )


def _worse_than_in_training(run: Evidence) -> Iterator[str]:
    if not run.trained_better:
        return
    if "sampled" in run.others and Mean(0, 0).exceeds(run.lead_over("sampled"), 0.15 * run.range, errors=1):
        how = f"--epsilon {run.metrics[EPSILON][-1, 2]:.2g}" if len(run.metrics[EPSILON]) else "--stochastic"
        sampled = fmean(_returns(run.others["sampled"]))
        yield (
            f"The policy relies on its randomness, with which it scores {rounded(sampled)}. "
            f"Evaluate it with {how}, train for longer, or add what the observation lacks."
        )
    elif run.is_held_out:
        yield (
            f"Training episodes score {rounded(run.curve[-1].value)}, far above the held-out ones. If the two are "
            "comparable, the policy has memorised its training episodes. Vary them more, or stop early with --patience."
        )
    else:
        yield f"The last training episodes scored {rounded(run.curve[-1].value)}, far above the final policy."


def _escapes_costs(run: Evidence) -> Iterator[str]:
    """Detect a policy that fails on purpose. Reaching a goal ends episodes too, but seldom at random or unrewarded."""
    random = run.others.get("random", [])
    length, random_length = (fmean([own.length for own in each] or [0]) for each in (run.final, random))
    quits = fmean(own.terminated and own.total < 0 and own.last_reward <= 0 for own in run.final) >= 0.9
    if quits and length < 0.8 * random_length and fmean(own.terminated for own in random) >= 0.9:
        yield (
            f"Episodes terminate with a negative return after {length:.3g} steps, against {random_length:.3g} in "
            "random play. If they end in failure, the policy is escaping the costs of staying alive. Raise the penalty "
            "for failing" + (", or --gamma-warmup." if hasattr(run.args, "gamma_warmup") else ".")
        )


def _bounds_too_wide(run: Evidence) -> Iterator[str]:
    """Warn if the zero action far outscores random play, and the policy's tiny actions add little to it."""
    if run.baselines.keys() != BASELINES.keys() or run.spaces.agents:
        return
    bound = np.maximum(np.abs(run.spaces.action_low), np.abs(run.spaces.action_high))
    used = np.median([own.largest_action for own in run.final], axis=0)
    is_flat = run.score.value - run.baselines["zero"] < 0.02 * (run.baselines["zero"] - run.baselines["random"])
    is_small = bound.max() < UNBOUNDED and used.any() and (used < bound / 3).all()
    if is_flat and is_small and Mean.of(_returns(run.others["zero"])).exceeds(Mean.of(_returns(run.others["random"]))):
        reach = float(f"{used.max():.1g}")
        yield (
            f"The policy's actions stay within about {reach:g} of 0, but exploration spreads over bounds of "
            f"{bound.max():g}. Narrow the bounds, for example with --action-bounds {-reach:g} {reach:g}."
        )


def _steps_of_wrong_size(run: Evidence, has_failed: bool) -> Iterator[str]:
    kl, values = run.metrics[KL][:, 2], run.metrics[Q_VALUES][:, 2]
    rate, usual = (getattr(own, "learning_rate", None) for own in (run.args, type(run.args)))
    ratio = rate / usual if rate is not None and isinstance(usual, float) else 1.0
    if len(kl) and (np.median(kl) > LARGE_KL or (has_failed and kl.max() > 5 * LARGE_KL)):
        fix = "Lower --learning-rate" + ", or set --target-kl 0.03" * hasattr(run.args, "target_kl")
        yield f"The steps are too large: {KL} reaches {kl.max():.2g}, where about 0.01 is healthy. {fix}."
    elif not has_failed:
        return
    elif ratio >= 10:
        yield f"The steps may be too large: --learning-rate is {ratio:,.0f} times the default, {usual:g}."
    elif ratio <= 0.1 or (len(kl) and kl.max() < SMALL_KL):
        yield "The policy has hardly moved. Raise --learning-rate."
    elif len(values) and abs(values[-1]) > 10 * _largest_value(run):
        fix = "Lower --learning-rate" + " or --tau" * hasattr(run.args, "tau")
        yield f"Values have diverged: {Q_VALUES} ends at {values[-1]:.3g}. {fix}."


def _largest_value(run: Evidence) -> float:
    """A rough bound on true values. They bootstrap past a time limit, up to the discount's horizon."""
    returns = np.abs([*run.metrics[RETURN][:, 2], *_returns(run.final)])
    return returns.max() * max(1, min(_horizon(run.args), 1e6) / min(own.length for own in run.final))


def _horizon(args: Args) -> float:
    return 1 / (1 - gamma) if (gamma := getattr(args, "gamma", 1)) < 1 else math.inf


def _never_rewarded(run: Evidence) -> Iterator[str]:
    if len(returns := run.metrics[RETURN][:, 2]) >= SPANS and not np.ptp(returns):
        yield (
            "Every training episode had the same return, so exploration never found a reward. Add a reward for "
            "progress, or use a script with hindsight or curiosity."
        )


def _order_is_ignored(run: Evidence) -> Iterator[str]:
    if run.spaces.tables and run.spaces.action_choices:
        yield (
            "The order of a set's elements or a graph's nodes is ignored. If an action picks one by its position, "
            "add that position to its features, or observe a padded Box."
        )


def _short_horizon(run: Evidence) -> Iterator[str]:
    length = max(fmean(own.length for own in each) for each in (run.final, *run.others.values()))
    if length > 2.5 * (horizon := _horizon(run.args)):
        yield (
            f"Episodes last {length:,.0f} steps, but the discount's horizon is only {horizon:,.0f}. If actions matter "
            f"for longer, try --gamma {round(1 - 1 / length, math.ceil(math.log10(length))):g}."
        )


def _small_budget(run: Evidence) -> Iterator[str]:
    name = BUDGET_FLAGS[run.args.budget_unit]
    if (budget := run.args.total_timesteps) < (usual := type(run.args)().total_timesteps) / 20 and not run.late_rise:
        yield f"{name} {budget} may be too little. The script's default is {usual:,}."


def _still_rising(run: Evidence) -> Iterator[str]:
    """Training returns also rise as exploration decays, so compare with the earlier policy if it was evaluated."""
    if not (rise := run.late_rise):
        return
    if "earlier" in run.others:
        gain = run.lead_over("earlier")
        before, after = run.score.value - gain.value, run.score.value
        is_clear = gain.exceeds(Mean(0, 0), errors=1) and gain.value > 0.2 * run.range
    else:
        before, after = rise
        is_clear = after - before > 0.3 * run.range
    if is_clear:
        yield (
            f"The return was still rising at the end, from {rounded(before)} to {rounded(after)} in the last third. "
            f"Raise {BUDGET_FLAGS[run.args.budget_unit]}. You can do that with --resume."
        )
