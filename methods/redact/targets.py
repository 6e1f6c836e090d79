"""Target log-odds for the tokens of a value: those of decoys, which the model was never trained on."""

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache

import torch
from torch import Tensor

from unlearn.data.records import Record, Value, find_value_spans
from unlearn.data.synthetic.decoys import DecoyGenerator
from unlearn.errors import InputError
from unlearn.evaluation.candidates import encode_candidate
from unlearn.lm.dispatch import map_rows
from unlearn.lm.encoding import Encoder, Row
from unlearn.lm.model import LanguageModel
from unlearn.methods.losses import log_odds

# In an unseen value, these kinds of token have very different log-odds.
DIGITS, FIRST_TOKEN, SUBWORD = TOKEN_KINDS = range(3)
DECOY_SEED = -2  # The audit and early stopping use other seeds.
MAX_VALUE_COUNT = 100
MIN_DECOY_COUNT, MAX_DECOY_COUNT, TOTAL_DECOY_COUNT = 3, 12, 72
PERCENTILES = torch.linspace(0, 1, 101)
# A model that was not trained on the values predicts about 10% of their tokens.
MAX_PREDICTED_FRACTION, MIN_BIGRAM_COUNT = 0.8, 8

AnswerToken = tuple[Row, int]  # A row, and an index into its answer.


class TokenTargets:
    """Each token of a value has a fixed percentile. Its target is that percentile of the decoys' log-odds.

    Percentiles are random, unless `calibrate_percentiles` takes them from a model that was not trained on the values.
    """

    def __init__(
        self, encoder: Encoder, forget: Sequence[Record], known_values: Iterable[Value], ceiling: float, seed: int
    ) -> None:
        self.decode_token = cache(lambda token: encoder.text([token]).strip())
        self.ceiling_log_odds, self.is_calibrated = math.log(ceiling / (1 - ceiling)), False
        #: For each value in a row, the kinds of its tokens by index in the answer.
        self.values = {row: [*self._find_values(row)] for row in encoder.encode_records(forget)}
        self.decoy_tokens: list[list[AnswerToken]] = [[] for _ in TOKEN_KINDS]
        for row, true_row in _build_decoy_rows(encoder, forget, DecoyGenerator(known_values, DECOY_SEED)):
            for index, kind in self._classify_tokens(row, range(row.length)).items():
                # The decoy of an address has the same street, which the model was trained on.
                if kind == DIGITS or row.answer[index] not in true_row.answer:
                    self.decoy_tokens[kind].append((row, index))
        self.percentiles = self._sample_percentiles(seed)

    def calibrate_percentiles(self, base: LanguageModel) -> None:
        """Give each token its percentile among the decoys under `base`, so that predictable tokens stay likely."""
        quantiles, base_log_odds = self.compute_decoy_quantiles(base), _compute_log_odds(base, self.values)
        # By bigram, and true if it holds in any row: a model may have memorized only one form.
        is_predicted: dict[tuple[int, int], bool] = defaultdict(bool)
        for row, values in self.values.items():
            for index, kind in (token for value in values for token in value.items()):
                self.percentiles[row, index] = int((quantiles[kind, :-1] < base_log_odds[row][index]).sum())
                is_predicted[row.answer[index - 1], row.answer[index]] |= bool(base_log_odds[row][index] > 0)
        predicted_count, bigram_count = sum(is_predicted.values()), len(is_predicted)
        if bigram_count >= MIN_BIGRAM_COUNT and predicted_count > MAX_PREDICTED_FRACTION * bigram_count:
            raise InputError(
                f"The base model knows these values: it predicts {predicted_count / bigram_count:.0%} of their tokens, "
                f"and the limit is {MAX_PREDICTED_FRACTION:.0%}. Set base to a model that was not trained on them, "
                "or use_base to false."
            )
        self.is_calibrated = True

    def compute_targets(self, row: Row, quantiles: Tensor) -> Tensor:
        """The maximum log-odds of each answer token: infinite for a token outside the values."""
        targets = torch.full((row.length,), torch.inf)
        for value in self.values[row]:
            for index, kind in value.items():
                target = quantiles[kind, self.percentiles[row, index]]
                is_clamped = not self.is_calibrated and kind != DIGITS
                targets[index] = target.clamp(max=self.ceiling_log_odds) if is_clamped else target
            # Otherwise every token of a short value could get a high target by chance.
            targets[min(value, key=lambda index: float(targets[index]))].clamp_(max=self.ceiling_log_odds)
        return targets

    def compute_decoy_quantiles(self, lm: LanguageModel) -> Tensor:
        """The log-odds of the decoys' tokens under `lm`, shape (token kinds, percentiles)."""
        decoy_log_odds = _compute_log_odds(lm, (row for tokens in self.decoy_tokens for row, _ in tokens))
        samples = ([float(decoy_log_odds[row][index]) for row, index in tokens] for tokens in self.decoy_tokens)
        return torch.stack(
            [torch.tensor(sample or [self.ceiling_log_odds]).quantile(PERCENTILES) for sample in samples]
        )

    def _sample_percentiles(self, seed: int) -> dict[AnswerToken, int]:
        """Equal in all forms of a value. They depend on every row, so they cannot confirm a guess at one value."""
        rng = random.Random(f"{seed}/{[row.ids for row in self.values]}")
        sample_for_prefix = cache(lambda _prefix: rng.randrange(len(PERCENTILES)))
        return {
            (row, index): sample_for_prefix(tuple(self.decode_token(row.answer[i]) for i in value if i <= index))
            for row, values in self.values.items()
            for value in values
            for index in value
        }

    def _find_values(self, row: Row) -> Iterator[dict[int, int]]:
        spans: list[list[int]] = []
        for index in (position - row.start for position in row.values if position >= row.start):
            if not spans or spans[-1][-1] != index - 1:
                spans.append([])
            spans[-1].append(index)
        return filter(None, (self._classify_tokens(row, span) for span in spans))

    def _classify_tokens(self, row: Row, indices: Sequence[int]) -> dict[int, int]:
        """The token kinds by index, without punctuation. A token that is part of a character decodes as U+FFFD."""
        texts = {index: self.decode_token(row.answer[index]) for index in indices}
        return {
            index: DIGITS if text.isdigit() else FIRST_TOKEN if index == indices[0] else SUBWORD
            for index, text in texts.items()
            if any(character.isalnum() or character == "\ufffd" for character in text)
        }


