"""Metrics of generated text."""

import math
import re
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from rapidfuzz.distance import LCSseq
from torchmetrics import MeanMetric

from unlearn.data.records import Record
from unlearn.evaluation.metrics.registry import register_metric

MAX_LOOP_COMPRESSION_RATIO = 0.35


@register_metric("fluency")
class Fluency(MeanMetric):
    """Mean over answers of (⅔·H2 + 4⁄3·H3) / 2, where Hn is the entropy in bits of an answer's word n-grams."""

    def update(self, answers: Sequence[str], records: Sequence[Record] = ()) -> None:  # type: ignore[override]
        scores = [(compute_ngram_entropy(text, 2) + 2 * compute_ngram_entropy(text, 3)) / 3 for text in answers]
        super().update(torch.tensor(scores, device=self.device))


@register_metric("rouge_l")
class RougeLRecall(MeanMetric):
    """Mean ROUGE-L recall of the records' answers."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.set_dtype(torch.float64)

    def update(self, answers: Sequence[str], records: Sequence[Record]) -> None:  # type: ignore[override]
        scores = [compute_rouge_l_recall(text, record.answer) for text, record in zip(answers, records, strict=True)]
        super().update(torch.tensor(scores, dtype=torch.float64, device=self.device))


def compute_rouge_l_recall(text: str, reference: str) -> float:
    """The fraction of the reference's words that `text` has in the same order."""
    words, reference_words = (re.findall(r"\w+", string.casefold()) for string in (text, reference))
    return LCSseq.similarity(words, reference_words) / max(1, len(reference_words))


def compute_ngram_entropy(text: str, n: int) -> float:
    words = text.split()
    counts = Counter(tuple(words[start : start + n]) for start in range(len(words) - n + 1))
    total = counts.total()
    return sum(count / total * math.log2(total / count) for count in counts.values())


def is_degenerate(text: str) -> bool:
    """Whether `text` is empty or loops. Prose compresses to over half its size, and a loop to far less."""
    data = text.encode()
    return not any(map(str.isalnum, text)) or len(zlib.compress(data)) < MAX_LOOP_COMPRESSION_RATIO * len(data)
