"""Estimate the peak memory of one device from a model's shapes."""

from dataclasses import dataclass
from typing import Self

from torch import nn

from unlearn.lm.generation import MAX_NEW_TOKENS
from unlearn.lm.model import LanguageModel

# Assumptions about the rows. `python -m benchmarks.memory measured` compares the estimates with measured peaks.
ANSWER_TOKEN_FRACTION = 0.6
PROMPT_TOKEN_COUNT = 64

# Bytes per parameter.
FLOAT32_ADAMW_BYTES = 8
EIGHT_BIT_ADAMW_BYTES = 2 + 2 * 4 / 256  # One float32 scale per 256 elements.
FOUR_BIT_WEIGHT_BYTES = 0.5 + 4 / 64
# Per element of the tensor that torchao is updating: two float32 states and a random number.
EIGHT_BIT_SCRATCH_BYTES = 12


@dataclass(frozen=True)
class ModelShape:
    """The dimensions that determine a model's memory use. Sizes are element counts."""

    parameter_count: int
    trainable_count: int
    max_trainable_size: int
    block_size: int
    head_size: int
    is_head_tied: bool
    block_count: int
    trainable_block_count: int
    hidden_size: int
    vocabulary_size: int
    kv_size: int  # Per token and block.
    activation_size: int  # Per token and block.

    @classmethod
    def from_model(cls, lm: LanguageModel) -> Self:
        config, first_block = lm.config, lm.blocks[0]
        embedding, head = lm.network.get_input_embeddings().weight, lm.network.get_output_embeddings().weight
        trainable_sizes = [parameter.numel() for parameter in lm.parameters() if parameter.requires_grad]
        head_count = getattr(config, "num_attention_heads", None) or 1
        head_dim = getattr(config, "head_dim", None) or embedding.shape[1] // head_count
        matrices = [parameter for parameter in first_block.parameters() if parameter.ndim > 1]
        return cls(
            parameter_count=_count_parameters(lm),
            trainable_count=sum(trainable_sizes),
            max_trainable_size=max(trainable_sizes, default=0),
            block_size=_count_parameters(first_block),
            head_size=head.numel(),
            is_head_tied=head is embedding,
            block_count=len(lm.blocks),
            trainable_block_count=sum(
                any(weight.requires_grad for weight in block.parameters()) for block in lm.blocks
            ),
            hidden_size=embedding.shape[1],
            vocabulary_size=len(head),
            kv_size=2 * head_dim * (getattr(config, "num_key_value_heads", None) or head_count),
            # Autograd saves approximately the input and the output of each matrix multiplication.
            activation_size=sum(sum(matrix.shape[-2:]) for matrix in matrices),
        )


@dataclass(frozen=True)
class MemorySetup:
    pack_tokens: int
    shard_count: int = 0  # 0 if the model is not sharded.
    replica_count: int = 1
    low_memory: bool = False
    mixed_precision: bool = False
    activation_checkpointing: bool = False
    four_bit: bool = False

    @property
    def bytes_per_weight(self) -> int:
        return 2 if self.low_memory else 4


def estimate_weight_bytes(shape: ModelShape, setup: MemorySetup) -> float:
    """The size of one device's shard of the weights."""
    quantized_count = setup.four_bit * (shape.block_size * shape.block_count - shape.trainable_count)
    unquantized_bytes = (shape.parameter_count - quantized_count) * setup.bytes_per_weight
    return (quantized_count * FOUR_BIT_WEIGHT_BYTES + unquantized_bytes) / max(1, setup.shard_count)


def estimate_training_bytes(shape: ModelShape, setup: MemorySetup, logit_copies: float, frozen_heads: int = 0) -> float:
    """`logit_copies` is the peak number of float32 tensors with the shape of a pack's logits that the loss allocates.

    `frozen_heads` is the number of unsharded copies of the head that the method stores.
    """
    shard_count, bytes_per_weight, token_count = max(1, setup.shard_count), setup.bytes_per_weight, setup.pack_tokens
    bytes_per_trainable: float = bytes_per_weight * (2 if setup.replica_count > 1 else 1)
    bytes_per_trainable += EIGHT_BIT_ADAMW_BYTES if setup.low_memory else FLOAT32_ADAMW_BYTES
    persistent_bytes = estimate_weight_bytes(shape, setup) + shape.trainable_count * bytes_per_trainable / shard_count
    persistent_bytes += frozen_heads * shape.head_size * bytes_per_weight
    bytes_per_cast = 2 * (setup.mixed_precision and not setup.low_memory)
    block_bytes = token_count * shape.activation_size * (2 if setup.low_memory or setup.mixed_precision else 4)
    block_bytes += bytes_per_cast * (shape.block_size + token_count * 3 * shape.hidden_size)
    saved_bytes = token_count * shape.hidden_size * bytes_per_weight if setup.activation_checkpointing else block_bytes
    activation_bytes = shape.trainable_block_count * saved_bytes + setup.activation_checkpointing * block_bytes
    logit_bytes = ANSWER_TOKEN_FRACTION * token_count * shape.vocabulary_size * 4
    loss_bytes = logit_bytes * logit_copies + bytes_per_cast * shape.head_size
    # A gradient is materialized before it is accumulated. That of a tied head stays allocated until the embedding's is.
    backward_bytes: float = shape.max_trainable_size * bytes_per_weight * (3 if shape.is_head_tied else 1)
    if setup.shard_count:
        all_gather_bytes = _estimate_all_gather_bytes(shape, setup)
        # The head's all-gather buffer is freed before the loss allocates its copies.
        unsharded_bytes = (shape.head_size + shape.block_size) * bytes_per_weight
        loss_bytes = max(loss_bytes + unsharded_bytes, logit_bytes + all_gather_bytes)
        # An FSDP unit's weights are freed before its gradient is reduced, in float32.
        reduce_bytes = shape.block_size * bytes_per_weight + shape.max_trainable_size * 4 * (1 + 1 / shard_count)
        backward_bytes += max(all_gather_bytes, reduce_bytes)
    optimizer_step_bytes = setup.low_memory * EIGHT_BIT_SCRATCH_BYTES * shape.max_trainable_size / shard_count
    backward_bytes += activation_bytes * (not shape.is_head_tied)
    return persistent_bytes + max(activation_bytes + loss_bytes, backward_bytes, optimizer_step_bytes)


def estimate_inference_bytes(shapes: list[ModelShape], setup: MemorySetup, decode_batch_size: int) -> float:
    """`shapes` describes one model, or the two models of a pair."""
    cached_token_count = decode_batch_size * (PROMPT_TOKEN_COUNT + MAX_NEW_TOKENS / 2) + setup.pack_tokens
    cache_bytes = sum(
        cached_token_count * shape.block_count * shape.kv_size * setup.bytes_per_weight for shape in shapes
    )
    logit_bytes = ANSWER_TOKEN_FRACTION * setup.pack_tokens * shapes[0].vocabulary_size * 4 * (1 + len(shapes))
    all_gather_bytes = _estimate_all_gather_bytes(shapes[0], setup) if setup.shard_count else 0
    return sum(estimate_weight_bytes(shape, setup) for shape in shapes) + cache_bytes + logit_bytes + all_gather_bytes


def _estimate_all_gather_bytes(shape: ModelShape, setup: MemorySetup) -> int:
    """FSDP allocates the current unit, its all-gather buffer, and the prefetched next unit."""
    return setup.bytes_per_weight * (2 * max(shape.head_size, shape.block_size) + shape.block_size)


def _count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
