from collections.abc import Sequence

from torch import Tensor

from unlearn.lm.encoding import Row
from unlearn.methods.base import UnlearningMethod
from unlearn.methods.registry import register


@register("ga_kl", retain_loss="kl")
@register("ga_gd", retain_loss="gd")
@register("ga", retain_loss="none")
class GradientAscent(UnlearningMethod):
    """Gradient ascent on the forget answers (Jang et al., 2022)."""

    def forget_loss(self, rows: Sequence[Row]) -> Tensor:
        return -self.score(rows).token_nll
