"""Load and save a sharded network without materializing all of its weights on any rank.

The Hugging Face classes of torch.distributed.checkpoint are unsuitable. The reader ignores the index, and reads every
safetensors file in the directory. The writer needs twice the disk space, fails on integer buffers, and omits the
`format` metadata that `save_pretrained` writes.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from accelerate import init_empty_weights
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model, load_peft_weights
from peft.tuners.lora import Linear as LoraLinear
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed import init_device_mesh
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from unlearn.errors import InputError
from unlearn.lm.distributed import DistributedContext
from unlearn.lm.sharding import allocate_shards, copy_into_shard, gather_full_tensor, shard_network
from unlearn.lm.weight_files import list_weight_files

if TYPE_CHECKING:
    from unlearn.lm.model import LanguageModel

type AdaptFunction = Callable[[LanguageModel], None]

MAX_FILE_BYTES = 2 * 10**9
MIN_FILE_COUNT = 8


def build_empty_network(source: str, dtype: torch.dtype) -> Any:
    """A network whose parameters are on the meta device. Buffers are initialized, because few are stored in files."""
    with init_empty_weights(include_buffers=False):
        network = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(source), dtype=dtype)
    network.tie_weights()
    return network.eval()


def build_missing_weights_error(source: str, missing_names: Collection[str]) -> InputError:
    """Transformers would initialize these weights randomly, and the model would appear to have forgotten everything."""
    return InputError(f"'{source}' lacks {len(missing_names)} of its weights, such as {min(missing_names)}.")


def load_sharded_weights(
    lm: LanguageModel, source: str, adapter_source: str | None, device: torch.device, adapt: AdaptFunction
) -> None:
    """Adapt and shard the empty network of `lm`, read this rank's shards, and merge the LoRA at `adapter_source`."""
    network, dtype = lm.network, lm.dtype
    with suppress(OSError):  # generation_config.json is optional.
        network.generation_config = GenerationConfig.from_pretrained(source)
    # Keyed by module, because `adapt` renames the parameters and sharding replaces them.
    initial_values = _match_stored_weights(source, network)
    original_modules = dict(network.named_modules())

    def record_initial_value(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if not parameter.is_meta:
            initial_values[module, name] = parameter

    with register_module_parameter_registration_hook(record_initial_value):
        adapt(lm)
    shard_network(network, lm.blocks, init_device_mesh(device.type, (lm.context.world_size,)))
    allocate_shards(network, device)
    remaining_modules = set(network.modules())
    for (module, name), values in initial_values.items():
        if module in remaining_modules:
            copy_into_shard(getattr(module, name), values)
    if adapter_source:
        target_modules = {name: module for name, module in original_modules.items() if module in remaining_modules}
        _merge_adapter(adapter_source, build_empty_network(source, dtype), target_modules)
    lm.update_max_tree_row_length()


def save_sharded_network(network: Any, output_directory: Path, context: DistributedContext) -> None:
    """Write the format of `save_pretrained`. Rank zero gathers the tensors of one file at a time."""
    keys: dict[Tensor, str] = {}
    for name, tensor in network.state_dict(keep_vars=True).items():
        keys.setdefault(tensor, network.stored_keys.get(name, name))  # Omits a tied head.
    total_bytes = _count_bytes(*keys)
    groups: list[list[Tensor]] = []
    for tensor in keys:
        if not groups or _count_bytes(*groups[-1], tensor) > min(MAX_FILE_BYTES, total_bytes / MIN_FILE_COUNT):
            groups.append([])
        groups[-1].append(tensor)
    weight_map: dict[str, str] = {}
    for file_number, group in enumerate(groups, 1):
        file_name, full_tensors = f"model-{file_number:05}-of-{len(groups):05}.safetensors", {}
        for tensor in group:
            full_tensors[keys[tensor]] = gather_full_tensor(tensor).to("cpu" if context.is_rank_zero else "meta")
        if context.is_rank_zero:
            output_directory.mkdir(parents=True, exist_ok=True)
            save_file(full_tensors, output_directory / file_name, {"format": "pt"})
            weight_map |= dict.fromkeys(full_tensors, file_name)
    if context.is_rank_zero:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (output_directory / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2) + "\n")
        network.config.architectures = [type(network).__name__.removeprefix("FSDP")]
        network.config.save_pretrained(output_directory)
        network.generation_config.save_pretrained(output_directory)


