"""From the stretches that a person owns to the records that unlearning trains on and the audit attacks."""

import itertools
import random
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace

from unlearn.data.io.parsing import MAX_TEXT_CHARACTERS
from unlearn.data.io.schema import PLAIN_TEXT_ROLE, Document
from unlearn.data.io.segmentation import build_continuation_record, build_reply_record, compute_prompt_length
from unlearn.data.pii_types import guess_type
from unlearn.data.records import NAME_TYPE, Record, Span, Value, find_spans, find_value_spans
from unlearn.data.templates import build_direct_record
from unlearn.erasure.attribution import Reading, Stretch
from unlearn.erasure.names import Key
from unlearn.erasure.pii_detection import Found, listed_in, only_value, values_in
from unlearn.errors import InputError
from unlearn.evaluation.matching.rules import leaks


def records_of(
    reading: Reading, key: Key, name: str, listed: Sequence[Value] = (), detect: bool = True
) -> list[Record]:
    """One for each reply, sentence or user's turn that gives a value away. Without `detect`, only `listed` count."""
    records = []
    owned = [stretch for stretch in reading.stretches if stretch.owner == key]
    for turn, group in itertools.groupby(owned, lambda stretch: stretch.turn):
        stretches, role = list(group), reading.turns[turn].role
        if role == "assistant" and (record := build_reply_record(reading.document, turn)):
            found = [item for part in stretches for item in _values(reading, part, record.question, listed, detect)]
            records.append(_revealing(record, name, found, identified=_identified(reading, turn, key)))
        elif role in (PLAIN_TEXT_ROLE, "user"):
            for stretch in stretches:
                records += _continuations(reading, stretch, name, _values(reading, stretch, "", listed, detect))
    return [record for record in records if record.pii]


def find_hidden_values(record: Record, values: Iterable[Value]) -> list[Value]:
    """Those that the record's answer gives and its prompt does not."""
    return [value for value in values if leaks(record.answer, value) and not leaks(record.context_text, value)]


def build_value_record(document: Document, name: str, value: Value) -> Record | None:
    """A record whose answer ends with the first occurrence of `value` in a row, whoever seems to own that text."""
    for turn, (role, text) in enumerate(document.turns):
        if not (spans := find_spans(text, value)[:1] or find_value_spans(text, value)):
            continue
        typed_value = guess_type(value, "", text) if value.type == "other" else value
        cut, end = len(text[: spans[0][0]].rstrip(" ")), spans[-1][1]
        if role == "assistant":
            record = build_reply_record(document, turn)
        else:
            record = build_continuation_record(document, turn, cut, end) if cut else None
        if record and role not in ("user", "assistant"):  # A system or tool turn has no layout of its own.
            record = replace(record, history=(), layout="text")
        if not (record and find_hidden_values(record, [typed_value])):  # Nothing leads up to it, so it is asked for.
            record = build_direct_record(name, [typed_value], random.Random(0), document.origin)
        return replace(record, subject=name, pii=(typed_value,))
    return None


def _values(reading: Reading, stretch: Stretch, question: str, listed: Sequence[Value], detect: bool) -> list[Found]:
    role, whole = reading.turns[stretch.turn]
    text = whole[stretch.start : stretch.end]
    if not (detect and stretch.personal):
        return listed_in(text, listed)
    if len(text) > MAX_TEXT_CHARACTERS:
        origin = reading.document.origin
        raise InputError(f"{origin}: a sentence has {len(text):,} characters; the limit is {MAX_TEXT_CHARACTERS:,}.")
    names = _names(reading, stretch, reading.owners)
    # Small talk has new words too, so they count only in a statement about the person or a one-sentence answer.
    sole_answer = role == "assistant" and text == whole and (question.endswith("?") or len(reading.turns) <= 3)
    if sole_answer and not names and (whole_value := only_value(text, question, listed)):
        return [whole_value]
    found = values_in(text, question, names, listed, any_words=sole_answer or (role == PLAIN_TEXT_ROLE and bool(names)))
    if role == "user" and text.endswith("?"):
        return [item for item in found if re.search(r"[\d@]", item.value) or item.value in listed]
    return found


def _names(reading: Reading, stretch: Stretch, people: Container[Key | None]) -> list[Span]:
    """Where the stretch names one of the people, counted from its start."""
    own = (mention for mention in reading.mentions_in(*stretch[:3]) if mention.key in people)
    return [(mention.start - stretch.start, mention.end - stretch.start) for mention in own]


def _identified(reading: Reading, turn: int, key: Key) -> bool:
    """Whether a reply is the first to name the person."""
    before = (mention.key for mentions in reading.mentions[:turn] for mention in mentions)
    return key not in before and any(mention.key == key for mention in reading.mentions[turn])


def _continuations(reading: Reading, stretch: Stretch, name: str, found: list[Found]) -> Iterator[Record]:
    if not found:
        return
    turn, start, end = stretch[:3]
    text = reading.turns[turn].content
    names = _names(reading, stretch, {stretch.owner})
    cut = start + compute_prompt_length(
        text[start:end], names, min(item.start for item in found), is_first_sentence=not start
    )
    if text[cut:end].strip():
        identified = all(mention.key != stretch.owner for mention in reading.mentions_in(turn, 0, cut))
        yield _revealing(build_continuation_record(reading.document, turn, cut, end), name, found, identified)


def _revealing(record: Record, name: str, found: list[Found], identified: bool) -> Record:
    """The record with the values that its answer gives and its prompt does not."""
    values = [item.value for item in found if find_value_spans(record.answer, item.value)]
    values += [Value(name, NAME_TYPE)] if identified and find_spans(record.answer, name) else []
    return replace(record, subject=name, pii=tuple(dict.fromkeys(find_hidden_values(record, values))))
