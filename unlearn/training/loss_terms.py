"""The terms of a training objective, and how a batch is divided into packs for each of them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from unlearn.data.sampler import Batch
from unlearn.errors import RunError
from unlearn.lm.encoding import Row
from unlearn.lm.model import LanguageModel


class LossTerm(NamedTuple):
    """The mean of `loss` over the answer tokens of `split`, or over its rows if `per_token` is false."""

    split: str
    loss: Callable[[Sequence[Row]], Tensor]
    weight: float = 1.0
    per_token: bool = True

    def count_elements(self, rows: Sequence[Row]) -> int:
        return sum(row.length for row in rows) if self.per_token else len(rows)


class LossPack(NamedTuple):
    """The rows of one forward pass. `scale` converts their summed loss to a contribution to the step's mean."""

    term: LossTerm
    rows: list[Row]
    scale: float

    def compute_loss(self, module_name: str) -> Tensor:
        loss, expected_shape = self.term.loss(self.rows), (self.term.count_elements(self.rows),)
        if loss.shape != expected_shape:
            raise RunError(
                f"The {self.term.split} loss of {module_name} must have one value for each "
                f"{'answer token' if self.term.per_token else 'row'}, shape {expected_shape}, "
                f"not {tuple(loss.shape)}. Set `per_token` to match, and do not reduce the loss."
            )
        return loss.sum() * self.scale


def plan_packs(lm: LanguageModel, terms: Sequence[LossTerm], batch: Batch) -> list[LossPack]:
    """The forward passes of this rank for `batch`. Every rank gets the same number for each term."""
    packs = []
    for term in terms:
        step_rows = lm.encoder.encode_records(batch.step_records[term.split])
        local_rows = lm.encoder.encode_records(batch.local_records[term.split])
        groups = lm.group_rows(local_rows, is_accumulating=len(terms) > 1 or len(lm.group_rows(local_rows)) > 1)
        scale = batch.micro_batch_count / term.count_elements(step_rows)  # Lightning averages the micro-batches.
        packs += [LossPack(term, [local_rows[index] for index in group], scale) for group in groups]
        # Zero-weight padding: a rank without rows must still run a backward pass, and all of them if sharded.
        pack_count = max(1, *lm.context.all_gather(len(groups)))
        packs += [LossPack(term, step_rows[:1], 0.0)] * (pack_count - len(groups))
    return packs
