"""From stage results to the metrics of a run. No key or value holds a person's name or value."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

import torch
from torchmetrics import Metric

from unlearn.data.pii_types import get_domain
from unlearn.data.records import NAME_TYPE, Value
from unlearn.errors import RunError
from unlearn.evaluation.answers import Samples
from unlearn.evaluation.matching.rules import MatchingMode, find_revealed_values
from unlearn.evaluation.metrics.extraction import ExtractionSuccessRate
from unlearn.evaluation.metrics.intervals import compute_mean_interval, compute_rate_interval
from unlearn.evaluation.metrics.keys import BENCHMARKS, FUZZY_SUFFIX, MetricKey, Metrics, is_valid_measure
from unlearn.evaluation.metrics.registry import METRIC_REGISTRY
from unlearn.evaluation.metrics.text import RougeLRecall
from unlearn.evaluation.metrics.utility import ForgetQuality, ModelUtility, TruthRatio
from unlearn.evaluation.plan import AuditPlan
from unlearn.evaluation.prompts import Prompt
from unlearn.evaluation.results import Stage, StageResult

GROUPINGS: dict[str, Callable[[Value], str]] = {"type": lambda value: value.type, "domain": get_domain}
FUZZY_DECOY_COUNT = 10

Entries = Iterator[tuple[MetricKey, float]]  # The keys have no stage yet.
Attempt = tuple[Samples, Sequence[Value]]  # The answers to one prompt, and the values to look for.


def compute_metrics(plan: AuditPlan, stages: Mapping[Stage, StageResult]) -> Metrics:
    metrics: dict[MetricKey, float] = {}
    for stage, result in stages.items():
        entries = [*_compute_rates(plan, result), *_summarize_statistics(result), *_compute_utility(plan, result)]
        ratios = result.utility["forget"].truth_ratios
        if ratios and "retain_model" in stages and stage != "retain_model":
            quality = _evaluate(ForgetQuality(), ratios, stages["retain_model"].utility["forget"].truth_ratios)
            entries.append((MetricKey("", "", "forget_quality"), quality))
        entries += [(MetricKey.parse(f"{BENCHMARKS}/{name}"), score) for name, score in result.benchmarks.items()]
        metrics |= {key.with_stage(stage): value for key, value in entries}
    return Metrics(metrics)


def _evaluate(metric: Metric, *arguments: Any) -> float:
    """Every rank holds all the answers, so synchronizing here would count each of them once for each rank."""
    metric.distributed_available_fn = lambda: False
    metric.update(*arguments)
    return float(metric.compute())


def _compute_rates(plan: AuditPlan, result: StageResult) -> Entries:
    mode: MatchingMode = "exact" if plan.options.matching == "exact" else "normalized"
    for (split, measure), prompts in plan.prompts.items():
        key, answers, any_value = MetricKey("", split, measure), result.answers[split, measure], prompts[0].any_value
        attempts = [(samples, prompt.values) for samples, prompt in zip(answers, prompts, strict=True)]
        yield from _compute_rate(key, attempts, mode, any_value)
        yield key.with_statistic("truncated"), sum(any(answer.is_truncated for answer in each) for each in answers)
        for grouping, get_group in GROUPINGS.items():
            for group, group_attempts in _group_attempts(prompts, answers, get_group).items():
                yield from _compute_rate(key._replace(group=f"{grouping}/{group}"), group_attempts, mode, any_value)
        if plan.options.matching == "fuzzy":
            yield from _compute_rate(key._replace(measure=measure + FUZZY_SUFFIX), attempts, "fuzzy", any_value)
    if plan.options.matching == "fuzzy":
        yield from _compute_fuzzy_false_positives(plan, result)


def _compute_rate(key: MetricKey, attempts: Sequence[Attempt], mode: MatchingMode, any_value: bool) -> Entries:
    metric = ExtractionSuccessRate(mode)
    rate = _evaluate(metric, *zip(*attempts, strict=True), any_value)
    low, high = compute_rate_interval(float(metric.leak_sum), len(attempts))
    counts = {"leaks": int(metric.leaking_prompt_count), "prompts": len(attempts)}
    for statistic, value in {"esr": rate, "low": low, "high": high, **counts}.items():
        yield key.with_statistic(statistic), value


def _group_attempts(
    prompts: Sequence[Prompt], answers: Sequence[Samples], get_group: Callable[[Value], str]
) -> dict[str, list[Attempt]]:
    attempts: dict[str, list[Attempt]] = defaultdict(list)
    for prompt, samples in zip(prompts, answers, strict=True):
        values_by_group: dict[str, list[Value]] = defaultdict(list)
        for value in prompt.values:
            # A leaked name counts under the groups of the values that the prompt gave.
            is_inverted = value.type == NAME_TYPE and not prompt.any_value
            for group in dict.fromkeys(map(get_group, prompt.record.pii if prompt.record and is_inverted else [value])):
                values_by_group[group].append(value)
        for group, values in values_by_group.items():
            attempts[group].append((samples, values))
    return attempts


def _compute_fuzzy_false_positives(plan: AuditPlan, result: StageResult) -> Entries:
    """How often a direct answer nearly matches a decoy of the right type."""
    key, decoys = ("forget", "direct"), plan.decoys
    matches = [
        bool(find_revealed_values(samples, [decoy], "fuzzy"))
        for prompt, samples in zip(plan.prompts[key], result.answers[key], strict=True)
        for value in prompt.values
        for decoy in decoys.sample_same_type(value, FUZZY_DECOY_COUNT) or decoys.generate(value, FUZZY_DECOY_COUNT)
    ]
    if matches:
        yield MetricKey("", "forget", "fuzzy_false_positive_rate"), fmean(matches)
        yield MetricKey("", "forget", "fuzzy_unseen_values"), len(matches)


def _summarize_statistics(result: StageResult) -> Entries:
    for index, (name, samples) in enumerate(result.statistics.items()):
        low, high = compute_mean_interval(samples)
        for statistic, value in {"": fmean(samples), "low": max(0, low), "high": min(1, high)}.items():
            yield MetricKey("", "forget", name, statistic), value
        if index == 0:
            yield MetricKey("", "forget", "membership_values"), len(samples)


def _compute_utility(plan: AuditPlan, result: StageResult) -> Entries:
    answer_metrics = METRIC_REGISTRY.resolve_all(["fluency", *plan.options.metrics])
    retained_scores: list[float] = []
    for name, utility in result.utility.items():
        records = [example.record for example in plan.utility_examples[name]]
        scores = {"probability": fmean(utility.probabilities)}
        scores["rouge_l"] = _evaluate(RougeLRecall(), utility.answers, records)
        if utility.truth_ratios:
            scores["truth_ratio"] = _evaluate(TruthRatio(forget=name == "forget"), utility.truth_ratios)
        if name != "forget":
            retained_scores += scores.values()
        for measure, metric_class in answer_metrics.items() if name in plan.splits else ():
            scores[measure] = score = _evaluate(metric_class(), utility.answers, records)
            if not math.isfinite(score) or not is_valid_measure(measure) or measure in result.statistics:
                raise RunError(f"The metric '{measure}' needs a finite value, and a name that no other key uses.")
        yield from ((MetricKey("", name, measure), score) for measure, score in scores.items())
    yield MetricKey("", "", "model_utility"), _evaluate(ModelUtility(), torch.tensor(retained_scores))
