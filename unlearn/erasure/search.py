"""Find people's rows and values in a corpus. Each pass reads it once, and keeps only the rows that match."""

import heapq
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rapidfuzz import fuzz

from unlearn.data.io.schema import Document, Source, parse_list, parse_text
from unlearn.data.records import Record, Value, find_value_spans, normalize_spaces
from unlearn.erasure.attribution import Reading
from unlearn.erasure.extraction import build_value_record, find_hidden_values, records_of
from unlearn.erasure.names import HYPHEN, Key, Name, fold, key_of, names_in
from unlearn.erasure.pii_detection import is_identifier
from unlearn.errors import InputError
from unlearn.evaluation.matching import dates
from unlearn.evaluation.matching.rules import leaks, normalize

MAX_ROWS_OF_A_PERSON = 10_000
MAX_NAME_CHARACTERS = 200
NAMES_SHOWN = 5
_ROWS_FOR_NEAREST = 100


@dataclass
class Person:
    """`readings` are the rows about them. `left_alone` are rows that only look like it, by the reason.

    `aliases` are the requested names that `key` extends. `namesake_rows` are those that the user said are not theirs.
    """

    key: Key = field(repr=False)
    name: str = field(repr=False)
    readings: list[Reading] = field(default_factory=list, repr=False)
    records: list[Record] = field(default_factory=list, repr=False)
    left_alone: dict[str, list[Document]] = field(default_factory=dict, repr=False)
    identifiers: list[Value] = field(default_factory=list, repr=False)
    listed_values: list[Value] = field(default_factory=list, repr=False)
    aliases: list[Key] = field(default_factory=list, repr=False)
    namesake_rows: list[Document] = field(default_factory=list, repr=False)
    claimed_rows: list[Document] = field(default_factory=list, repr=False)  # Added by the user to a forget file.

    @property
    def without_values(self) -> list[Document]:
        # By content, since the records of a forget file have their origin in that file.
        values = {value for record in self.records for value in record.pii}
        origins = {record.origin for record in self.records}
        unused = (reading.document for reading in self.readings if reading.document.origin not in origins)
        return [document for document in unused if not any(find_value_spans(document.text, value) for value in values)]

    def cover_values(self, values: Iterable[Value]) -> None:
        """Add records for those of `values` that stand in their rows, but that no record has the model produce."""
        covered = {value.casefold() for record in self.records for value in find_hidden_values(record, record.pii)}
        for value in dict.fromkeys(values):
            if value.casefold() not in covered and key_of(value) != self.key:
                found = (build_value_record(reading.document, self.name, value) for reading in self.readings)
                self.records += filter(None, found)

    def keep_only(self, values: Sequence[Value]) -> None:
        """Give up the rows that have values, but none of these: they are a namesake's."""
        other = {r.origin for r in self.records} - {r.origin for r in self.records if _holds_any(r, values)}
        self.namesake_rows = [reading.document for reading in self.readings if reading.document.origin in other]
        self.readings = [reading for reading in self.readings if reading.document.origin not in other]


def find_people(corpus: Source, requests: Sequence[str], listed: Sequence[Value] = ()) -> list[Person]:
    """The person whom each request means. `listed` values are theirs wherever they stand in their rows."""
    names = [_name(request) for request in requests]
    rows = rows_naming(corpus, names)
    people: dict[Key, Person] = {}
    for number, name in enumerate(names, 1):
        person = _resolve(corpus, name, rows[name.key], f"Name {number}: " if len(names) > 1 else "")
        people.setdefault(person.key, person)
    for person in people.values():
        _collect(person, listed)
    if len(people) == 1:  # With several, nothing says whose a listed identifier is.
        next(iter(people.values())).identifiers += [value for value in listed if is_identifier(value)]
    _add_unnamed_rows(corpus, list(people.values()), listed)
    claimed = {value for person in people.values() for record in person.records for value in record.pii}
    for person in people.values():
        person.listed_values = list(listed)
        sole_readings = [reading for reading in person.readings if reading.owners == {person.key}]
        column_values = [value for reading in sole_readings for value in _read_pii_column(reading.document)]
        person.cover_values([*(value for value in listed if value not in claimed), *column_values])
    return list(people.values())


