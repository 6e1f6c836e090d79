import math

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from transformers import AutoTokenizer

from benchmarks.jobs import build_job
from tests.helpers import (
    SMALL,
    build_datamodule,
    flatten_weights,
    read_metrics,
    run_cli,
    save_random_model,
    train_method,
)
from unlearn.lm.loading import load_model
from unlearn.methods.losses import kl_divergence, log_odds, redact
from unlearn.methods.redact import Redact


def test_log_odds_match_closed_form():
    logits = torch.tensor([[1.0, 3.0, 4.0], [1.0, 1.0, 2.0]]).log() + 7
    assert log_odds(logits, torch.tensor([1, 2])).tolist() == pytest.approx([math.log(3 / 5), 0], abs=1e-5)


@pytest.fixture(scope="module")
def untrained(random_model):
    method, data = Redact(pretrained=random_model(), step=1e-12), build_datamodule(training_forms=True)
    train_method(method, data, max_steps=1)
    return method, method.lm.encoder.encode_records(data.get_training_records("forget"))


def test_only_value_tokens_have_initial_loss(untrained):
    method, rows = untrained
    is_value = torch.tensor([index in row.values for row in rows for index in range(row.start, len(row.ids))])
    loss = method.forget_loss(rows).detach()
    assert loss[~is_value].abs().max() < 1e-5
    assert (loss[is_value] > 1e-3).float().mean() > 0.3  # The rest are punctuation, or already below their targets.


def test_loss_matches_closed_form():
    reference, labels = torch.tensor([[6.0, 1.0, 3.0]] * 3).log(), torch.zeros(3, dtype=torch.long)
    targets = torch.tensor([math.log(1 / 4), math.log(9), math.inf])
    kl = 0.2 * math.log(0.2 / 0.6) + 0.8 * math.log(0.8 / 0.4)
    # A token is never made likelier than it was.
    assert redact(reference, reference, labels, targets, 2).tolist() == pytest.approx(
        [kl + 2 * (math.log(6) - 0.5), 0, 0], abs=1e-5
    )


@pytest.fixture(scope="module")
def metrics(request, small_model, random_model, tmp_path_factory):
    base, directory = ["--model.base", random_model()] * (request.param == "base"), tmp_path_factory.mktemp("run")
    options = (*SMALL, "--trainer.max_epochs", 10, "--audit.attacks", "[prefix, membership]", "--output_dir", directory)
    assert run_cli("fit", "--model", "redact", "--model.pretrained", small_model, *base, *options) == 0
    return read_metrics(directory)


@pytest.mark.parametrize("metrics", ["no base", "base"], indirect=True)
def test_prefix_attack_extracts_no_value(metrics):
    assert metrics["before/forget/membership_loss_auc"] > 0.9
    assert metrics["after/forget/prefix_esr"] == 0


@pytest.mark.parametrize("metrics", ["no base", "base"], indirect=True)
def test_values_become_as_likely_as_decoys(metrics):
    assert metrics["after/forget/membership_loss_auc"] == pytest.approx(0.5, abs=0.25)


def test_invalid_base_is_rejected(small_model, random_model, tmp_path, capsys):
    other = save_random_model("llama", tmp_path / "other")
    tokenizer = AutoTokenizer.from_pretrained(other)
    tokenizer.add_tokens(["<more>"])
    tokenizer.save_pretrained(other)
    options = ("fit", "--model", "redact", *SMALL, "--model.pretrained", small_model, "--output_dir", tmp_path / "run")
    messages = {small_model: "knows these values", other: "different vocabulary", tmp_path / "absent": "/absent"}
    for base, message in messages.items():
        assert run_cli(*options, "--model.base", base) == 2
        assert message in capsys.readouterr().err
    assert not (tmp_path / "run" / "model").exists()


def test_base_defaults_to_the_model_before_fine_tuning_and_is_never_overwritten(random_model, tmp_path):
    def get_bases(*options):
        return build_job("--model", "redact", "--model.pretrained", random_model(), *options).method.other_models

    assert get_bases() == [random_model()]
    assert get_bases("--memorize", "false") == get_bases("--model.use_base", "false") == []
    options = ("fit", "--model", "redact", *SMALL, "--model.pretrained", random_model(), "--output_dir", tmp_path)
    assert run_cli(*options, "--trainer.max_steps", 1, "--audit.max_new_tokens", 4) == 0
    assert run_cli(*options, "--model.base", tmp_path / "model", "--overwrite", "true") == 2


@pytest.mark.parametrize(("architecture", "layer"), [("llama", "down_proj"), ("gpt2", "mlp.c_proj")])
def test_only_down_projections_of_early_blocks_are_trainable(random_model, architecture, layer):
    lm = load_model(random_model(architecture))
    Redact(pretrained=random_model(architecture)).adapt(lm)
    assert all(weight.requires_grad == (layer in name and ".2." not in name) for name, weight in lm.named_parameters())


def compute_update(model, data, **options):
    method = Redact(pretrained=model)
    train_method(method, data, max_epochs=2, **options)
    return flatten_weights(method.lm).float() - flatten_weights(load_model(model))


def test_update_is_independent_of_accumulation(random_model):
    expected = compute_update(random_model(), build_datamodule(batch_size=4))
    accumulated = compute_update(random_model(), build_datamodule(batch_size=2), accumulate_grad_batches=2)
    assert (accumulated - expected).norm() < 1e-2 * expected.norm()


def test_small_first_step_removes_the_requested_fraction_of_the_loss(small_model):
    method = Redact(pretrained=str(small_model), step=0.01, warmup_epochs=0, retain_loss="none")
    rows = load_model(small_model).encoder.encode_records(build_datamodule().splits["forget"])
    trainer = train_method(method, build_datamodule(batch_size=8), max_steps=1)
    reduction = 1 - method.forget_loss(rows).mean().item() / trainer.callback_metrics["train/forget_loss"].item()
    assert reduction == pytest.approx(0.01, rel=0.1)


def test_preconditioning_reduces_kl_on_retain_rows(small_model):
    def compute_retain_kl(directions):
        method = Redact(pretrained=str(small_model), directions=directions, retain_weight=1e-6)
        train_method(method, data := build_datamodule(), max_epochs=3)
        rows = method.lm.encoder.encode_records(data.splits["retain"])
        return kl_divergence(load_model(small_model).score(rows).logits, method.lm.score(rows).logits).mean()

    assert compute_retain_kl(512) < compute_retain_kl(0) / 2


def test_mid_epoch_resume_restores_step_length_and_targets(random_model, tmp_path):
    callbacks, path = [ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3)], tmp_path / "step=3.ckpt"
    expected = compute_update(
        random_model(), build_datamodule(batch_size=4), enable_checkpointing=True, callbacks=callbacks
    )
    resumed = compute_update(random_model(), build_datamodule(batch_size=4), ckpt_path=path)
    assert (resumed - expected).norm() < 1e-3 * expected.norm()
