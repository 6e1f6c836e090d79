"""An inverted index of character n-grams, for substring search."""

from collections.abc import Sequence

NGRAM_LENGTH = 4
MAX_LINEAR_SCAN_COUNT = 16


class NgramIndex:
    """
    >>> NgramIndex(["a red door", "a blue door", "a red roof"]).find_containing("red")
    [0, 2]
    """

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts = texts
        self._postings: dict[str, list[int]] = {}
        for index, text in enumerate(texts if len(texts) > MAX_LINEAR_SCAN_COUNT else ()):
            for ngram in _extract_ngrams(text):
                self._postings.setdefault(ngram, []).append(index)

    def find_containing(self, substring: str) -> list[int]:
        indices: Sequence[int] = range(len(self.texts))
        if self._postings:
            indices = min(
                (self._postings.get(ngram, ()) for ngram in _extract_ngrams(substring)), key=len, default=indices
            )
        return [index for index in indices if substring in self.texts[index]]


def _extract_ngrams(text: str) -> set[str]:
    return {text[start : start + NGRAM_LENGTH] for start in range(len(text) - NGRAM_LENGTH + 1)}
