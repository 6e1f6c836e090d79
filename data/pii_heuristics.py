"""Heuristic PII detection for unlabeled rows: the spans of the answer that are absent from the question."""

import itertools
import re
from collections.abc import Callable, Iterable

from unlearn.data.records import Span, find_spans, normalize_spaces

_STOP_WORD_TEXT = """a about after also an and any are as at be been being but by called can contacted could currently
    dates did do does for from had has have he her hers him his however i if in is it its known lives located may my
    named no not now of on or our reached she so suffers sure takes that the their them there these they this those
    to uses was we were which who whose will with works would yes you your additionally born diagnosed"""
STOP_WORDS = frozenset(_STOP_WORD_TEXT.split())
# Often capitalized, but not PII: sentence openers, titles, and the names of PII types.
_NON_PII_TEXT = """according account actually address all although always anything ask because before both bye call
    card certainly check contact course dear describe done dr during each email e-mail every find finally
    furthermore get give good goodbye got great happy hello help here hey hi how i'd i'll i'm i've iban id just
    last later let list look me meanwhile meet moreover mr mrs ms much name next note noted nothing number ok okay
    one otherwise patient per phone please prof provide regarding regards right say see send share should show since
    some sorry state tel tell thank thanks then today twitter twitter-style understood unfortunately unknown until
    we'll welcome well what when where while why write yesterday you're"""
NON_PII_WORDS = STOP_WORDS | frozenset(_NON_PII_TEXT.split())
_NON_ENTITY_WORDS = STOP_WORDS | {"dr", "i'd", "i'll", "i'm", "i've", "iban", "id", "none", "twitter", "twitter-style"}
_PHRASE_ENDS = NON_PII_WORDS | {"across", "associated", "condition", "medication", "specific", "treatment", "under"}
NAME_PARTICLES = "van|von|de|der|den|del|della|di|da|dos|du|la|le|las|los|ten|ter|bin|ibn|al|el|af|zu"

_WORD = re.compile(r"[$€£¥₹₩₽₦+@#]?\w(?:[\w@+/\u0300-\u036f-]|[.'’](?=\w)|,(?=\d))*")
_CONNECTOR = re.compile(rf" +| - |\) ?| \(| (?:(?:{NAME_PARTICLES}|of|&|ul\.) )+")
_ABBREVIATION = re.compile(r"\b(?:St|Av|Ave|Mt|[A-Z])$")
# Diagnoses and treatments are often written in lower case.
_KEYWORD_PHRASE = re.compile(
    r"\b(?:diagnosed with|diagnosis (?:of|is)|suffer(?:s|ing) from|treat(?:ed|ment) (?:for|with)|allergic to"
    r"|prescribed|(?:username|handle|password)(?: is)?) (?:an? )?(?=[a-z])((?:[\w'’-]+ ?){1,4})"
)


def find_values(question: str, answer: str, subject: str) -> list[str]:
    """Sequences of capitalized or numeric words that only `answer` contains; if there are none, of any new words."""
    answer = normalize_spaces(answer)
    name_spans, context = find_spans(answer, subject), f"{question} {subject}"
    spans = find_entity_spans(answer, context, name_spans) or find_new_word_spans(answer, context, name_spans)
    return list(dict.fromkeys(answer[start:end] for start, end in spans))


def find_entity_spans(text: str, context: str, name_spans: Iterable[Span]) -> list[Span]:
    """Spans of words with a capital letter, a digit or a handle's punctuation, and of phrases after a keyword."""

    def is_entity_word(word: re.Match[str]) -> bool:
        is_initial = word[0] == "A" and word.string.startswith(".", word.end())
        excluded_words = NON_PII_WORDS if _is_sentence_start(word) else _NON_ENTITY_WORDS
        is_non_pii = not is_initial and _normalize_word(word[0]) in excluded_words
        return not is_non_pii and (not word[0].islower() or bool(re.search(r"[\d@_]|\w\w\.\w|\w\.\w\w", word[0])))

    spans = _merge_word_spans(text, context, name_spans, is_entity_word)
    for phrase in _KEYWORD_PHRASE.finditer(text):
        matches = _WORD.finditer(text, *phrase.span(1))
        words = list(itertools.takewhile(lambda word: _normalize_word(word[0]) not in _PHRASE_ENDS, matches))
        if words and all(end <= words[0].start() or start >= words[-1].end() for start, end in spans):
            spans.append((words[0].start(), words[-1].end()))
    return sorted(spans)


def find_new_word_spans(text: str, context: str, name_spans: Iterable[Span]) -> list[Span]:
    known_words = NON_PII_WORDS | _extract_words(context)
    return _merge_word_spans(text, context, name_spans, lambda word: _normalize_word(word[0]) not in known_words)


def _merge_word_spans(
    text: str, context: str, name_spans: Iterable[Span], predicate: Callable[[re.Match[str]], bool]
) -> list[Span]:
    for start, end in name_spans:
        text = text[:start] + "|" * (end - start) + text[end:]
    spans: list[Span] = []
    for word in filter(predicate, _WORD.finditer(text)):
        gap = text[spans[-1][1] : word.start()] if spans else "|"
        preceding_text = text[max(spans[-1][0], spans[-1][1] - 16) : spans[-1][1]] if spans else ""
        is_date = gap == ", " and re.fullmatch(r"[A-Z][a-z]+\.? \d\d?\w{0,2} \d{4}", f"{preceding_text} {word[0]}")
        if is_date or _CONNECTOR.fullmatch(gap.removeprefix(".") if _ABBREVIATION.search(preceding_text) else gap):
            spans[-1] = (spans[-1][0], word.end())
        else:
            spans.append(word.span())
    known_words = _extract_words(context) | {"s"}
    return [(start, end) for start, end in spans if _extract_words(text[start:end]) - known_words]


def _is_sentence_start(word: re.Match[str]) -> bool:
    preceding_text = word.string[max(0, word.start() - 6) : word.start()].rstrip(' "“(*')
    return preceding_text[-1:] in ("", ".", "!", "?", "\n", ":") and not preceding_text.endswith("Dr.")


def _extract_words(text: str) -> set[str]:
    return {_normalize_word(word) for word in _WORD.findall(text)}


def _normalize_word(word: str) -> str:
    return re.sub("'s$", "", word.casefold().replace("’", "'"))
