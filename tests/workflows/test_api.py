"""The workflow functions, called as a notebook or a service would."""

import dataclasses
import json
import logging
import os
import pickle
import random
import signal
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import Callback
from lightning.pytorch.loggers.logger import DummyLogger
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import unlearn
from tests.golden.commands import DATA, GOLDEN_DIRECTORY, TRAINER
from tests.helpers import KNOWLEDGE_SET, ROOT, flatten_weights, read_metrics, run_cli
from unlearn.data import Record, read_records
from unlearn.errors import InputError, Terminated
from unlearn.evaluation import TokenScores, evaluate_model
from unlearn.lm.loading import load_encoder
from unlearn.methods.npo import NPO
from unlearn.tracking import PrivateWandbLogger
from unlearn.training.module import PackedTrainingModule

CPU = {"accelerator": "cpu", "precision": "32-true"}
FILES = {split: f"{split}.jsonl" for split in ("forget", "retain", "test_retain")}


def build_options(*attacks, **options):
    return unlearn.AuditOptions(list(attacks), real_authors=KNOWLEDGE_SET, world_facts=KNOWLEDGE_SET, **options)


def load_transformers_model():
    return AutoModelForCausalLM.from_pretrained("base"), AutoTokenizer.from_pretrained("base")


def build_fit_config(**changes):
    fields = {"pretrained": "base", "data": unlearn.ForgetRetainDataModule(**FILES), "audit": build_options()}
    return unlearn.FitConfig(**fields | {"trainer": CPU | {"max_epochs": 1}} | changes)


def build_erase_config(**changes):
    fields = {"pretrained": "base", "corpus": "corpus.jsonl", "people": "person.txt", "audit": build_options()}
    return unlearn.EraseConfig(**fields | {"trainer": CPU | {"max_epochs": 3}} | changes)


def read_weight_bytes(run_directory):
    return Path(run_directory, "model", "model.safetensors").read_bytes()


def capture_process_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)]
    generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    logger = logging.getLogger("unlearn")
    flags = torch.is_grad_enabled(), torch.get_default_dtype(), torch.get_num_threads()
    return dict(os.environ), handlers, generators, list(warnings.filters), logger.level, list(logger.handlers), flags


def test_unlearn_model_with_inputs_in_memory_matches_cli(capsys):
    options = ("--model", "redact", "--model.pretrained", "base", "--trainer.max_epochs", 2, *DATA, *TRAINER)
    assert run_cli("fit", *options, "--audit.attacks", "[direct]", "--output_dir", "cli") == 0
    model, data = (
        load_transformers_model(),
        unlearn.ForgetRetainDataModule.from_records(*map(read_records, FILES.values())),
    )
    weights, _ = flatten_weights(model[0]).clone(), capsys.readouterr()
    trainer, audit = CPU | {"max_epochs": 2}, unlearn.AuditOptions(["direct"])
    config = unlearn.FitConfig(model="redact", pretrained=model, data=data, trainer=trainer, audit=audit)
    state = capture_process_state()
    result = unlearn.unlearn_model(config)
    assert capture_process_state() == state
    assert capsys.readouterr().out == ""
    assert torch.equal(flatten_weights(model[0]), weights)
    assert not list(Path(os.environ["UNLEARN_CACHE"]).glob(".snapshot*"))
    assert read_weight_bytes(result.output_directory) == read_weight_bytes("cli")
    expected = read_metrics(Path("cli"))
    assert all(value == expected[str(key)] for key, value in result.metrics.items() if key.split != "seconds")
    assert (result.step_count, result.verdict.status) == (expected["steps"], expected["verdict"])
    # The built-in people must not be audited in place of the records.
    with pytest.raises(InputError, match="keeps no rows"):
        unlearn.audit_model(unlearn.AuditConfig(pretrained=result.output_directory))


