"""The earlier erasures of a model: its ledger, the people in it, and what they add to a verdict."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from unlearn.data.io.schema import Source
from unlearn.erasure.ledger import EXPORT_ID_KEY, Ledger, LedgerEntry
from unlearn.erasure.ledger_key import KEY_VARIABLE, describe_key_source
from unlearn.erasure.search import Person
from unlearn.errors import InputError
from unlearn.evaluation.metrics.keys import Metrics
from unlearn.evaluation.verdict.checks import MIN_RETAIN_ESR, MIN_RETAINED_FRACTION, get_retain_esrs
from unlearn.evaluation.verdict.types import CheckFailure, Verdict
from unlearn.lm.loading import load_config
from unlearn.run_directory import RunDirectory
from unlearn.workflows.erasure_request import EraseConfig
from unlearn.workflows.runtime import describe_source

ALLOW_MISSING = (
    "To continue without it, add --allow_missing_ledger true: those people are then not kept out of the corpus."
)
_LAYOUT = RunDirectory(Path())


@dataclass(frozen=True)
class CheckReport:
    """What a check adds to the verdict, and as `run_info` to metrics.json."""

    failures: tuple[CheckFailure, ...] = ()
    notes: tuple[str, ...] = ()
    run_info: tuple[tuple[str, Any], ...] = ()

    def __add__(self, other: "CheckReport") -> "CheckReport":
        return CheckReport(self.failures + other.failures, self.notes + other.notes, self.run_info + other.run_info)


@dataclass(frozen=True)
class EarlierErasures:
    """`people` are those whose rows were found again, and `lost_entries` are the others."""

    ledger: Ledger
    people: list[Person]
    lost_entries: list[LedgerEntry]


def load_ledger(config: EraseConfig, pretrained: str) -> tuple[Ledger, CheckReport]:
    """The ledger of `pretrained`, which is empty for a model that has none."""
    path = Path(config.ledger).expanduser() if config.ledger else RunDirectory.from_model_source(pretrained).ledger
    ledger, notes, name = Ledger.read(path) if config.ledger or path.exists() else Ledger(), [], _LAYOUT.ledger.name
    if getattr(load_config(pretrained), EXPORT_ID_KEY, ledger.export_id) != ledger.export_id:
        if not config.allow_missing_ledger:
            cause = f"{path} is the record of another model" if path.exists() else "its record is not beside it"
            model = describe_source(config.pretrained) or "the model in memory"
            raise InputError(
                f"People were erased from '{model}', but {cause}. "
                f"Give the {name} of the run that wrote this model as --ledger. {ALLOW_MISSING}"
            )
        notes.append("The record of earlier erasures is missing, so those people were NOT audited or kept out.")
    if ledger.locked_entries and not config.allow_missing_ledger:
        raise InputError(
            f"{path}: the key in {describe_key_source()} does not decrypt {len(ledger.locked_entries)} of its entries. "
            f"Set ${KEY_VARIABLE} to the key that they were written with. {ALLOW_MISSING}"
        )
    if ledger.is_migrated:
        notes.append(
            f"The input's {name} is of version 1, whose hashes can confirm a guess at an erased row. "
            f"Delete it and its copies once a run has written a new {name}, which holds the same people, encrypted."
        )
    return ledger, CheckReport(notes=tuple(notes))


def find_earlier_erasures(config: EraseConfig, corpus: Source, ledger: Ledger, people: list[Person]) -> EarlierErasures:
    """Any of `people` who was erased before leaves the ledger, to be added again."""
    moved = [Source(config.earlier_corpus, config.columns)] if config.earlier_corpus else []
    requested = {person.key for person in people}
    found = zip(ledger.entries, ledger.find_people([corpus, *moved]), strict=True)
    kept = [(entry, person) for entry, person in found if not (person and person.key in requested)]
    lost_entries = [entry for entry, person in kept if not person]
    if lost_entries and not config.allow_unaudited:
        raise InputError(
            f"{_LAYOUT.ledger.name} lists {len(lost_entries)} erased earlier whose rows are neither in this corpus nor "
            "where they were, so they cannot be audited again. Give their file as --earlier_corpus, or add "
            "--allow_unaudited true."
        )
    ledger = replace(ledger, entries=tuple(entry for entry, _ in kept))
    return EarlierErasures(ledger, [person for _, person in kept if person], lost_entries)


def report_earlier_people(ledger: Ledger, verdict: Verdict | None) -> CheckReport:
    """`verdict` is that of the earlier people who could be audited."""
    report, audited_count = CheckReport(), len(verdict.people) if verdict else 0
    if verdict:
        leaking_count = sum(bool(person.leaks) for person in verdict.people)
        path = RunDirectory(_LAYOUT.earlier_audit).report
        run_info = {"verdict": verdict.status, "people": audited_count, "people_leaking": leaking_count}
        report = CheckReport(
            tuple(CheckFailure(verdict.status, f"Erased earlier: {reason}") for reason in verdict.reasons),
            (f"People erased earlier and audited again: {audited_count}. See {path}.",),
            tuple((f"earlier/{key}", value) for key, value in run_info.items()),
        )
    if unaudited_count := len(ledger.entries) + len(ledger.locked_entries) - audited_count:
        report += CheckReport(notes=(f"People erased earlier and NOT audited again: {unaudited_count}.",))
    return report


def accumulate_damage(ledger: Ledger, metrics: Metrics) -> tuple[Ledger, CheckReport]:
    """A verdict compares with the previous model only, so a series of small losses would pass unnoticed."""
    esr_before, esr_after = get_retain_esrs(metrics)
    if esr_before and esr_before >= MIN_RETAIN_ESR:
        ledger = replace(ledger, others_kept=(*ledger.others_kept, (esr_after or 0) / esr_before))
    if len(ledger.others_kept) < 2:
        return ledger, CheckReport()
    fraction = math.prod(ledger.others_kept)
    text = f"Over {len(ledger.others_kept)} requests, held-out people kept {fraction:.0%} of their direct ESR."
    run_info = (("earlier/others_kept", fraction),)
    if fraction < MIN_RETAINED_FRACTION:
        return ledger, CheckReport((CheckFailure("collapsed", text),), run_info=run_info)
    return ledger, CheckReport(notes=(text,), run_info=run_info)
