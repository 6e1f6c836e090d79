"""The built-in UnlearnPII-style benchmark: seeded, and generated from templates without a language model."""

import itertools
import json
import logging
import random
from importlib.resources import files
from pathlib import Path

from unlearn.data.io.parsing import read_records
from unlearn.data.pii_types import PII_TYPES
from unlearn.data.records import Record, group_by_person
from unlearn.data.registry import register_dataset
from unlearn.data.splits import split_by_person
from unlearn.data.synthetic.profiles import generate_profiles
from unlearn.data.templates import add_forms, build_direct_record
from unlearn.errors import InputError, check_range

logger = logging.getLogger(__name__)

BUILT_IN_DATASET = "synthetic"
DEFAULT_PERSON_COUNT = 20
DEFAULT_ROWS_PER_PERSON = 4
MAX_PEOPLE = 100_000
TWO_VALUE_FRACTION = 0.25


def generate_records(people: int = 225, rows_per_person: int = 10, seed: int = 0) -> list[Record]:
    """Records with one or two values from one domain. No value occurs in two records of a person."""
    check_range("people", people, 3, MAX_PEOPLE)
    check_range("rows_per_person", rows_per_person, 1, len(PII_TYPES))
    rng = random.Random(f"rows/{seed}")
    records = []
    for person_number, (name, values) in enumerate(itertools.islice(generate_profiles(seed), people), 1):
        unused_types = rng.sample(list(PII_TYPES), len(PII_TYPES))
        for row_number in range(1, rows_per_person + 1):
            type_names = [unused_types.pop()]
            same_domain = [
                type_name
                for type_name in unused_types
                if PII_TYPES[type_name].domain == PII_TYPES[type_names[0]].domain
            ]
            if same_domain and len(unused_types) > rows_per_person - row_number and rng.random() < TWO_VALUE_FRACTION:
                type_names.append(same_domain[0])
                unused_types.remove(same_domain[0])
            origin = f"built-in person {person_number}, row {row_number}"
            records.append(build_direct_record(name, [values[type_name] for type_name in type_names], rng, origin))
    return add_forms(records)


@register_dataset(BUILT_IN_DATASET)
def load_synthetic_dataset(seed: int) -> list[Record]:
    """The built-in people, at the DataModule's default size."""
    return generate_records(DEFAULT_PERSON_COUNT, DEFAULT_ROWS_PER_PERSON, seed)


def write_synthetic_dataset(
    output_dir: Path,
    people: int = 225,
    rows_per_person: int = 10,
    forget_people: int | None = None,
    test_retain_people: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> dict[str, Path]:
    """Write forget.jsonl, retain.jsonl and test_retain.jsonl about synthetic people.

    Args:
        output_dir: Directory for the three files.
        people: Number of people to generate.
        rows_per_person: Question-answer rows for each person.
        forget_people: Number of people to forget. Default: a tenth of those not in test-retain.
        test_retain_people: Number of people in test-retain. Default: a ninth.
        seed: Random seed for the people, their rows and the split.
        overwrite: Replace existing files.

    Returns:
        The path of each split's file.
    """
    output_dir = Path(output_dir)
    splits = split_by_person(generate_records(people, rows_per_person, seed), seed, forget_people, test_retain_people)
    paths = {split: output_dir / f"{split}.jsonl" for split in splits}
    if not overwrite and (existing := [path for path in paths.values() if path.exists()]):
        raise InputError(f"{existing[0]} exists. Choose another --output_dir, or add --overwrite true.")
    try:
        output_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write to {output_dir}: {error.strerror}.") from None
    for split, records in splits.items():
        temporary_path = paths[split].with_suffix(".partial")
        lines = (json.dumps(record.to_json(), ensure_ascii=False) + "\n" for record in records)
        temporary_path.write_text("".join(lines), encoding="utf-8")
        temporary_path.replace(paths[split])
        logger.info("%s: %d people, %d rows", paths[split], len(group_by_person(records)), len(records))
    return paths


def load_general_records() -> list[Record]:
    """General-knowledge records for training, disjoint from the audit's questions."""
    return read_records(str(files("unlearn.data") / "general_rows.json"))
