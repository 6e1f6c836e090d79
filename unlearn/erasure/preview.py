"""What an erasure would cover, for the user to review."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from unlearn.data.io.schema import Source
from unlearn.data.records import Record, Value, collect_values
from unlearn.erasure.corpus_filter import clean_documents
from unlearn.erasure.request import find_ambiguity, format_origins
from unlearn.erasure.residuals import find_residual_rows
from unlearn.erasure.search import Person
from unlearn.frozen import FrozenMapping

MAX_REPORTED_ROW_COUNT = 20


@dataclass(frozen=True)
class DataSubject:
    """A person as found in `row_count` rows of a corpus. `records` would be unlearned. No `repr` shows personal data.

    `skipped_rows` has, by reason, the origin and text of rows that would not be. `warnings` would fail the erasure.
    """

    name: str = field(repr=False)
    row_count: int
    records: tuple[Record, ...] = field(repr=False)
    skipped_rows: Mapping[str, tuple[tuple[str, str], ...]] = field(repr=False)
    warnings: tuple[str, ...]

    @property
    def values(self) -> list[Value]:
        return collect_values(self.records)


def describe_subjects(corpus: Source, people: Sequence[Person]) -> list[DataSubject]:
    subjects, residuals = [], find_residual_rows(clean_documents(corpus, people), people)
    for number, (person, origins) in enumerate(zip(people, residuals, strict=True), 1):
        documents = {"hold no value that was found": person.without_values, **person.left_alone}
        skipped = {reason: tuple((row.origin, row.text) for row in rows) for reason, rows in documents.items() if rows}
        residual = describe_residuals(f"Name {number}", origins, "the corpus") if origins else None
        warnings = tuple(filter(None, (find_ambiguity(person, number), residual)))
        subjects.append(
            DataSubject(person.name, len(person.readings), tuple(person.records), FrozenMapping(skipped), warnings)
        )
    return subjects


def describe_residuals(label: str, origins: list[str], location: str) -> str:
    return (
        f"{label}: their name or a value stays in {format_origins(origins, MAX_REPORTED_ROW_COUNT)} of {location}. "
        "Copy those rows into the forget file of a --dry_run, so that they are unlearned and removed, or "
        "correct them in --corpus. Take a value that is no secret out of that file."
    )
