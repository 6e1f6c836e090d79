"""Test whether a network computes correct logits from a tree pack."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from unlearn.lm.encoding import Row
from unlearn.lm.packing import Pack, build_padded_pack, build_tree_pack
from unlearn.lm.tolerance import are_logits_close

if TYPE_CHECKING:
    from unlearn.lm.model import LanguageModel

PROBE_ROWS = (Row((1, 2, 3, 4, 5, 6, 7), 1), Row((1, 2, 9, 8, 7, 3), 1), Row((5, 4, 3, 2, 1), 1))
WINDOW_SIZE_FIELDS = ("sliding_window", "window_size", "attention_chunk_size")


@torch.no_grad()
def find_max_tree_row_length(model: LanguageModel, compute_logits: Callable[[Pack], Tensor]) -> int:
    """The maximum row length at which a tree pack gives the logits of a padded batch; 0 if it never does."""
    if model.device.type == "meta":
        return 0
    expected = compute_logits(build_padded_pack(PROBE_ROWS, model.device))
    try:
        actual = compute_logits(build_tree_pack(PROBE_ROWS, model.device, model.dtype))
    except (TypeError, ValueError, RuntimeError, IndexError):  # The network rejects position_ids or a 4D mask.
        return 0
    if not are_logits_close(actual, expected, model.dtype):
        return 0
    # An explicit mask overrides the network's local attention, so a row must fit in every window.
    window_sizes = (getattr(model.config, name, None) for name in WINDOW_SIZE_FIELDS)
    return min([model.encoder.context_length, *filter(None, window_sizes)])
