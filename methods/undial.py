from collections.abc import Sequence
from typing import Any

from torch import Tensor

from unlearn.errors import check_range
from unlearn.lm.encoding import Row
from unlearn.methods import losses
from unlearn.methods.base import UnlearningMethod
from unlearn.methods.registry import register


@register("undial")
class UNDIAL(UnlearningMethod):
    """Distills toward the model's own logits with the true token's lowered (Dong et al., 2024).

    Args:
        gamma: Subtracted from the true token's logit.
    """

    needs_reference = "logits"

    def __init__(self, gamma: float = 10.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_range("gamma", gamma, 0, above=True)
        self.gamma = gamma

    def forget_loss(self, rows: Sequence[Row]) -> Tensor:
        scores = self.score(rows)
        return losses.undial(scores.logits, self.reference_logits(rows), scores.labels, self.gamma)
