"""The data of an erasure: the splits to train and audit on, and the cleaned corpus with its scan for residuals."""

import logging
from contextlib import suppress

from unlearn.data.io.schema import Source
from unlearn.data.records import Record
from unlearn.data.splits import Splits
from unlearn.data.templates import add_forms
from unlearn.erasure.corpus_filter import write_cleaned_corpus
from unlearn.erasure.names import key_of
from unlearn.erasure.preview import describe_residuals
from unlearn.erasure.residuals import find_residual_rows
from unlearn.erasure.retain_sampling import RetainSamplingOptions
from unlearn.erasure.search import Person
from unlearn.errors import InputError
from unlearn.evaluation.verdict.types import CheckFailure
from unlearn.lm.encoding import Encoder
from unlearn.run_directory import RunDirectory
from unlearn.workflows.earlier_erasures import CheckReport, EarlierErasures

logger = logging.getLogger(__name__)

# One of this many rows about other people gets forms, which take several times as long as the rows themselves.
FORM_INTERVAL = 5


def collect_records(people: list[Person]) -> list[Record]:
    return add_forms(record for person in people for record in person.records)


def build_splits(
    corpus: Source,
    people: list[Person],
    earlier: EarlierErasures,
    options: RetainSamplingOptions,
    encoder: Encoder,
    has_retain_forms: bool,
) -> Splits:
    # Earlier people whose rows are gone are known by their tags only, and must not be trained on either.
    excluded_tags = {entry.tag for entry in earlier.lost_entries}

    def is_usable(record: Record) -> bool:
        try:
            encoder.encode_records(add_forms([record])[0].get_forms("direct", "paraphrased", "train_reworded"))
        except InputError:  # It is too long for the model, and another row will do.
            return False
        return earlier.ledger.compute_tag(key_of(record.subject)) not in excluded_tags

    forget = collect_records(people)
    retain, held_out = options.sample_records(corpus, forget, [*people, *earlier.people], is_usable)
    retain = _add_some_forms(retain) if has_retain_forms else retain
    return {"forget": forget, "retain": retain, "test_retain": _add_some_forms(held_out)}


def clean_corpus(corpus: Source, people: list[Person], earlier: EarlierErasures, run: RunDirectory) -> CheckReport:
    """The scan reads the files as written, so it does not depend on what the search found."""
    everyone = [*people, *earlier.people]
    written = write_cleaned_corpus(corpus, everyone, run.cleaned_corpus)
    origins_by_person = find_residual_rows(written, everyone)
    residuals = {f"Name {number}": origins for number, origins in enumerate(origins_by_person[: len(people)], 1)}
    residuals["Erased earlier"] = [
        *(origin for origins in origins_by_person[len(people) :] for origin in origins),
        *(document.origin for document in earlier.ledger.find_rows(written, earlier.lost_entries)),
    ]
    location = f"{run.cleaned_corpus.name}/"
    reasons = [describe_residuals(label, origins, location) for label, origins in residuals.items() if origins]
    for reason in reasons:
        logger.warning("This run will not pass. %s", reason)
    row_count = len({origin for origins in residuals.values() for origin in origins})
    failures = tuple(CheckFailure("inconclusive", reason) for reason in reasons)
    return CheckReport(failures, run_info=(("residual_rows", row_count),))


def protect_forget_file(output: RunDirectory) -> CheckReport:
    """The file of a dry run may hold the user's edits, so it is made private and not deleted."""
    if not (path := output.forget_file).is_file():
        return CheckReport()
    with suppress(PermissionError):  # It belongs to another user.
        path.chmod(0o600)
    note = f"{path.name} in the run directory still holds personal data. Delete it before you share the directory."
    return CheckReport(notes=(note,))


def _add_some_forms(records: list[Record]) -> list[Record]:
    with_forms = add_forms(records)
    return [record if index % FORM_INTERVAL else with_forms[index] for index, record in enumerate(records)]
