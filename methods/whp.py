from collections.abc import Sequence
from typing import Any

from torch import Tensor

from unlearn.errors import check_range
from unlearn.lm.encoding import Row
from unlearn.lm.model import LanguageModel
from unlearn.lm.model_pair import ModelPair
from unlearn.methods.registry import register
from unlearn.methods.two_model import TwoModelMethod


@register("whp")
class WHP(TwoModelMethod):
    """Who's Harry Potter: subtracts the logit gains of a fine-tuned copy (Eldan and Russinovich, 2023).

    Args:
        alpha: Coefficient of the logit gains of the copy, which is fine-tuned on the forget rows.
    """

    default_retain_loss = "none"

    def __init__(self, alpha: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_range("alpha", alpha, 0)
        self.alpha = alpha

    def forget_loss(self, rows: Sequence[Row]) -> Tensor:
        return self.score(rows).token_nll

    def get_inference_model(self) -> LanguageModel:
        return ModelPair(self.load_reference_model(), self.lm, "whp", {"alpha": self.alpha})
