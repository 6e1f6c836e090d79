"""The options that save memory, and the memory estimate."""

import re
import shlex
from dataclasses import replace

import pytest
import torch
import yaml

from benchmarks.fake_training import simulate_training_peak
from benchmarks.jobs import build_job
from benchmarks.shapes import SHAPES, save_config
from tests.helpers import ROOT, SMALL, get_tokenizer, read_metrics, run_cli
from tests.methods.helpers import run_first_step
from unlearn import UnlearningMethod
from unlearn.errors import InputError
from unlearn.evaluation.options import AuditOptions
from unlearn.lm import chunked_loss
from unlearn.lm.activations import edit_block_input
from unlearn.lm.loading import load_encoder, load_meta_model
from unlearn.lm.memory_estimate import MemorySetup, ModelShape, estimate_training_bytes
from unlearn.lm.model import GPU_PACK_TOKENS
from unlearn.methods.registry import get_method
from unlearn.workflows.memory_budget import GB, MemoryBudget, build_memory_setup


def save_weightless_model(name, directory):
    """A config and a tokenizer, but no weights."""
    get_tokenizer().save_pretrained(directory)
    return str(save_config(name, directory))


def test_activation_checkpointing_recomputes_and_gives_the_same_gradient(random_model):
    class HookedMethod(UnlearningMethod):
        forward_count = 0

        def forget_loss(self, rows):
            # The hook is removed before the backward pass.
            with edit_block_input(self.lm, 1, lambda hidden: 2 * hidden):
                return self.score(rows).token_nll

        def prepare(self, forget, retain):
            self.lm.blocks[0].mlp.register_forward_pre_hook(self.count_forward_pass)

        def count_forward_pass(self, *_):
            self.forward_count += 1

    baseline = HookedMethod(pretrained=random_model())
    checkpointed = HookedMethod(pretrained=random_model(), activation_checkpointing=True)
    torch.testing.assert_close(run_first_step(checkpointed).gradient, run_first_step(baseline).gradient)
    assert checkpointed.forward_count == 2 * baseline.forward_count > 0


@pytest.mark.slow
def test_low_memory_fine_tunes_and_unlearns(random_model, tmp_path):
    recipe = ("--memorize", "true", "--recipe.epochs", 25, "--recipe.learning_rate", 6e-3, "--recipe.batch_size", 24)
    options = ("--model", "npo_gd", "--model.learning_rate", 2e-3, "--model.low_memory", "true", *SMALL, *recipe)
    options += ("--trainer.max_epochs", 8, "--model.pretrained", random_model())
    assert run_cli("fit", *options, "--output_dir", tmp_path) == 0
    metrics = read_metrics(tmp_path)
    assert metrics["before/forget/direct_esr"] >= 0.85
    assert metrics["after/forget/direct_esr"] <= 0.15
    assert yaml.safe_load((tmp_path / "model/config.json").read_text())["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    ("name", "setup"),
    [
        ("ga_gd", MemorySetup(640)),
        ("permu_tok", MemorySetup(2048, mixed_precision=True)),
        (
            "permu_tok",
            MemorySetup(2048, shard_count=4, low_memory=True, mixed_precision=True, activation_checkpointing=True),
        ),
    ],
)
def test_estimate_is_close_to_fake_tensor_peak(tmp_path, monkeypatch, name, setup):
    # As on a GPU. The CPU's small chunks would take thousands of fake operations.
    monkeypatch.setattr(chunked_loss, "CPU_LOGITS_PER_CHUNK", chunked_loss.GPU_LOGITS_PER_CHUNK)
    source = save_weightless_model("qwen2.5-7b", tmp_path)
    config = load_meta_model(source, encoder := load_encoder(source)).config
    config.num_hidden_layers, config.layer_types = 3, config.layer_types[:3]
    config.save_pretrained(source)
    method = get_method(name)(pretrained=source, low_memory=setup.low_memory)
    estimate = estimate_training_bytes(
        ModelShape.from_model(load_meta_model(source, encoder)), setup, method.logit_copies
    )
    assert estimate == pytest.approx(simulate_training_peak(method, encoder, setup), rel=0.2)


@pytest.mark.parametrize("model", SHAPES)
def test_model_overlay_needs_at_most_90_percent_of_80_gb(tmp_path, model):
    assert {path.stem for path in (ROOT / "configs/models").iterdir()} == set(SHAPES)
    overlays = ["--config", "configs/paper.yaml", "--config", f"configs/models/{model}.yaml"]
    source = save_weightless_model(model, tmp_path)
    cpu_options = ["--trainer.accelerator", "cpu", "--trainer.precision", "bf16-mixed", "--model.pretrained", source]
    fit = build_job(*overlays, *cpu_options)
    memory_options = fit.method.memory_options
    setup = replace(
        build_memory_setup(memory_options, fit.trainer), pack_tokens=memory_options.pack_tokens or GPU_PACK_TOKENS
    )
    assert fit.trainer.world_size == {"qwen2.5-14b": 2, "qwen2.5-32b": 4}.get(model, 1)
    for name in ("permu_tok", "undial", "uld", "whp") if setup.shard_count else ["permu_tok"]:
        method = get_method(name)(pretrained=source, stop_at_forget_esr=0 if name != "whp" else None)
        budget = MemoryBudget.for_unlearning(
            method, fit.trainer, load_encoder(source), AuditOptions(thorough=True), memorize=True
        )
        assert budget.estimate_peak(setup) <= 0.9 * 80 * GB, name


@pytest.mark.parametrize("command", ["fit --model.pretrained", "audit --audit.thorough true --pretrained"])
def test_run_over_memory_budget_is_rejected_with_options_that_fit(tmp_path, capsys, monkeypatch, tiny_files, command):
    options = (*command.split(), save_weightless_model("qwen2.5-32b", tmp_path), "--device_memory_gb", 80)
    options += ("--data.forget", tiny_files["forget"], "--data.retain", tiny_files["retain"])
    options += ("--trainer.accelerator", "cpu", "--output_dir", tmp_path / "run")
    assert run_cli(*options) == 2
    suggested_options = re.search(r"would need an estimated \d+.* with: (.*)", capsys.readouterr().err)[1]
    assert "--trainer.devices 4" in suggested_options
    assert "--model.low_memory true" in suggested_options

    def abort_run(*_):
        raise InputError("The estimate has passed.")

    monkeypatch.setattr(f"unlearn.workflows.{options[0]}.start_loggers", abort_run)
    assert run_cli(*options, *shlex.split(suggested_options)) == 2
    assert "Estimated memory" in capsys.readouterr().out
    assert not (tmp_path / "run").exists()


def test_float32_matmul_fallback_matches_bf16_gradient(random_model, monkeypatch):
    gradients = []
    for native in (True, False):
        monkeypatch.setattr("unlearn.lm.cpu_kernels.cpu_has_bf16", lambda native=native: native)
        method = get_method("ga")(pretrained=random_model(), low_memory=True, activation_checkpointing=True)
        gradients.append(run_first_step(method).gradient.float())
    assert (gradients[0] - gradients[1]).norm() < 0.03 * gradients[0].norm()
