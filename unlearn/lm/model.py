"""The forward pass that all methods and metrics use: token rows to logits at their answer positions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from unlearn.lm.activations import compute_hidden_states
from unlearn.lm.attention import use_tree_attention
from unlearn.lm.chunked_loss import apply_in_chunks
from unlearn.lm.cpu_kernels import use_fast_matmul
from unlearn.lm.distributed import DistributedContext
from unlearn.lm.encoding import Encoder, Row
from unlearn.lm.export import export_network
from unlearn.lm.packing import Pack, build_padded_pack, build_tree_pack, group_rows
from unlearn.lm.packing_check import find_max_tree_row_length
from unlearn.lm.sharding import is_network_sharded

# Longer packs amortize the cost of reading the weights, but need more activation memory.
CPU_PACK_TOKENS = 640
CPU_ACCUMULATION_PACK_TOKENS = 416
GPU_PACK_TOKENS = 4096
MINIMAL_ROW = Row((0, 0), 1)


def get_default_pack_tokens(device: torch.device) -> int:
    return CPU_PACK_TOKENS if device.type == "cpu" else GPU_PACK_TOKENS


@dataclass
class Scores:
    """A model's output for `rows`. Per-token tensors concatenate the answer tokens of all rows."""

    rows: Sequence[Row]
    logits: Tensor  # (tokens, vocabulary), float32

    @cached_property
    def labels(self) -> Tensor:
        return torch.tensor([token for row in self.rows for token in row.answer], device=self.logits.device)

    @cached_property
    def lengths(self) -> Tensor:
        return torch.tensor([row.length for row in self.rows], device=self.logits.device)

    @cached_property
    def token_nll(self) -> Tensor:
        return apply_in_chunks(partial(functional.cross_entropy, reduction="none"), self.logits, self.labels)

    @property
    def nll(self) -> Tensor:
        """Negative log-likelihood of each row's answer, summed over its tokens."""
        return torch.stack([row_nll.sum() for row_nll in self.token_nll.split([row.length for row in self.rows])])


class LanguageModel(nn.Module):
    """A Hugging Face causal LM and its encoder. Scoring and generation are distributed over the ranks of `context`."""

    def __init__(
        self, network: Any, encoder: Encoder, pack_tokens: int | None = None, context: DistributedContext | None = None
    ) -> None:
        super().__init__()
        self.network: Any = network
        self.encoder, self.pack_tokens, self.context = encoder, pack_tokens, context or DistributedContext()
        self.config = network.config.get_text_config()
        use_tree_attention(network)
        self.update_max_tree_row_length()

    def update_max_tree_row_length(self) -> None:
        """Call again after materializing a network that was built on the meta device."""
        self.max_tree_row_length = find_max_tree_row_length(self, partial(_compute_answer_logits, self.network))

    @property
    def is_sharded(self) -> bool:
        """If true, every rank must take part in each forward and backward pass."""
        return is_network_sharded(self.network)

    @property
    def device(self) -> torch.device:
        return self.network.get_input_embeddings().weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.network.get_input_embeddings().weight.dtype

    @property
    def blocks(self) -> nn.ModuleList:
        module_lists = (module for module in self.network.modules() if isinstance(module, nn.ModuleList))
        return next(modules for modules in module_lists if len(modules) == self.config.num_hidden_layers)

    @property
    def networks(self) -> list[Any]:
        """The networks that run on each input. `combine_logits` reduces their outputs to one tensor."""
        return [self.network]

    def combine_logits(self, logits: Sequence[Tensor]) -> Tensor:
        return logits[0]

    def group_rows(self, rows: Sequence[Row], is_accumulating: bool = False) -> list[list[int]]:
        """Row indices, one list for each pack. CPU packs are shorter while accumulated gradients occupy memory."""
        use_short_packs = is_accumulating and self.device.type == "cpu"
        default_tokens = CPU_ACCUMULATION_PACK_TOKENS if use_short_packs else get_default_pack_tokens(self.device)
        return group_rows(rows, self.pack_tokens or default_tokens)

    def build_pack(self, rows: Sequence[Row], separate_subjects: bool = False) -> Pack:
        if all(len(row.ids) <= self.max_tree_row_length for row in rows):
            return build_tree_pack(rows, self.device, self.dtype, separate_subjects=separate_subjects)
        return build_padded_pack(rows, self.device)

    def forward(self, pack: Pack, caches: Sequence[Any] | None = None) -> Tensor:
        """Logits at the pack's answer positions. `caches`, one for each network, receive the keys and values."""
        pairs = zip(self.networks, caches or [None] * len(self.networks), strict=True)
        with use_fast_matmul(self.device, self.dtype):
            return self.combine_logits([_compute_answer_logits(network, pack, cache) for network, cache in pairs])

    def compute_next_token_logits(self, inputs: dict[str, Tensor], caches: Sequence[Any]) -> Tensor:
        """Run one decoding step. The result has shape (rows, vocabulary)."""
        pairs = zip(self.networks, caches, strict=True)
        with use_fast_matmul(self.device, self.dtype):
            logits = [network(**inputs, use_cache=True, cache=cache).logits[:, -1].float() for network, cache in pairs]
            return self.combine_logits(logits)

    def score(self, rows: Sequence[Row]) -> Scores:
        return Scores(rows, self(self.build_pack(rows)))

    def hidden(self, rows: Sequence[Row], layer: int) -> Tensor:
        """The output of block `layer` at the answer positions."""
        return compute_hidden_states(self, rows, layer)

    def save(self, directory: str | Path, context: DistributedContext | None = None) -> None:
        """Write a Hugging Face model directory. Every rank of `context`, by default the model's, must call this."""
        export_network(self.network, self.encoder, Path(directory), context or self.context)


def _compute_answer_logits(network: Any, pack: Pack, cache: Any = None) -> Tensor:
    """A hook selects the positions, so the network still applies any scaling or capping that follows its head."""
    positions = pack.answer_positions
    head = network.get_output_embeddings()
    cache_options = {"use_cache": False} if cache is None else {"use_cache": True, "cache": cache}
    with head.register_forward_pre_hook(lambda _, inputs: (inputs[0].flatten(0, 1)[positions][None],), prepend=True):
        return network(**pack.inputs, **cache_options).logits[0].float()