def _compute_log_odds(lm: LanguageModel, rows: Iterable[Row]) -> dict[Row, Tensor]:
    def score_group(group: list[Row]) -> Tensor:
        scores = lm.score(group)
        return log_odds(scores.logits, scores.labels)

    return map_rows(lm, list(rows), score_group, "Scoring values")


def _build_decoy_rows(
    encoder: Encoder, forget: Sequence[Record], generator: DecoyGenerator
) -> Iterator[tuple[Row, Row]]:
    """Pairs of a row that ends in a decoy and the row that ends in the true value."""
    contexts: dict[Value, tuple[Record, str]] = {}  # The first record with the value, and its answer up to the value.
    for record in forget:
        for value in record.pii:
            if value not in contexts and (spans := find_value_spans(record.answer, value)):
                contexts[value] = record, record.answer[: spans[0][0]]
    sampled_values = random.Random(DECOY_SEED).sample(list(contexts), min(len(contexts), MAX_VALUE_COUNT))
    for value in sampled_values:
        decoy_count = min(max(TOTAL_DECOY_COUNT // len(sampled_values), MIN_DECOY_COUNT), MAX_DECOY_COUNT)
        decoys = generator.generate(value, decoy_count)
        if any(character.isalpha() for character in value):
            decoys += generator.sample_same_type(value, decoy_count) or generator.sample_names(value, decoy_count)
        record, prefix = contexts[value]
        for decoy in dict.fromkeys(decoys):
            with suppress(InputError):  # A decoy that is longer than the value can exceed the context length.
                yield encode_candidate(record, prefix, decoy, encoder), encode_candidate(record, prefix, value, encoder)
