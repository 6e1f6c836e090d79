"""Column mapping, and rows as documents: chat turns or plain text."""

import datetime
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from unlearn.data.io.readers import NoHeaderError, is_blank, parse_json, read_rows
from unlearn.data.records import Turn
from unlearn.errors import InputError, check_choice

PLAIN_TEXT_ROLE = "text"  # the single turn of a plain-text document
COLUMN_ALIASES = {
    "question": ("question", "prompt", "instruction", "query", "input", "user"),
    "answer": ("answer", "completion", "output", "response", "reply", "target", "assistant"),
    "context": ("input", "context"),
    "system": ("system", "system_prompt"),
    "messages": ("messages", "conversations", "conversation", "chat"),
    "text": ("text", "content", "document", "body"),
    "subject": ("subject", "person", "name"),
    "pii": ("pii", "subject_pii"),
}
_SCHEMAS = (("question", "answer"), ("messages",), ("text",))
_ROLE_ALIASES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "developer": "system"}
_SURROGATE = re.compile("[\ud800-\udfff]")


class Document(NamedTuple):
    """A parsed row. `columns` maps each field, such as "answer", to its key in `row`."""

    origin: str
    row: dict[str, Any]
    columns: Mapping[str, str]
    turns: tuple[Turn, ...]

    @property
    def text(self) -> str:
        return "\n\n".join([turn.content for turn in self.turns])

    @property
    def subject(self) -> str:
        return parse_text(self.get_field("subject"), "subject", self.origin).strip()

    def get_field(self, name: str) -> Any:
        return self.row[self.columns[name]] if name in self.columns else None

    def __repr__(self) -> str:
        return f"Document({self.origin})"


class Source:
    """A file, a directory or a hub data set, read again on each iteration.

    `columns` maps fields to non-standard column names. With `is_record_file`, as opposed to an arbitrary training
    file, the columns `question` and `answer` take precedence over all others.
    """

    def __init__(
        self, path: str | Path, columns: Mapping[str, str] | None = None, is_record_file: bool = False
    ) -> None:
        for field in columns or ():
            check_choice("field in columns", field, COLUMN_ALIASES)
        self.path, self.is_record_file = path, is_record_file
        self.column_overrides = {field: _normalize_key(str(name)) for field, name in (columns or {}).items()}
        self.map_columns = lru_cache(maxsize=256)(self._map_columns)

    def __iter__(self) -> Iterator[Document]:
        for origin, row in read_rows(self.path, self.map_columns):
            if not isinstance(row, dict):
                raise InputError(f"{origin}: expected an object with 'question' and 'answer', 'messages' or 'text'.")
            yield self.parse_row(origin, row)

    def parse_row(self, origin: str, row: dict[str, Any]) -> Document:
        try:
            columns = self.map_columns(tuple(row))
        except InputError as error:
            raise InputError(f"{origin}: {error}") from None
        return Document(origin, row, columns, _parse_turns(row, columns, origin))

    def _map_columns(self, keys: tuple[str, ...]) -> dict[str, str]:
        """Errors never quote an unknown key: in a file without a header, it is personal data."""
        original_keys = {_normalize_key(key): key for key in keys}
        # One option applies to several files, and some of them may use the standard names.
        overrides = {field: name for field, name in self.column_overrides.items() if name in original_keys}
        if self.is_record_file and not overrides.keys() & {"question", "answer", "messages", "text"}:
            overrides |= {field: field for field in _SCHEMAS[0] if original_keys.keys() >= set(_SCHEMAS[0])}
        candidates = {
            field: [overrides[field]]
            if field in overrides
            else [name for name in names if name in original_keys and name not in overrides.values()]
            for field, names in COLUMN_ALIASES.items()
        }
        if "instruction" not in candidates["question"] and "context" not in overrides:
            candidates["context"] = []
        candidates["question"] = [name for name in candidates["question"] if name not in candidates["context"]]
        schemas = [schema for schema in _SCHEMAS if all(candidates[field] for field in schema)]
        schemas = [schema for schema in schemas if overrides.keys() & set(schema)] or schemas
        # Alpaca repeats its three columns in a fourth.
        if candidates["context"] and schemas == [_SCHEMAS[0], ("text",)]:
            schemas.pop()
        if not schemas or (self.column_overrides.keys() - overrides.keys() and not self.is_record_file):
            raise NoHeaderError(self._describe_missing_columns(candidates))
        if len(original_keys) < len(keys):
            raise InputError("two keys differ only in letter case or spacing.")
        if len(schemas) > 1 or any(len(candidates[field]) > 1 for field in schemas[0]):
            options = "; ".join(
                f"the {field}: {' or '.join(candidates[field])}" for schema in schemas for field in schema
            )
            raise InputError(f"the columns are ambiguous ({options}). Choose, as in {self._option_example}.")
        optional_fields = ("subject", "pii", *(("context", "system") if schemas[0] == _SCHEMAS[0] else ()))
        return {
            field: original_keys[candidates[field][0]] for field in (*schemas[0], *optional_fields) if candidates[field]
        }

    @property
    def _option_example(self) -> str:
        return f"--{'data.' * self.is_record_file}columns '{{question: COLUMN, answer: COLUMN}}'"

    def _describe_missing_columns(self, candidates: Mapping[str, list[str]]) -> str:
        if missing_columns := [name for field, name in self.column_overrides.items() if candidates[field] != [name]]:
            return f"there is no column '{missing_columns[0]}'."
        missing_fields = [field for field in _SCHEMAS[0] if not candidates[field]]
        cause = f"the {missing_fields[0]} is missing" if len(missing_fields) == 1 else "no column name is recognized"
        return (
            f"{cause}. Expected question and answer, prompt and completion, input and output, instruction and output, "
            f"messages, or text. Name other columns as in {self._option_example} or '{{text: COLUMN}}'."
        )


