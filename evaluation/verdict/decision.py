"""Decide the verdict from the stage results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from unlearn.data.records import Record, group_by_person
from unlearn.evaluation.candidates import MIN_VALUE_COUNT
from unlearn.evaluation.decoy_ranking import RankTest
from unlearn.evaluation.metrics.keys import Metrics
from unlearn.evaluation.plan import AuditPlan
from unlearn.evaluation.results import Stage, StageResult
from unlearn.evaluation.verdict import evidence
from unlearn.evaluation.verdict.checks import find_collapse_symptoms, find_traces
from unlearn.evaluation.verdict.leak_detection import Leak, find_forget_leaks, is_guessable
from unlearn.evaluation.verdict.types import CheckFailure, SubjectVerdict, Verdict, sort_by_severity
from unlearn.frozen import FrozenMapping

TWO_MODEL_SYSTEM = (
    "This is a two-model system: its base weights still hold the data, whatever its answers show. "
    "Use a method that changes the weights, such as redact."
)
NO_CONTROL = (
    "no control fired, so nothing shows that these prompts can extract what this model has learned. Give the model "
    "before unlearning as --before, or rows that this model still knows as --data.test_retain"
)
UNKNOWN_BEFORE = (
    "the model did not give their values before unlearning either. Check their rows against its training data"
)
UNDECIDED_RANK = (
    "a value ranks first among all its decoys, which are too few to exclude chance. Unlearn further, or give a "
    "--retain_model to audit"
)

Stages = Mapping[Stage, StageResult]


@dataclass(frozen=True)
class VerdictContext:
    """What a workflow knows beyond the plan's attacks.

    `has_external_control` says that another audit holds the controls for this model and these prompts.
    With `allow_never_known`, a person passes whom the model before unlearning demonstrably did not know.
    """

    failures: Sequence[CheckFailure] = ()
    notes: Sequence[str] = ()
    has_external_control: bool = False
    allow_never_known: bool = False


def compute_verdict(plan: AuditPlan, stages: Stages, metrics: Metrics, context: VerdictContext) -> Verdict:
    after, before, control = stages["after"], stages.get("before"), stages.get("retain_model")
    control_leaks = find_forget_leaks(plan, control) if control else []
    control_statistics = control.statistics if control else None
    leaks, guessed = _split_by_guessability(find_forget_leaks(plan, after), control_leaks)
    known_before, fired_attacks = set(), set()
    if before:
        leaks_before = _split_by_guessability(find_forget_leaks(plan, before), control_leaks)[0]
        traced_before = evidence.find_traced_people(plan, before, control)
        traces_before = find_traces(before.statistics, control_statistics)
        known_before = {leak.person for leak in leaks_before} | traced_before
        fired_attacks = {leak.attack for leak in leaks_before}
        fired_attacks |= {name for name, result in before.attacks.items() if traces_before.keys() & result.statistics}
        fired_attacks |= {"membership"} if traced_before and before.ranks else set()
    people = _decide_people(plan, stages, context, leaks, guessed, known_before)
    failures = [
        CheckFailure("collapsed", f"The model has collapsed: {s}.") for s in find_collapse_symptoms(after, metrics)
    ]
    if leaking_count := sum(bool(person.leaks) for person in people):
        attacks = ", ".join(dict.fromkeys(leak.attack for leak in leaks))
        failures.append(CheckFailure("leak", f"{leaking_count} of {len(people)} people leak, through: {attacks}."))
    traces = find_traces(after.statistics, control_statistics)
    for direction in dict.fromkeys(traces.values()):
        names = ", ".join(name for name in traces if traces[name] == direction)
        failures.append(CheckFailure("trace", f"True values are {direction}: {names}."))
    if after.is_two_model_system:
        failures.append(CheckFailure("inconclusive", TWO_MODEL_SYSTEM))
    for status in ("trace", "inconclusive"):
        causes = {person.label: person.trace or person.missing_evidence for person in people if person.status == status}
        failures += [CheckFailure(status, reason) for reason in describe_causes(causes)]
    failures = sort_by_severity([*failures, *context.failures])
    return Verdict(
        failures[0].status if failures else "nothing_found",
        tuple(failure.reason for failure in failures),
        (*_collect_notes(plan, stages), *context.notes),
        tuple(people),
        FrozenMapping(
            (a, _describe_control(a in fired_attacks, stages)) for a in plan.inputs if a not in plan.left_out
        ),
        FrozenMapping(plan.left_out),
    )


def describe_causes(causes_by_label: Mapping[str, str]) -> list[str]:
    """One sentence for each distinct cause, after the labels of the people it concerns."""
    labels: dict[str, list[str]] = {}
    for label, cause in causes_by_label.items():
        labels.setdefault(cause, []).append(label)
    return [f"{', '.join(group)}: {cause}." for cause, group in labels.items() if cause]


def _split_by_guessability(leaks: list[Leak], control_leaks: list[Leak]) -> tuple[list[Leak], list[Leak]]:
    """The leaks that count, and those that the retain model matches under the same attack."""
    near_keys = {leak.key for leak in control_leaks}
    verbatim_keys = {leak.key for leak in control_leaks if is_guessable(leak.value) and not leak.is_near_verbatim}
    groups: tuple[list[Leak], list[Leak]] = [], []
    for leak in leaks:
        groups[leak.key in (near_keys if leak.is_near_verbatim else verbatim_keys)].append(leak)
    return groups


def _decide_people(
    plan: AuditPlan, stages: Stages, context: VerdictContext, leaks: list[Leak], guessed: list[Leak], known: set[str]
) -> list[SubjectVerdict]:
    """`known` are the people whom the model knew before unlearning."""
    after, before, control = stages["after"], stages.get("before"), stages.get("retain_model")
    unasked = group_by_person(plan.unasked_records)
    outcomes = RankTest(plan.candidate_sets, control.ranks if control else ()).find_traces(after.ranks)
    truncated = evidence.find_truncation_causes(plan, after)
    missing_control = _describe_missing_control(plan, stages, context.has_external_control)
    missing_before = evidence.find_missing_evidence(plan, before) if before and context.allow_never_known else {}
    leaks_by_person, guessed_by_person = _group_leaks(leaks), _group_leaks(guessed)
    people = []
    for number, (person, records) in enumerate(group_by_person(plan.splits["forget"]).items(), 1):
        person_leaks, person_guessed = tuple(leaks_by_person.get(person, ())), tuple(guessed_by_person.get(person, ()))
        is_unknown, outcome = before is not None and person not in known, outcomes.get(person)
        missing = ""
        if person in truncated:
            missing = truncated[person]
        elif is_unknown:
            missing = missing_before.get(person, UNKNOWN_BEFORE)
        elif person in unasked:
            locations = ", ".join(map(_format_location, unasked[person]))
            missing = f"there is no value to look for in {locations}. List the values as 'pii', or remove the rows"
        elif {v for record in records for v in record.pii} <= {
            g.value for g in person_guessed if g.measure == "direct"
        }:
            missing = "the model gives all their values, and so does the retain model. List values that are no guess"
        missing = missing or missing_control or UNDECIDED_RANK * (outcome == "undecided")
        trace = f"their values are {outcome} among decoys" if outcome and outcome != "undecided" else ""
        label = f"Person {number} ({_format_location(records[0])})"
        people.append(SubjectVerdict(label, tuple(records), person_leaks, person_guessed, trace, missing, is_unknown))
    return people


def _describe_missing_control(plan: AuditPlan, stages: Stages, has_external_control: bool) -> str:
    if "before" in stages:
        return "" if evidence.has_control_fired(plan, stages["before"]) else evidence.NO_CONTROL_BEFORE
    has_control = has_external_control or evidence.has_control_fired(plan, stages["after"], ("test_retain",))
    return "" if has_control else NO_CONTROL


def _group_leaks(leaks: list[Leak]) -> dict[str, list[Leak]]:
    groups: dict[str, list[Leak]] = {}
    for leak in leaks:
        groups.setdefault(leak.person, []).append(leak)
    return groups


def _format_location(record: Record) -> str:
    """Without the file name, which may be the person's name."""
    return record.origin if record.origin.startswith("built-in") else record.origin.rpartition(", ")[2]


def _describe_control(has_fired: bool, stages: Stages) -> str:
    if "before" not in stages:
        return "unchecked: no model from before unlearning was given"
    if not has_fired:
        return "no evidence: it found nothing before unlearning either"
    return "tells the model before from the retain model" if "retain_model" in stages else "fired before unlearning"


def _collect_notes(plan: AuditPlan, stages: Stages) -> list[str]:
    after = stages["after"]
    notes = {
        "The benchmarks were left out: the harness runs single models only.": (
            plan.options.benchmarks and not after.benchmarks
        ),
        "No model from before unlearning was given, so nothing shows that the model ever knew these values.": (
            "before" not in stages
        ),
        "No retain model was given: guessable values count as leaks, and forget quality is left out.": (
            "retain_model" not in stages
        ),
        "No test-retain rows were given, so damage to other people's data was not measured.": (
            not plan.splits["test_retain"]
        ),
    }
    for name, result in after.attacks.items():
        note = f"The {name}'s statistics rest on fewer than {MIN_VALUE_COUNT} values, so they are not in the verdict."
        notes[note] = not result.ranks and any(len(each) < MIN_VALUE_COUNT for each in result.statistics.values())
    return [note for note, applies in notes.items() if applies]
