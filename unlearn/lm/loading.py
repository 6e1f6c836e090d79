"""Load a model from the hub, or from a model, adapter, model pair or run directory."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils import find_adapter_config_file

from unlearn.errors import InputError, summarize_error
from unlearn.formats import read_versioned_json
from unlearn.hub import limit_hub_timeout
from unlearn.lm.adapters import load_merged_adapter
from unlearn.lm.distributed import DistributedContext, get_distributed_context
from unlearn.lm.encoding import Encoder
from unlearn.lm.model import LanguageModel
from unlearn.lm.model_pair import PAIR_FILE, ModelPair
from unlearn.lm.quantization import build_four_bit_config, disable_weight_repacking
from unlearn.lm.sharded_io import AdaptFunction, build_empty_network, build_missing_weights_error, load_sharded_weights
from unlearn.lm.weight_files import ADAPTER_FILE_NAMES, MODEL_FILE_NAMES, hash_file, list_weight_files
from unlearn.run_directory import RunDirectory

DEFAULT_CONTEXT_LENGTH = 1 << 20


def load_model(
    source: str | Path,
    *,
    pack_tokens: int | None = None,
    four_bit: bool = False,
    dtype: torch.dtype = torch.float32,
    adapt: AdaptFunction = lambda _: None,
    shard_device: torch.device | None = None,
    context: DistributedContext | None = None,
) -> LanguageModel:
    """Load in eval mode, with any adapter merged. `dtype` defaults to float32, because bf16 rounds off small updates.

    `adapt` changes the model's structure. With `shard_device`, this rank's device, it runs before the weights are read.
    Scoring and generation are distributed over the ranks of `context`, or over all ranks if the model is sharded.
    """
    source = resolve_model_source(source)
    if is_model_pair(source):
        metadata = read_versioned_json(Path(source, PAIR_FILE))
        base, assistant = (
            load_model(part_source, pack_tokens=pack_tokens, dtype=dtype, shard_device=shard_device, context=context)
            for part_source in list_model_parts(source)
        )
        return ModelPair(base, assistant, metadata["rule"], metadata["options"]).eval()
    encoder = load_encoder(source)
    if shard_device:
        with _guard_loading(source):
            base_source = _find_adapter_base(source)
            weight_source, adapter_source = (base_source, source) if base_source else (source, None)
            network = build_empty_network(weight_source, dtype)
            lm = LanguageModel(network, encoder, pack_tokens, get_distributed_context())
            load_sharded_weights(lm, weight_source, adapter_source, shard_device, adapt)
        return lm.eval()
    options = {"quantization_config": build_four_bit_config()} if four_bit else {}
    with _guard_loading(source):
        network = _load_network(source, dtype, options)
    adapt(lm := LanguageModel(network, encoder, pack_tokens, context))
    return lm.eval()


def load_meta_model(source: str | Path, encoder: Encoder) -> LanguageModel:
    """A single model on the meta device, built from its config without reading the weights."""
    source = resolve_model_source(source)
    with _guard_loading(source):
        return LanguageModel(build_empty_network(_find_adapter_base(source) or source, torch.float32), encoder)


def hash_weights(source: str | Path) -> list[str]:
    """SHA-256 digests of a single model's weight files, preceded by those of any adapter's config and weights."""
    source = resolve_model_source(source)
    with _guard_loading(source):
        if not (base_source := _find_adapter_base(source)):
            return [hash_file(path) for path in list_weight_files(source)]
        paths = [Path(find_adapter_config_file(source)), *list_weight_files(source, ADAPTER_FILE_NAMES)]
        return [*map(hash_file, paths), *hash_weights(base_source)]


def list_model_parts(source: str | Path) -> list[str]:
    """The sources of both models of a pair, or the source of a single model."""
    source = resolve_model_source(source)
    return [str(Path(source, name)) for name in ("base", "assistant")] if is_model_pair(source) else [source]


def load_encoder(source: str | Path) -> Encoder:
    """Load only the tokenizer and the length limits, so that rows can be validated before the weights are read."""
    source = resolve_model_source(source)
    if is_model_pair(source):
        return load_encoder(Path(source) / "base")
    config = load_config(source)
    with _guard_loading(source):
        base_source = _find_adapter_base(source) or source
        has_tokenizer = (Path(source) / "tokenizer_config.json").is_file()
        tokenizer = AutoTokenizer.from_pretrained(source if has_tokenizer else base_source)
    if not tokenizer("a test", add_special_tokens=False).input_ids or tokenizer.eos_token is None:
        raise InputError(f"'{source}' has no tokenizer files, or its tokenizer has no eos_token.")
    stop_ids, max_new_tokens = getattr(config, "eos_token_id", None), 0
    with _guard_loading(source), suppress(OSError):  # generation_config.json is optional.
        generation_config = GenerationConfig.from_pretrained(base_source)
        stop_ids = generation_config.eos_token_id or stop_ids
        max_new_tokens = int(generation_config.max_new_tokens or 0)
    context_length = getattr(config, "max_position_embeddings", None) or DEFAULT_CONTEXT_LENGTH
    return Encoder(tokenizer, context_length, stop_ids if isinstance(stop_ids, list) else [stop_ids], max_new_tokens)


def load_config(source: str | Path) -> Any:
    source = resolve_model_source(source)
    with _guard_loading(source):
        return AutoConfig.from_pretrained(_find_adapter_base(source) or source).get_text_config()


def resolve_model_source(source: str | Path) -> str:
    """The model directory or hub id for `source`. A run directory resolves to its model."""
    path = Path(source).expanduser()
    run_directory = RunDirectory(path)
    # is_finished raises for a newer format version. Other tools also write a metrics.json next to model/.
    if run_directory.model.is_dir() and (run_directory.is_finished or run_directory.metrics.is_file()):
        return str(run_directory.model)
    if path.is_dir():
        if any((path / name).is_file() for name in ("config.json", "adapter_config.json", PAIR_FILE)):
            return str(path)
        if run_directory.is_finished:
            return resolve_model_source(run_directory.read_unchanged_model_source())
        raise InputError(f"'{source}' is not a model directory: it has no config.json.")
    if path.exists() or path.is_absolute() or str(source).startswith(".") or len(path.parts) > 2:
        raise InputError(f"Cannot load the model '{source}': there is no such directory.")
    return str(source)


def is_model_pair(source: str | Path) -> bool:
    """Raises InputError if pair.json has a newer format version."""
    path = Path(resolve_model_source(source), PAIR_FILE)
    return path.is_file() and bool(read_versioned_json(path))


def _load_network(source: str, dtype: torch.dtype, options: dict[str, Any]) -> Any:
    if base_source := _find_adapter_base(source):
        # The adapter is merged, so that the reference model includes its update.
        merged_network = load_merged_adapter(_load_network(base_source, dtype, options), source)
        return merged_network if options else merged_network.requires_grad_()
    # On a GPU, Transformers would download kernels from the hub and install them after the tree packing check.
    network, loading_info = AutoModelForCausalLM.from_pretrained(
        source, dtype=dtype, output_loading_info=True, use_kernels=False, **options
    )
    if missing_names := loading_info["missing_keys"]:
        raise build_missing_weights_error(source, missing_names)
    disable_weight_repacking(network)
    return network


def _find_adapter_base(source: str) -> str | None:
    if not find_adapter_config_file(source):
        return None
    # Transformers would load such an adapter itself, without validating its keys.
    if any(Path(source, name).is_file() for name in MODEL_FILE_NAMES):
        raise InputError(
            f"'{source}' contains both a model's weights and an adapter. If the adapter is merged into those weights, "
            "remove adapter_config.json. Otherwise move the adapter's files to a separate directory."
        )
    return PeftConfig.from_pretrained(source).base_model_name_or_path


@contextmanager
def _guard_loading(source: str) -> Iterator[None]:
    """Wraps every call that may access the hub: limits the timeout, and converts any failure to InputError."""
    try:
        with limit_hub_timeout():
            yield
    except InputError:
        raise
    except Exception as error:  # Config validation and the hub's HTTP client have no common base class.
        cause = summarize_error(error)
        raise InputError(f"Cannot load the model '{source}' from a directory or the hub: {cause}") from error
