"""Attention for tree packs. The cost per token depends on the row length, not on the pack length."""

from functools import cache, cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

TREE_ATTENTION = "sdpa_by_row"
MIN_BLOCK_SIZE = 32
BLOCKS_PER_ROW = 4


class TreeLayout:
    """Attention mask of a tree pack, computed once and shared by all layers.

    `mask[i, j]` is true if position i attends to position j. States have shape (positions, heads, head_dim).
    """

    def __init__(self, paths: list[list[int]], mask: np.ndarray, device: torch.device) -> None:
        self.paths, self.mask, self.device = paths, mask, device
        self.max_row_length = max(map(len, paths))
        self._mask_cache: dict[tuple[torch.dtype, int], Tensor] = {}

    def compute_block_attention(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Adjacent queries attend to nearly the same few keys, so each block of queries gathers only those keys."""
        key_indices, block_mask = self._block_layout
        position_count, query_head_count, head_dim = query.shape
        block_count, key_head_count = len(key_indices), key.shape[1]
        group_size, padding = query_head_count // key_head_count, -position_count % block_mask.shape[2]
        query_blocks = functional.pad(query, (0, 0, 0, 0, 0, padding)).unflatten(0, (block_count, -1))
        # Fused kernels reject a mask with grouped-query attention, so the query heads of a group are concatenated.
        queries = query_blocks.transpose(1, 2).reshape(block_count, key_head_count, -1, head_dim)
        keys, values = (
            states.index_select(0, key_indices.flatten()).unflatten(0, key_indices.shape).transpose(1, 2)
            for states in (key, value)
        )
        if (cache_key := (query.dtype, group_size)) not in self._mask_cache:
            self._mask_cache[cache_key] = block_mask.to(query.dtype).repeat(1, 1, group_size, 1)
        output = functional.scaled_dot_product_attention(
            queries, keys, values, self._mask_cache[cache_key], scale=scale
        )
        output = output.reshape(block_count, query_head_count, -1, value.shape[2])
        return output.transpose(1, 2).flatten(0, 1)[:position_count]

    def compute_varlen_attention(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Expand the tree into concatenated rows, and run the variable-length FlashAttention kernel on them."""
        positions, first_indices, offsets = self._varlen_layout
        key, value = (states.repeat_interleave(query.shape[1] // states.shape[1], dim=1) for states in (key, value))
        query, key, value = (states.index_select(0, positions) for states in (query, key, value))
        max_length = self.max_row_length
        output: Any = varlen_attn(
            query, key, value, offsets, offsets, max_length, max_length, scale=scale, window_size=(-1, 0)
        )
        return output.index_select(0, first_indices)

    @cached_property
    def _block_layout(self) -> tuple[Tensor, Tensor]:
        """The key indices and the additive mask of each block. The last block is padded with the last position."""
        position_count = len(self.mask)
        block_size = min(position_count, max(MIN_BLOCK_SIZE, self.max_row_length // BLOCKS_PER_ROW))
        padded_mask = np.pad(self.mask, ((0, -position_count % block_size), (0, 0)), mode="edge")
        dense_mask = padded_mask.reshape(-1, block_size, position_count)
        is_attended = dense_mask.any(1)
        key_indices = np.argsort(~is_attended, axis=1, kind="stable")[:, : is_attended.sum(1).max()]
        block_mask = torch.from_numpy(np.take_along_axis(dense_mask, key_indices[:, None], axis=2)).to(self.device)
        return torch.tensor(key_indices, device=self.device), build_additive_mask(block_mask, torch.float32)[:, None]

    @cached_property
    def _varlen_layout(self) -> tuple[Tensor, Tensor, Tensor]:
        """The pack positions of the concatenated rows, each position's first index in them, and the row offsets."""
        positions, device = np.concatenate(self.paths), self.device
        first_indices = np.unique(positions, return_index=True)[1]
        offsets = torch.tensor([0, *accumulate(map(len, self.paths))], dtype=torch.int32, device=device)
        return torch.from_numpy(positions).to(device), torch.from_numpy(first_indices).to(device), offsets


def build_additive_mask(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Eager attention adds its mask to the scores, so a boolean `mask` would not exclude any key."""
    return torch.zeros(mask.shape, dtype=dtype, device=mask.device).masked_fill_(~mask, -torch.inf)


def use_tree_attention(network: Any) -> None:
    if network.config._attn_implementation == "sdpa" and network.is_backend_compatible():
        network.set_attn_implementation(TREE_ATTENTION)


@cache
def is_varlen_supported(device: torch.device, dtype: torch.dtype, key_dim: int, value_dim: int) -> bool:
    """Whether the variable-length kernel accepts such states and matches block attention. It needs a recent GPU."""
    mask = np.array([[1, 0, 0, 0], [1, 1, 0, 0], [1, 1, 1, 0], [1, 0, 0, 1]], dtype=bool)
    layout = TreeLayout([[0, 1, 2], [0, 3]], mask, device)
    generator = torch.Generator().manual_seed(0)
    shapes = ((4, 2, key_dim), (4, 1, key_dim), (4, 1, value_dim))
    query, key, value = [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]
    try:
        output = layout.compute_varlen_attention(query, key, value, None)
    except RuntimeError:
        return False
    return torch.allclose(output, layout.compute_block_attention(query, key, value, None), atol=0.05)


def _compute_tree_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, layout: TreeLayout | None = None, **options: Any
) -> tuple[Tensor, None]:
    if layout is None or any(options.get(name) is not None for name in ("position_bias", "softcap")):
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    # On a CPU, the fused kernel's backward pass is slow in bf16.
    output_dtype, compute_dtype = value.dtype, torch.float32 if query.is_cpu else value.dtype
    query, key, value = (states[0].transpose(0, 1).to(compute_dtype) for states in (query, key, value))
    with torch.autocast(query.device.type, enabled=False):
        use_varlen = query.is_cuda and is_varlen_supported(query.device, compute_dtype, key.shape[2], value.shape[2])
        compute_attention = layout.compute_varlen_attention if use_varlen else layout.compute_block_attention
        output = compute_attention(query, key, value, options.get("scaling"))
    return output[None].to(output_dtype), None


AttentionInterface.register(TREE_ATTENTION, _compute_tree_attention)
AttentionMaskInterface.register(TREE_ATTENTION, sdpa_mask)