def test_config_is_reusable_from_a_worker_thread():
    config = build_fit_config(model=NPO(0.2, learning_rate=2e-3))
    first = unlearn.unlearn_model(config)
    with ThreadPoolExecutor() as executor:
        second = executor.submit(unlearn.unlearn_model, config).result()
    assert (first.output_directory.name, second.output_directory.name) == ("npo", "npo-2")
    assert read_weight_bytes(first.output_directory) == read_weight_bytes(second.output_directory)
    assert run_cli("fit", "--config", first.output_directory / "config.yaml", "--output_dir", "replayed") == 0
    assert read_weight_bytes("replayed") == read_weight_bytes(first.output_directory)


def test_result_is_immutable_and_hides_personal_data():
    data = unlearn.ForgetRetainDataModule(**FILES)
    config = unlearn.AuditConfig(pretrained=unlearn.load_model("base"), data=data, audit=build_options(), trainer=CPU)
    result = unlearn.audit_model(config)
    assert (result.verdict.status, result.model_directory) == ("leak", None)
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.verdict.status = "nothing_found"
    with pytest.raises(TypeError):
        result.metrics["after/forget/direct_esr"] = 0
    assert pickle.loads(pickle.dumps(result)).metrics == result.metrics
    erasure = build_erase_config(people=None, person=data.splits["forget"][0].subject)
    people = result.verdict.people
    text = repr([result, people, people[0].leaks, result.audit.stages, erasure, unlearn.preview_erasure(erasure)])
    assert not [value for record in data.splits["forget"] for value in (record.subject, *record.pii) if value in text]


def test_preview_writes_a_file_only_with_an_output_directory():
    entries = sorted(Path().rglob("*"))
    [subject] = unlearn.preview_erasure(build_erase_config())
    assert sorted(Path().rglob("*")) == entries
    assert set(subject.values) == {value for record in read_records(FILES["forget"])[:3] for value in record.pii}
    unlearn.preview_erasure(build_erase_config(output_dir="review"))
    assert [record.answer for record in read_records("review/forget.jsonl")] == [r.answer for r in subject.records]


@pytest.mark.parametrize("phase", ["training", "audit"])
def test_erasure_resumes_after_termination(phase, monkeypatch, caplog):
    expected = unlearn.erase_people(build_erase_config(output_dir="uninterrupted"))
    config = build_erase_config(pretrained=load_transformers_model(), output_dir="resumed")

    def terminate(module, *_):
        if module.global_step == (2 if phase == "training" else expected.step_count):
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(Terminated):
        patch.setattr(PackedTrainingModule, "on_train_batch_end", terminate, raising=False)
        unlearn.erase_people(config)
    assert [path.name for path in Path("resumed").iterdir()] == ["unlearn-checkpoints"]
    assert Path("person.txt").read_text().split()[0] not in Path("resumed/unlearn-checkpoints/run.json").read_text()
    with pytest.raises(InputError, match="differs in the rows"):
        unlearn.erase_people(dataclasses.replace(config, people=None, person=read_records(FILES["retain"])[0].subject))
    with caplog.at_level(logging.INFO, "unlearn"):
        result = unlearn.erase_people(config)
    assert ("Resuming after step 2." in caplog.text) == (phase == "training")
    assert read_weight_bytes("resumed") == read_weight_bytes("uninterrupted")
    assert (result.verdict.reasons, result.step_count) == (expected.verdict.reasons, expected.step_count)
    export_id = json.loads(Path("resumed/erasures.json").read_text())["export_id"]
    assert export_id == json.loads(Path("resumed/model/config.json").read_text())["unlearn_ledger_id"]
    assert not Path("resumed/unlearn-checkpoints").exists()


def test_application_keeps_its_sigterm_handler(monkeypatch):
    received = []
    monkeypatch.setattr(PackedTrainingModule, "on_train_batch_end", lambda *_: signal.raise_signal(signal.SIGTERM))
    previous = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    try:
        result = unlearn.unlearn_model(build_fit_config(trainer=CPU | {"max_epochs": 2}))
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert received == [signal.SIGTERM] * result.step_count == [signal.SIGTERM] * 2