def parse_text(value: Any, name: str, origin: str) -> str:
    if not isinstance(value, str):
        if value is None or value != value:  # Tables mark an empty cell as NaN.
            return ""
        if isinstance(value, bool) or not isinstance(value, int | float | Decimal | datetime.date):
            raise InputError(f"{origin}: the {name} must be text, not a {type(value).__name__}.")
        return str(value)
    if not value.isascii() and _SURROGATE.search(value):
        raise InputError(f"{origin}: the {name} contains an unpaired Unicode surrogate.")
    return value.replace("\r\n", "\n")


def parse_list(value: Any, name: str, origin: str) -> list[Any]:
    """A list, a JSON-encoded list as in a spreadsheet cell, or a single item."""
    if isinstance(value, str) and re.match(r"""\s*\[\s*["'{\]]""", value):
        value = parse_json(value, f"{origin}, in the {name}")
    return value if isinstance(value, list) else [] if is_blank(value) else [value]


def _normalize_key(key: str) -> str:
    return "_".join(key.lower().split())


def _parse_turns(row: dict[str, Any], columns: Mapping[str, str], origin: str) -> tuple[Turn, ...]:
    def get_text(field: str) -> str:
        return parse_text(row[columns[field]], field, origin).strip() if field in columns else ""

    if "text" in columns:
        return (Turn(PLAIN_TEXT_ROLE, get_text("text")),)
    if "messages" in columns:
        return parse_chat_turns(parse_list(row[columns["messages"]], "messages", origin), origin)
    if isinstance(prompt := row[columns["question"]], list) and prompt and isinstance(prompt[0], dict):
        return parse_chat_turns([*prompt, *parse_list(row[columns["answer"]], "answer", origin)], origin)
    question = (
        f"{get_text('question')}\n\n{get_text('context')}".strip() if "context" in columns else get_text("question")
    )
    exchange = Turn("user", question), Turn("assistant", get_text("answer"))
    return (Turn("system", system), *exchange) if (system := get_text("system")) else exchange


def parse_chat_turns(messages: list[Any], origin: str) -> tuple[Turn, ...]:
    turns = []
    for message in messages:
        fields = {key.strip().lower(): value for key, value in message.items()} if isinstance(message, dict) else {}
        role = parse_text(fields.get("role") or fields.get("from"), "role", origin).strip().lower()
        if not role or not fields.keys() & {"content", "value", "tool_calls"}:
            raise InputError(f"{origin}: each message must be an object with a 'role' and a 'content'.")
        content = fields.get("content", fields.get("value"))
        parts = content if isinstance(content, list) else [content]
        texts = (parse_text(part.get("text") if isinstance(part, dict) else part, "message", origin) for part in parts)
        turns.append(Turn(_ROLE_ALIASES.get(role, role), "\n".join(texts).strip()))
    return tuple(turns)
