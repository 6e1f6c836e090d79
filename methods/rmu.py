from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from unlearn.errors import InputError, check_range
from unlearn.lm.encoding import Row
from unlearn.lm.model import LanguageModel
from unlearn.methods import losses
from unlearn.methods.base import UnlearningMethod
from unlearn.methods.reference import cache_row_function
from unlearn.methods.registry import register


@register("rmu")
class RMU(UnlearningMethod):
    """Maps a layer's activations on forget rows to a random vector, and preserves the rest (Li et al., 2024).

    Args:
        layer: The block whose output enters the loss; the blocks up to it are trained. Default: the middle one.
        steering: The vector's norm, as a multiple of the median activation norm.
    """

    logit_copies = 0

    def __init__(self, layer: int | None = None, steering: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_range("layer", layer or 0, 0)
        check_range("steering", steering, 0, above=True)
        if kwargs.get("retain_loss") in ("gd", "kl"):
            raise InputError("rmu defines its own retain loss. Leave retain_loss unset, or set it to none.")
        self.requested_layer, self.steering = layer, steering

    def check_model(self, config: Any) -> None:
        check_range("layer", self.requested_layer or 0, 0, config.num_hidden_layers - 1)

    def adapt(self, lm: LanguageModel) -> None:
        super().adapt(lm)
        self.layer = len(lm.blocks) // 2 if self.requested_layer is None else self.requested_layer
        trainable = set(lm.blocks[: self.layer + 1].parameters())
        for parameter in lm.parameters():
            parameter.requires_grad &= parameter in trainable

    def prepare(self, forget: list[Row], retain: list[Row]) -> None:
        self.reference_hidden = cache_row_function(self.lm, [*forget, *retain], self.compute_hidden_states)
        self.scale = float(self.reference_hidden(forget).norm(dim=-1).median())
        hidden_size = self.reference_hidden(forget[:1]).shape[-1]
        direction = torch.rand(hidden_size, generator=torch.Generator().manual_seed(self.seed))
        self.target = (self.steering * self.scale * direction / direction.norm()).to(self.device)

    def compute_hidden_states(self, rows: Sequence[Row]) -> Tensor:
        return self.lm.hidden(rows, self.layer)

    def forget_loss(self, rows: Sequence[Row]) -> Tensor:
        return losses.squared_distance(self.compute_hidden_states(rows), self.target, self.scale)

    def retain_loss(self, rows: Sequence[Row]) -> Tensor:
        return losses.squared_distance(self.compute_hidden_states(rows), self.reference_hidden(rows), self.scale)
