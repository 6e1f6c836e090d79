"""A key-value cache for decoding a batch of rows that were prefilled in packs."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers.cache_utils import Cache, DynamicLayer

# One row's (keys, values) in each layer, each of shape (tokens, heads, head_dim).
RowCache = list[tuple[Tensor, Tensor]]

CAPACITY_INCREMENT = 16


class _PreallocatedCacheLayer(DynamicLayer):
    """Grows its buffers by CAPACITY_INCREMENT tokens, whereas DynamicLayer copies its contents for every token."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__()
        self.lazy_initialization(keys, values)
        self.buffers = [keys, values]
        self._set_length(keys.shape[2])

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        end = self.length + key_states.shape[2]
        if end > self.buffers[0].shape[2]:
            self.buffers = [functional.pad(buffer, (0, 0, 0, CAPACITY_INCREMENT)) for buffer in self.buffers]
        for buffer, states in zip(self.buffers, (key_states, value_states), strict=True):
            buffer[:, :, self.length : end] = states
        return self._set_length(end)

    def batch_select_indices(self, indices: Tensor) -> None:
        self.buffers = [buffer[indices] for buffer in self.buffers]
        self._set_length(self.length)

    def _set_length(self, length: int) -> tuple[Tensor, Tensor]:
        self.length = length
        self.keys, self.values = (buffer[:, :, :length] for buffer in self.buffers)
        return self.keys, self.values


def extract_row_cache(cache: Any, positions: Tensor, batch_index: int = 0) -> RowCache:
    """The keys and values at `positions` of sequence `batch_index` in `cache`."""
    return [
        (layer.keys[batch_index].transpose(0, 1)[positions], layer.values[batch_index].transpose(0, 1)[positions])
        for layer in cache.layers
    ]


def build_left_padded_cache(row_caches: Sequence[RowCache]) -> Any:
    """Consumes `row_caches` one layer at a time, so that at most one layer is duplicated in memory."""
    layers = []
    while row_caches[0]:
        keys_and_values = zip(*(row_cache.pop(0) for row_cache in row_caches), strict=True)
        padded_states = (pad_sequence(list(rows), batch_first=True, padding_side="left") for rows in keys_and_values)
        layers.append(_PreallocatedCacheLayer(*(states.transpose(1, 2).contiguous() for states in padded_states)))
    return Cache(layers=layers)
