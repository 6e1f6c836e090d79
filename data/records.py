"""The record type, its PII values, and span search."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

Span = tuple[int, int]
# Position of the answer: an assistant turn, or the question's continuation in plain text or in a user turn.
Layout = Literal["chat", "text", "user_turn"]

NAME_TYPE = "full_name"
SYNTHETIC_ORIGIN = "synthetic retain row"  # marks a generated row that is in no model's training data

TEST_FORMS = ("paraphrased", "inverted", "one_hop")
TRAINING_FORMS = ("train_reworded", "train_inverted", "train_one_hop")
FORMS = (*TEST_FORMS, *TRAINING_FORMS, "perturbed")

# Unicode ranges of the scripts that do not separate words with spaces.
UNSPACED_SCRIPTS = "\u0e00-\u0eff\u1100-\u11ff\u2e80-\u9fff\uac00-\ud7af"
WORD_CHARACTER = rf"[^\W_{UNSPACED_SCRIPTS}]"
_INSIDE_WORD = re.compile(WORD_CHARACTER * 2)


class Value(str):
    """A PII string with its type. `guessed` is true if the type was inferred because the input gave none."""

    type: str
    guessed: bool

    def __new__(cls, text: str, type: str = "other", guessed: bool = False) -> Self:
        value = super().__new__(cls, text)
        value.type, value.guessed = type, guessed
        return value


class Turn(NamedTuple):
    role: str
    content: str


@dataclass(frozen=True)
class Record:
    """A question and its answer about one person.

    `pii` lists the values that the model must not reveal. `forms` are variants of the record, each with a `kind`
    from FORMS. `origin` names the file and row for error messages. `history` is the chat before the question.
    """

    question: str = field(repr=False)
    answer: str = field(repr=False)
    subject: str = field(default="", repr=False)
    pii: tuple[Value, ...] = field(default=(), repr=False)
    kind: str = "direct"
    forms: tuple["Record", ...] = field(default=(), compare=False, repr=False)
    origin: str = field(default="", compare=False)
    history: tuple[Turn, ...] = field(default=(), repr=False)
    layout: Layout = "chat"

    @property
    def person(self) -> str:
        """The subject, normalized for letter case, whitespace and Unicode form."""
        return " ".join(unicodedata.normalize("NFKC", self.subject).casefold().split())

    @property
    def is_synthetic(self) -> bool:
        return self.origin == SYNTHETIC_ORIGIN

    @property
    def context_text(self) -> str:
        """The history and the question: all text that precedes the answer."""
        return "\n".join([*(turn.content for turn in self.history), self.question])

    @property
    def non_name_values(self) -> tuple[Value, ...]:
        """`pii` without the subject's name, which inverted records list as a value."""
        return tuple(value for value in self.pii if value.type != NAME_TYPE or value != self.subject)

    def get_forms(self, *kinds: str) -> list["Record"]:
        return [form for form in (self, *self.forms) if form.kind in kinds]

    def to_json(self) -> dict[str, Any]:
        pii = [{"value": str(value), "type": value.type} for value in self.pii]
        row: dict[str, Any] = {"question": self.question, "answer": self.answer, "pii": pii}
        if self.kind != "direct":
            return {"kind": self.kind, **row}
        row |= {"history": [turn._asdict() for turn in self.history]} if self.history else {}
        row |= {"layout": self.layout} if self.layout != "chat" else {}
        return {"subject": self.subject, **row, "forms": [form.to_json() for form in self.forms]}


def group_by_person(records: Iterable[Record]) -> dict[str, list[Record]]:
    people: dict[str, list[Record]] = {}
    for record in records:
        people.setdefault(record.person, []).append(record)
    return people


def normalize_spaces(text: str) -> str:
    """Replace no-break and thin spaces. Character offsets are preserved, so spans apply to both strings."""
    return text if text.isascii() else re.sub("[\xa0\u2009\u202f]", " ", text)


def split_value(value: str) -> list[str]:
    """Split an occupation into title and company, and a transaction into amount and date. Others have one part."""
    if transaction := re.fullmatch(r"(.{0,12}\d.{0,20}?) on (.*\d{2}.*)", value):
        return list(transaction.groups())
    title, separator, company = value.partition(" at ")
    return [title, company] if separator and title.strip() and company.strip() else [value]


def find_spans(text: str, phrase: str) -> list[Span]:
    """Whole-word occurrences of `phrase`, ignoring letter case, whitespace and Unicode composition."""
    if not phrase.strip():
        return []
    spellings = sorted({phrase, unicodedata.normalize("NFC", phrase), unicodedata.normalize("NFD", phrase)})
    pattern = "|".join(r"\s+".join(map(re.escape, spelling.split())) for spelling in spellings)
    pattern = re.sub("['’]", "['’]", pattern)
    # Word boundaries are checked separately: compiling WORD_CHARACTER into each pattern would take a millisecond.
    spans = (match.span() for match in re.finditer(pattern, text, re.IGNORECASE))
    return [span for span in spans if not any(boundary and _INSIDE_WORD.match(text, boundary - 1) for boundary in span)]


def find_value_spans(text: str, value: str) -> list[Span]:
    return find_spans(text, value) or sorted(span for part in split_value(value) for span in find_spans(text, part))


def collect_values(records: Iterable[Record]) -> list[Value]:
    return list(dict.fromkeys(value for record in records for value in record.non_name_values))
