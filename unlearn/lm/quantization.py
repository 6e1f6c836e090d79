"""4- and 8-bit weights, through bitsandbytes."""

import importlib.util
from typing import Any, cast

import torch
from torch import nn
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from unlearn.errors import InputError
from unlearn.lm.sharding import copy_into_shard, gather_full_tensor


def require_bitsandbytes() -> None:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise InputError("Quantization requires bitsandbytes. In the project directory, run: pip install '.[quantize]'")


def build_four_bit_config() -> Any:
    """NF4, as in QLoRA (Dettmers et al., 2023)."""
    require_bitsandbytes()
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)


def disable_weight_repacking(network: nn.Module) -> None:
    """On some CPUs bitsandbytes repacks 4-bit weights into an inference-only layout on their first use in eval mode."""
    for module in network.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            cast(Any, module).support_avx512bf16_for_cpu = False


@torch.no_grad()
def quantize_weights(blocks: nn.Module, bits: int) -> None:
    """Quantize and dequantize each linear layer in place: NF4 if `bits` is 4, else row-wise int8 as in LLM.int8()."""
    from bitsandbytes import functional

    for layer in blocks.modules():
        if isinstance(layer, nn.Linear | Conv1D):
            is_transposed = isinstance(layer, Conv1D)
            weight = gather_full_tensor(layer.weight)
            weight = (weight.T if is_transposed else weight).contiguous()
            if bits == 4:
                weight = functional.dequantize_4bit(*functional.quantize_4bit(weight, quant_type="nf4"))
            else:
                codes, scales, _ = functional.int8_vectorwise_quant(weight.half())
                weight = functional.int8_vectorwise_dequant(codes, scales)
            copy_into_shard(layer.weight, weight.T if is_transposed else weight)
