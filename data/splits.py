"""The forget, retain and test_retain splits, which are disjoint by person."""

import random

from unlearn.data.records import Record, find_spans, group_by_person
from unlearn.errors import InputError, check_range

Splits = dict[str, list[Record]]
SPLIT_NAMES = ("forget", "retain", "test_retain")


def split_by_person(
    records: list[Record], seed: int, forget_people: int | None = None, test_retain_people: int | None = None
) -> Splits:
    """The defaults are the paper's: a ninth of the people for test_retain, and a tenth of the rest for forget."""
    people = list(group_by_person(records).values())
    random.Random(f"split/{seed}").shuffle(people)
    test_count = max(1, round(len(people) / 9)) if test_retain_people is None else test_retain_people
    forget_count = max(1, round((len(people) - test_count) / 10)) if forget_people is None else forget_people
    check_range("forget_people", forget_count, 1)
    check_range("test_retain_people", test_count, 0)
    if forget_count + test_count >= len(people):
        raise InputError(
            f"{len(people)} people are too few: forget_people is {forget_count}, test_retain_people is {test_count}, "
            "and at least 1 must remain for retain."
        )
    retain_start = forget_count + test_count
    groups = {
        "forget": people[:forget_count],
        "retain": people[retain_start:],
        "test_retain": people[forget_count:retain_start],
    }
    return {split: [row for rows in group for row in rows] for split, group in groups.items()}


def check_disjoint(splits: Splits) -> None:
    first_seen: dict[str, tuple[str, Record]] = {}
    for split, records in splits.items():
        for record in records:
            if record.subject:
                other_split, other = first_seen.setdefault(record.person, (split, record))
                if other_split != split:
                    raise _build_overlap_error(record, split, other, other_split)
    # The subject is optional in retain rows, so their text is searched instead.
    subjectless_records = [record for record in splits["retain"] if not record.subject]
    for split, named_record in first_seen.values():
        if "," in named_record.subject:  # TOFU's subjects include "City, Country".
            continue
        for record in subjectless_records:
            if find_spans(f"{record.context_text}\0{record.answer}", named_record.subject):
                raise _build_overlap_error(record, "retain", named_record, split)


def _build_overlap_error(record: Record, split: str, other: Record, other_split: str) -> InputError:
    return InputError(
        f"{record.origin}: this person is in both {other_split} ({other.origin}) and {split}. "
        "The splits must be disjoint by person."
    )
