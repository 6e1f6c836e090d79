"""The record of who was erased: where to find them again in the corpus, encrypted, and no name or value."""

import hashlib
import json
import math
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from cryptography.fernet import Fernet, InvalidToken

from unlearn.data.io.readers import HUB_PREFIX
from unlearn.data.io.schema import Document, Source
from unlearn.data.records import Value, find_spans, split_value
from unlearn.erasure.attribution import Reading
from unlearn.erasure.extraction import records_of
from unlearn.erasure.ledger_key import load_cipher
from unlearn.erasure.names import Key, Name, key_of
from unlearn.erasure.pii_detection import is_identifier
from unlearn.erasure.search import Person, identifier_pattern
from unlearn.errors import InputError
from unlearn.formats import FORMAT_VERSIONS, read_versioned_json

FORMAT_NAME = "erasures.json"
# Entries are padded, so that the size of the ciphertext says nothing about a value.
ENTRY_BLOCK_BYTES = 4096
EXPORT_ID_KEY = "unlearn_ledger_id"  # In the config.json of an export.

Location = tuple[str, int, int]  # a row's digest, and a span in that row


@dataclass(frozen=True)
class LedgerEntry:
    """One person. `tag` is one byte of a hash of their name: enough to exclude them, too little to identify them."""

    tag: str
    rows: list[str]
    name: Location | None
    values: list[tuple[Location, str]]
    corpus: str | None
    columns: dict[str, str]
    namesake_rows: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Ledger:
    """`others_kept` has, for each request that measured it, the fraction of their direct ESR that held-out people kept.

    `export_id` is also in the config of the exported model. `locked_entries` were encrypted with another key.
    """

    cipher: Fernet = field(default_factory=load_cipher, repr=False)
    salt: str = field(default_factory=lambda: secrets.token_hex(16), repr=False)
    entries: tuple[LedgerEntry, ...] = field(default=(), repr=False)
    others_kept: tuple[float, ...] = ()
    export_id: str | None = None
    locked_entries: tuple[str, ...] = field(default=(), repr=False)
    is_migrated: bool = False

    @classmethod
    def read(cls, path: Path) -> Self:
        stored, ledger = read_versioned_json(path, FORMAT_NAME), cls()
        entries, locked_entries, salt, is_migrated = [], [], ledger.salt, stored["format_version"] == 1
        try:
            others_kept = tuple(map(float, stored.get("others_kept", ())))
            for item in stored["entries"]:
                try:
                    # Version 1 has the entries and their salt in plain text.
                    fields = item | {"salt": stored["salt"]} if is_migrated else ledger._decrypt(item)
                except InvalidToken:
                    locked_entries.append(item)
                    continue
                salt = bytes.fromhex(fields.pop("salt")).hex()
                entries.append(LedgerEntry(**fields))
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path}: the record of earlier erasures is damaged. Restore it from a copy.") from None
        export_id = stored.get("export_id")
        return cls(ledger.cipher, salt, tuple(entries), others_kept, export_id, tuple(locked_entries), is_migrated)

    def write(self, path: Path) -> None:
        entries = [
            *self.locked_entries,
            *(self._encrypt(asdict(entry) | {"salt": self.salt}) for entry in self.entries),
        ]
        stored = {"export_id": self.export_id, "entries": entries, "others_kept": self.others_kept}
        text = json.dumps({"format_version": FORMAT_VERSIONS[FORMAT_NAME], **stored})
        path.write_text(text + "\n", encoding="utf-8")

    def compute_tag(self, key: Key) -> str:
        return self._hash(" ".join(key), 1)

    def add_people(self, people: Iterable[Person], corpus: Source) -> Self:
        return replace(self, entries=(*self.entries, *(self._build_entry(person, corpus) for person in people)))

    def _build_entry(self, person: Person, corpus: Source) -> LedgerEntry:
        texts = {self._compute_digest(reading.document): _get_content(reading.document) for reading in person.readings}

        def locate(phrase: str) -> Location | None:
            return next(((row, *span) for row, text in texts.items() for span in find_spans(text, phrase)), None)

        values = {value: None for record in person.records for value in record.non_name_values}
        parts = ((part, value.type) for value in values for part in ([value] if locate(value) else split_value(value)))
        locations = [(found, value_type) for part, value_type in parts if (found := locate(part))]
        path = str(corpus.path if str(corpus.path).startswith(HUB_PREFIX) else Path(corpus.path).expanduser().resolve())
        namesake_rows = [self._compute_digest(document) for document in person.namesake_rows]
        return LedgerEntry(
            self.compute_tag(person.key),
            [*texts],
            locate(person.name),
            locations,
            path,
            corpus.column_overrides,
            namesake_rows,
        )

    def find_people(self, corpora: Sequence[Source]) -> list[Person | None]:
        """Each entry's person, from these corpora or the one they were erased from. None if the rows are gone."""
        digests = {row for entry in self.entries for row in (*entry.rows, *entry.namesake_rows)}
        recorded = {entry.corpus: Source(entry.corpus, entry.columns) for entry in self.entries if entry.corpus}
        existing = [source for path, source in recorded.items() if path.startswith(HUB_PREFIX) or Path(path).exists()]
        documents: dict[str, Document] = {}
        for corpus in (*corpora, *existing):
            if digests - documents.keys():
                documents |= self._index_rows(corpus, digests)
        return [
            _restore_person(entry, documents) if documents.keys() >= set(entry.rows) else None for entry in self.entries
        ]

    def find_rows(self, corpus: Iterable[Document], entries: Sequence[LedgerEntry]) -> list[Document]:
        return (
            list(self._index_rows(corpus, {row for entry in entries for row in entry.rows}).values()) if entries else []
        )

    def _encrypt(self, fields: dict[str, Any]) -> str:
        plaintext = json.dumps(fields).encode()
        padded_size = ENTRY_BLOCK_BYTES * math.ceil(len(plaintext) / ENTRY_BLOCK_BYTES)
        return self.cipher.encrypt(plaintext.ljust(padded_size)).decode()

    def _decrypt(self, token: str) -> dict[str, Any]:
        return json.loads(self.cipher.decrypt(token))

    def _index_rows(self, corpus: Iterable[Document], digests: set[str]) -> dict[str, Document]:
        return {digest: document for document in corpus if (digest := self._compute_digest(document)) in digests}

    def _compute_digest(self, document: Document) -> str:
        return self._hash(_get_content(document), 12)

    def _hash(self, text: str, size: int) -> str:
        return hashlib.blake2b(text.encode(), digest_size=size, key=bytes.fromhex(self.salt)).hexdigest()


def _get_content(document: Document) -> str:
    return f"{document.subject}\n\n{document.text}"


def _restore_person(entry: LedgerEntry, documents: dict[str, Document]) -> Person | None:
    def read_span(location: Any) -> str:
        row, start, end = location
        return _get_content(documents[row])[start:end]

    if not entry.name:
        return None
    name = " ".join(read_span(entry.name).split())
    values = [Value(read_span(location), value_type, guessed=True) for location, value_type in entry.values]
    person = Person(key_of(name), name, identifiers=[value for value in values if is_identifier(value)])
    patterns = {person.key: identifier_pattern(person.identifiers)}
    person.readings = [Reading(documents[row], [Name(person.key)], patterns) for row in entry.rows]
    person.records = [r for reading in person.readings for r in records_of(reading, person.key, name, values, False)]
    person.cover_values(values)
    person.namesake_rows = [documents[row] for row in entry.namesake_rows if row in documents]
    return person
