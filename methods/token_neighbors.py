"""Token neighborhoods by Levenshtein distance."""

from array import array
from collections.abc import Sequence
from typing import Any, Literal

import Levenshtein

Neighborhood = Literal["k1_match", "k2", "k10", "strict"]

_RADIUS = {"k1_match": 1, "k2": 2, "k10": 10}


class TokenNeighborIndex:
    """Finds and caches the neighbors of a token. An empty neighborhood is widened until it has a member."""

    def __init__(self, tokenizer: Any, neighborhood: Neighborhood) -> None:
        self.neighborhood = neighborhood
        tokens = sorted(tokenizer.get_vocab().values())
        # Decoding and stripping removes any tokenizer's word-start marker.
        texts = tokenizer.batch_decode([[token] for token in tokens], clean_up_tokenization_spaces=False)
        self.token_texts = {token: text.strip() for token, text in zip(tokens, texts, strict=True)}
        special_tokens = {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}
        self.candidates = {
            token: text
            for token, text in self.token_texts.items()
            if token not in special_tokens and text and text.isprintable() and "\ufffd" not in text
        }
        self._cache: dict[int, Sequence[int]] = {}

    def get_neighbors(self, token: int) -> Sequence[int]:
        if token not in self._cache:
            self._cache[token] = array("l", self._search_vocabulary(self.token_texts[token]))
        return self._cache[token]

    def _search_vocabulary(self, query: str) -> list[int]:
        pool = {token: text for token, text in self.candidates.items() if text != query}
        pool = {token: text for token, text in pool.items() if text.isdigit() == query.isdigit()} or pool
        if self.neighborhood == "strict":
            length_differences = {
                token: abs(len(text) - len(query))
                for token, text in pool.items()
                if all(a != b for a, b in zip(text, query, strict=False))
            }
            return _select_within_radius(length_differences, 0)
        if self.neighborhood == "k1_match":
            pool = {token: text for token, text in pool.items() if text[:1] == query[:1]} or pool
        distances = {token: Levenshtein.distance(query, text) for token, text in pool.items()}
        return _select_within_radius(distances, _RADIUS[self.neighborhood])


def _select_within_radius(distances: dict[int, int], radius: int) -> list[int]:
    radius = max(radius, min(distances.values()))
    return [token for token, distance in distances.items() if distance <= radius]
