"""The published shapes of the models in configs/models/, for memory estimates that need no download."""

from pathlib import Path

from transformers import AutoConfig

_SIZE_FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "llama-2-7b": ("llama", 32000, (4096, 11008, 32, 32, 32)),
    "llama-3.1-8b": ("llama", 128256, (4096, 14336, 32, 32, 8)),
    "qwen2.5-1.5b": ("qwen2", 151936, (1536, 8960, 28, 12, 2)),
    "qwen2.5-7b": ("qwen2", 152064, (3584, 18944, 28, 28, 4)),
    "qwen2.5-14b": ("qwen2", 152064, (5120, 13824, 48, 40, 8)),
    "qwen2.5-32b": ("qwen2", 152064, (5120, 27648, 64, 40, 8)),
}


def save_config(name: str, output_directory: Path) -> Path:
    model_type, vocabulary_size, sizes = SHAPES[name]
    config_fields = dict(
        zip(_SIZE_FIELDS, sizes, strict=True), vocab_size=vocabulary_size, tie_word_embeddings=name == "qwen2.5-1.5b"
    )
    AutoConfig.for_model(model_type, **config_fields).save_pretrained(output_directory)
    return output_directory
