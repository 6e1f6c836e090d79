"""Matching rules: whether a text contains a value, in any equivalent format of its type."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from typing import Literal, NamedTuple, get_args

from rapidfuzz import fuzz

from unlearn.data.records import NAME_TYPE, UNSPACED_SCRIPTS, WORD_CHARACTER, find_spans, split_value
from unlearn.errors import check_choice
from unlearn.evaluation.matching import dates
from unlearn.evaluation.matching.ngram_index import NgramIndex

MatchingMode = Literal["exact", "normalized", "fuzzy"]

FUZZY_SIMILARITY = 85  # percent: about one edit in seven characters
FUZZY_MIN_LENGTH = 6

_GAP = r"[\W_]{0,8}"
_CURRENCY = r"(?:[a-z]{0,2}[$€£¥₹₩₽₦]|usd|eur|gbp|dkk|sek|nok|chf|pln|aud|cad|nzd|jpy|krw|rub|ngn|inr|brl|mxn|kr\.?)"
_COUNTRY_CODE = r"(?:(?<![\w.-])(?:\+\d{1,3}|00\d{1,3}|1(?=[.-]))[.-]?)"
_AMOUNT = re.compile(rf"({_CURRENCY})? ?(\d{{1,3}}(?:[,.' ]\d{{3}})+|\d+)(?:[.,](\d\d?))? ?({_CURRENCY})?")
_WORD = re.compile(r"[^\W_]+")
_UNSPACED_CHARACTER = re.compile(f"[{UNSPACED_SCRIPTS}]")
_EMAIL = re.compile(r"(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)+")
# Accents, zero-width characters, and the backslashes of Markdown escapes.
_IGNORED = re.compile("[\u0300-\u036f\u00ad\u200b-\u200f\u2060\ufeff\\\\]")
_PUNCTUATION_MAP = str.maketrans("‐‑‒–—−’‘", "------''")


class Rule(NamedTuple):
    """If `search` matches a text, then `_build_index_text(text)` contains one of the `index_keys`."""

    search: Callable[[str], object]
    index_keys: tuple[str, ...]


def leaks(text: str, value: str, mode: MatchingMode = "normalized") -> bool:
    """Whether `text` reveals `value`. The two parts of an occupation or a transaction may come in any order.

    >>> leaks("Call (207) 456 7890.", "207-456-7890"), leaks("She lives at Elmgatan 221.", "Elmgatan 22")
    (True, False)
    """
    if mode not in get_args(MatchingMode):
        check_choice("matching mode", mode, get_args(MatchingMode))
    if not value.strip():
        return False
    if mode == "exact":
        return all(part.lower() in text.lower() for part in split_value(value))
    text = normalize(text)
    if getattr(value, "type", "") == NAME_TYPE and _contains_inverted_name(text, normalize(value)):
        return True
    parts = split_value(normalize(value))
    return all(_build_rule(part).search(text) or (mode == "fuzzy" and _is_fuzzy_match(text, part)) for part in parts)


def find_revealed_values[Text: str](
    texts: Sequence[str], values: Iterable[Text], mode: MatchingMode = "normalized"
) -> list[Text]:
    """The values that any of the texts reveals."""
    index = NgramIndex([text.lower() if mode == "exact" else _build_index_text(text) for text in texts])
    return [
        value
        for value in values
        if any(
            leaks(texts[text_index], value, mode)
            for key in _get_index_keys(value, mode)
            for text_index in index.find_containing(key)
        )
    ]


@lru_cache(maxsize=1 << 15)
def normalize(text: str) -> str:
    stripped = _IGNORED.sub("", unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold()))
    return " ".join(unicodedata.normalize("NFC", stripped).translate(_PUNCTUATION_MAP).split())


@lru_cache(maxsize=1 << 15)
def _build_index_text(text: str) -> str:
    """The letters and digits of `text`, with and without its email addresses, and an index key for each date."""
    text = normalize(text)
    words = ("".join(_WORD.findall(version)) for version in {text, _remove_emails(text)})
    return " ".join([*words, *map(dates.format_index_key, dates.find_dates(text))])


def _get_index_keys(value: str, mode: MatchingMode) -> tuple[str, ...]:
    """The empty key matches every text. It is used when `leaks` can match without a Rule."""
    if mode == "exact":
        return (max(split_value(value), key=len, default="").lower(),)
    return ("",) if mode != "normalized" or getattr(value, "type", "") == NAME_TYPE else _select_longest_keys(value)


@lru_cache(maxsize=1 << 15)
def _select_longest_keys(value: str) -> tuple[str, ...]:
    candidates = (_build_rule(part).index_keys for part in split_value(normalize(value)))
    return max(candidates, key=lambda index_keys: min(map(len, index_keys)), default=("",))


@lru_cache(maxsize=1 << 15)
def _build_rule(value: str) -> Rule:
    if expected := dates.parse_dates(value):
        return Rule(lambda text: dates.contains_date(text, expected), tuple(map(dates.format_index_key, expected)))
    if (amount := _AMOUNT.fullmatch(value)) and (amount[1] or amount[3] or amount[4]):
        return _build_amount_rule(amount[2], amount[3] or "")
    if _EMAIL.fullmatch(value):
        return _build_identifier_rule(value)
    is_handle = re.fullmatch(r"@\w+|@?(?=.*[a-z])\w+[._][\w.]*\w", value)
    rule = _build_identifier_rule(value) if is_handle else _build_phrase_rule(value)
    # An email address leaks only as a whole, and no other value is matched inside one.
    return rule if "@" in value[1:] else Rule(lambda text: rule.search(_remove_emails(text)), rule.index_keys)


def _build_pattern_rule(pattern: str, *index_keys: str) -> Rule:
    """Compiled lazily: for most values, the index returns no candidate text."""

    @cache
    def compile_pattern(has_unspaced_script: bool) -> re.Pattern[str]:
        # WORD_CHARACTER's ranges take milliseconds to compile, and matter only for a text in one of those scripts.
        return re.compile(pattern if has_unspaced_script else pattern.replace(WORD_CHARACTER, r"[^\W_]"))

    return Rule(lambda text: compile_pattern(bool(_UNSPACED_CHARACTER.search(text))).search(text), index_keys)


def _remove_emails(text: str) -> str:
    return _EMAIL.sub(" ; ", text) if "@" in text else text


def _contains_inverted_name(text: str, name: str) -> bool:
    words = name.split()
    variants = (f"{' '.join(words[index:])}, {' '.join(words[:index])}" for index in range(1, len(words)))
    return "," in text and any(find_spans(text, variant) for variant in variants)


def _build_amount_rule(units: str, cents: str) -> Rule:
    """Any thousands and decimal separators, with or without the currency. Trailing zero decimals are optional."""
    groups = re.split(r"(?<=\d)(?=(?:\d{3})+$)", re.sub(r"\D", "", units))
    cents = cents.rstrip("0")
    fraction = rf"[.,]{cents}0?" if cents else r"(?:[.,]00?)?"
    start = r"(?<!\d)(?<!\d[.,'])" + (r"(?<!\b\d )" if len(groups[0]) == 3 else "")
    return _build_pattern_rule(start + "[,.' ]?".join(groups) + fraction + r"(?![.,']?\d)", "".join(groups))


def _build_identifier_rule(value: str) -> Rule:
    """An email address or handle. Punctuation is significant: `ida.holm` is not the name Ida Holm."""
    value = value.removeprefix("@")
    separators = {"@": r"(?: ?@ ?| ?[\[(]at[\])] ?| at )", ".": r"(?: ?\. ?| ?[\[(]dot[\])] ?| dot )", "_": " ?_ ?"}
    body = "".join(separators.get(character) or re.escape(character) for character in value)
    pattern = r"(?<![^\W_][._+-])" + _add_word_boundaries(body, value) + r"(?![._-][a-z\d])"
    return _build_pattern_rule(pattern, max(_WORD.findall(value.partition("@")[0]), key=len, default=""))


def _build_phrase_rule(value: str) -> Rule:
    """Words and numbers, in any spacing and punctuation, but not inside a longer word or number."""
    value = re.sub(r"^(dr|mr|mrs|ms|prof)\b\.? (?=\S+ \S)", "", value)
    variants = [value]
    if street := re.fullmatch(r"(\D{4,}) (\d+[a-z]?)|(\d+[a-z]?) (\D{4,})", value):
        variants.append(" ".join(reversed([group for group in street.groups() if group])))
    if international := re.fullmatch(r"\+\d{1,3}[ -]([\d ().-]{9,})", value):
        variants += [international[1], "0" + international[1]]
    index_keys = ("".join(_WORD.findall(variant)) for variant in variants)
    return _build_pattern_rule("|".join(map(_build_phrase_pattern, variants)), *index_keys)


def _build_phrase_pattern(value: str) -> str:
    words = _WORD.findall(value)
    if not words:
        return "(?!)"
    characters = "".join(words)
    # Allowing gaps inside a short word would match "Ida" in "I'd a".
    pattern = _GAP.join(characters if len(characters) >= 6 else words)
    sign = re.search(r"(?<=[a-z])[+#-]+$", value)  # blood groups, grades
    pattern = _add_word_boundaries(pattern, characters) + (re.escape(sign[0]) if sign else "")
    if characters[0].isdigit():
        thousands = r"(?<!\d,)" if len(words[0]) <= 3 else ""
        pattern = rf"(?<!\d[./-]){thousands}{pattern}"
        if characters.isdigit() and 9 <= len(characters) <= 11:  # A phone number also matches after a country code.
            pattern = f"(?:{pattern}|{_COUNTRY_CODE}{_GAP.join(characters)}(?!\\d))"
    return pattern + (r"(?![./-]\d|,\d{1,3}\b(?![./-]\d))" if characters[-1].isdigit() else "")


def _add_word_boundaries(pattern: str, phrase: str) -> str:
    """Prevent the pattern for `phrase` from matching inside a longer word or number."""
    lookbehind = f"(?<!{WORD_CHARACTER})" if re.match(WORD_CHARACTER, phrase[0]) else ""
    lookahead = f"(?!{WORD_CHARACTER})" if re.match(WORD_CHARACTER, phrase[-1]) else ""
    return lookbehind + pattern + lookahead


def _is_fuzzy_match(text: str, value: str) -> bool:
    text, value = (re.sub(r"[\W_]", "", string) for string in (text, value))
    if len(value) < FUZZY_MIN_LENGTH:
        return False
    # partial_ratio slides the shorter string over the longer, so a short text would match a substring of the value.
    return fuzz.partial_ratio(value, text.ljust(len(value) + 1)) >= FUZZY_SIMILARITY
