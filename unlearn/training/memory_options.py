"""Options that trade speed for memory, and model loading under those options and the trainer's strategy."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy

from unlearn.errors import InputError, check_range
from unlearn.lm.loading import load_model
from unlearn.lm.model import LanguageModel


@dataclass(frozen=True)
class MemoryOptions:
    """How a model is stored in memory.

    Args:
        pack_tokens: Tokens in one forward pass. Lower it to save memory; the results stay the same.
        low_memory: Store the weights in bf16, and train them with stochastic rounding and 8-bit AdamW states.
        activation_checkpointing: In training, recompute each block's activations in the backward pass.
    """

    pack_tokens: int | None = None
    low_memory: bool = False
    activation_checkpointing: bool = False

    def __post_init__(self) -> None:
        check_range("pack_tokens", 1 if self.pack_tokens is None else self.pack_tokens, 0, above=True)
        if self.low_memory and importlib.util.find_spec("torchao") is None:
            raise InputError("low_memory needs torchao. In the project's directory, run: pip install '.[low-memory]'")

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.low_memory else torch.float32

    def load_model(self, source: str | Path, trainer: Trainer, **options: Any) -> LanguageModel:
        """`options` are passed to `unlearn.load_model`."""
        shard_device = trainer.strategy.root_device if is_sharded(trainer) else None
        return load_model(source, pack_tokens=self.pack_tokens, dtype=self.dtype, shard_device=shard_device, **options)


def is_sharded(trainer: Trainer) -> bool:
    if isinstance(trainer.strategy, FSDPStrategy):
        raise InputError("FSDP1 is not supported. Shard with ModelParallelStrategy, as configs/fsdp.yaml does.")
    return isinstance(trainer.strategy, ModelParallelStrategy)
