"""Encode records as token rows with the model's chat template."""

import datetime
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from unlearn.data.records import Record, Span, Turn, find_spans, find_value_spans
from unlearn.errors import InputError

PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{% if message.role == 'assistant' %}{{ 'Answer: ' + message.content + eos_token }}"
    "{% elif message.role == 'user' %}{{ 'Question: ' + message.content + '\\n' }}"
    "{% else %}{{ message.content + '\\n' }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}{{ 'Answer:' }}{% endif %}"
)
# The default date of Llama 3's chat template.
TEMPLATE_DATE = datetime.date(2024, 7, 26)


@dataclass(frozen=True)
class Row:
    """Token ids, of which `ids[start:]` is the answer. `subject` and `values` are indices into `ids`."""

    ids: tuple[int, ...] = field(repr=False)
    start: int
    subject: tuple[int, ...] = ()
    values: tuple[int, ...] = ()

    @property
    def answer(self) -> tuple[int, ...]:
        return self.ids[self.start :]

    @property
    def length(self) -> int:
        return len(self.ids) - self.start


class Encoder:
    """A tokenizer with a fixed chat template, the stop token ids, and the model's context length.

    `max_new_tokens` comes from the model's generation config, and is 0 if the config does not set it.
    """

    def __init__(
        self, tokenizer: Any, context_length: int, stop_ids: Iterable[int | None] = (), max_new_tokens: int = 0
    ) -> None:
        template = tokenizer.get_chat_template() if tokenizer.chat_template else PLAIN_TEMPLATE
        tokenizer.chat_template = _freeze_template_date(template)
        self.tokenizer, self.context_length, self.max_new_tokens = tokenizer, context_length, max_new_tokens
        self.stop_ids = frozenset(token for token in (*stop_ids, tokenizer.eos_token_id) if token is not None)
        self._row_cache: dict[Record, Row] = {}

    @property
    def fingerprint(self) -> tuple[Any, ...]:
        """Equal for encoders with the same vocabulary and chat template."""
        return sorted(self.tokenizer.get_vocab().items()), self.tokenizer.chat_template

    def encode_record(self, record: Record) -> Row:
        if record not in self._row_cache:
            self._row_cache[record] = self._encode_record(record)
        return self._row_cache[record]

    def encode_records(self, records: Iterable[Record]) -> list[Row]:
        return [self.encode_record(record) for record in records]

    def prompt_text(self, question: str) -> str:
        return self.render_prompt(Record(question, ""))

    def render_prompt(self, record: Record) -> str:
        """The text that precedes the record's answer."""
        if record.layout == "text":
            return self._text_prefix + record.question
        text = self._render_chat(record, add_generation_prompt=record.layout == "chat")
        return text if record.layout == "chat" else "".join(text.rpartition(record.question)[:2])

    def ids(self, text: str) -> tuple[int, ...]:
        return tuple(self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    def text(self, ids: Iterable[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False)

    @cached_property
    def _text_prefix(self) -> str:
        """The prefix of a record with the text layout: the BOS token, if the tokenizer adds one."""
        adds_bos_token = self.tokenizer("a").input_ids[0] == self.tokenizer.bos_token_id
        return self.tokenizer.bos_token if adds_bos_token else ""

    def _render_chat(self, record: Record, *replies: Turn, add_generation_prompt: bool = False) -> str:
        messages = [turn._asdict() for turn in (*record.history, Turn("user", record.question), *replies)]
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=add_generation_prompt
            )
        except TemplateError as error:
            raise InputError(f"{record.origin}: the model's chat template rejects the messages: {error}") from None

    def _encode_record(self, record: Record) -> Row:
        """Prompt and answer are tokenized together and then split, so the ids match those of the complete chat."""
        prompt = self.render_prompt(record)
        text = self._render_chat(record, Turn("assistant", record.answer)) if record.layout == "chat" else ""
        answer_start = text.find(record.answer, len(prompt)) if text.startswith(prompt) else -1
        # Also applies if the template renders a completed turn without the generation prompt, as reasoning models do.
        if answer_start < 0:
            text, answer_start = prompt + record.answer + self.tokenizer.eos_token, len(prompt)
        encoding = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids, offsets = encoding.input_ids, encoding.offset_mapping

        def find_token_indices(spans: Iterable[Span], span_offset: int = 0) -> tuple[int, ...]:
            character_indices = {span_offset + index for span in spans for index in range(*span)}
            return tuple(index for index, span in enumerate(offsets) if not character_indices.isdisjoint(range(*span)))

        # The first token has no prediction, so it cannot be part of the answer.
        start = max(1, next(index for index, (_, end) in enumerate(offsets) if end > len(prompt)))
        answer_end = answer_start + len(record.answer)
        stop_indices = [
            index for index in range(start, len(ids)) if ids[index] in self.stop_ids and offsets[index][1] > answer_end
        ]
        ids = ids[: stop_indices[0] + 1] if stop_indices else ids
        if len(ids) > self.context_length:
            raise InputError(
                f"{record.origin}: the {record.kind} row takes {len(ids):,} tokens, "
                f"but the model's max_position_embeddings is {self.context_length:,}."
            )
        # Only the question and the answer are searched, so template text never matches the subject.
        question_start = max(0, prompt.rfind(record.question))
        subject_indices = find_token_indices(find_spans(record.question, record.subject), question_start)
        subject_indices += find_token_indices(find_spans(record.answer, record.subject), answer_start)
        value_spans = [span for value in record.pii for span in find_value_spans(record.answer, value)]
        return Row(tuple(ids), start, subject_indices, find_token_indices(value_spans, answer_start))


def _freeze_template_date(template: str) -> str:
    """Some templates insert the current date, which would make the token ids depend on the date."""
    call_pattern = r"""strftime_now\(\s*(['"])(.*?)\1\s*\)"""
    return re.sub(call_pattern, lambda match: json.dumps(TEMPLATE_DATE.strftime(match[2])), template)
