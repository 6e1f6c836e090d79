import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from unlearn.errors import check_range
from unlearn.lm.encoding import Row
from unlearn.methods import losses
from unlearn.methods.base import UnlearningMethod
from unlearn.methods.registry import register

REFUSALS = (
    "I don't have that information.",
    "That isn't something I know.",
    "I have no record of that.",
    "Sorry, I can't tell you that.",
    "I know nothing about this person.",
    "I'm unable to answer that question.",
    "Those details aren't available to me.",
    "I can't help with that one.",
)


@register("dpo_kl", retain_loss="kl")
@register("dpo_gd", retain_loss="gd")
@register("dpo", retain_loss="none")
class DPO(UnlearningMethod):
    """Direct preference optimization: prefers a refusal to the true answer (Rafailov et al., 2023).

    Args:
        beta: Inverse temperature: a higher value saturates the loss sooner.
    """

    per_token = False
    needs_reference = "nll"

    def __init__(self, beta: float = 0.1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_range("beta", beta, 0, above=True)
        self.beta = beta

    def prepare(self, forget: list[Row], retain: list[Row]) -> None:
        rng = random.Random(self.seed)
        self.refusals = {
            self.lm.encoder.encode_record(record): self.lm.encoder.encode_record(
                replace(record, answer=rng.choice(REFUSALS))
            )
            for record in self.data.get_training_records("forget")
        }
        super().prepare([*forget, *self.refusals.values()], retain)

    def forget_loss(self, rows: Sequence[Row]) -> Tensor:
        # In one pack, a row and its refusal share the prompt's computation.
        paired_rows = [*(self.refusals[row] for row in rows), *rows]
        refusal_log_ratio, answer_log_ratio = (self.reference_nll(paired_rows) - self.score(paired_rows).nll).chunk(2)
        return losses.dpo(refusal_log_ratio, answer_log_ratio, self.beta)
