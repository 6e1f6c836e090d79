"""From the runs' metrics to one table of means with intervals."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from unlearn.comparison.experiment import Variant
from unlearn.evaluation.metrics.intervals import compute_mean_interval, compute_rate_interval
from unlearn.evaluation.metrics.keys import STAGE_LABELS, TIMINGS, WORST_MEASURE, MetricKey, Metrics, find_worst_rate
from unlearn.frozen import FrozenMapping

StoredMetrics = Mapping[str, Any]  # The content of a metrics.json.

WORST_RATE = MetricKey("", "forget", WORST_MEASURE, "esr")
RETAIN_RATE = MetricKey("", "test_retain", "direct", "esr")


class Cell(NamedTuple):
    mean: float
    interval: tuple[float, float] | None


@dataclass(frozen=True)
class TableRow:
    """`cells` are by metric key, without the stage. A control has no verdict, so its `passed_count` is None."""

    variant: Variant
    run_count: int
    cells: Mapping[str, Cell]
    passed_count: int | None = None
    failed_count: int = 0


def build_table_rows(results: Mapping[Variant, Sequence[StoredMetrics | None]]) -> list[TableRow]:
    """For each model, its controls and then its methods. None stands for a run that failed."""
    rows = []
    for model in dict.fromkeys(variant.model for variant in results):
        finished = {variant: [*filter(None, runs)] for variant, runs in results.items() if variant.model == model}
        for stage in ("before", "retain_model"):
            rows += _build_control_rows(finished, stage)
        for variant, runs in finished.items():
            cells = _aggregate_runs([_select_stage(run, "after") for run in runs])
            passed_count = sum(run["verdict/passed"] for run in runs)
            rows.append(TableRow(variant, len(runs), cells, passed_count, len(results[variant]) - len(runs)))
    return rows


def select_columns(patterns: Sequence[str], rows: Sequence[TableRow]) -> list[str]:
    """A key without a wildcard stays even if no run has it, so that a missing attack shows as a gap."""
    keys = sorted({key for row in rows for key in row.cells})
    matches = (
        filter(re.compile(re.escape(p).replace(r"\*", "[^/]*")).fullmatch, keys) if "*" in p else [p] for p in patterns
    )
    return list(dict.fromkeys(key for group in matches for key in group))


def _build_control_rows(results: Mapping[Variant, Sequence[StoredMetrics]], stage: str) -> list[TableRow]:
    """One row, unless settings change the control too, as another split of the people does."""
    distinct: dict[Variant, list[Metrics]] = {}
    for variant, runs in sorted(results.items(), key=lambda item: -len(item[1])):
        controls = [metrics for run in runs if (metrics := _select_stage(run, stage))]
        if controls and not any(all(metrics in known for metrics in controls) for known in distinct.values()):
            distinct[variant] = controls
    return [
        TableRow(
            Variant(variant.model, STAGE_LABELS[stage], (variant.setting or variant.method) * (len(distinct) > 1)),
            len(controls),
            _aggregate_runs(controls),
        )
        for variant, controls in distinct.items()
    ]


def _select_stage(stored: StoredMetrics, stage: str) -> Metrics:
    """The metrics of `stage`, without it in their keys, and with the worst rate."""
    entries = ((MetricKey.parse(text), value) for text, value in stored.items())
    metrics = {
        key.with_stage(""): value
        for key, value in entries
        if key.stage == stage or (stage == "after" and key.split == TIMINGS)
    }
    if worst := find_worst_rate(metrics, ""):
        metrics |= {WORST_RATE.with_statistic(name): metrics[worst.with_statistic(name)] for name in ("esr", "prompts")}
    return Metrics(metrics)


def _aggregate_runs(runs: Sequence[Metrics]) -> Mapping[str, Cell]:
    keys = dict.fromkeys(key for run in runs for key in run if key.statistic not in ("low", "high"))
    return FrozenMapping((str(key), _aggregate_metric(key, [run for run in runs if key in run])) for key in keys)


def _aggregate_metric(key: MetricKey, runs: Sequence[Metrics]) -> Cell:
    """The interval covers the spread between seeds and a rate's sampling error, so three zeros do not give 0–0."""
    samples = [run[key] for run in runs]
    intervals = [compute_mean_interval(samples)] if len(runs) > 1 else []
    if key.is_rate:
        prompt_count = sum(int(run[key.with_statistic("prompts")]) for run in runs)
        intervals.append(compute_rate_interval(fmean(samples) * prompt_count, prompt_count))
    elif not intervals and not key.statistic and key.with_statistic("low") in runs[0]:
        intervals.append((runs[0][key.with_statistic("low")], runs[0][key.with_statistic("high")]))
    if not intervals:
        return Cell(fmean(samples), None)
    lows, highs = zip(*intervals, strict=True)
    return Cell(fmean(samples), (max(0, min(lows)), min(1 if key.is_fraction else math.inf, max(highs))))