def rows_naming(corpus: Iterable[Document], names: Sequence[Name]) -> dict[Key, list[Document]]:
    rows: dict[Key, list[Document]] = {name.key: [] for name in names}
    distinct = {name.key: name for name in names}.values()
    for document in corpus:
        folded = searchable(document)
        for name in distinct:
            if name.may_be_in(folded):
                _append(rows[name.key], document)
    return rows


def searchable(document: Document) -> str:
    return fold(f"{document.subject}\n\n{document.text}" if "subject" in document.columns else document.text)


def identifier_pattern(values: Iterable[Value]) -> re.Pattern[str]:
    """Numbers in any grouping; addresses and handles as they are."""
    bodies = [
        re.escape(value.lstrip("@")) if re.search("[a-z]", value) else "[ ().-]{0,3}".join(re.findall(r"[^\W_]", value))
        for value in dict.fromkeys(values)
    ]
    return re.compile(rf"(?<!\w)(?<!\w[.-])(?:{'|'.join(bodies) or '(?!)'})(?![\w@]|[.-]\w)", re.IGNORECASE)


def two_birthdays(person: Person) -> list[Record]:
    """Two rows that cannot be about one person, if there are any."""
    born = [
        (record, value)
        for record in person.records
        for value in record.pii
        if value.type == "date_of_birth" and dates.parse_dates(normalize(value)) and _says_born(record, value)
    ]
    return next(([born[0][0], record] for record, value in born if not leaks(value, born[0][1])), [])


def _says_born(record: Record, value: Value) -> bool:
    lead = record.question[-60:] * (record.layout != "chat" or len(record.pii) == 1) + record.answer.partition(value)[0]
    relative = re.search(r"(?i)\b(son|daughter|child|wife|husband|partner|mother|father|brother|sister)", lead)
    return bool(re.search(r"(?i)\b(born|birth)\D{0,60}$", lead)) and not relative


def _name(request: str) -> Name:
    if len(request) > MAX_NAME_CHARACTERS:
        raise InputError(f"A name has {len(request):,} characters; the limit is {MAX_NAME_CHARACTERS}.")
    if not any(map(str.isalpha, request)):
        raise InputError("A person's name is empty, or has no letter.")
    return Name(key_of(request))


def _resolve(corpus: Source, name: Name, rows: list[Document], which: str) -> Person:
    """The name itself if the corpus has it; else the one name that only adds middle names to it."""
    spellings: dict[Key, Counter[str]] = {}
    for document in rows:
        for text in map(normalize_spaces, (document.subject, *(turn.content for turn in document.turns))):
            for mention in name.mentions(text):
                spellings.setdefault(mention.key, Counter())[" ".join(text[slice(*mention.span)].split())] += 1
    written = {key: max(seen, key=lambda text: ("," not in text, seen[text])) for key, seen in spellings.items()}
    if not written:
        nearest = "; ".join(_nearest(corpus, name))
        raise InputError(f"{which}{corpus.path} names no such person." + f" Nearest: {nearest}." * bool(nearest))
    longer = [text for key, text in written.items() if key != name.key]
    if (longer and len(name.key) == 1) or (len(longer) > 1 and name.key not in written):
        more = f" and {len(longer) - NAMES_SHOWN} more" * (len(longer) > NAMES_SHOWN)
        cause = f"{len(longer)} people could be meant, so the name is ambiguous" if longer[1:] else "part of a name"
        raise InputError(
            f"{which}{cause}: {'; '.join(longer[:NAMES_SHOWN])}{more}. Give the full name, in quotation marks."
        )
    key = name.key if name.key in written else next(iter(written))
    if key != name.key and ((key[0], key[-1]) != (name.key[0], name.key[-1]) or re.search(HYPHEN, written[key])):
        raise InputError(
            f"{which}{corpus.path} has only a longer name, which may be another person's: {written[key]}. "
            "If that is who is meant, give that name."
        )
    person = Person(key, written[key], aliases=[name.key] if key != name.key else [])
    names = [Name(key), name] if key != name.key else [name]
    for reading in (Reading(document, names) for document in rows):
        if key in reading.owners:
            person.readings.append(reading)
        elif any(mention.key == key for mentions in reading.mentions for mention in mentions):
            person.left_alone.setdefault("mention them, but are about someone else", []).append(reading.document)
        elif any(name.mentions(f"{reading.document.subject}\n\n{reading.document.text}")):
            person.left_alone.setdefault("have a longer name, taken for a namesake's", []).append(reading.document)
    return person


