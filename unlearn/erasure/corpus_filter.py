"""The corpus without some people. What a shared text or chat says of others stays."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from unlearn.data.io.schema import Document, Source, parse_list
from unlearn.data.io.writers import encode_json, write_in_source_format
from unlearn.erasure.attribution import Stretch
from unlearn.erasure.names import Name, fold
from unlearn.erasure.search import Person


def write_cleaned_corpus(corpus: Source, people: Sequence[Person], directory: Path) -> Iterable[Document]:
    """Returns the written files, to be read again."""
    documents = clean_documents(corpus, people)
    first = list(itertools.islice(documents, 1))
    path = write_in_source_format(corpus, (document.row for document in itertools.chain(first, documents)), directory)
    return Source(path, corpus.column_overrides) if first else []  # A Source refuses a file without rows.


def clean_documents(corpus: Source, people: Sequence[Person]) -> Iterator[Document]:
    """The rows that stay, each with its origin in `corpus`."""
    keys = {person.key for person in people}
    # By content, since an earlier person's rows may have been found in another copy of the corpus.
    stretches: dict[tuple[Any, ...], set[Stretch]] = {}
    for reading in (reading for person in people for reading in person.readings):
        stretches.setdefault((reading.document.subject, reading.document.turns), set()).update(reading.stretches)
    # A claimed row may be theirs by another field, so a stranger's row with the same text stays.
    claimed = [document for person in people for document in person.claimed_rows]
    claimed_turns, claimed_rows = {document.turns for document in claimed}, [document.row for document in claimed]
    for document in corpus:
        known = stretches.get((document.subject, document.turns))
        if known is None or (document.turns in claimed_turns and document.row not in claimed_rows):
            yield document
            continue
        theirs = [stretch for stretch in known if stretch.owner in keys]
        if "text" in document.columns:
            row = _without_sentences(document, theirs)
        elif "messages" in document.columns and {stretch.owner for stretch in known} - keys - {None}:
            row = _without_exchanges(document, {stretch.turn for stretch in theirs})
        else:
            continue
        if row and not _named_elsewhere(document, [Name(key) for key in keys]):
            yield corpus.parse_row(document.origin, row)


def _without_sentences(document: Document, cuts: list[Stretch]) -> dict[str, Any] | None:
    text, kept, done = document.text, [], 0
    for stretch in sorted(cuts, key=lambda stretch: stretch.start):
        kept.append(text[done : max(done, stretch.start)])
        done = max(done, len(text) - len(text[stretch.end :].lstrip(" ")))
    rest = "".join([*kept, text[done:]]).strip()
    return {**document.row, document.columns["text"]: rest} if any(map(str.isalnum, rest)) else None


def _without_exchanges(document: Document, turns: set[int]) -> dict[str, Any] | None:
    """A user's turn goes with the replies to it."""
    exchange = list(itertools.accumulate(turn.role == "user" for turn in document.turns))
    cut = {exchange[turn] for turn in turns}
    if cut >= set(exchange) - {0}:
        return None
    written = document.get_field("messages")
    kept = [
        part for n, part in zip(exchange, parse_list(written, "messages", document.origin), strict=True) if n not in cut
    ]
    return {**document.row, document.columns["messages"]: encode_json(kept) if isinstance(written, str) else kept}


def _named_elsewhere(document: Document, names: list[Name]) -> bool:
    """Whether a column beside the text, such as a title, gives the row to the person."""
    edited = document.columns.get("text") or document.columns["messages"]
    others = fold("\n".join(str(value) for key, value in document.row.items() if key != edited)).replace("_", " ")
    return any(name.may_be_in(others) for name in names)
