"""Resuming from Lightning checkpoints in a user's own Trainer."""

import warnings

import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.helpers import build_datamodule, flatten_weights, train_method
from unlearn.errors import InputError
from unlearn.methods.registry import get_method


class BatchStartCheckpoint(Callback):
    """Saves after a step's first batch is fetched, as the commands do."""

    def __init__(self, directory):
        self.directory = directory

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_step and not batch_idx % trainer.accumulate_grad_batches:
            trainer.save_checkpoint(self.directory / f"{trainer.global_step}.ckpt")


def train_weights(pretrained, ckpt_path=None, **options):
    """Three steps in an epoch, or two with gradient accumulation."""
    method = get_method("npo_kl")(pretrained=pretrained, learning_rate=1e-3)
    train_method(method, build_datamodule(batch_size=3), ckpt_path, max_epochs=2, **options)
    return flatten_weights(method)


def save_checkpoints(pretrained, directory, hook, **options):
    callbacks = {
        "batch start": BatchStartCheckpoint(directory),
        "batch end": ModelCheckpoint(directory, save_top_k=-1, every_n_train_steps=1),
        "epoch end": ModelCheckpoint(directory, save_top_k=-1, every_n_epochs=1),
    }
    weights = train_weights(
        pretrained, callbacks=[callbacks[hook]], enable_checkpointing=hook != "batch start", **options
    )
    paths = sorted(directory.iterdir())
    assert len(paths) >= 2
    return weights, paths


@pytest.mark.parametrize(("hook", "accumulation"), [("batch start", 2), ("batch end", 1), ("epoch end", 1)])
def test_resumed_run_equals_uninterrupted_run(random_model, tmp_path, hook, accumulation):
    expected, paths = save_checkpoints(random_model(), tmp_path, hook, accumulate_grad_batches=accumulation)
    for path in paths:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message="You're resuming from a checkpoint")
            assert train_weights(random_model(), path, accumulate_grad_batches=accumulation).equal(expected), path


@pytest.mark.parametrize("hook", ["batch start", "batch end", "epoch end"])
def test_checkpoint_without_loader_state_resumes(random_model, tmp_path, hook):
    expected, paths = save_checkpoints(random_model(), tmp_path, hook, accumulate_grad_batches=2)
    for path in paths[:2]:
        checkpoint = torch.load(path)
        del checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]
        torch.save(checkpoint, path)
        assert train_weights(random_model(), path, accumulate_grad_batches=2).equal(expected), path


def test_checkpoint_of_another_architecture_is_rejected(random_model, tmp_path):
    train_method(get_method("ga")(pretrained=random_model("gpt2"))).save_checkpoint(tmp_path / "gpt2.ckpt")
    with pytest.raises(InputError, match="from another model"):
        train_weights(random_model(), tmp_path / "gpt2.ckpt")


def test_loader_state_applies_to_one_iteration():
    source, restored = (build_datamodule(batch_size=3).train_dataloader() for _ in range(2))
    source.set_epoch(1)
    expected = [batch.step_records for batch in source]
    next(iter(source))
    restored.load_state_dict(source.state_dict())
    assert [batch.step_records for batch in restored] == expected[1:]
    assert [batch.step_records for batch in restored] == expected
