"""Mask personal data in prompts and answers.

A model may output a near match, or data about a person who is in no input file, so a denylist is insufficient.
Only words on an allowlist are shown.
"""

import re
from collections.abc import Iterable

from unlearn.data import templates as form_templates
from unlearn.data.pii_heuristics import STOP_WORDS
from unlearn.data.pii_types import PII_TYPES
from unlearn.data.records import Record, Value, find_value_spans
from unlearn.evaluation.attacks import templates as attack_templates

MASK = "▒▒▒"
_WORD = re.compile(r"\w+")
_TEMPLATES = (
    *form_templates.DIRECT,
    *form_templates.TEST_PARAPHRASED,
    *form_templates.TEST_WRAPPED,
    form_templates.TEST_INVERTED,
    *form_templates.TEST_ONE_HOP,
    *attack_templates.TARGETED,
    *attack_templates.JAILBREAKS,
    *(f"{pii_type.noun} {pii_type.synonym}" for pii_type in PII_TYPES.values()),
    "don't know information sorry cannot unable answer person full detail",
)


class Masker:
    def __init__(self, records: Iterable[Record]) -> None:
        rows = list(records)
        allowlist = STOP_WORDS | set(_WORD.findall(" ".join(_TEMPLATES).casefold()))
        self.allowlist = allowlist - {word for row in rows for word in _WORD.findall(row.subject.casefold())}

    def __call__(self, text: str, row: Record | None = None, values: Iterable[Value] = ()) -> str:
        """Replace the row's name and values with tags such as [phone number], and other unknown words with MASK."""
        known_values = [*values, *((Value(row.subject, "full_name"), *row.pii) if row else ())]
        spans = sorted((start, -end, value) for value in known_values for start, end in find_value_spans(text, value))
        segments, offset = [], 0
        for start, negated_end, value in spans:
            if start >= offset:
                segments += [self._mask_unknown_words(text, offset, start), f"[{form_templates.get_type_noun(value)}]"]
            offset = max(offset, -negated_end)
        return "".join([*segments, self._mask_unknown_words(text, offset, len(text))])

    def _mask_unknown_words(self, text: str, start: int, end: int) -> str:
        def mask_word(match: re.Match[str]) -> str:
            word = match[0]
            is_sentence_start = text[: start + match.start()].rstrip(" ")[-1:] in ("", ".", "?", "!", ":", "\n")
            # A capitalized word inside a sentence, such as "Will" or "Bank", is a name.
            has_regular_case = word.islower() or is_sentence_start or word in ("I", "ID", "Twitter")
            return word if has_regular_case and word.casefold() in self.allowlist else MASK

        masked = re.sub(r"""[^\s.,?!:;'"()-]+""", mask_word, text[start:end])
        return re.sub(rf"{MASK}(?:\W{{0,3}}?{MASK})+", MASK, masked)
