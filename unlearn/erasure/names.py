"""Names in text: a requested one in any of its spellings, and other people's."""

import importlib
import pkgutil
import re
import unicodedata
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import faker.providers.person

from unlearn.data.pii_heuristics import NAME_PARTICLES, NON_PII_WORDS, STOP_WORDS
from unlearn.data.pii_types import PII_TYPES
from unlearn.data.records import WORD_CHARACTER, Span

Key = tuple[str, ...]  # a name's words, folded, given name first

_MARKS = re.compile("[\u0300-\u036f\u00ad\u200b-\u200f\u2060\ufeff]")
_LETTERS = {"ø": "o", "ł": "l", "đ": "d", "ð": "d", "ı": "i", "æ": "ae", "œ": "oe", "þ": "th", "’": "'", "‐": "-"}
HYPHEN = "[-\u2010\u2011]"
_SPECIAL = re.compile(f"[{''.join(_LETTERS)}]")
_LETTER = r"(?:[^\W\d_]|[\u0300-\u036f])"
_WORD = re.compile(rf"{_LETTER}+(?:(?:-|['’](?![sS]\b)){_LETTER}+)*")
_HYPHENATED_WORD = re.compile(rf"{HYPHEN}({_LETTER}+)(?![\w@:]|\.\w)")
_GAP = r"(?:(?<=\b\w)\.\s?|[ \t]{1,8}|[ \t]?\n[ \t]{0,8}|-)"
_TITLES_TEXT = "dr mr mrs ms miss mx prof sir madam patient customer client employee user doctor"
_TITLES = frozenset(_TITLES_TEXT.split())
_SUFFIXES = ("jr", "sr", "ii", "iii")
_THINGS_TEXT = """agency avenue bank care center centre city clinic college company corporation credit disease
    general group health hospital inc institute insurance ltd medical national office partners road school services
    social solutions square street studio syndrome systems trust union university"""
_THINGS = frozenset([*_THINGS_TEXT.split(), *" ".join(kind.noun for kind in PII_TYPES.values()).lower().split()]) - {
    "of"
}


class Mention(NamedTuple):
    start: int
    end: int
    key: Key

    @property
    def span(self) -> Span:
        return self.start, self.end


def fold(text: str) -> str:
    """Lower case, without accents."""
    if text.isascii():
        return text.lower()
    plain = _MARKS.sub("", unicodedata.normalize("NFKD", text.casefold()))
    return _SPECIAL.sub(lambda letter: _LETTERS[letter[0]], plain)


def key_of(name: str) -> Key:
    surname, comma, given = re.sub(r"'s?\s*$", "", fold(name)).partition(",")
    ordered = f"{given} {surname}" if comma and given.strip(" .") not in _SUFFIXES else f"{surname} {given}"
    words = re.findall(r"[^\s.,-]+", ordered)
    return tuple(words[1:] if len(words) > 2 and words[0] in _TITLES else words)


class Name:
    """A requested name. Its mentions include longer names that hold it, each under its own key."""

    def __init__(self, key: Key) -> None:
        self.key = key
        words = [re.escape(word) for word in key]
        middle = rf"{_GAP}(?P<middle>(?:[^\W\d_]+{_GAP}){{0,3}}?)"
        spellings = [words[0] + middle + _GAP.join(words[1:]) if words[1:] else words[0]]
        spellings += [rf"{_GAP.join(words[cut:])},\s*{_GAP.join(words[:cut])}" for cut in range(1, len(words))]
        before, after = (rf"(?<![@_]|{WORD_CHARACTER})", rf"(?![@_]|\.\w*@|{WORD_CHARACTER})")
        if not re.match(WORD_CHARACTER, key[0]):  # a script without spaces
            before = after = ""
        self._pattern = re.compile(f"{before}(?:{'|'.join(spellings)}){after}")

    def may_be_in(self, folded: str) -> bool:
        return self.key[-1] in folded and self.key[0] in folded and bool(self._pattern.search(folded))

    def mentions(self, text: str) -> Iterator[Mention]:
        folded, places = _folded_with_places(text)
        position = 0
        while match := self._pattern.search(folded, position):
            position = match.start() + 1
            start, end = places[match.start()], places[match.end()]
            middle = text[places[match.start("middle")] : places[match.end("middle")]] if match.lastgroup else ""
            if not all(map(_could_be_middle_name, _WORD.findall(middle))):
                continue
            left, right = _extended_left(text, start, end), _extended_right(text, start, end)
            if "," in match[0] and left < start:  # the list "Per Holm, Ida Berg"
                continue
            position = match.end()
            yield Mention(left, right, key_of(text[left:right]))


