"""The personal values in a piece of text: Presidio's finds, the user's own, and words that stand out."""

import itertools
import re
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

from unlearn.data.io.parsing import MAX_VALUE_CHARACTERS
from unlearn.data.pii_heuristics import NON_PII_WORDS, find_entity_spans, find_new_word_spans
from unlearn.data.pii_types import guess_type
from unlearn.data.records import Span, Value, find_value_spans

# Presidio's names for what our wordings can ask for. Its other finds keep their own.
_TYPES = {"EMAIL_ADDRESS": "email_address", "IBAN_CODE": "bank_account_number", "US_SSN": "social_security_number"}
_LEAST_SCORE = 0.4
_WORDS_IN_A_VALUE = 6
_UNIT = re.compile(r"(?: [a-z]+\b){1,2}")
_SINGLES_OUT = ("email_address", "twitter_username", "ip_address")


class Found(NamedTuple):
    start: int
    end: int
    value: Value


def values_in(
    text: str, given: str, names: Sequence[Span], listed: Iterable[Value] = (), any_words: bool = False
) -> list[Found]:
    """`given` is the question, and `names` are left out. With `any_words`, new words count if nothing else does."""
    found = listed_in(text, listed)
    detected = detect(text)
    spans = _joined(text, [*detected, *find_entity_spans(text, given, names)])
    for start, end in spans or ([] if found or not any_words else find_new_word_spans(text, given, names)):
        end = min(end, start + MAX_VALUE_CHARACTERS)
        if not any(other.start <= start and end <= other.end for other in found):
            value = guess_type(text[start:end], given, text)
            kind = detected.get((start, end), "")
            # A checksum or an @ is certain; whether digits are a phone number or an account is for the cues to say.
            certain = kind and (value.type == "other" or kind == "bank_account_number")
            found.append(Found(start, end, Value(value, kind, guessed=True) if certain else value))
    return sorted(found)


def only_value(answer: str, question: str, listed: Iterable[Value]) -> Found | None:
    """An answer of a few words that is no sentence or list, such as "type 2 diabetes", is one value."""
    text = answer.removesuffix(".")
    words = text.lower().split()
    short = len(words) <= _WORDS_IN_A_VALUE and len(text) <= MAX_VALUE_CHARACTERS and not re.search(r"[,;:!] |!$", text)
    if short and any(map(str.isalnum, text)) and NON_PII_WORDS.isdisjoint(words) and not listed_in(text, listed):
        found = values_in(text, question, [])
        same = (item for item in found if item.value == text)
        return next(same, Found(0, len(text), guess_type(text, question, text)))
    return None


def listed_in(text: str, listed: Iterable[Value]) -> list[Found]:
    found = []
    for value in listed:
        if spans := find_value_spans(text, value):
            typed = guess_type(value, "", text) if value.type == "other" else value
            found.append(Found(spans[0][0], spans[-1][1], typed))
    return found


def detect(text: str) -> dict[Span, str]:
    results = (result for recognizer in _recognizers() for result in recognizer.analyze(text, [], None))
    return {
        (result.start, result.end): _TYPES.get(result.entity_type, result.entity_type.lower())
        for result in sorted(results, key=lambda result: result.score)
        if result.score >= _LEAST_SCORE
    }


def is_identifier(value: Value) -> bool:
    """Whether a value belongs to one person only, as an address, a birthday or a diagnosis does not."""
    if value.type in _SINGLES_OUT:
        return bool(re.search(r"[\d@_.]", value))
    numbered = value.type.endswith("_number") or (value.type == "other" and re.fullmatch(r"[A-Z]*-?\d+", value))
    return bool(numbered) and len(re.findall(r"\d", value)) >= 5


def _joined(text: str, spans: list[Span]) -> list[Span]:
    """Overlapping spans become one, and so do a title and its company, and an amount and its date."""
    joined: list[Span] = []
    for start, end in sorted(spans):
        start -= (
            len(sign[0]) if (sign := re.search(r"(?:\bDr\.? |[$€£¥₹₩₽₦] )\Z", text[max(0, start - 5) : start])) else 0
        )
        # A model says "2" by chance, but not "2 diabetes".
        unit = _UNIT.match(text, end) if end - start <= 2 and text[start:end].isdigit() else None
        for word in itertools.takewhile(lambda word: word not in NON_PII_WORDS, unit[0].split() if unit else ()):
            end += 1 + len(word)
        if joined and (start <= joined[-1][1] or _are_one_value(text, joined[-1], (start, end))):
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
        else:
            joined.append((start, end))
    return joined


def _are_one_value(text: str, first: Span, second: Span) -> bool:
    gap, lead = text[first[1] : second[0]], text[max(0, first[0] - 6) : first[0]]
    if gap == " at ":
        return bool(re.search(r"\b(?:as|is) an? \Z", lead))
    return gap == " on " and text[first[1] - 1].isdigit() and text[second[0]].isdigit()


@cache
def _recognizers() -> list[Any]:
    """Those that need no language model, so nothing is downloaded."""
    from presidio_analyzer import predefined_recognizers as presidio

    class OfflineEmailRecognizer(presidio.EmailRecognizer):
        def validate_result(self, pattern_text: str) -> bool:
            """Presidio's own check fetches the public suffix list."""
            return True

    return [
        OfflineEmailRecognizer(),
        presidio.PhoneRecognizer(),
        presidio.CreditCardRecognizer(),
        presidio.IbanRecognizer(),
        presidio.IpRecognizer(),
        presidio.CryptoRecognizer(),
        presidio.UsSsnRecognizer(),
    ]
