"""LoRA adapters, through peft."""

from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers.pytorch_utils import Conv1D

from unlearn.errors import InputError
from unlearn.lm.tolerance import are_logits_close

MERGE_ADVICE = "Merge it with the code that trained it, verify its outputs, and pass the merged model."
PROBE_TOKEN_IDS = (1, 2, 3, 5, 8, 13, 21, 34)


def add_lora(network: Any, rank: int, alpha: float | None) -> Any:
    """Freeze `network` and add an adapter to every linear layer except the head."""
    config = LoraConfig(
        r=rank,
        lora_alpha=alpha or 2 * rank,
        target_modules="all-linear",
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in network.modules()),
    )
    # The adapters use the dtype of the weights, because FSDP requires a single dtype per block.
    return get_peft_model(network, config, autocast_adapter_dtype=False)


def load_merged_adapter(network: Any, source: str) -> Any:
    """Merge the adapter at `source` into `network`. Raises InputError if the merged logits differ from peft's."""
    try:
        peft_model = PeftModel.from_pretrained(network, source, strict_adapter_check="error").eval()
    except RuntimeError as error:
        if "adapter keys" not in str(error):
            raise
        raise InputError(
            f"The keys of the adapter '{source}' do not match its base model, loaded as {type(network).__name__}, "
            f"so it would be partly or entirely ignored. {MERGE_ADVICE} peft reports: {str(error)[:300]}"
        ) from None
    if peft_model.active_peft_config.is_prompt_learning:
        raise InputError(f"The adapter '{source}' is a learned prompt, which cannot be merged into the weights.")
    expected = _compute_probe_logits(peft_model)
    _untie_adapted_embeddings(network)
    merged_network = peft_model.merge_and_unload()
    # Merging requantizes 4-bit weights, which changes the logits. Such a network is trained but never audited.
    if not getattr(merged_network, "is_loaded_in_4bit", False):
        actual = _compute_probe_logits(merged_network)
        if not are_logits_close(actual, expected, merged_network.dtype):
            raise InputError(f"Merging the adapter '{source}' changes the model's logits. {MERGE_ADVICE}")
    return merged_network


def _untie_adapted_embeddings(network: Any) -> None:
    """Merging into a tied head would also change the input embeddings, and vice versa."""
    layers = network.get_input_embeddings(), network.get_output_embeddings()
    embedding, head = (layer.get_base_layer() if isinstance(layer, BaseTunerLayer) else layer for layer in layers)
    if any(isinstance(layer, BaseTunerLayer) for layer in layers) and head.weight is embedding.weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)
        network.config.tie_word_embeddings = network.config.get_text_config().tie_word_embeddings = False


@torch.no_grad()
def _compute_probe_logits(network: Any) -> torch.Tensor:
    input_ids = torch.tensor([PROBE_TOKEN_IDS], device=network.device)
    return network(input_ids=input_ids, use_cache=False).logits.float()


def merge_lora(network: Any) -> Any:
    """An equivalent network without adapter layers."""
    if not isinstance(network, PeftModel):
        return network
    if getattr(network, "is_loaded_in_4bit", False):
        return _merge_into_dequantized(network)
    return network.merge_and_unload()


def _merge_into_dequantized(network: Any) -> Any:
    """peft would requantize the merged weights to 4 bits, which discards most of the adapter's update."""
    config = network.peft_config["default"]
    adapter_weights = {name: weight for name, weight in network.state_dict().items() if "lora_" in name}
    base_network = network.unload().dequantize(torch.float32)
    base_network.is_loaded_in_4bit = False
    peft_model = get_peft_model(base_network, config)
    peft_model.load_state_dict(adapter_weights, strict=False)
    return peft_model.merge_and_unload()
