"""Gradient clipping and finiteness checks."""

import torch
from torch import Tensor, nn

from unlearn.errors import RunError
from unlearn.lm.sharding import gather_full_tensor


def check_finite(values: Tensor, name: str, step: int) -> None:
    if not values.isfinite().all():
        raise RunError(f"The {name} is not finite at step {step}, so nothing was exported. Try a lower learning rate.")


def clip_gradients(model: nn.Module, limit: float | None, algorithm: str | None, step: int) -> None:
    """Clip by norm, or elementwise if `algorithm` is "value". A non-finite gradient raises, also without a `limit`."""
    gradients = {parameter: parameter.grad for parameter in model.parameters() if parameter.grad is not None}
    norm = gather_full_tensor(torch.nn.utils.get_total_norm(list(gradients.values())))
    check_finite(norm, "gradient", step)
    if limit and algorithm == "value":
        torch.nn.utils.clip_grad_value_(list(gradients), limit)
    elif limit and norm > limit:
        torch.nn.utils.clip_grads_with_norm_(list(gradients), limit, norm)
