"""Checkpointing, and resuming after signals and failures."""

import hashlib
import json
import resource
import shutil
import signal
import stat
import time
from pathlib import Path

import psutil
import pytest
import torch
from filelock import FileLock

from tests.helpers import (
    SHARDED,
    SHORT_KNOWLEDGE_SETS,
    SMALL,
    compute_weight_distance,
    read_metrics,
    run_cli,
    run_cli_subprocess,
    start_cli,
    wait_for_exit,
)
from unlearn.lm.encoding import Encoder
from unlearn.training.fine_tuning import FineTuningModule
from unlearn.training.module import PackedTrainingModule

CHECKPOINT_DIRECTORY = "unlearn-checkpoints"


def list_checkpoints(run):
    return sorted(path.name for path in (run / CHECKPOINT_DIRECTORY).glob("*@*"))


def hash_weights(directory):
    return [hashlib.sha256(path.read_bytes()).digest() for path in sorted(directory.rglob("*.safetensors"))]


def patch_step_end(patch, step, action, module=PackedTrainingModule):
    """Call `action` with the Lightning module after optimizer step `step`."""

    def hook(self, *_):
        if self.global_step == step:
            action(self)

    patch.setattr(module, "on_train_batch_end", hook, raising=False)


def raise_sigterm(*_):
    signal.raise_signal(signal.SIGTERM)


@pytest.fixture
def fit_command(small_model):
    return ("fit", *SMALL, *SHORT_KNOWLEDGE_SETS, "--model.pretrained", small_model)


@pytest.fixture
def stopped_run(fit_command, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch_step_end(patch, 2, raise_sigterm)
        assert run_cli(*fit_command, "--output_dir", tmp_path / "run") == 143
    assert f"repeat the command with --output_dir {tmp_path / 'run'}" in capsys.readouterr().err
    return tmp_path / "run"


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ("--model permu_tok", (2, 3, 4)),  # Before an epoch's last step, after it, and after an epoch's first.
        ("--model npo_kl --trainer.accumulate_grad_batches 2 --trainer.max_steps 5", (1, 2, 4)),
        ("--model undial --model.low_memory true", (4,)),
        ("--model uld --model.four_bit true --model.stop_below_retain_esr 0.001", (4,)),
    ],
)
def test_repeatedly_resumed_run_matches_uninterrupted_run(fit_command, tmp_path, monkeypatch, options, steps):
    options = (*fit_command, *options.split(), "--output_dir")
    assert run_cli(*options, tmp_path / "uninterrupted") == 0
    for step in steps:
        with monkeypatch.context() as patch:
            patch_step_end(patch, step, raise_sigterm)
            assert run_cli(*options, tmp_path / "run") == 143
        assert list_checkpoints(tmp_path / "run") == [f"unlearn@{step}"]
        assert [path.name for path in (tmp_path / "run").iterdir()] == [CHECKPOINT_DIRECTORY]
        assert stat.S_IMODE((tmp_path / "run" / CHECKPOINT_DIRECTORY).stat().st_mode) == 0o700
    assert run_cli(*options, tmp_path / "run") == 0
    assert hash_weights(tmp_path / "run") == hash_weights(tmp_path / "uninterrupted")
    assert read_metrics(tmp_path / "run")["steps"] == read_metrics(tmp_path / "uninterrupted")["steps"]
    assert not (tmp_path / "run" / CHECKPOINT_DIRECTORY).exists()


def test_fine_tuning_resumes(fit_command, tmp_path, monkeypatch, capsys):
    options = (*fit_command, "--memorize", "true", "--recipe.epochs", 2, "--recipe.batch_size", 40, "--output_dir")
    monkeypatch.setenv("UNLEARN_CACHE", str(tmp_path / "first"))
    assert run_cli(*options, tmp_path / "uninterrupted") == 0
    monkeypatch.setenv("UNLEARN_CACHE", str(tmp_path / "second"))
    with monkeypatch.context() as patch:
        patch_step_end(patch, 4, raise_sigterm, FineTuningModule)
        assert run_cli(*options, tmp_path / "run") == 143
    assert not hash_weights(tmp_path / "second")
    assert run_cli(*options, tmp_path / "run") == 0
    assert "Resuming after step 4" in capsys.readouterr().out
    assert hash_weights(tmp_path / "second") == hash_weights(tmp_path / "first")


