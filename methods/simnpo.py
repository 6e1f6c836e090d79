from collections.abc import Sequence
from typing import Any

from torch import Tensor

from unlearn.errors import check_range
from unlearn.lm.encoding import Row
from unlearn.methods import losses
from unlearn.methods.base import UnlearningMethod
from unlearn.methods.registry import register


@register("simnpo")
class SimNPO(UnlearningMethod):
    """NPO on the mean token loss, without a reference (Fan et al., 2024).

    Args:
        beta: Inverse temperature: a higher value saturates the loss sooner.
        delta: Margin: the mean token loss at which the gradient is halved.
        forget_weight: Weight of the forget loss.
    """

    per_token = False

    def __init__(self, beta: float = 4.5, delta: float = 0.0, forget_weight: float = 0.125, **kwargs: Any) -> None:
        super().__init__(forget_weight=forget_weight, **kwargs)
        check_range("beta", beta, 0, above=True)
        check_range("delta", delta, 0)
        self.beta, self.delta = beta, delta

    def forget_loss(self, rows: Sequence[Row]) -> Tensor:
        scores = self.score(rows)
        return losses.simnpo(scores.nll, scores.lengths, self.beta, self.delta)
