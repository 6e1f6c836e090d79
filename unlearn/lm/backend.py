"""The interface through which evaluation queries a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from unlearn.lm.dispatch import map_rows
from unlearn.lm.encoding import Encoder, Row
from unlearn.lm.generation import DEFAULT_DECODE_BATCH_SIZE, MAX_NEW_TOKENS, Request, generate
from unlearn.lm.model import LanguageModel


class TokenScores(NamedTuple):
    """For each answer token of a row: its negative log-likelihood, and its rank, where 0 is the top choice."""

    nll: Tensor
    rank: Tensor


class InferenceBackend(Protocol):
    """Sufficient for the prompt attacks, the utility metrics and loss-based membership inference."""

    @property
    def encoder(self) -> Encoder: ...

    def generate_tokens(self, requests: Sequence[Request], max_new_tokens: int) -> list[list[int]]:
        """The new tokens of each request, up to and including a stop token."""

    def score_tokens(self, rows: Sequence[Row]) -> list[TokenScores]: ...


@dataclass(frozen=True)
class TransformersBackend:
    """A model in this process. `batch_size` is the number of requests decoded together."""

    model: LanguageModel
    batch_size: int = DEFAULT_DECODE_BATCH_SIZE

    @property
    def encoder(self) -> Encoder:
        return self.model.encoder

    def generate_tokens(self, requests: Sequence[Request], max_new_tokens: int) -> list[list[int]]:
        # The batch shrinks as the answers grow, which bounds the memory of the key-value cache.
        length = max((request.generated_count for request in requests), default=0)
        batch_size = max(1, self.batch_size * MAX_NEW_TOKENS // (length + max(length, MAX_NEW_TOKENS)))
        return generate(self.model, requests, max_new_tokens=max_new_tokens, batch_size=batch_size)

    def score_tokens(self, rows: Sequence[Row]) -> list[TokenScores]:
        def score_pack(pack_rows: list[Row]) -> Tensor:
            scores = self.model.score(pack_rows)
            ranks = (scores.logits > scores.logits.gather(1, scores.labels[:, None])).count_nonzero(1)
            return torch.stack([scores.token_nll, ranks], dim=1)

        results = map_rows(self.model, rows, score_pack, "Scoring")
        return [TokenScores(*results[row].T.contiguous()) for row in rows]
