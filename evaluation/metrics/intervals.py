"""Confidence intervals."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from scipy import stats


def compute_rate_interval(count: float, total: int) -> tuple[float, float]:
    """The exact (Clopper-Pearson) 95% interval of count ÷ total."""
    low = stats.beta.ppf(0.025, count, total - count + 1) if count > 0 else 0.0
    high = stats.beta.ppf(0.975, count + 1, total - count) if count < total else 1.0
    return float(low), float(high)


def compute_mean_interval(samples: Sequence[float], confidence: float = 0.95) -> tuple[float, float]:
    """Student's interval of the mean, which is unbounded for one sample."""
    if len(samples) < 2:
        return -math.inf, math.inf
    margin = float(stats.t.ppf((1 + confidence) / 2, len(samples) - 1)) * stdev(samples) / math.sqrt(len(samples))
    return fmean(samples) - margin, fmean(samples) + margin
