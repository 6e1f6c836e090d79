from collections.abc import Sequence
from dataclasses import replace
from typing import Any, get_args

from torch import Tensor

from unlearn.errors import check_choice, check_range
from unlearn.lm.encoding import Row
from unlearn.methods.perturbation import PerturbationMethod
from unlearn.methods.registry import register
from unlearn.methods.token_neighbors import Neighborhood, TokenNeighborIndex


@register("permu_tok")
class PermuTok(PerturbationMethod):
    """PERMU with the name's tokens replaced by similar ones (Parii, van Osch and Sun).

    Args:
        replace_probability: R, the probability that each token of the name is replaced.
        neighbourhood: N, the tokens that may replace it.
    """

    def __init__(
        self, replace_probability: float = 1.0, neighbourhood: Neighborhood = "k1_match", **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        check_range("replace_probability", replace_probability, 0, 1)
        check_choice("neighbourhood", neighbourhood, get_args(Neighborhood))
        self.replace_probability, self.neighbourhood = replace_probability, neighbourhood

    def prepare(self, forget: list[Row], retain: list[Row]) -> None:
        super().prepare(forget, retain)
        self.neighbor_index = TokenNeighborIndex(self.lm.encoder.tokenizer, self.neighbourhood)

    def corrupt_row(self, row: Row) -> Row:
        rng, ids = self.rng(row), list(row.ids)
        for position in row.subject:
            if rng.random() < self.replace_probability:
                ids[position] = int(rng.choice(self.neighbor_index.get_neighbors(ids[position])))
        return replace(row, ids=tuple(ids))

    def compute_corrupted_logits(self, rows: Sequence[Row]) -> Tensor:
        return self.score([self.corrupt_row(row) for row in rows]).logits
