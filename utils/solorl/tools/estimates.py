"""The report's statistics. A variant's scores are one array per environment, with one entry per seed.

They follow Agarwal et al., 2021, "Deep Reinforcement Learning at the Edge of the Statistical Precipice"
(arXiv:2108.13264).
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

RESAMPLES = 5000
MOST_BINS = 100


class Estimate(NamedTuple):
    """A value with its 95% confidence interval. There is no interval if any sample has only one seed."""

    value: Any
    low: Any = None
    high: Any = None


def _bootstrap(samples: Sequence[np.ndarray], statistic: Callable[..., Any], resamples: int = RESAMPLES) -> Estimate:
    """Stratified percentile bootstrap: each sample is resampled separately along its last axis."""
    value = statistic(*samples, axis=-1)
    if min(sample.shape[-1] for sample in samples) < 2:
        return Estimate(value)
    with warnings.catch_warnings(action="ignore"):  # SciPy warns if all seeds have the same score
        options = {"n_resamples": resamples, "method": "percentile", "axis": -1, "rng": np.random.default_rng(0)}
        return Estimate(value, *stats.bootstrap(samples, statistic, **options).confidence_interval)


def mean_score(scores: np.ndarray) -> Estimate:
    """Uses Student's t interval, because a bootstrap over a few seeds is too narrow."""
    if len(scores) < 2:
        return Estimate(scores.mean())
    margin = stats.t.ppf(0.975, len(scores) - 1) * stats.sem(scores)
    return Estimate(scores.mean(), scores.mean() - margin, scores.mean() + margin)


def interquartile_mean(scores: Sequence[np.ndarray]) -> Estimate:
    return _bootstrap(scores, lambda *parts, axis: stats.trim_mean(np.concatenate(parts, axis), 0.25, axis))


def probability_of_improvement(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> Estimate:
    """The probability that one of our runs beats one of theirs on a random environment. A tie counts as half.

    A bootstrap would report certainty whenever a few seeds all win. So this is a score interval: it contains every
    probability within 1.96 standard deviations of the estimate. The variance is that of method 5 in Newcombe, 2006,
    "Confidence intervals for an effect size measure based on the Mann-Whitney statistic. Part 2". It assumes the same
    probability on every environment, which makes the interval conservative.
    """
    pairs = list(zip(ours, theirs, strict=True))
    value = np.mean([(np.sign(x[:, None] - y).mean() + 1) / 2 for x, y in pairs])
    if min(map(len, [*ours, *theirs])) < 2:
        return Estimate(value)
    p = np.linspace(0, 1, 10_001)
    overlap = (1 - p) / (2 - p) + p / (1 + p)
    variance = sum(p * (1 - p) * (1 + ((len(x) + len(y)) / 2 - 1) * overlap) / (len(x) * len(y)) for x, y in pairs)
    plausible = p[np.abs(p - value) <= stats.norm.ppf(0.975) * np.sqrt(variance) / len(pairs)]
    return Estimate(value, plausible[0], plausible[-1])


def mean_curve(runs: Sequence[tuple[np.ndarray, np.ndarray]], smoothing: float = 0.0) -> tuple[np.ndarray, Estimate]:
    """Average the runs' (x, y) curves within equal bins of x, over the range that all runs cover."""
    end = min(x.max() for x, _ in runs)
    bins = int(np.clip(min(len(x) for x, _ in runs) // 4, 2, MOST_BINS))
    edges = np.linspace(0, end or 1, bins + 1)
    centres, curves, first = (edges[1:] + edges[:-1]) / 2, [], 0
    for x, y in runs:
        counts, sums = np.histogram(x, edges)[0], np.histogram(x, edges, weights=y)[0]
        filled = counts.nonzero()[0]
        curves.append(
            np.interp(centres, centres[filled], sums[filled] / counts[filled]) if len(filled) else 0 * centres + y[0]
        )
        first = max(first, filled[0] if len(filled) else bins - 1)
    return centres[first:], _band(np.array(curves).T[first:], smoothing)


def mean_at_points(
    runs: Sequence[tuple[np.ndarray, np.ndarray]], smoothing: float = 0.0
) -> tuple[np.ndarray, Estimate]:
    """Like `mean_curve` without bins. It is for evaluations, which are few and already averaged."""
    at = np.unique(runs[0][0].clip(max=min(x.max() for x, _ in runs)))
    return at, _band(np.array([np.interp(at, x, y) for x, y in runs]).T, smoothing)


def _band(curves: np.ndarray, smoothing: float) -> Estimate:
    """`curves` is [point, seed]. The smoothing window shrinks towards both ends, so that it does not shift a trend."""
    reaches = (min(int(smoothing * len(curves) / 2), i, len(curves) - 1 - i) for i in range(len(curves)))
    smoothed = np.array([curves[i - reach : i + reach + 1].mean(0) for i, reach in enumerate(reaches)])
    return _bootstrap([smoothed], np.mean, RESAMPLES // 5)
