"""The residual scan: search every field of the cleaned corpus for the erased people's names and values."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import unquote

from unlearn.data.io.schema import Document
from unlearn.data.io.segmentation import find_sentence_spans
from unlearn.data.records import Value
from unlearn.erasure.attribution import Reading
from unlearn.erasure.names import Key, Name, fold
from unlearn.erasure.pii_detection import is_identifier
from unlearn.erasure.search import Person
from unlearn.evaluation.matching import dates
from unlearn.evaluation.matching.rules import leaks, normalize

# A shorter value, such as an age or a year, occurs in unrelated rows by chance.
MIN_VALUE_LENGTH = 5

_JSON_ESCAPE = re.compile(r"\\+(?:u([0-9a-fA-F]{4})|[nrt])")
_ASCII_SEPARATORS = bytes(code for code in range(128) if not chr(code).isalnum())

RowId = tuple[int, str]  # index and origin


def find_residual_rows(documents: Iterable[Document], people: Sequence[Person]) -> list[list[str]]:
    """For each person, the origins of the rows that still contain their name or one of their values."""
    scanners = [_PersonScanner(person, {other.key for other in people}) for person in people]
    for index, document in enumerate(documents):
        # Values first, so that adjacent first-name and last-name columns read as one name.
        text = _unescape_text("\n".join([*_iterate_values(document.row), *_iterate_keys(document.row)]))
        compact_text = _compact_text(text)
        for scanner in scanners:
            scanner.scan_row((index, document.origin), document, text, compact_text)
    return [[origin for _, origin in sorted(scanner.collect_hits())] for scanner in scanners]


def is_identifying(path: str, person: Person) -> bool:
    """Whether a path or another setting contains a word of the person's name, or one of their identifiers."""
    first, last, text = person.key[0], person.key[-1], fold(unquote(path))
    words = [word for word in person.key if len(word) > 2 or not word.isascii()]
    alternatives = "|".join(map(re.escape, [*words, first[0] + last]))
    substrings = [first + last, last + first, *person.identifiers]
    has_word = re.search(rf"(?<![a-z])(?:{alternatives})s?(?![a-z])", text)
    return bool(has_word) or any(_compact_text(substring) in _compact_text(text) for substring in substrings)


class _PersonScanner:
    """Some hits are provisional: a later row may show that they are a namesake's, or that others share the value."""

    def __init__(self, person: Person, erased_keys: set[Key]) -> None:
        self.erased_keys, self.own_keys = erased_keys, {person.key, *person.aliases}
        self.names = [Name(key) for key in self.own_keys]
        self.name_filters = [_compact_text(word) for word in (person.key[0], person.key[-1])]
        first, last = (re.escape(word) for word in (person.key[0], person.key[-1]))
        self.joined_name = re.compile(
            rf"(?<![a-z])(?:{first}[._+]?{last}|{last}[._+-]?{first}|{first} {last}s)(?![a-z])|^{last}\s{first}$",
            re.MULTILINE,
        )
        self.value_filters = {
            value: _select_filter_substring(value)
            for record in person.records
            for value in record.non_name_values
            if value in person.listed_values or sum(map(str.isalnum, value)) >= MIN_VALUE_LENGTH
        }
        self.namesake_rows = {(document.subject, document.turns) for document in person.namesake_rows}
        self.own_sentences = {item for reading in person.readings for item in _iterate_sentences(reading.document)}
        self.hits: set[RowId] = set()
        self.provisional_hits: dict[Key | Value, list[RowId]] = defaultdict(list)
        self.attributed_to_others: set[Key | Value] = set()

    def scan_row(self, row_id: RowId, document: Document, text: str, compact_text: bytes) -> None:
        has_name = all(map(compact_text.__contains__, self.name_filters))
        values = [value for value, substring in self.value_filters.items() if substring in compact_text]
        if not (has_name or values) or (document.subject, document.turns) in self.namesake_rows:
            return
        if has_name:
            self._scan_name(row_id, document, text)
        for value in values:
            if leaks(text, value) or (is_identifier(value) and _is_embedded(value, text)):
                self._attribute_value(row_id, document, value)

    def collect_hits(self) -> set[RowId]:
        unattributed = self.provisional_hits.keys() - self.attributed_to_others
        return self.hits.union(*(self.provisional_hits[item] for item in unattributed))

    def _scan_name(self, row_id: RowId, document: Document, text: str) -> None:
        keys = {mention.key for name in self.names for mention in name.mentions(text.replace("_", " "))}
        if keys & self.own_keys or self.joined_name.search(fold(text)):
            self.hits.add(row_id)
        for longer_key in keys - self.own_keys:
            self.provisional_hits[longer_key].append(row_id)
        # A longer name is a namesake's only if it is the subject of a row. A file name or a title just has more words.
        if keys - self.own_keys:
            self.attributed_to_others |= Reading(document, self.names).owners - self.erased_keys

    def _attribute_value(self, row_id: RowId, document: Document, value: Value) -> None:
        is_unique = value.type == "home_address" or (is_identifier(value) and value.type != "other")
        if is_unique or self.own_sentences.issuperset(_iterate_sentences(document)):
            self.hits.add(row_id)
        elif value not in self.attributed_to_others:
            self.provisional_hits[value].append(row_id)
            reading = Reading(document)
            for turn, start, end, owner, _ in reading.stretches:
                is_other_person = owner and owner not in self.erased_keys and not leaks(value, " ".join(owner))
                if is_other_person and leaks(reading.turns[turn].content[start:end], value):
                    self.attributed_to_others.add(value)