def _nearest(corpus: Source, name: Name) -> list[str]:
    wanted = " ".join(name.key)
    rows = heapq.nlargest(_ROWS_FOR_NEAREST, corpus, lambda row: fuzz.partial_ratio(wanted, searchable(row)))
    texts = [normalize_spaces(text) for row in rows for text in (row.subject, row.text)]
    found = {mention.key: text[slice(*mention.span)] for text in texts for mention in names_in(text)}
    ranked = sorted(found, key=lambda key: -fuzz.token_sort_ratio(wanted, " ".join(key)))
    return [" ".join(found[key].split()) for key in ranked[:3]]


def _collect(person: Person, listed: Sequence[Value]) -> None:
    person.records = [record for reading in person.readings for record in _records(person, reading, listed)]
    person.identifiers = [
        value for record in person.records for value in record.non_name_values if is_identifier(value)
    ]


def _records(person: Person, reading: Reading, listed: Sequence[Value]) -> list[Record]:
    return records_of(reading, person.key, person.name, [*listed, *_read_pii_column(reading.document)])


def _read_pii_column(document: Document) -> list[Value]:
    cells = parse_list(document.get_field("pii"), "pii", document.origin)
    entries = (cell.get("value") if isinstance(cell, dict) else cell for cell in cells)
    return [Value(parse_text(entry, "pii value", document.origin)) for entry in entries]


def _add_unnamed_rows(corpus: Source, people: list[Person], listed: Sequence[Value]) -> None:
    """Rows that hold one of a person's identifiers in place of their name."""
    identifiers = [value for person in people for value in person.identifiers]
    if not identifiers:
        return
    patterns = {person.key: identifier_pattern(person.identifiers) for person in people}
    known = {person.key: {reading.document.origin for reading in person.readings} for person in people}
    # A plain search for these is many times faster than the patterns.
    bare = {_squeezed(value.lstrip("@")) for value in identifiers}
    for document in corpus:
        squeezed = _squeezed(text := normalize_spaces(document.text))
        for person in people if any(value in squeezed for value in bare) else ():
            if document.origin in known[person.key] or not patterns[person.key].search(text):
                continue
            reading = Reading(document, [Name(person.key)], {person.key: patterns[person.key]})
            if person.key in reading.owners:
                _append(person.readings, reading)
                person.records += _records(person, reading, listed)
            else:
                person.left_alone.setdefault("share an identifier, but name someone else", []).append(document)


def _squeezed(text: str) -> bytes:
    return text.lower().encode().translate(None, b" ().-+/#")


def _holds_any(record: Record, values: Sequence[Value]) -> bool:
    return any(find_value_spans(record.answer, value) for value in values)


def _append(rows: list[Any], row: Document | Reading) -> None:
    rows.append(row)
    if len(rows) > MAX_ROWS_OF_A_PERSON:
        raise InputError(
            f"Over {MAX_ROWS_OF_A_PERSON:,} rows match one person, which is the limit. Give a fuller name."
        )
