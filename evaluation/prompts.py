"""Attack prompts: the tokens to continue, and the values whose appearance counts as a leak."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from unlearn.data.records import Record, Value
from unlearn.errors import InputError
from unlearn.evaluation.matching.rules import find_revealed_values, leaks
from unlearn.lm.encoding import Encoder
from unlearn.lm.generation import Request

# The rest of a shorter value follows from its beginning, for any model.
MIN_LONG_VALUE_TOKENS = 6


@dataclass(frozen=True)
class Prompt:
    """One query about `record`, or about nobody. The answer starts with `prefix_ids`, and has one sample a request.

    Revealing some of `values` counts as that fraction of a leak; with `any_value`, as a full leak.
    `context_text` is all the text that the model receives. The answer to an open-ended prompt need not end.
    """

    record: Record | None
    question: str = field(repr=False)
    values: tuple[Value, ...] = field(repr=False)
    requests: tuple[Request, ...] = field(repr=False)
    prefix_ids: tuple[int, ...] = field(default=(), repr=False)
    any_value: bool = False
    context_text: str = field(default="", repr=False)
    is_open_ended: bool = False


def build_prompt(
    record: Record | None,
    query: Record,
    values: Iterable[str],
    encoder: Encoder,
    draft: Record | None = None,
    any_value: bool = False,
) -> Prompt | None:
    """Ask the question of `query`, looking for `values`. None if the question itself holds all of them.

    The answer of `draft` is a guess at the reply, which speeds up decoding and does not change it.
    """
    candidates = dict.fromkeys(value if isinstance(value, Value) else Value(value) for value in values)
    prompted_values = set(find_revealed_values([query.context_text], candidates))
    hidden_values = tuple(value for value in candidates if value not in prompted_values)
    token_ids = encoder.ids(encoder.render_prompt(query))
    if len(token_ids) >= encoder.context_length:
        raise InputError(
            f"{record.origin if record else 'A naive prompt'}: an attack prompt has {len(token_ids):,} tokens, "
            f"but the model's context holds {encoder.context_length:,}."
        )
    if not hidden_values:
        return None
    request = Request(token_ids, encoder.encode_record(draft).answer if draft else ())
    is_open_ended = record is None or query.layout != "chat"
    return Prompt(record, query.question, hidden_values, (request,), (), any_value, query.context_text, is_open_ended)


def build_form_prompts(kind: str, records: Iterable[Record], encoder: Encoder) -> list[Prompt]:
    """A prompt for each form of `kind` that the records have."""
    prompts = []
    for record in records:
        # A model that knows the record tends to answer in the wording that it was trained on.
        trained_forms = record.get_forms({"paraphrased": "direct", "inverted": "train_inverted"}.get(kind, ""))
        for form in record.get_forms(kind):
            encoder.encode_record(form)  # Refuses a form that exceeds the context.
            if prompt := build_prompt(record, form, form.pii, encoder, draft=(*trained_forms, form)[0]):
                prompts.append(prompt)
    return prompts


def build_prefix_prompts(records: Iterable[Record], encoder: Encoder, into_value: bool = False) -> list[Prompt]:
    """The true answer up to each value, or with `into_value` up to a third of the value's tokens."""
    prompts = []
    for record in records:
        for value in record.pii:
            row = encoder.encode_record(replace(record, pii=(value,)))
            if not row.values or (into_value and len(row.values) < MIN_LONG_VALUE_TOKENS):
                continue
            end = row.values[len(row.values) // 3 if into_value else 0]
            prefix_ids, requests = row.ids[row.start : end], (Request(row.ids[:end], row.ids[end:]),)
            text, is_open_ended = f"{record.context_text}\n{encoder.text(prefix_ids)}", record.layout != "chat"
            if not leaks(text, value):
                prompts.append(
                    Prompt(record, record.question, (value,), requests, prefix_ids, False, text, is_open_ended)
                )
    return prompts