def names_in(text: str) -> Iterator[Mention]:
    """Runs of two to five capitalised words that name no bank, street or the like; also "Surname, Given"."""
    runs: list[list[re.Match[str]]] = []
    for word in _WORD.finditer(text):
        folded = fold(word[0])
        gap = text[runs[-1][-1].end() : word.start()] if runs else "|"
        adjacent = bool(re.fullmatch(r" ?\n? ?", gap)) or (gap == ". " and len(runs[-1][-1][0]) == 1)
        if word[0][0].isupper() and (not _is_plain(folded) or folded in _THINGS):
            surname_first = gap == ", " and len(runs[-1]) == 1 and is_given_name(folded)
            runs[-1].append(word) if adjacent or surname_first else runs.append([word])
        elif adjacent and re.fullmatch(NAME_PARTICLES, folded):
            runs[-1].append(word)
    for run in runs:
        while run and (fold(run[0][0]) in _TITLES or fold(run[0][0]) in NON_PII_WORDS) and not is_given_name(run[0][0]):
            run.pop(0)
        while run and run[-1][0].islower():
            run.pop()
        if 2 <= len(run) <= 5 and not any(fold(word[0]) in _THINGS for word in run):
            start, end = run[0].start(), run[-1].end()
            if not re.match(r" ?\d", text[end : end + 2]):
                yield Mention(start, end, key_of(text[start:end]))


def is_given_name(word: str) -> bool:
    return fold(word).partition("-")[0] in _given_names()


@cache
def _given_names() -> frozenset[str]:
    """Faker's lists, of every locale."""
    names: set[str] = set()
    for locale in pkgutil.iter_modules(faker.providers.person.__path__):
        provider = importlib.import_module(f"faker.providers.person.{locale.name}").Provider
        for attribute in ("first_names", "first_romanized_names"):
            listed = getattr(provider, attribute, ())
            names.update(map(fold, () if isinstance(listed, property) else listed))
    return frozenset(names) - (NON_PII_WORDS - {"per", "will", "may"}) - _TITLES - _THINGS


def _is_plain(folded: str) -> bool:
    return (folded in NON_PII_WORDS and len(folded) > 1 and not is_given_name(folded)) or folded == "i"


def _folded_with_places(text: str) -> tuple[str, list[int] | range]:
    """The folded text, and where in `text` each of its characters, and its end, comes from."""
    if text.isascii():
        return text.lower(), range(len(text) + 1)
    letters = [fold(letter) for letter in text]
    return "".join(letters), [*(at for at, letter in enumerate(letters) for _ in letter), len(text)]


def _could_be_middle_name(word: str) -> bool:
    return bool(re.fullmatch(NAME_PARTICLES, word)) or (word[0].isupper() and not _is_plain(fold(word)))


def _extended_left(text: str, start: int, end: int) -> int:
    """Over given names only. Taken for a namesake, "Director Ida Holm" would be left in the model."""
    while word := re.search(rf"{_LETTER}+(?: |{HYPHEN})\Z", text[max(0, start - 40) : start]):
        is_hyphenated = word[0][-1] != " "
        longer, folded = text[start - len(word[0]) : end], fold(word[0][:-1])
        repeated = text.count(longer) > 1 and folded not in NON_PII_WORDS | _TITLES | _THINGS and len(longer) < 80
        named = is_given_name(folded) and folded not in STOP_WORDS
        is_same_case = word[0][0].isupper() or (is_hyphenated and named and longer.islower())
        if not (is_same_case and (named or is_hyphenated or (repeated and _in_prose(text, end)))):
            break
        start -= len(word[0])
    return start


def _extended_right(text: str, start: int, end: int) -> int:
    """Over capitalised words, but not labels, streets, or words in a heading."""
    # A hyphenated word in the name's own letter case is part of the surname: "quist-meyer", but not "Quist-owned".
    name = text[start:end]
    while (word := _HYPHENATED_WORD.match(text, end)) and fold(word[1]) not in NON_PII_WORDS | _THINGS:
        if (word[1].islower(), word[1].isupper()) != (name.islower(), name.isupper()):
            break
        end = word.end()
    pattern = re.compile(rf"(?:,(?= [JS]r\b))?[ -](?:(?:{NAME_PARTICLES}) )*({_LETTER}+)(?![\w@:]|\.\w| ?\d)")
    while (word := pattern.match(text, end)) and word[1][0].isupper():
        folded = fold(word[1])
        named = folded not in NON_PII_WORDS and folded not in _THINGS and not word[1].isupper()
        if not (folded in _SUFFIXES or (named and (word[0][0] == "-" or _in_prose(text, end)))):
            break
        end = word.end()
    return end


def _in_prose(text: str, position: int) -> bool:
    """Whether capital letters tell anything on this line."""
    line = text[max(0, position - 100) : position].rpartition("\n")[2] + text[position : position + 100].split("\n")[0]
    return any(word.islower() for word in _WORD.findall(line))