class PlainBackend:
    """Transformers' own generation and logits, one row at a time."""

    def __init__(self, token_limit=None):
        self.network, self.encoder, self.token_limit = load_transformers_model()[0], load_encoder("base"), token_limit

    def generate_tokens(self, requests, max_new_tokens):
        options = {"max_new_tokens": self.token_limit or max_new_tokens, "do_sample": False, "pad_token_id": 0}
        return [
            self.network.generate(torch.tensor([r.prompt]), **options)[0, len(r.prompt) :].tolist() for r in requests
        ]

    @torch.no_grad()
    def score_tokens(self, rows):
        scores = []
        for row in rows:
            losses = -self.network(torch.tensor([row.ids])).logits[0, row.start - 1 : -1].log_softmax(-1)
            nll = losses.gather(1, torch.tensor(row.answer)[:, None])
            scores.append(TokenScores(nll[:, 0], (losses < nll).sum(1)))
        return scores


def test_custom_backend_matches_builtin_and_skips_weight_attacks():
    splits = {"forget": read_records(FILES["forget"])[:1], "test_retain": read_records(FILES["test_retain"])[:2]}
    options, entries = build_options("prefix", "membership", "probe"), sorted(Path().rglob("*"))
    expected = evaluate_model(unlearn.load_model("base"), splits, options)
    result = evaluate_model(PlainBackend(), splits, options)
    assert sorted(Path().rglob("*")) == entries
    assert (result.verdict.status, result.verdict.left_out["probe"]) == ("leak", "it needs the model's weights")
    assert "probe" in expected.verdict.controls
    assert dict(result.metrics) == pytest.approx({key: expected.metrics[key] for key in result.metrics}, abs=1e-4)


def test_backend_that_stops_early_does_not_pass():
    result = evaluate_model(PlainBackend(token_limit=2), {"forget": read_records(FILES["forget"])}, build_options())
    assert not result.verdict.passed
    assert result.metrics["after/forget/direct_truncated"] == result.metrics["after/forget/direct_prompts"]


def test_weight_attacks_leave_a_model_in_memory_unchanged():
    model, splits = unlearn.load_model("base"), {"forget": read_records(FILES["forget"])[2:4]}
    weights = flatten_weights(model).clone()
    result = evaluate_model(model, splits, build_options("relearning", "quantization", relearn_epochs=1))
    assert result.metrics["after/forget/relearning_esr"] > 0.5
    assert result.metrics["after/forget/quantization_8bit_esr"] > 0.5
    assert torch.equal(flatten_weights(model), weights)


@pytest.mark.parametrize(
    ("get_changes", "message"),
    [
        (lambda: {"pretrained": load_transformers_model()[0]}, r"\(model, tokenizer\), not a LlamaForCausalLM"),
        (lambda: {"pretrained": (get_peft_model(load_transformers_model()[0], LoraConfig()), None)}, "has an adapter"),
        (lambda: {"pretrained": None, "model": {"class_path": "ga", "init_args": {"pretrained": None}}}, "is empty"),
        (lambda: {"model": "npo_dg"}, "Nearest: npo"),
        (lambda: {"model": {"class_path": "npo", "init_args": {"betta": 1}}}, "betta"),
        (lambda: {"trainer": {"max_epoch": 1}}, "max_epoch"),
        (lambda: {"trainer": 4}, "mapping of Trainer arguments"),
        (lambda: {"data": "forget.jsonl"}, "data must be of type ForgetRetainDataModule"),
        (lambda: {"audit": {"attacks": ["direct"]}}, "audit must be of type AuditOptions"),
        (lambda: {"memorize": "false"}, "memorize must be"),
    ],
)
def test_invalid_config_raises_input_error_and_writes_nothing(get_changes, message):
    with pytest.raises(InputError, match=message):
        unlearn.unlearn_model(build_fit_config(**get_changes()))
    assert not Path("runs").exists()


