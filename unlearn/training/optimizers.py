"""Optimizers and the learning rate schedule."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from unlearn.lm.sharding import get_local_shard

Schedule = Literal["constant", "linear"]

MOMENTUM = 0.5


def build_adamw(parameters: Sequence[Tensor], learning_rate: float, weight_decay: float, low_memory: bool) -> Optimizer:
    if not low_memory:
        return torch.optim.AdamW(parameters, learning_rate, weight_decay=weight_decay, fused=True)
    from unlearn.training.adamw_8bit import LowMemoryAdamW

    return LowMemoryAdamW(parameters, learning_rate, weight_decay)


def build_scheduler(optimizer: Optimizer, schedule: Schedule, warmup_steps: float, step_count: float) -> LambdaLR:
    """A linear warm-up, then a constant learning rate or a linear decay that reaches zero at `step_count`."""

    def compute_factor(step: int) -> float:
        if step + 1 <= warmup_steps:
            return (step + 1) / warmup_steps
        return min(1, (step_count - step) / max(1, step_count - warmup_steps)) if schedule == "linear" else 1

    return LambdaLR(optimizer, compute_factor)


class MomentumSGD(Optimizer):
    """SGD with momentum for gradients that are already scaled. Per-weight scaling would undo a preconditioner.

    bf16 weights are rounded stochastically, so that small updates accumulate.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        super().__init__(parameters, {"lr": 1.0})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update_weight(weight, weight.grad, group["lr"])
        return loss

    @torch.no_grad()
    def _update_weight(self, weight: Tensor, gradient: Tensor, learning_rate: float) -> None:
        state = self.state[weight]
        if not state:
            state["velocity"] = torch.zeros_like(weight)
        velocity = state["velocity"].mul_(MOMENTUM).add_(gradient)
        updated = get_local_shard(weight).float().sub(get_local_shard(velocity), alpha=learning_rate)
        if weight.dtype == torch.bfloat16:  # bf16 is the upper 16 bits of float32.
            bits = updated.view(torch.int32)
            bits.add_(torch.randint_like(bits, 1 << 16)).bitwise_and_(-1 << 16)
        get_local_shard(weight).copy_(updated)
