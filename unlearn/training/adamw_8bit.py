"""The optimizer for `low_memory`. Imported on demand, because torchao is optional."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.exc import ShortenTraceback
from torchao.optim import AdamW8bit
from torchao.optim.subclass_8bit import OptimState8bit

from unlearn.errors import RunError, summarize_error


class LowMemoryAdamW(AdamW8bit):
    """AdamW with 8-bit states. Weights are rounded to bf16 stochastically, so that small updates accumulate."""

    def __init__(self, parameters: Sequence[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(parameters, lr, weight_decay=weight_decay, bf16_stochastic_round=True)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        # torchao compiles with fullgraph=True, which raises if compilation is disabled.
        stance: Any = "force_eager" if torch._dynamo.config.disable else "default"
        try:
            with warnings.catch_warnings(), torch.compiler.set_stance(stance):
                warnings.filterwarnings("ignore", message="OptimState8bit does not implement _stable_hash_for_caching")
                super().step()
        except ShortenTraceback as error:  # The base class of the compiler's errors.
            raise RunError(
                f"torchao could not compile its optimizer step: {summarize_error(error)}\n"
                "Install a C++ compiler, or set TORCH_COMPILE_DISABLE=1 for a slower step that takes more memory."
            ) from None
        return loss

    @staticmethod
    def _subclass_zeros(p: Tensor, signed: bool, block_size: int) -> Tensor:
        """Always float32: sharding discards any other dtype of torchao's states, and their first update then fails."""
        return OptimState8bit.zeros(p.shape, signed, block_size, p.device, torch.float32)
