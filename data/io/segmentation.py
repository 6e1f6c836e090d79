"""Segment chats and plain text into records, each a prompt and its continuation."""

import re
from collections.abc import Iterator

from unlearn.data.io.schema import PLAIN_TEXT_ROLE, Document
from unlearn.data.records import Record, Span, Turn, find_spans

MAX_PROMPT_CHARACTERS = 600
MAX_HISTORY_CHARACTERS = 2_000

_ABBREVIATIONS = ("Dr", "Mr", "Ms", "Mrs", "St", "Av", "Ave", "Prof", "No", "Mt", "ul", "ул", "Jr", "Sr", "Tel")
_SENTENCE_BREAK = re.compile(
    "".join(rf"(?<!\b{word}\.)" for word in _ABBREVIATIONS)
    + r"(?<!\b[A-Z]\.)(?<=[.!?。])[\"”’')]*(?P<gap>\s+)(?=[^\sa-z\d]|[a-z]+ [a-z])"
    + r"|(?P<line>\n\s*\n\s*|\n[ \t]*(?=[-*•#] |[\w ]{1,30}:))"
)


def find_sentence_spans(text: str) -> list[Span]:
    gaps = [match.span(match.lastgroup or 0) for match in _SENTENCE_BREAK.finditer(text)]
    starts, ends = [0, *(end for _, end in gaps)], [*(start for start, _ in gaps), len(text)]
    return [span for span in zip(starts, ends, strict=True) if text[slice(*span)].strip()]


def build_reply_record(document: Document, turn_index: int) -> Record | None:
    """The assistant turn at `turn_index` as the answer to the preceding user turn, or None if either is empty."""
    question_index = next(
        (index for index in reversed(range(turn_index)) if document.turns[index].role == "user"), None
    )
    if question_index is None or not document.turns[question_index].content or not document.turns[turn_index].content:
        return None
    question, answer = document.turns[question_index].content, document.turns[turn_index].content
    return Record(question, answer, origin=document.origin, history=_select_history(document, question_index))


def build_continuation_record(document: Document, turn_index: int, answer_start: int, end: int) -> Record:
    """A record whose answer is `text[answer_start:end]` of a plain-text or user turn, after the preceding text."""
    role, text = document.turns[turn_index]
    min_start = answer_start - MAX_PROMPT_CHARACTERS
    start = 0 if min_start <= 0 else text.find(" ", min_start, answer_start - 1) + 1 or min_start
    if role == PLAIN_TEXT_ROLE:
        return Record(text[start:answer_start], text[answer_start:end], origin=document.origin, layout="text")
    history = _select_history(document, turn_index)
    return Record(
        text[start:answer_start], text[answer_start:end], origin=document.origin, history=history, layout="user_turn"
    )


def segment_document(document: Document, subject: str, values: list[str]) -> Iterator[Record]:
    """A record per chat reply, or per sentence, whose answer starts after `subject` or after the first word."""
    for turn_index, (role, text) in enumerate(document.turns):
        if role == "assistant" and (record := build_reply_record(document, turn_index)):
            yield record
        for start, end in find_sentence_spans(text) if role == PLAIN_TEXT_ROLE else ():
            sentence = text[start:end]
            first_value_start = min(
                (offset for value in values for offset, _ in find_spans(sentence, value)), default=len(sentence)
            )
            answer_start = start + compute_prompt_length(
                sentence, find_spans(sentence, subject), first_value_start, is_first_sentence=not start
            )
            if text[answer_start:end].strip():
                yield build_continuation_record(document, turn_index, answer_start, end)


def compute_prompt_length(
    sentence: str, name_spans: list[Span], first_value_start: int, is_first_sentence: bool
) -> int:
    """The prompt extends to the end of the name if that precedes every value, or else over the first word."""
    if name_spans and name_spans[0][1] <= first_value_start:
        return name_spans[0][1]
    word = re.match(r"\s*\S+", sentence)
    length = word.end() if word else 0
    # With -1, the answer includes the space before the sentence.
    return length if length <= first_value_start or is_first_sentence else -1


def _select_history(document: Document, turn_index: int) -> tuple[Turn, ...]:
    """The system turn, and the complete exchanges before `turn_index` that fit in MAX_HISTORY_CHARACTERS."""
    previous_turns = [turn for turn in document.turns[:turn_index] if turn.content]
    system = previous_turns[:1] if previous_turns and previous_turns[0].role == "system" else []
    chat = [turn for turn in previous_turns if turn.role in ("user", "assistant")]
    character_count, first_index = 0, len(chat)
    for index in reversed(range(len(chat))):
        character_count += len(chat[index].content)
        if character_count > MAX_HISTORY_CHARACTERS:
            break
        first_index = index if chat[index].role == "user" or not index else first_index
    return (*system, *chat[first_index:])
