"""An erasure request: the people as found in the corpus or listed in a forget file."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from unlearn.data.io.parsing import read_records, require_people
from unlearn.data.io.schema import Document, Source
from unlearn.data.io.writers import write_json
from unlearn.data.records import Record, Value, group_by_person
from unlearn.erasure.attribution import Reading
from unlearn.erasure.names import Name, key_of
from unlearn.erasure.residuals import find_residual_rows
from unlearn.erasure.search import Person, find_people, two_birthdays
from unlearn.errors import InputError

MAX_LISTED_ROW_COUNT = 5


def read_names(path: Path) -> list[str]:
    """One name a line. A spreadsheet adds a heading, quotation marks and empty cells."""
    try:
        lines = path.expanduser().read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: the text is not UTF-8. Save the file as UTF-8.") from None
    names = [name for line in lines if (name := line.strip(' \t,;"\xa0'))]
    if names and names[0].lower().replace("_", " ") in ("name", "names", "full name", "person", "people", "subject"):
        names.pop(0)
    if not names:
        raise InputError(f"{path}: the file has no names. Write one a line.")
    return names


def find_people_in_forget_file(corpus: Source, path: Path) -> list[Person]:
    """The file decides what is unlearned. The corpus is searched for the rows to leave out of its copy."""
    records = read_records(path)
    require_people(records)
    records_by_person = group_by_person(records)
    people = find_people(corpus, [rows[0].subject for rows in records_by_person.values()])
    if len(people) < len(records_by_person):
        raise InputError(f"{path}: two spellings of 'subject' mean the same person. Use one.")
    for person, rows in zip(people, records_by_person.values(), strict=True):
        person.keep_only([value for row in rows for value in row.pii])
        person.records = [replace(row, pii=tuple(Value(v, v.type, guessed=True) for v in row.pii)) for row in rows]
    _claim_added_rows(corpus, people)
    for person in people:
        person.cover_values([value for record in person.records for value in record.non_name_values])
    return people


def _claim_added_rows(corpus: Source, people: Sequence[Person]) -> None:
    """A row that names a person in any field is theirs if the user has copied it into the forget file."""
    added = [(person, record) for person in people for record in person.records if not _is_in_rows(record, person)]
    for document in corpus if added else ():
        for person, record in added:
            if _is_copied_from(record, document) and find_residual_rows([document], [replace(person, records=[])])[0]:
                reading = Reading(document, [Name(person.key)])
                reading.assign_text(record.answer.strip(), person.key)
                person.readings.append(reading)
                person.claimed_rows.append(document)
                for rows in person.left_alone.values():
                    rows[:] = [row for row in rows if row.origin != document.origin]


def _is_in_rows(record: Record, person: Person) -> bool:
    return any(_is_copied_from(record, reading.document) for reading in person.readings)


def _is_copied_from(record: Record, document: Document) -> bool:
    return record.answer.strip() in document.text and record.question.strip() in document.text


def check_listed_values(people: Sequence[Person], listed: Sequence[Value]) -> None:
    """A misspelled value would never be found, and so would pass for forgotten."""
    covered = {value.casefold() for person in people for record in person.records for value in record.pii}
    for number, value in enumerate(listed, 1):
        if value.casefold() not in covered and all(key_of(value) != person.key for person in people):
            raise InputError(f"--value {number} is in no row about the person. Write it as the corpus does.")


def find_ambiguity(person: Person, number: int) -> str | None:
    """What the user must resolve before `person`, the request's name `number`, is erased."""
    if not person.readings and not person.records:
        return (
            f"Name {number} is only mentioned in rows about other people, whose data is not erased. "
            "To erase the name there, list those rows in a --forget file, with the name as subject and pii."
        )
    if not person.records:
        return f"No value was found in the rows about name {number}. List their values with --value."
    if rows := two_birthdays(person):
        return (
            f"Two people could be meant by name {number}: {_format_rows(rows)} give different dates of birth. "
            "Run with --dry_run, edit forget.jsonl, and pass it as --forget."
        )
    return None


def collect_notes(people: Sequence[Person]) -> Iterator[str]:
    """What the search left out, without names or values."""
    for number, person in enumerate(people, 1):
        for reason, rows in person.left_alone.items():
            if rows:
                yield f"Name {number}: left in the model and the corpus, as they {reason}: {_format_rows(rows)}."
        if rows := person.without_values:
            yield f"Name {number}: no value was found in {_format_rows(rows)}, so only the corpus is cleaned of them."


def write_forget_file(people: Sequence[Person], path: Path, overwrite: bool) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        path.touch(0o600, exist_ok=overwrite)
        path.chmod(0o600)
    except OSError as error:
        hint = " It may hold your edits: move it, or add --overwrite true." * path.is_file()
        raise InputError(f"Cannot write {path}: {error.strerror}.{hint}") from None
    rows = (record.to_json() for person in people for record in person.records)
    write_json(({key: item for key, item in row.items() if key != "forms"} for row in rows), path)


def format_origins(origins: Iterable[str], limit: int = MAX_LISTED_ROW_COUNT) -> str:
    """Row numbers, without the file's name, which may be the person's."""
    locations = list(dict.fromkeys(origin.rpartition(", ")[2] for origin in origins))
    return ", ".join(locations[:limit]) + f" and {len(locations) - limit} more" * (len(locations) > limit)


def _format_rows(rows: Sequence[Record | Document]) -> str:
    return format_origins(row.origin for row in rows)
