"""CUDA runs, compared with CPU runs."""

import pytest
import torch

from tests.helpers import SMALL, compute_weight_distance, read_metrics, run_cli, run_cli_subprocess

pytestmark = pytest.mark.gpu

GPU = ("--trainer.accelerator", "cuda")
LOW_MEMORY = (
    "--model.low_memory",
    "true",
    "--model.activation_checkpointing",
    "true",
    "--trainer.precision",
    "bf16-mixed",
)


@pytest.mark.parametrize("sharded", [False, True])
def test_float32_on_cuda_matches_cpu(small_model, tmp_path, sharded):
    options = ("fit", "--model", "npo_kl", *SMALL, "--model.pretrained", small_model)
    sharding = ("--config", "configs/fsdp.yaml", "--trainer.devices", min(2, torch.cuda.device_count())) * sharded
    assert run_cli(*options, "--output_dir", tmp_path / "cpu") == 0
    run_cli_subprocess(*options, *GPU, *sharding, "--output_dir", tmp_path / "gpu")
    assert compute_weight_distance(tmp_path / "cpu", tmp_path / "gpu", small_model) < 0.02
    for key in ("before/forget/direct_esr", "after/forget/direct_esr", "after/test_retain/direct_esr"):
        assert read_metrics(tmp_path / "gpu")[key] == read_metrics(tmp_path / "cpu")[key]


def test_low_memory_sharded_run_unlearns(small_model, tmp_path):
    options = ("fit", "--model", "ga", *SMALL, "--model.pretrained", small_model, "--model.learning_rate", 2e-3)
    sharding = ("--config", "configs/fsdp.yaml", "--trainer.devices", min(2, torch.cuda.device_count()))
    options += (*GPU, *LOW_MEMORY, *sharding, "--checkpoints.every_steps", 4)
    run_cli_subprocess(*options, "--output_dir", tmp_path, env={"TORCH_COMPILE_DISABLE": "0"})
    assert read_metrics(tmp_path)["before/forget/direct_esr"] >= 0.85
    assert read_metrics(tmp_path)["after/forget/direct_esr"] <= 0.15
