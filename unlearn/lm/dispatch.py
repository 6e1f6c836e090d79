"""Distribute forward passes over the ranks of a model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from unlearn.lm.encoding import Row
from unlearn.lm.model import MINIMAL_ROW, LanguageModel


@contextmanager
def synchronize_forward_calls(model: LanguageModel) -> Iterator[None]:
    """Allow uneven inputs on a sharded model: a finished rank runs dummy forward passes until all ranks finish."""
    if not model.is_sharded:
        yield
        return

    def signal_forward_call(*_: Any) -> None:
        model.context.any(True)

    with model.network.register_forward_pre_hook(signal_forward_call, prepend=True):
        yield
    while model.context.any(False):
        model.score([MINIMAL_ROW])


def create_progress_bar(model: LanguageModel, label: str, unit: str, total: int) -> tqdm:
    return tqdm(total=total, desc=label, unit=unit, leave=False, disable=None if model.context.is_rank_zero else True)


@torch.no_grad()
def map_rows(
    model: LanguageModel, rows: Sequence[Row], measure: Callable[[list[Row]], Tensor], label: str
) -> dict[Row, Tensor]:
    """Apply `measure`, which returns one entry per answer token, to each pack. Returns each row's slice on the CPU."""
    unique_rows = list(dict.fromkeys(rows))
    packs = [[unique_rows[index] for index in indices] for indices in model.group_rows(unique_rows)]
    results: dict[Row, Tensor] = {}
    with create_progress_bar(model, label, "pack", len(packs)) as progress:
        for step_packs in batched(packs, model.context.world_size):
            # A rank without a pack runs one dummy row, whose result is discarded.
            local_rows = step_packs[model.context.rank] if model.context.rank < len(step_packs) else step_packs[0][:1]
            values_by_rank = model.context.all_gather(measure(local_rows).cpu())
            for pack_rows, values in zip(step_packs, values_by_rank, strict=False):
                results.update(zip(pack_rows, values.split([row.length for row in pack_rows]), strict=True))
            progress.update(len(step_packs))
    return results
