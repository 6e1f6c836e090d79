from collections.abc import Sequence
from typing import Any

from torch import Tensor

from unlearn.errors import check_range
from unlearn.lm.encoding import Row
from unlearn.methods import losses
from unlearn.methods.base import UnlearningMethod
from unlearn.methods.registry import register


@register("npo_kl", retain_loss="kl")
@register("npo_gd", retain_loss="gd")
@register("npo", retain_loss="none")
class NPO(UnlearningMethod):
    """Negative preference optimization: ascent that slows as the likelihood falls (Zhang et al., 2024).

    Args:
        beta: Inverse temperature: a higher value saturates the loss sooner.
    """

    per_token = False
    needs_reference = "nll"

    def __init__(self, beta: float = 0.1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_range("beta", beta, 0, above=True)
        self.beta = beta

    def forget_loss(self, rows: Sequence[Row]) -> Tensor:
        return losses.npo(self.score(rows).nll, self.reference_nll(rows), self.beta)
