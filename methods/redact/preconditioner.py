"""Damps updates along a layer's principal input directions on the retain rows, to preserve its outputs there.

This is a low-rank form of the input factor of K-FADE (McKinney et al., arXiv 2602.10568).
"""

import itertools
import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from unlearn.lm.encoding import Row
from unlearn.lm.model import LanguageModel
from unlearn.lm.packing import count_common_prefix
from unlearn.lm.sharding import get_local_shard

TOKENS_PER_DIRECTION = 8


class Preconditioner:
    """Scales a gradient by (σ_min / σ)² along each of the top `directions` singular vectors of its layer's inputs."""

    def __init__(self, lm: LanguageModel, layers: Sequence[nn.Linear], rows: Sequence[Row], directions: int) -> None:
        self.lm = lm
        inputs = _collect_inputs(lm, layers, list(dict.fromkeys(rows)), TOKENS_PER_DIRECTION * directions)
        self.factors = {
            layer: _compute_factor(torch.cat(inputs.pop(layer)).to(lm.device), directions) for layer in [*inputs]
        }

    @torch.no_grad()
    def precondition_gradients(self) -> float:
        """Replace each gradient g by P·g. Returns the slope √(gᵀ·P·g): the decrease in loss per unit step length."""
        inner_product = torch.zeros((), device=self.lm.device)
        factors: dict[Tensor, Tensor] = {layer.weight: factor for layer, factor in self.factors.items()}
        for weight in self.lm.parameters():
            if weight.grad is not None:
                # A shard has complete rows of the matrix, so no communication is needed.
                gradient = get_local_shard(weight.grad)
                with torch.autocast(gradient.device.type, enabled=False):
                    preconditioned = original = gradient.float()
                    if (factor := factors.get(weight)) is not None:
                        preconditioned = original - original @ factor @ factor.T
                    inner_product += (original * preconditioned).sum()
                gradient.copy_(preconditioned)
        local_sum = float(inner_product)
        return math.sqrt(max(0, sum(self.lm.context.all_gather(local_sum)) if self.lm.is_sharded else local_sum))


def estimate_factor_bytes(layer: nn.Linear, directions: int) -> int:
    return 4 * layer.in_features * min(directions, layer.in_features // 2)


@torch.no_grad()
def _collect_inputs(
    lm: LanguageModel, layers: Sequence[nn.Linear], rows: list[Row], token_count: int
) -> dict[Any, list[Tensor]]:
    """Each layer's inputs on the first rows, equal on all ranks. Prompts count, since an update affects them too."""
    inputs: dict[Any, list[Tensor]] = {}

    def store_input(layer: nn.Module, arguments: Any) -> None:
        inputs.setdefault(layer, []).append(arguments[0].flatten(0, -2)[positions].bfloat16().cpu())

    prefix_length = min((count_common_prefix(rows[0].ids, row.ids) for row in rows), default=0)
    cumulative_lengths = itertools.accumulate(len(row.ids) - prefix_length for row in rows)
    row_count = sum(length < token_count for length in cumulative_lengths) + 1 if layers and token_count else 0
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(store_input))
        for group in lm.group_rows(rows[:row_count]):
            pack = lm.build_pack([rows[index] for index in group])
            positions = sorted({position for path in pack.paths for position in path})
            lm(pack)
    return inputs


def _compute_factor(inputs: Tensor, directions: int) -> Tensor:
    """F, of shape (in_features, directions), such that the preconditioner is P = I − F·Fᵀ."""
    direction_count = max(1, min(directions, inputs.shape[0] // 2, inputs.shape[1] // 2))
    with (
        torch.autocast(inputs.device.type, enabled=False),
        torch.random.fork_rng(devices=[inputs.device] * inputs.is_cuda),
    ):
        torch.manual_seed(0)  # Every rank and every resumed run must find the same directions.
        _, singular_values, vectors = torch.svd_lowrank(inputs.float(), direction_count, niter=1)
    return vectors * (1 - (singular_values[-1] / singular_values.clamp(min=1e-12)).square()).sqrt()