def _open_stored_weights(source: str, network: Any) -> dict[str, Any]:
    """Lazy safetensors slices, keyed by their names in `network.state_dict()`."""
    transforms = get_model_conversion_mapping(network)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if transform not in renamings]
    state_dict, slices = network.state_dict(), {}
    network.stored_keys = {}  # The export restores these keys, which other libraries expect.
    for path in list_weight_files(source):
        if path.suffix != ".safetensors":
            raise _build_resave_error(f"Sharding requires safetensors files, but '{source}' has none.", source)
        file = safe_open(path, "pt")
        for key in file.keys():  # noqa: SIM118  safe_open is not iterable.
            name, is_converted = rename_source_key(key, renamings, converters, network.base_model_prefix, state_dict)
            if is_converted:
                raise InputError(f"'{source}' cannot be sharded: Transformers converts the layout of {key} on load.")
            slices[name], network.stored_keys[name] = file.get_slice(key), key
    return slices


def _match_stored_weights(source: str, network: Any) -> dict[tuple[nn.Module, str], Any]:
    """The validated safetensors slice for each (module, attribute name). Tied weights have a single entry."""
    slices, state_dict = _open_stored_weights(source, network), network.state_dict(keep_vars=True)
    slices_by_tensor: dict[Tensor, Any] = {}
    for name, tensor in state_dict.items():
        if name not in slices:
            continue
        if (shape := tuple(slices[name].get_shape())) != tensor.shape:
            raise InputError(
                f"'{source}' stores {name} with shape {shape}, but its config gives {tuple(tensor.shape)}."
            )
        if tensor in slices_by_tensor and not torch.equal(slices_by_tensor[tensor][:8], slices[name][:8]):
            raise InputError(f"'{source}' stores an untied {name}. Set tie_word_embeddings to false in its config.")
        slices_by_tensor.setdefault(tensor, slices[name])
    if missing_names := [name for name, tensor in state_dict.items() if tensor not in slices_by_tensor]:
        raise build_missing_weights_error(source, missing_names)
    paths = {tensor: name.rpartition(".") for name, tensor in state_dict.items()}
    return {(network.get_submodule(path), name): slices_by_tensor[tensor] for tensor, (path, _, name) in paths.items()}


def _merge_adapter(source: str, empty_network: Any, target_modules: dict[str, Any]) -> None:
    """Add each layer's update to `target_modules`. peft computes it on `empty_network`, one layer at a time."""
    config, weights = PeftConfig.from_pretrained(source), load_peft_weights(source, device="cpu")
    unsupported_error = _build_resave_error("Only a plain LoRA adapter can be merged into a sharded model.", source)
    if not isinstance(config, LoraConfig) or config.init_lora_weights not in (True, False, "gaussian"):
        raise unsupported_error
    peft_model: PeftModel = get_peft_model(empty_network, config)
    layers = {name: layer for name, layer in peft_model.named_modules() if isinstance(layer, LoraLinear)}
    head = empty_network.get_output_embeddings()
    if head.weight is empty_network.get_input_embeddings().weight and head in layers.values():
        raise _build_resave_error("An adapter on a tied head cannot be merged into a sharded model.", source)
    if set(weights) != {f"{name}.lora_{factor}.weight" for name in layers for factor in "AB"}:
        raise unsupported_error
    for name, layer in layers.items():
        if module := target_modules.get(name.removeprefix("base_model.model.")):
            for factor in ("lora_A", "lora_B"):
                weight = weights[f"{name}.{factor}.weight"].float()
                getattr(layer, factor)["default"].weight = nn.Parameter(weight, requires_grad=False)
            copy_into_shard(module.weight, gather_full_tensor(module.weight).cpu() + layer.get_delta_weight("default"))


def _build_resave_error(reason: str, source: str) -> InputError:
    command = f"unlearn.load_model('{source}').save(DIRECTORY)"
    return InputError(f"{reason} First save a merged safetensors copy, on a CPU if necessary: {command}")


def _count_bytes(*tensors: Tensor) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
