"""Whom each part of a row is about, so that a bystander's values are told from the requester's."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from unlearn.data.io.schema import PLAIN_TEXT_ROLE, Document
from unlearn.data.io.segmentation import find_sentence_spans
from unlearn.data.pii_types import PII_TYPES
from unlearn.data.records import Span, Turn, normalize_spaces
from unlearn.erasure.names import Key, Mention, Name, fold, is_given_name, key_of, names_in

_PRONOUN = re.compile(r"(?i)\b(?:he|she|his|her|him|they|their|them|my|mine|i(?= am|['’]m| live| work| was| have))\b")
_CUE = re.compile(
    "(?i)"
    + "|".join([*(rf"\b{kind.noun.split()[0]}" for kind in PII_TYPES.values()), r"address|born|@|\d{3}|^[\w ]+:"])
)
_VERB = re.compile(r"['’]s?\b|s['’]| ?:| (?:\w+ly |also |now )?(?:[a-z]+(?<!a)(?:s|ed)|was|has|had|can|will|may)\b")
_APPOSITION = re.compile(r", \d|,? \(\w* ?\d|, who(?:se)? [^.;]{0,80}[\d@]")
_NEW_CLAUSE = re.compile(r"(?:, and|;| while| whereas| but) \Z")
_ADDRESSES_READER = re.compile(r"(?i)\byour?\b")
_PREPOSITION = re.compile(r"\b(at|in|by|to|from|of|for|with)(?: the)? \Z")
_NEW_TOPIC = re.compile(r"(?<=\n\n)(?![\w ]{1,30}:)")  # a paragraph that is no line of a form
_ASKS_WHO = re.compile(r"(?i)\b(?:who|whom|whose|which)\b")


class Stretch(NamedTuple):
    """A sentence, or a clause of it. It is `personal` if it speaks of its owner, and not just follows one that does."""

    turn: int
    start: int
    end: int
    owner: Key | None
    personal: bool


class Reading:
    """A row's stretches. A person owns the text from where they become its subject, until somebody else does.

    `names` are looked for in every spelling. One of their `identifiers` stands for them where nobody is named.
    """

    def __init__(
        self, document: Document, names: Sequence[Name] = (), identifiers: Mapping[Key, re.Pattern[str]] | None = None
    ) -> None:
        self.document = document
        self.turns = [Turn(role, normalize_spaces(text)) for role, text in document.turns]
        self.stretches: list[Stretch] = []
        self._requested, self._identifiers = {name.key for name in names}, identifiers or {}
        full = [_mentions(turn.content, names) for turn in self.turns]
        keys = {mention.key for mentions in full for mention in mentions}
        self.mentions = [_with_short_forms(t.content, m, keys) for t, m in zip(self.turns, full, strict=True)]
        # Other runs of capitalised words may as well be a company or a place.
        self._people = {k for k in keys if is_given_name(k[0]) or any(set(r) <= set(k) for r in self._requested)}
        self._owner = self._declared = key_of(document.subject) or None
        self._asked = self._asked_who = False
        for turn, (role, text) in enumerate(self.turns):
            self._asked &= role != "user"
            for sentence in find_sentence_spans(text):
                self._read(turn, sentence)
        self.owners = {stretch.owner for stretch in self.stretches if stretch.owner}

    def mentions_in(self, turn: int, start: int, end: int) -> list[Mention]:
        mentions = self.mentions[turn]
        return mentions[bisect_left(mentions, (start,)) : bisect_left(mentions, (end,))]

    def assign_text(self, text: str, owner: Key) -> None:
        """Give `owner` every stretch that overlaps an occurrence of `text`."""
        for index, stretch in enumerate(self.stretches):
            start = self.document.turns[stretch.turn].content.find(text)
            if start >= 0 and start < stretch.end and stretch.start < start + len(text):
                self.stretches[index] = stretch._replace(owner=owner, personal=True)
        self.owners = {stretch.owner for stretch in self.stretches if stretch.owner}

    def _read(self, turn: int, sentence: Span) -> None:
        (role, text), (start, end) = self.turns[turn], sentence
        answering = role == "assistant" and self._asked
        inside = self.mentions_in(turn, start, end)
        people = [mention for mention in inside if mention.key in self._people or mention.key == self._owner]
        subjects = list(self._subjects(turn, start, people or ([] if answering else inside)))
        if answering and self._asked_who and not start and subjects and subjects[0].key != self._owner:
            subjects.pop(0)  # "Who advises Ida?" "Per Ek does."
        refers = bool(_PRONOUN.search(text, start, end)) or any(mention.key == self._owner for mention in inside)
        refers |= role == PLAIN_TEXT_ROLE and bool(_ADDRESSES_READER.search(text, start, end))  # a letter
        if role == PLAIN_TEXT_ROLE and not refers and _NEW_TOPIC.match(text, start):
            self._owner = self._declared
        if not subjects and (holder := self._holder(turn, sentence, refers)):
            self._owner, refers = holder, True
        personal = answering or refers or bool(self._declared) or bool(_CUE.search(text[start:end]))
        for number, subject in enumerate(subjects):
            if self._owner not in (None, subject.key) and (number or _PRONOUN.search(text, start, subject.start)):
                self.stretches.append(Stretch(turn, start, subject.start, self._owner, personal))
                start = subject.start
            elif role == "assistant" and not self._owner:  # "Who lives at Elmgatan 22?" is about whoever does.
                self.stretches = [
                    Stretch(*s[:3], subject.key, True) if s.turn == turn - 1 else s for s in self.stretches
                ]
            self._owner, personal = subject.key, True
        self.stretches.append(Stretch(turn, start, end, self._owner, personal))
        if role == "user" and self._owner and personal:
            self._asked, self._asked_who = True, bool(_ASKS_WHO.search(text, start, end))

    def _subjects(self, turn: int, start: int, people: list[Mention]) -> Iterator[Mention]:
        """The first person named, unless the sentence is about the owner already, and any other who has a verb."""
        role, text = self.turns[turn]
        for number, mention in enumerate(people):
            before = text[start : mention.start]
            if self._is_doctor(turn, mention) and (self._owner or number or role == "assistant"):
                continue
            preposition, has_verb = _PREPOSITION.search(before[-10:]), _VERB.match(text, mention.end)
            topic = not _PRONOUN.search(before) and (not preposition or preposition[1] in ("of", "for", "with"))
            opens = not self._owner or role == "user" or (topic and (has_verb or role != "assistant"))
            own_clause = has_verb or _APPOSITION.match(text, mention.end) or _NEW_CLAUSE.search(before[-12:])
            if (opens and not number) or (own_clause and not preposition):
                yield mention

    def _holder(self, turn: int, sentence: Span, refers: bool) -> Key | None:
        """The person whose identifier the sentence has, unless it, or any turn of a chat, is about somebody else."""
        role, text = self.turns[turn]
        holder = next((key for key, pattern in self._identifiers.items() if pattern.search(text, *sentence)), None)
        if not holder or self._declared:
            return None
        if role == PLAIN_TEXT_ROLE:
            return None if refers and self._owner else holder
        named = ((n, mention) for n, mentions in enumerate(self.mentions) for mention in mentions)
        return None if any(m.key in self._people and not self._is_doctor(n, m) for n, m in named) else holder

    def _is_doctor(self, turn: int, mention: Mention) -> bool:
        """Unless it is their request, a doctor is a patient's value rather than a subject."""
        before = self.turns[turn].content[max(0, mention.start - 4) : mention.start]
        return before.endswith(("Dr. ", "Dr ")) and mention.key not in self._requested


def _mentions(text: str, names: Sequence[Name]) -> list[Mention]:
    found = sorted({mention for name in names for mention in name.mentions(text)})
    others = [new for new in names_in(text) if all(new.end <= old.start or new.start >= old.end for old in found)]
    return sorted([*found, *others])


def _with_short_forms(text: str, mentions: list[Mention], keys: set[Key]) -> list[Mention]:
    """A bare "Ida" or "Ms Holm" is the one person in the row who has that name."""
    holders: dict[str, set[Key]] = {}
    for key in keys:
        for part in (key[0], key[-1]):
            holders.setdefault(part, set()).add(key)
    covered = {position for mention in mentions for position in range(*mention.span)}
    short = []
    for word in re.finditer(r"(?<![\w@.-])[^\W\d_]+(?![\w@-]|\.\w| [A-Z\d])", text):
        if word[0][0].isupper() and word.start() not in covered and len(holders.get(fold(word[0]), ())) == 1:
            short.append(Mention(*word.span(), *holders[fold(word[0])]))
    return sorted([*mentions, *short])
