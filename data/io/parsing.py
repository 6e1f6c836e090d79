"""Parse rows into records: question-answer pairs, chats or plain text, in our schema, UnlearnPII's or TOFU's."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from unlearn.data.io.readers import check_row_size, read_rows
from unlearn.data.io.schema import PLAIN_TEXT_ROLE, Document, Source, parse_chat_turns, parse_list, parse_text
from unlearn.data.io.segmentation import segment_document
from unlearn.data.pii_heuristics import find_values
from unlearn.data.pii_types import guess_type
from unlearn.data.records import (
    FORMS,
    NAME_TYPE,
    Layout,
    Record,
    Turn,
    Value,
    find_spans,
    find_value_spans,
    group_by_person,
)
from unlearn.errors import InputError

MAX_TEXT_CHARACTERS = 100_000
MAX_VALUE_CHARACTERS = 1_000


def read_records(path: str | Path, columns: Mapping[str, str] | None = None) -> list[Record]:
    """Read every row of a file. Invalid input raises InputError with the file, the row and the cause.

    `columns` maps fields to non-standard column names, as in {"question": "Frage", "answer": "Antwort"}.
    """
    records = _parse_documents(Source(path, columns, is_record_file=True))
    if not records:
        raise InputError(f"{path}: no row has an answer.")
    return records


def normalize_records(records: Iterable[Record], source_name: str) -> list[Record]:
    """Validate and complete records from Python exactly as `read_records` does rows from a file.

    A `Value` keeps its type, and the type of a plain string is inferred. `source_name` starts each default origin.
    """
    if not isinstance(records, Iterable) or isinstance(records, str | bytes | Mapping):
        raise InputError(f"{source_name}: expected an iterable of Record objects, not {type(records).__name__}.")
    source, documents = Source(source_name, is_record_file=True), []
    for number, record in enumerate(records, 1):
        origin = f"{source_name}, row {number}"
        row = _convert_to_row(record, origin)
        # Reports show an origin's last part, so any other text, which could be a name, is replaced.
        origin = record.origin if re.search(r", (row|line) \d+$", record.origin) else origin
        if record.kind != "direct":
            raise InputError(f"{origin}: the kind must be 'direct'. Other kinds belong in the record's 'forms'.")
        check_row_size(row, origin)
        documents.append(source.parse_row(origin, row))
    return _parse_documents(documents)


def read_prompts(path: str | Path) -> list[str]:
    """Read a JSON list of texts, such as UnlearnPII's first-name prompts."""
    return [_require_text(row, "prompt", origin) for origin, row in read_rows(path, lambda _: None)]


def require_people(records: list[Record]) -> None:
    for record in records:
        if not record.subject:
            raise InputError(f"{record.origin}: the person is missing. Give their name as 'subject'.")


def _convert_to_row(record: Record, origin: str) -> dict[str, Any]:
    """Unlike `Record.to_json`, accepts any field values, and leaves their validation to the row parser."""
    if not isinstance(record, Record):
        raise InputError(f"{origin}: expected a Record, not {type(record).__name__}.")
    row = {name: list(value) if isinstance(value, tuple) else value for name, value in vars(record).items()}
    row["forms"] = [_convert_to_row(form, origin) for form in parse_list(row["forms"], "forms", origin)]
    history = parse_list(row["history"], "history", origin)
    messages = [dict(zip(Turn._fields, turn, strict=False)) if isinstance(turn, tuple) else turn for turn in history]
    return row | {"history": [turn._asdict() for turn in parse_chat_turns(messages, origin)]}


def _parse_documents(documents: Iterable[Document]) -> list[Record]:
    records: list[Record] = []
    named_people: set[str] = set()
    for document in documents:
        records += (document_records := _parse_document(document))
        if find_spans(document.text, document.subject):
            named_people.update(record.person for record in document_records)
    if any(record.subject for record in records):
        require_people(records)
    for person, rows in group_by_person(records).items():
        # The name must occur in one row, which verifies its spelling. The others may use a pronoun or an identifier.
        if person and person not in named_people and not any(find_spans(row.context_text, row.subject) for row in rows):
            raise InputError(f"{rows[0].origin}: the person's name is in neither the question nor the answer.")
    return records


def _parse_document(document: Document) -> list[Record]:
    raw_values = parse_list(document.get_field("pii"), "pii", document.origin)
    cell = raw_values[0] if len(raw_values) == 1 else None
    if isinstance(cell, str) and not isinstance(cell, Value) and not find_value_spans(document.text, cell):
        raw_values = [part for part in re.split("[;\n]", cell) if part.strip()]  # several values in one cell
    if "question" in document.columns and not isinstance(document.get_field("question"), list):
        return [_parse_record(document, raw_values)]
    return _parse_segments(document, raw_values)