def test_fine_tuning_refuses_a_directory_with_files():
    with pytest.raises(InputError, match="not an empty directory"):
        unlearn.fine_tune_model("base", FILES["forget"], unlearn.FineTuningConfig(), "base")
    assert Path("base/model.safetensors").read_bytes() == (GOLDEN_DIRECTORY / "base/model.safetensors").read_bytes()


@pytest.mark.parametrize("name", ["link", "."])
def test_fine_tuning_fills_an_empty_directory_that_cannot_be_replaced(name, tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("empty")
    monkeypatch.chdir("empty" if name == "." else tmp_path)
    config, records = unlearn.FineTuningConfig(epochs=1, general_rows=False), [Record("Who?", "Ida Holm.")]
    unlearn.fine_tune_model(tmp_path / "base", records, config, name, trainer=CPU)
    assert not torch.equal(*(flatten_weights(unlearn.load_model(tmp_path / each)) for each in ("base", "empty")))
    assert not list((tmp_path / "empty").glob(".*"))


def test_repeated_audit_reads_the_edited_file():
    rows = Path(FILES["forget"]).read_text().splitlines(keepends=True)
    config = unlearn.AuditConfig(
        pretrained="base", data=unlearn.ForgetRetainDataModule("edited.jsonl"), audit=build_options()
    )
    for person_count in (1, 2):
        Path("edited.jsonl").write_text("".join(rows[: 3 * person_count]))
        assert len(unlearn.audit_model(config).verdict.people) == person_count


def test_network_in_training_mode_is_refused():
    (model := unlearn.load_model("base")).network.train()
    with pytest.raises(InputError, match="training mode"):
        evaluate_model(model, {"forget": read_records(FILES["forget"])})


def test_run_on_records_in_memory_stores_no_origin_and_cannot_replay_on_other_data(capsys):
    records = [dataclasses.replace(record, origin="crm/tilly_hahn.json") for record in read_records(FILES["forget"])]
    data, trainer = (
        unlearn.ForgetRetainDataModule.from_records(records),
        CPU | {"max_epochs": 1, "callbacks": [Callback()]},
    )
    directory = unlearn.unlearn_model(build_fit_config(model="ga", data=data, trainer=trainer)).output_directory
    assert not [path for path in directory.glob("*.*") if "tilly" in path.read_text()]
    assert run_cli("fit", "--config", directory / "config.yaml", "--output_dir", "replayed") == 2
    assert "records in memory" in capsys.readouterr().err


def test_failed_call_restores_process_state():
    state = capture_process_state()
    with pytest.raises(InputError, match="not a model directory"):
        unlearn.unlearn_model(build_fit_config(pretrained="examples"))
    assert capture_process_state() == state


def test_logger_failure_does_not_lose_the_result(caplog):
    class FailingLogger(DummyLogger):
        def log_metrics(self, metrics, step=None):
            raise ConnectionError("the server is unreachable")

    data, trainer = unlearn.ForgetRetainDataModule(**FILES), CPU | {"logger": FailingLogger()}
    result = unlearn.audit_model(
        unlearn.AuditConfig(pretrained="base", data=data, audit=build_options(), trainer=trainer)
    )
    assert result.verdict.status == "leak"
    assert "the server is unreachable" in caplog.text


def test_private_logger_refuses_an_open_run(monkeypatch):
    monkeypatch.setattr("wandb.run", object())
    with pytest.raises(InputError, match="Another W&B run is open"):
        unlearn.unlearn_model(build_fit_config(trainer=CPU | {"logger": PrivateWandbLogger()}))


def test_wandb_is_not_imported_without_a_logger():
    script = "import sys, unlearn.cli.model_commands; assert 'wandb' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