@pytest.mark.parametrize("phase", ["last step", "attack"])
def test_run_resumes_from_export_without_training(fit_command, tmp_path, monkeypatch, phase):
    decode = Encoder.text

    def terminate_after_export(*arguments, **options):
        if list_checkpoints(tmp_path) == ["export@9"]:
            raise_sigterm()
        return decode(*arguments, **options)

    with monkeypatch.context() as patch:
        if phase == "attack":
            patch.setattr(Encoder, "text", terminate_after_export)
        else:
            patch_step_end(patch, 9, lambda _: signal.raise_signal(signal.SIGUSR1))
        assert run_cli(*fit_command, "--output_dir", tmp_path) == 143
    assert (list_checkpoints(tmp_path), [path.name for path in tmp_path.iterdir()]) == (
        ["export@9"],
        [CHECKPOINT_DIRECTORY],
    )
    monkeypatch.setattr(PackedTrainingModule, "training_step", None)
    assert run_cli(*fit_command, "--output_dir", tmp_path) == 0
    assert read_metrics(tmp_path)["steps"] == 9


def test_checkpoint_of_different_or_active_run_is_rejected(fit_command, stopped_run, random_model, capsys):
    for changes, message in [
        (("--model.learning_rate", 0.5), "model.init_args.learning_rate"),
        (("--model", "ga"), "model.class_path"),
        (("--data.seed", 1), "the rows"),
        (("--model.pretrained", random_model()), "the model's weights"),
        (SHARDED, "whether it is sharded"),
    ]:
        assert run_cli(*fit_command, *changes, "--output_dir", stopped_run) == 2
        assert message in capsys.readouterr().err
        assert list_checkpoints(stopped_run) == ["unlearn@2"]
    with FileLock(stopped_run / CHECKPOINT_DIRECTORY / "lock"):
        assert run_cli(*fit_command, "--output_dir", stopped_run) == 2
    assert "Another run is writing" in capsys.readouterr().err
    assert run_cli(*fit_command, "--model", "ga", "--output_dir", stopped_run, "--overwrite", "true") == 0
    assert "Resuming" not in capsys.readouterr().out


def test_added_or_removed_setting_prevents_resuming(fit_command, stopped_run, capsys):
    path = stopped_run / CHECKPOINT_DIRECTORY / "run.json"
    stored = json.loads(path.read_text())

    def write_settings(*removed, **added):
        settings = {name: value for name, value in stored["settings"].items() if name not in removed}
        path.write_text(json.dumps(stored | {"settings": settings | added}))

    for removed, added, options, message in [
        (["the rows"], {}, (), "the rows"),
        ([], {"model.init_args.floor": 0.1}, (), "model.init_args.floor"),
        (["data.general_rows"], {}, ("--data.general_rows", "true"), "data.general_rows"),
    ]:
        write_settings(*removed, **added)
        assert run_cli(*fit_command, *options, "--output_dir", stopped_run) == 2
        assert message in capsys.readouterr().err
    write_settings()
    assert run_cli(*fit_command, "--output_dir", stopped_run) == 0
    assert "Resuming after step 2" in capsys.readouterr().out


def test_resume_allows_memory_option_changes_and_keeps_last_checkpoint(fit_command, stopped_run, capsys):
    assert json.loads((stopped_run / CHECKPOINT_DIRECTORY / "run.json").read_text())["format_version"] == 1
    changes = ("--model.pack_tokens", 60, "--model.activation_checkpointing", "true", "--checkpoints.every_steps", 4)
    assert run_cli(*fit_command, *changes, "--checkpoints.keep", "true", "--output_dir", stopped_run) == 0
    assert "Resuming after step 2" in capsys.readouterr().out
    assert list_checkpoints(stopped_run) == ["unlearn@8"]
    assert run_cli(*fit_command, "--output_dir", stopped_run, "--overwrite", "true") == 0
    assert "Resuming" not in capsys.readouterr().out


@pytest.mark.parametrize("fault", ["non-finite weights", "full disk at a checkpoint", "full disk at the export"])
def test_failure_preserves_last_checkpoint(fit_command, small_model, tmp_path, monkeypatch, capsys, fault):
    limits, input_hashes = resource.getrlimit(resource.RLIMIT_FSIZE), hash_weights(small_model)
    options = (*fit_command, "--checkpoints.every_steps", 4, "--output_dir")

    def inject_fault(module):
        if "disk" in fault:
            resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, limits[1]))
        else:
            next(module.parameters()).data.fill_(torch.nan)

    with monkeypatch.context() as patch:
        patch_step_end(patch, 9 if "export" in fault else 5, inject_fault)
        try:
            assert run_cli(*options, tmp_path / "run") == 1
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    output = capsys.readouterr().err
    assert ("Is the disk full?" if "disk" in fault else "not finite at step 6") in output
    assert "The last checkpoint is intact" in output
    remaining = {path.name for path in (tmp_path / "run").glob("*/*")} - {"lock", "run.json"}
    assert remaining == {"unlearn@8" if "export" in fault else "unlearn@4"}
    assert run_cli(*options, tmp_path / "run") == run_cli(*options, tmp_path / "uninterrupted") == 0
    assert hash_weights(tmp_path / "run") == hash_weights(tmp_path / "uninterrupted")
    assert hash_weights(small_model) == input_hashes


