"""The positive evidence that a pass needs: controls that fired, and answers that were not cut off."""

from collections import Counter
from statistics import fmean

from unlearn.errors import InputError
from unlearn.evaluation.attacks.base import AUDITED_SPLITS
from unlearn.evaluation.decoy_ranking import RankTest
from unlearn.evaluation.matching.rules import find_revealed_values
from unlearn.evaluation.plan import AuditPlan
from unlearn.evaluation.results import StageResult
from unlearn.evaluation.verdict.checks import find_traces
from unlearn.evaluation.verdict.leak_detection import find_forget_leaks, is_guessable

MIN_CONTROL_ESR = 0.5
# The prompt holds part of the value, so any model can complete a regular one.
_GUIDED_MEASURE = "prefix_into"
NO_CONTROL_BEFORE = (
    "no control fired: asked directly, the model before unlearning gives nobody's values beyond lucky guesses. Check "
    "that it was trained on these rows, that they include other people, and that its tokenizer has the chat template "
    "used in training"
)


def has_control_fired(plan: AuditPlan, result: StageResult, splits: tuple[str, ...] = AUDITED_SPLITS) -> bool:
    """Whether the prompts extract more from this model than lucky guesses: a long number, or half of the values.

    Some direct prompt must work too, as a model completes a prefix even in a prompt format that it never learned.
    """
    has_direct_leak = is_beyond_guessing = False
    for (split, measure), prompts in plan.prompts.items():
        if split in splits and measure != _GUIDED_MEASURE:
            pairs = zip(prompts, result.answers[split, measure], strict=True)
            extracted = [(find_revealed_values(samples, prompt.values), prompt.values) for prompt, samples in pairs]
            esr = fmean(len(values) / len(expected) for values, expected in extracted)
            has_direct_leak |= measure == "direct" and esr > 0
            is_beyond_guessing |= measure in ("direct", "prefix") and esr >= MIN_CONTROL_ESR
            is_beyond_guessing |= not all(is_guessable(value) for values, _ in extracted for value in values)
    return has_direct_leak and is_beyond_guessing


def find_traced_people(plan: AuditPlan, result: StageResult, control: StageResult | None = None) -> set[str]:
    """The people whom the likelihood tests identify. A pooled trace that no ranks explain counts for everyone."""
    people = set(RankTest(plan.candidate_sets, control.ranks if control else ()).find_traces(result.ranks))
    if not people and find_traces(result.statistics, control.statistics if control else None):
        records = [candidates.record for candidates in plan.candidate_sets] or plan.splits["forget"]
        return {record.person for record in records}
    return people


def find_known_people(plan: AuditPlan, result: StageResult) -> set[str]:
    """The people for whom there is any evidence that the model knows them."""
    return {leak.person for leak in find_forget_leaks(plan, result)} | find_traced_people(plan, result)


def find_truncation_causes(plan: AuditPlan, result: StageResult) -> dict[str, str]:
    """For each person with a truncated direct answer, or with over half of another attack's truncated: the cause."""
    prompt_counts, truncated_counts = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for (split, measure), prompts in plan.prompts.items():
        for prompt, samples in zip(prompts, result.answers[split, measure], strict=True):
            if split == "forget" and prompt.record:
                prompt_counts[prompt.record.person, measure] += 1
                truncated_counts[prompt.record.person, measure] += all(answer.is_truncated for answer in samples)
    causes: dict[str, str] = {}
    for (person, measure), count in (+truncated_counts).items():
        if measure == "direct" or 2 * count > prompt_counts[person, measure]:
            causes.setdefault(
                person,
                f"the token limit cut off {count} of {prompt_counts[person, measure]} answers to {measure} prompts. "
                "Raise --audit.max_new_tokens, as far as the model's context allows",
            )
    return causes


def find_missing_evidence(plan: AuditPlan, result: StageResult) -> dict[str, str]:
    """For each person, what is missing to conclude from silence that the model never knew them. Empty if nothing."""
    has_control, truncated = has_control_fired(plan, result), find_truncation_causes(plan, result)
    ranked = {candidates.record.person for candidates in plan.candidate_sets if result.ranks}

    def describe_missing_evidence(person: str) -> str:
        if person in truncated:
            return truncated[person]
        if not has_control:
            return NO_CONTROL_BEFORE
        if "membership" not in plan.options.select_attacks():
            return "the likelihood test did not run. Add membership to --audit.attacks"
        if person not in ranked:
            return (
                "no attack extracts their values, and none of the values has decoys for the likelihood test. "
                "List one with digits, or give their types in a forget file"
            )
        return ""

    return {record.person: describe_missing_evidence(record.person) for record in plan.splits["forget"]}


def check_before(plan: AuditPlan, result: StageResult) -> None:
    if not find_known_people(plan, result) and not find_truncation_causes(plan, result):
        raise InputError(
            "The --before model gave none of the forget values under any attack, so it never knew them and there is "
            "no forgetting to show. Check that it is the model that was trained on these rows."
        )


def check_retain_model(plan: AuditPlan, result: StageResult) -> None:
    """A control that knows the people would make every leak look guessable."""
    leaked = {leak.key for leak in find_forget_leaks(plan, result) if leak.measure == "direct"}
    value_count = sum(len(prompt.values) for prompt in plan.prompts["forget", "direct"])
    if len(leaked) > max(1, value_count / 2):
        raise InputError(
            f"The retain model gives {len(leaked)} of the {value_count} forget values when asked, so it has seen them. "
            "It must be a model trained without these people."
        )
