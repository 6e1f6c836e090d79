"""Two ranks against one process, in a user's own Trainer."""

import json
import os
import subprocess
import sys

import pytest
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.helpers import ROOT, compute_weight_distance, flatten_weights, save_random_model
from tests.methods.distributed_worker import run_case
from unlearn import load_model

CASES = {
    "kl": ("npo_kl", "llama", {}),
    "tied_head": ("permu_tok", "gpt2", {"activation_checkpointing": True}),
    "renamed_weights": ("dpo_gd", "gpt_neox", {}),
    "capped_logits": ("undial", "capped_logits", {}),
    "unpackable": ("simnpo", "no_position_ids", {}),
    "inner_layer": ("rmu", "qwen2", {"activation_checkpointing": True}),
    "sensitivity": ("permu", "llama", {"subject": "msm"}),
    "lora": ("ga_kl", "gpt2", {"lora_rank": 3}),
    "assistant": ("uld", "qwen2", {}),
    "copy": ("whp", "llama", {}),
    "users_adapter": ("ga_gd", "adapter", {}),
    "ddp": ("npo_gd", "llama", {}),
    "low_memory": ("npo_kl", "wide", {"low_memory": True}),
}


@pytest.fixture(scope="module")
def cases(random_model, tmp_path_factory):
    adapter = tmp_path_factory.mktemp("adapter")
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, use_rslora=True)
    get_peft_model(AutoModelForCausalLM.from_pretrained(random_model()), config).save_pretrained(adapter)
    # torchao keeps no 8-bit states for shards of under 4,096 values.
    custom = {"adapter": adapter, "wide": save_random_model("llama", tmp_path_factory.mktemp("wide"), hidden_size=128)}
    return {
        label: {
            "method": method,
            "options": {"pretrained": str(custom.get(model) or random_model(model)), **options},
            "ddp": label == "ddp",
            "trainer": {"accumulate_grad_batches": 2, "max_epochs": 2} if label == "copy" else {},
        }
        for label, (method, model, options) in CASES.items()
    }


@pytest.fixture(scope="module")
def two_ranks(cases, tmp_path_factory):
    directory = tmp_path_factory.mktemp("two_ranks")
    (directory / "cases.json").write_text(json.dumps(cases))
    save_random_model("gpt_neox", directory / "deep", num_hidden_layers=24)
    command = [sys.executable, "-m", "tests.methods.distributed_worker", directory / "cases.json"]
    subprocess.run(command, cwd=ROOT, check=True, timeout=400, env=os.environ | {"OMP_NUM_THREADS": "1"})
    return directory


@pytest.mark.parametrize("label", CASES)
def test_two_ranks_match_a_single_process(cases, two_ranks, tmp_path, label):
    run_case(cases[label], tmp_path, devices=1)
    expected = json.loads((tmp_path / "0.json").read_text())
    first, second = (json.loads((two_ranks / label / f"{rank}.json").read_text()) for rank in (0, 1))
    assert first["answers"] == second["answers"]
    assert sorted(first["rows"] + second["rows"]) == sorted(expected["rows"])
    assert not set(first["rows"]) & set(second["rows"])
    if label != "ddp":
        assert max(first["bytes"], second["bytes"]) <= 0.6 * expected["bytes"]
    distance = compute_weight_distance(
        tmp_path / "model", two_ranks / label / "model", cases[label]["options"]["pretrained"]
    )
    if label == "low_memory":  # Stochastic rounding depends on the sharding.
        assert distance < 0.6
        return
    assert distance < 0.01
    assert first["momentum"] == pytest.approx(expected["momentum"], rel=1e-3)
    assert first["answers"] == expected["answers"]


def test_no_rank_materializes_the_full_model_to_load_or_export_it(two_ranks):
    directory = two_ranks / "deep"
    assert all(0.5 <= json.loads((directory / f"peak-{rank}.json").read_text()) < 0.8 for rank in (0, 1))
    assert flatten_weights(load_model(directory / "copy")).equal(flatten_weights(load_model(directory)))
    weight_map = json.loads((directory / "copy/model.safetensors.index.json").read_text())["weight_map"]
    assert weight_map.keys() == load_file(directory / "model.safetensors").keys()
