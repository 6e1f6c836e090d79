"""Sample other people's rows: retain rows to train on, and held-out rows to measure utility."""

import hashlib
import heapq
import itertools
import random
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from unlearn.data.io.schema import Document, Source
from unlearn.data.pii_types import PII_TYPES
from unlearn.data.records import SYNTHETIC_ORIGIN, Record
from unlearn.data.synthetic.profiles import generate_profiles
from unlearn.data.templates import build_direct_record
from unlearn.erasure.attribution import Reading
from unlearn.erasure.extraction import records_of
from unlearn.erasure.names import Key, Name, is_given_name, key_of
from unlearn.erasure.search import Person, identifier_pattern, searchable
from unlearn.errors import check_range

MAX_CANDIDATE_COUNT = 2_000
MAX_CANDIDATE_CHARACTERS = 3_000_000
RETAIN_RATIO = 9  # the paper's forget split of 10%
MIN_RETAIN_RATIO = 3
MIN_RETAIN_ROWS = 16


@dataclass(frozen=True)
class RetainSamplingOptions:
    """Sampling of the rows about other people.

    Args:
        retain_rows: Number of rows to train on. Default: nine for each forget row, from 48 to 1,000.
        held_out_people: Number of people held out from unlearning; at most a quarter of those found.
        held_out_rows: Number of their rows that the audit uses.
        seed: Random seed for the held-out people and the synthetic people.
    """

    retain_rows: int | None = None
    held_out_people: int = 5
    held_out_rows: int = 30
    seed: int = 0

    def __post_init__(self) -> None:
        check_range("others.retain_rows", 1 if self.retain_rows is None else self.retain_rows, 1)
        check_range("others.held_out_people", self.held_out_people, 1)
        check_range("others.held_out_rows", self.held_out_rows, 1)

    def sample_records(
        self, corpus: Source, forget: list[Record], erased: Sequence[Person], is_usable: Callable[[Record], bool]
    ) -> tuple[list[Record], list[Record]]:
        """The retain and the held-out records. None contains the name or an identifier of an `erased` person."""
        documents = _rank_similar_documents(corpus, forget, erased)
        sizes = itertools.accumulate(len(document.text) for document in documents)
        attributions = [
            Reading(row) for row, size in zip(documents, sizes, strict=True) if size <= MAX_CANDIDATE_CHARACTERS
        ]
        row_counts = Counter(key for attribution in attributions for key in attribution.owners)
        # Sorted by hash, so that the next request holds out the same people.
        people = sorted((key for key in row_counts if row_counts[key] > 1 or is_given_name(key[0])), key=self._hash_key)

        held_out_keys = people[: min(self.held_out_people, max(1, len(people) // 4))]
        records_by_person = [filter(is_usable, _extract_records(attributions, {key})) for key in held_out_keys]
        held_out = list(itertools.islice(_interleave(records_by_person), self.held_out_rows))

        names = [Name(key) for key in held_out_keys]
        remaining = (row for row in attributions if not any(name.may_be_in(searchable(row.document)) for name in names))
        candidates = filter(is_usable, _extract_records(remaining, set(people) - set(held_out_keys)))
        target_count = self.retain_rows or min(max(RETAIN_RATIO * len(forget), 48), 1_000)
        retain = list(itertools.islice(candidates, target_count))
        missing_count = min(target_count, max(MIN_RETAIN_RATIO * len(forget), MIN_RETAIN_ROWS)) - len(retain)
        synthetic = _generate_synthetic_records(forget, [*people, *(person.key for person in erased)], self.seed)
        return [*retain, *itertools.islice(synthetic, max(0, missing_count))], held_out

    def _hash_key(self, key: Key) -> bytes:
        return hashlib.sha256(f"{self.seed}/{key}".encode()).digest()


def _rank_similar_documents(corpus: Source, forget: list[Record], erased: Sequence[Person]) -> list[Document]:
    """The nearest row to each forget record, then the second nearest, and so on, by Jaccard similarity of words."""
    forget_word_sets = [_extract_words(f"{row.question} {row.answer}") for row in forget[:100]]
    vocabulary = {word for row in forget for word in f"{row.question} {row.answer}".lower().split()}

    def compute_overlap(document: Document) -> float:
        words = document.text.lower().split()
        return len(vocabulary.intersection(words)) / (len(words) + 1)

    names = [Name(person.key) for person in erased]
    identifiers = identifier_pattern(value for person in erased for value in person.identifiers)
    unrelated = (row for row in corpus if not any(name.may_be_in(searchable(row)) for name in names))
    candidates = [
        row
        for row in heapq.nlargest(MAX_CANDIDATE_COUNT, unrelated, compute_overlap)
        if not identifiers.search(row.text)
    ]
    words = [_extract_words(row.text) for row in candidates]
    rankings = [
        sorted(range(len(words)), key=lambda index: -len(query & words[index]) / len(query | words[index]))
        for query in forget_word_sets
    ]
    return [candidates[index] for index in dict.fromkeys(_interleave(rankings))]


def _extract_records(attributions: Iterable[Reading], people: set[Key]) -> Iterator[Record]:
    """The records of `people`, with one spelling of each name as the subject."""
    names: dict[Key, str] = {}
    for attribution in attributions:
        for key in sorted(attribution.owners & people):
            turns = zip(attribution.turns, attribution.mentions, strict=True)
            spellings = (
                turn.content[slice(*mention.span)]
                for turn, mentions in turns
                for mention in mentions
                if mention.key == key
            )
            name = names.setdefault(
                key, " ".join(max(spellings, key=len, default=attribution.document.subject).split())
            )
            yield from records_of(attribution, key, name)


def _generate_synthetic_records(forget: list[Record], excluded_keys: list[Key], seed: int) -> Iterator[Record]:
    """Template records about synthetic people, with the PII types and layouts of the `forget` records."""
    rng = random.Random(f"invented/{seed}")
    rows = itertools.cycle(forget)
    for name, values in generate_profiles(f"invented/{seed}"):
        if key_of(name) not in excluded_keys:
            reference = next(rows)
            type_names = [
                value.type if value.type in PII_TYPES else rng.choice(list(PII_TYPES)) for value in reference.pii
            ]
            row = build_direct_record(
                name, [values[type_name] for type_name in dict.fromkeys(type_names)], rng, SYNTHETIC_ORIGIN
            )
            if reference.layout == "text":
                row = replace(row, question=name, answer=row.answer.removeprefix(name), layout="text")
            yield row


def _interleave[Item](groups: Iterable[Iterable[Item]]) -> Iterator[Item]:
    return (item for items in itertools.zip_longest(*groups) for item in items if item is not None)


def _extract_words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))
