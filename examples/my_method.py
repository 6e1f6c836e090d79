"""A custom method. Run it from the project's directory:

python -m unlearn fit --config configs/permu_tok.yaml --config configs/tiny.yaml --model examples.my_method.ValueAscent
"""

from collections.abc import Sequence
from typing import Any

import torch

from unlearn import UnlearningMethod, register
from unlearn.lm.encoding import Row


@register("value_ascent")
class ValueAscent(UnlearningMethod):
    """Gradient ascent on the values' tokens only.

    Args:
        ceiling: The token loss above which the gradient is zero.
    """

    def __init__(self, ceiling: float = 5.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.ceiling = ceiling

    def forget_loss(self, rows: Sequence[Row]) -> torch.Tensor:
        is_value = [position in row.values for row in rows for position in range(row.start, len(row.ids))]
        return -self.score(rows).token_nll.clamp(max=self.ceiling) * torch.tensor(is_value, device=self.device)
