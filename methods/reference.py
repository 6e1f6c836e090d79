"""The outputs of the model before unlearning, stored exactly in as little memory as possible."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from torch.nn import functional

from unlearn.lm.dispatch import map_rows
from unlearn.lm.encoding import Row
from unlearn.lm.model import MINIMAL_ROW, LanguageModel
from unlearn.lm.sharding import gather_full_tensor

RowFunction = Callable[[Sequence[Row]], Tensor]


def cache_row_function(lm: LanguageModel, rows: Sequence[Row], function: RowFunction) -> RowFunction:
    """Evaluate a per-token `function` on `rows` now, and return a lookup of the results."""
    results = map_rows(lm, rows, function, "Scoring the reference")
    return lambda batch_rows: torch.cat([results[row] for row in batch_rows]).to(lm.device)


def build_reference_nll(lm: LanguageModel, rows: Sequence[Row]) -> RowFunction:
    """A lookup of each row's summed NLL, which needs no second model."""
    results = map_rows(lm, rows, lambda group: lm.score(group).token_nll, "Scoring the reference")
    return lambda batch_rows: torch.stack([results[row].sum() for row in batch_rows]).to(lm.device)


def build_reference_logits(lm: LanguageModel, rows: Sequence[Row]) -> RowFunction:
    """Logits from the smallest exact source: the model with its adapter disabled, cached head inputs, or a copy."""
    if isinstance(lm.network, PeftModel):
        return torch.no_grad()(_bypass_adapter(lm))
    head = lm.network.get_output_embeddings()
    cache_size = head.weight.numel() + head.weight.shape[1] * sum(row.length for row in set(rows))
    if lm.is_sharded or cache_size < sum(parameter.numel() for parameter in lm.parameters()):
        return torch.no_grad()(_cache_head_inputs(lm, rows))
    frozen_model = LanguageModel(copy.deepcopy(lm.network), lm.encoder).requires_grad_(False)
    return lambda batch_rows: frozen_model.score(batch_rows).logits


def _bypass_adapter(lm: LanguageModel) -> RowFunction:
    def compute_logits(rows: Sequence[Row]) -> Tensor:
        with lm.network.disable_adapter():
            return lm.score(rows).logits

    return compute_logits


def _cache_head_inputs(lm: LanguageModel, rows: Sequence[Row]) -> RowFunction:
    """Store the head, and its input at each answer position: hidden_size values, not vocab_size."""
    head = lm.network.get_output_embeddings()
    head_parameters = [gather_full_tensor(parameter).clone() for parameter in head.parameters()]
    head_is_last = True

    def capture_head_inputs(group: Sequence[Row]) -> Tensor:
        nonlocal head_is_last
        captured: list[Any] = []
        with head.register_forward_hook(lambda _, inputs, output: captured.extend((inputs[0][0], output[0].clone()))):
            logits = lm.score(group).logits
        head_is_last &= torch.equal(captured[1].float(), logits)
        return captured[0]

    get_head_inputs = cache_row_function(lm, rows, capture_head_inputs)
    head_is_last = not lm.context.any(not head_is_last)

    def compute_logits(batch_rows: Sequence[Row]) -> Tensor:
        head_output = functional.linear(get_head_inputs(batch_rows), *head_parameters)
        if head_is_last:
            return head_output.float()
        # Some networks scale or cap after the head. A one-token forward pass applies that to `head_output`.
        with head.register_forward_hook(lambda *_: head_output[None]):
            return lm.score([MINIMAL_ROW]).logits

    return compute_logits
