"""Loading an adapter either reproduces peft's logits or raises InputError."""

import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.helpers import save_random_model
from unlearn import load_model
from unlearn.errors import InputError

INPUT_IDS = torch.tensor([[40, 7, 311, 90, 12, 555]])


@pytest.fixture(scope="module")
def tied_base_directory(tmp_path_factory):
    return save_random_model("llama", tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


def save_adapter(base_directory, directory, config=None, **options):
    config = config or LoraConfig(init_lora_weights=False, **{"target_modules": ["q_proj"], **options})
    peft_model = get_peft_model(AutoModelForCausalLM.from_pretrained(base_directory), config)
    for name, weight in peft_model.named_parameters():
        if "modules_to_save" in name:
            weight.data += 0.1 * torch.randn_like(weight)
    peft_model.save_pretrained(directory)
    return directory


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["lm_head"]},
        {"use_dora": True},
    ],
)
def test_logits_match_peft_before_and_after_export(tied_base_directory, tmp_path, options):
    adapter_directory = save_adapter(tied_base_directory, tmp_path / "adapter", **options)
    expected = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tied_base_directory), adapter_directory)(
        INPUT_IDS
    ).logits
    model = load_model(adapter_directory)
    model.save(tmp_path / "export")
    for network in (model.network, AutoModelForCausalLM.from_pretrained(tmp_path / "export")):
        torch.testing.assert_close(network(INPUT_IDS).logits, expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("mismatch", ["wrong prefix", "missing key", "unexpected key"])
def test_mismatched_keys_are_rejected(tied_base_directory, tmp_path, mismatch):
    path = save_adapter(tied_base_directory, tmp_path) / "adapter_model.safetensors"
    weights = load_file(path)
    first_key = min(weights)
    if mismatch == "wrong prefix":
        weights = {key.replace(".layers.", ".language_model.layers."): weight for key, weight in weights.items()}
    elif mismatch == "missing key":
        del weights[first_key]
    else:
        weights[first_key.replace("q_proj", "k_proj")] = weights[first_key].clone()
    save_file(weights, path)
    with pytest.raises(InputError, match="do not match its base model"):
        load_model(tmp_path)


def test_directory_with_adapter_and_model_weights_is_rejected(tied_base_directory, tmp_path):
    shutil.copytree(tied_base_directory, save_adapter(tied_base_directory, tmp_path), dirs_exist_ok=True)
    with pytest.raises(InputError, match="both a model's weights and an adapter"):
        load_model(tmp_path)


def test_prompt_tuning_adapter_is_rejected(tied_base_directory, tmp_path):
    save_adapter(tied_base_directory, tmp_path, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4))
    with pytest.raises(InputError, match="learned prompt"):
        load_model(tmp_path)