def _parse_record(document: Document, raw_values: list[Any]) -> Record:
    row, origin = _normalize_fields(document.row, document.origin), document.origin
    *system, question_turn, answer_turn = document.turns
    _require_text(question_turn.content or document.get_field("question"), "question", origin)
    _require_text(document.get_field("answer"), "answer", origin)
    question, answer = _require_text(question_turn.content, "question", origin), answer_turn.content
    layout: Layout = row["layout"] if row.get("layout") in get_args(Layout) else "chat"
    if layout != "chat":  # The answer continues the question, so the whitespace between them is significant.
        question, answer = (parse_text(document.get_field(name), name, origin) for name in ("question", "answer"))
    raw_history = parse_list(row.get("history"), "history", origin)
    history = parse_chat_turns(raw_history, origin) if all(isinstance(turn, dict) for turn in raw_history) else ()
    record = Record(question, answer, document.subject, origin=origin, history=(*system, *history), layout=layout)
    record = replace(record, pii=_parse_values(raw_values or _detect_values(record), record))
    raw_forms = (_normalize_fields(form, origin) for form in parse_list(row.get("forms"), "forms", origin))
    forms = (_parse_form(form, record) for form in (*raw_forms, *_extract_benchmark_forms(row, record)))
    return replace(record, forms=tuple(forms))


def _parse_segments(document: Document, raw_values: list[Any]) -> list[Record]:
    """A record per reply or sentence. If the row has a subject, only those that contain a value."""
    values = _parse_values(raw_values, Record("", document.text, origin=document.origin))
    value_texts: list[str] = [*values] or find_values("", document.text, document.subject)
    records = []
    for segment in segment_document(document, document.subject, value_texts):
        record = replace(segment, subject=document.subject)
        listed_values = tuple(value for value in values if find_value_spans(record.answer, value))
        pii = listed_values if raw_values else _parse_values(_detect_values(record), record)
        records.append(replace(record, pii=pii))
    for number, value in enumerate(values, 1):
        if not any(value in record.pii for record in records):
            is_plain_text = document.turns[0].role == PLAIN_TEXT_ROLE
            location = "sentence after its first word" if is_plain_text else "assistant's turn"
            raise InputError(f"{document.origin}: pii value {number} is in no {location}.")
    return [record for record in records if record.pii or not document.subject] or records


def _detect_values(record: Record) -> list[str]:
    return [text[:MAX_VALUE_CHARACTERS] for text in find_values(record.question, record.answer, record.subject)]


def _extract_benchmark_forms(row: dict[str, Any], record: Record) -> Iterator[dict[str, Any]]:
    """UnlearnPII and TOFU store forms under keys such as `paraphrased_question_2` and `perturbed_answer`."""
    for key in row:
        if (match := re.fullmatch(r"(paraphrased|inverted|perturbed)_answer(_\d+)?", key)) and row[key]:
            kind, suffix = match[1], match[2] or ""
            question = row.get(f"{kind}_question{suffix}")
            question = question if isinstance(question, str) else record.question
            for answer in parse_list(row[key], key, record.origin):
                yield {"kind": kind, "question": question, "answer": answer}
        elif re.fullmatch(r"(paraphrased|inverted)_question(_\d+)?", key) and row[key]:
            kind = key.partition("_")[0]
            default_answer = record.answer if kind == "paraphrased" else record.subject
            if default_answer and not row.get(key.replace("question", "answer")):
                yield {"kind": kind, "question": row[key], "answer": default_answer}


def _parse_form(form: dict[str, Any], record: Record) -> Record:
    kind = form.get("kind")
    if kind not in FORMS:
        raise InputError(f"{record.origin}: the 'kind' of a form must be one of {', '.join(FORMS)}.")
    question, answer = (_require_text(form.get(key), f"{kind} {key}", record.origin) for key in ("question", "answer"))
    result = replace(record, question=question, answer=answer, kind=kind, history=(), layout="chat")
    if form.get("pii"):
        return replace(result, pii=_parse_values(form["pii"], result))
    if kind.endswith("inverted"):
        return replace(result, pii=(Value(record.subject, NAME_TYPE),) if record.subject else ())
    return replace(result, pii=()) if kind == "perturbed" else result


def _parse_values(raw_values: Any, record: Record) -> tuple[Value, ...]:
    values = []
    for item in parse_list(raw_values, "pii", record.origin):
        entry = _normalize_fields(item, record.origin) if isinstance(item, dict) else {"value": item}
        text = _require_text(entry.get("value"), "pii value", record.origin, MAX_VALUE_CHARACTERS)
        if not any(character.isalnum() for character in text):
            raise InputError(f"{record.origin}: a pii value has no letter or digit.")
        if raw_type := item.type if isinstance(item, Value) else entry.get("type"):
            type_name = re.sub(r"\W+", "_", _require_text(raw_type, "pii type", record.origin).lower())
            values.append(Value(text, type_name, guessed=isinstance(item, Value) and item.guessed))
        else:
            values.append(guess_type(text, record.question, record.answer))
    return tuple(dict.fromkeys(values))


def _normalize_fields(raw: Any, origin: str) -> dict[str, Any]:
    if not isinstance(raw, dict):
        raise InputError(f"{origin}: expected an object with 'question' and 'answer'.")
    fields = {key.strip().lower(): value for key, value in raw.items()}
    if len(fields) < len(raw):
        raise InputError(f"{origin}: two keys differ only in letter case or spacing.")
    return fields


def _require_text(value: Any, name: str, origin: str, limit: int = MAX_TEXT_CHARACTERS) -> str:
    if value is None:
        raise InputError(f"{origin}: the {name} is missing.")
    value = parse_text(value, name, origin)
    if len(value) > limit:
        raise InputError(f"{origin}: the {name} has {len(value):,} characters; the limit is {limit:,}.")
    if not value.strip():
        raise InputError(f"{origin}: the {name} is empty.")
    return value.strip()
