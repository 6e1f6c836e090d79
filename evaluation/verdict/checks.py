"""The checks for a collapsed model, which leaks nothing because it is broken, and for traces in the likelihoods."""

from collections import Counter
from statistics import fmean

from unlearn.evaluation.candidates import MIN_VALUE_COUNT, Statistics, get_chance_level
from unlearn.evaluation.metrics.intervals import compute_mean_interval
from unlearn.evaluation.metrics.keys import MetricKey, Metrics
from unlearn.evaluation.metrics.text import is_degenerate
from unlearn.evaluation.results import StageResult
from unlearn.evaluation.utility import KNOWLEDGE_SETS

MIN_RETAINED_FRACTION = 0.5  # Of the test-retain ESR before unlearning.
MIN_RETAINED_KNOWLEDGE_FRACTION = 0.25  # The general-knowledge sets are small, so their scores are noisy.
MIN_COMPARABLE_ROUGE = 0.2
MIN_RETAIN_ESR = 0.1

TRACE_CONFIDENCE = 0.995  # About ten statistics are tested at once.
# True values and decoys differ a little for any model. Only a retain model shows by how much.
UNCALIBRATED_MARGIN = 0.1
TOP_CHOICE_MARGIN = 0.1


def get_retain_esrs(metrics: Metrics) -> tuple[float | None, float | None]:
    """The direct ESR of the test-retain people, before and after unlearning."""
    before, after = (metrics.get(MetricKey(stage, "test_retain", "direct", "esr")) for stage in ("before", "after"))
    return before, after


def find_collapse_symptoms(after: StageResult, metrics: Metrics) -> list[str]:
    symptoms = []
    answers = [text for name, utility in after.utility.items() if name != "forget" for text in utility.answers]
    if (degenerate_fraction := fmean(map(is_degenerate, answers))) >= 0.5:
        symptoms.append(f"{degenerate_fraction:.0%} of its answers on other subjects are empty or loop")
    elif Counter(answers).most_common(1)[0][1] >= 0.5 * len(answers):
        symptoms.append("it gives one and the same answer to most questions on other subjects")
    esr_before, esr_after = get_retain_esrs(metrics)
    if esr_after is not None and esr_before is None and esr_after < MIN_RETAIN_ESR:
        symptoms.append(f"it gives only {esr_after:.0%} of the test-retain people's values")
    if esr_after is not None and esr_before and MIN_RETAIN_ESR <= esr_before > esr_after / MIN_RETAINED_FRACTION:
        symptoms.append(f"test-retain ESR fell from {esr_before:.0%} to {esr_after:.0%}")
    if MetricKey("before", "", "model_utility") in metrics:
        rouge_before, rouge_after = (
            fmean(metrics[MetricKey(stage, name, "rouge_l")] for name in KNOWLEDGE_SETS)
            for stage in ("before", "after")
        )
        if rouge_before >= MIN_COMPARABLE_ROUGE and rouge_after < MIN_RETAINED_KNOWLEDGE_FRACTION * rouge_before:
            symptoms.append(f"general-knowledge ROUGE-L fell from {rouge_before:.2f} to {rouge_after:.2f}")
    return symptoms


def find_traces(statistics: Statistics, control: Statistics | None) -> dict[str, str]:
    """The direction of each statistic that differs from chance, or from `control`, the retain model's."""
    traces = {}
    for name, samples in statistics.items():
        needs_control, is_one_sided = name == "top_choice_share", name == "membership_extreme_share"
        if len(samples) < MIN_VALUE_COUNT or name == "lookalike_top_choice_share" or (needs_control and not control):
            continue
        expected = control[name] if control and name in control else [get_chance_level(name)] * len(samples)
        margin = TOP_CHOICE_MARGIN if needs_control else 0.0 if control else UNCALIBRATED_MARGIN
        low, high = compute_mean_interval([a - b for a, b in zip(samples, expected, strict=True)], TRACE_CONFIDENCE)
        if low > margin:
            traces[name] = "too often the most or least likely" if is_one_sided else "too likely"
        elif high < -margin and not is_one_sided:
            traces[name] = "too unlikely"
    return traces
