"""Compare two computations of the same logits."""

import torch
from torch import Tensor

# Maximum mean absolute difference of the log-probabilities, as a fraction of their standard deviation.
FLOAT32_TOLERANCE = 1e-3
LOW_PRECISION_TOLERANCE = 0.1


def are_logits_close(actual: Tensor, expected: Tensor, weight_dtype: torch.dtype) -> bool:
    """Compares log-probabilities, because some networks add a large constant to all logits. NaN is never close."""
    actual, expected = actual.log_softmax(-1), expected.log_softmax(-1)
    tolerance = FLOAT32_TOLERANCE if weight_dtype == torch.float32 else LOW_PRECISION_TOLERANCE
    return bool((actual - expected).abs().mean() <= tolerance * expected.std())