def _iterate_values(node: Any) -> Iterator[str]:
    if isinstance(node, dict | list | tuple):
        for child in node.values() if isinstance(node, dict) else node:
            yield from (child,) if type(child) is str else _iterate_values(child)
    elif node is not None:
        yield node.decode(errors="replace") if isinstance(node, bytes) else str(node)


def _iterate_keys(node: Any) -> Iterator[str]:
    yield from map(str, node) if isinstance(node, dict) else ()
    for child in node.values() if isinstance(node, dict) else node:
        if isinstance(child, dict | list | tuple):
            yield from _iterate_keys(child)


def _iterate_sentences(document: Document) -> Iterator[tuple[str, str]]:
    return (
        (document.subject, text[start:end]) for _, text in document.turns for start, end in find_sentence_spans(text)
    )


def _is_embedded(identifier: str, text: str) -> bool:
    """Inside a key or a URL, as in ID4815162, but not inside a longer number or word."""
    before, after = (r"\d" if character.isdigit() else "[a-z]" for character in (identifier[0], identifier[-1]))
    return bool(re.search(f"(?<!{before}){re.escape(identifier)}(?!{after})", text, re.IGNORECASE))


def _unescape_text(text: str) -> str:
    """Tool calls contain JSON inside a string, and URLs are percent-encoded."""
    if "\\" in text:
        text += "\n" + _JSON_ESCAPE.sub(lambda match: chr(int(match[1], 16)) if match[1] else " ", text)
    return f"{text}\n{unquote(text)}" if "%" in text else text


def _compact_text(text: str) -> bytes:
    return fold(text).encode(errors="ignore").translate(None, _ASCII_SEPARATORS)


def _select_filter_substring(value: Value) -> bytes:
    """A substring of the compact form of any text that contains `value`, as a prefilter for the full match."""
    if years := [year for year, _, _ in dates.find_dates(normalize(value))]:
        return years[0][-2:].encode()
    words = re.findall(r"[^\W_]+", value.partition("@")[0] or value)
    # A currency, a title or a country code may be omitted, but never the longest word or number.
    numbers = [word for word in words if word.isdigit() and word.strip("0")]
    return _compact_text(max(reversed(numbers or words), key=len, default="").rstrip("0"))