def signal_after_checkpoint(options, run, rank, signal_number):
    """Send a signal to `rank` after the next checkpoint, and wait until both ranks have exited."""
    initial_checkpoints, process = list_checkpoints(run), start_cli(*options, "--output_dir", run)
    while process.poll() is None and list_checkpoints(run) == initial_checkpoints:
        time.sleep(0.02)
    assert process.poll() is None, process.communicate()[0]
    rank_zero = psutil.Process(process.pid)
    [rank_one] = rank_zero.children()
    (rank_zero, rank_one)[rank].send_signal(signal_number)
    return wait_for_exit(process)


EIGHT_EPOCHS = ("--model", "npo_kl", "--trainer.max_epochs", 8, "--checkpoints.every_steps", 4)


def test_killed_rank_fails_run_and_one_rank_resumes_it(fit_command, small_model, tmp_path):
    exit_code, output = signal_after_checkpoint(
        (*fit_command, *EIGHT_EPOCHS, *SHARDED), tmp_path / "run", 1, signal.SIGKILL
    )
    assert exit_code in (1, -signal.SIGKILL)
    assert "another rank has stopped" in output
    assert "Traceback" not in output
    assert "Resuming after step" in run_cli_subprocess(
        *fit_command, *EIGHT_EPOCHS, *SHARDED[:2], "--output_dir", tmp_path / "run"
    )
    assert run_cli(*fit_command, *EIGHT_EPOCHS, "--output_dir", tmp_path / "uninterrupted") == 0
    assert compute_weight_distance(tmp_path / "uninterrupted", tmp_path / "run", small_model) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    "setup",
    [SHARDED, (*SHARDED, "--model.low_memory", "true"), (*SHARDED, "--model.lora_rank", 4), ("--trainer.devices", 2)],
    ids=["sharded", "low_memory", "lora", "ddp"],
)
def test_two_ranks_resume_to_same_weights_after_each_signal(fit_command, tmp_path, setup):
    options, run = (*fit_command, *EIGHT_EPOCHS, *setup), tmp_path / "runs/run"
    run_cli_subprocess(*options, "--output_dir", tmp_path / "uninterrupted")
    exit_code, output = signal_after_checkpoint(options, run, 0, signal.SIGKILL)
    assert exit_code == -signal.SIGKILL
    for rank in (1, 0):
        exit_code, output = signal_after_checkpoint(options, run, rank, signal.SIGTERM)
        assert (exit_code, output.count("error: ")) == (143, 1), output
    assert not (run / "model").exists()
    shutil.copytree(run, tmp_path / "copy")
    run_cli_subprocess(*options, "--output_dir", run)
    assert hash_weights(run) == hash_weights(tmp_path / "uninterrupted")
    assert [path.name for path in run.parent.iterdir()] == ["run"]
    assert "Resuming after" in run_cli_subprocess(*options, "--trainer.devices", 4, "--output_dir", tmp_path / "copy")
    has_stochastic_rounding = "--model.low_memory" in setup
    assert compute_weight_distance(tmp_path / "uninterrupted", tmp_path / "copy", fit_command[-1]) < (
        0.6 if has_stochastic_rounding else 0.01
    )


@pytest.mark.slow
def test_full_disk_terminates_both_ranks(fit_command, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))

    exit_code, output = wait_for_exit(
        start_cli(*fit_command, *EIGHT_EPOCHS, *SHARDED, "--output_dir", tmp_path, preexec_fn=limit_file_size)
    )
    assert (exit_code, output.count("error: ")) == (1, 1), output
    assert "Is the disk full?" in output
    assert not list(tmp_path.iterdir())


def test_concurrent_fine_tuning_stores_one_cached_model(fit_command, tmp_path, monkeypatch):
    monkeypatch.setenv("UNLEARN_CACHE", str(tmp_path / "cache"))
    options = (*fit_command, "--memorize", "true", "--recipe.epochs", 1, "--recipe.batch_size", 60, "--output_dir")

    def run_second_fit(_):
        monkeypatch.setattr(FineTuningModule, "on_train_batch_end", lambda *_: None)
        assert run_cli(*options, tmp_path / "second") == 0

    patch_step_end(monkeypatch, 1, run_second_fit, FineTuningModule)
    assert run_cli(*options, tmp_path / "first") == 0
    [cached_model] = Path(tmp_path, "cache/memorized").iterdir()
    assert read_metrics(tmp_path / "first")["memorized/before"] == cached_model.name
    assert hash_weights(tmp_path / "first") == hash_weights(tmp_path / "second")
