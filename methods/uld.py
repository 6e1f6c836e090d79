from collections.abc import Sequence
from typing import Any

from torch import Tensor

from unlearn.errors import InputError, check_range
from unlearn.lm.encoding import Row
from unlearn.lm.model import LanguageModel
from unlearn.lm.model_pair import ModelPair
from unlearn.methods import losses
from unlearn.methods.registry import register
from unlearn.methods.two_model import TwoModelMethod


@register("uld")
class ULD(TwoModelMethod):
    """Logit difference: subtracts a small assistant trained on the forget rows (Ji et al., 2024).

    Args:
        weight: Coefficient of the assistant's logits.
        layers: Number of leading blocks that form the assistant. Default: a quarter, and at least two.
        cut: Only tokens with at least this fraction of the top token's probability can be generated.
        keep_share: This top fraction of the vocabulary is exempt from `cut`.
        lora_rank: Rank of the assistant's adapter; null trains all its weights.
    """

    def __init__(
        self,
        weight: float = 0.8,
        layers: int | None = None,
        cut: float = 0.1,
        keep_share: float = 0.1,
        lora_rank: int | None = 32,
        **kwargs: Any,
    ) -> None:
        super().__init__(lora_rank=lora_rank, **kwargs)
        check_range("weight", weight, 0)
        check_range("layers", 1 if layers is None else layers, 1)
        check_range("cut", cut, 0, 1, above=True)
        check_range("keep_share", keep_share, 0, 1)
        if kwargs.get("retain_loss") in ("gd", "kl"):
            raise InputError("uld defines its own retain loss. Leave retain_loss unset, or set it to none.")
        self.layers, self.options = layers, {"weight": weight, "cut": cut, "keep_share": keep_share}

    def check_model(self, config: Any) -> None:
        check_range("layers", self.layers or 1, 1, config.num_hidden_layers)

    def adapt(self, lm: LanguageModel) -> None:
        truncate_blocks(lm, self.layers or max(2, len(lm.blocks) // 4))
        super().adapt(lm)

    def forget_loss(self, rows: Sequence[Row]) -> Tensor:
        return self.score(rows).token_nll

    def retain_loss(self, rows: Sequence[Row]) -> Tensor:
        return losses.kl_from_uniform(self.score(rows).logits)

    def get_inference_model(self) -> LanguageModel:
        return ModelPair(self.load_reference_model(), self.lm, "uld", self.options)


def truncate_blocks(model: LanguageModel, count: int) -> None:
    del model.blocks[count:]
    model.config.num_hidden_layers = min(count, model.config.num_hidden_layers)
    if getattr(model.config, "layer_types", None):
        model.config.layer_types = model.config.layer_types[:count]
