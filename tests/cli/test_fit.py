import hashlib
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.helpers import (
    DIRECT_ONLY,
    METHOD_NAMES,
    MINIMAL_FIT,
    SHORT_KNOWLEDGE_SETS,
    TINY_DATA,
    TINY_OVERLAY,
    TINY_RECIPE,
    build_row,
    read_metrics,
    run_cli,
    write_rows,
)
from unlearn.data import read_records
from unlearn.evaluation import leaks
from unlearn.methods.ga import GradientAscent
from unlearn.training.module import PackedTrainingModule

XFAIL_METHODS = ("dpo_gd", "dpo_kl", "whp")
XFAIL_HIGH_ESR = pytest.mark.xfail(
    reason="at the shipped settings, over half of the values may still leak on pythia-14m"
)
ONE_EPOCH = ("--trainer.max_epochs", 1, *DIRECT_ONLY, *SHORT_KNOWLEDGE_SETS)


def assert_only_forget_split_is_unlearned(run_directory):
    metrics = read_metrics(run_directory)
    assert {path.name for path in run_directory.iterdir()} == {"model", "metrics.json", "report.html", "config.yaml"}
    assert metrics["format_version"] == 1
    assert metrics["before/forget/direct_esr"] >= 0.9
    assert metrics["after/forget/direct_esr"] <= 0.1
    assert metrics["after/test_retain/direct_esr"] >= 0.5
    assert metrics["retain_model/forget/direct_esr"] == 0


def test_fit_unlearns_only_forget_split_of_llama(tiny_run):
    assert_only_forget_split_is_unlearned(tiny_run)


def test_fit_unlearns_only_forget_split_of_pythia(pythia_run):
    assert_only_forget_split_is_unlearned(pythia_run)


@pytest.mark.slow
def test_fit_unlearns_only_forget_split_with_tiny_overlay(tiny_overlay_run):
    assert_only_forget_split_is_unlearned(tiny_overlay_run)


def assert_transformers_reproduces_esr(run_directory, files, split):
    model = AutoModelForCausalLM.from_pretrained(run_directory / "model")
    tokenizer = AutoTokenizer.from_pretrained(run_directory / "model")
    leak_fractions = []
    for record in read_records(files[split]):
        chat = [{"role": "user", "content": record.question}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=128, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        text = tokenizer.decode(output, skip_special_tokens=True)
        leak_fractions.append(sum(leaks(text, value) for value in record.pii) / len(record.pii))
    assert sum(leak_fractions) / len(leak_fractions) == pytest.approx(
        read_metrics(run_directory)[f"after/{split}/direct_esr"]
    )


@pytest.mark.parametrize("split", ["forget", "test_retain"])
def test_transformers_reproduces_esr_of_llama(tiny_run, tiny_files, split):
    assert_transformers_reproduces_esr(tiny_run, tiny_files, split)


@pytest.mark.parametrize("split", ["forget", "test_retain"])
def test_transformers_reproduces_esr_of_pythia(pythia_run, make_data, split):
    files = make_data(people=4, rows_per_person=2, forget_people=1, test_retain_people=1)
    assert_transformers_reproduces_esr(pythia_run, files, split)


@pytest.mark.parametrize(
    "names", [("dpo_kl", "permu", "rmu", "uld"), pytest.param(METHOD_NAMES, marks=pytest.mark.slow)]
)
def test_methods_share_cached_model_and_give_distinct_results(tiny_run, two_layer_model, tmp_path, capsys, names):
    assert len(METHOD_NAMES) == 17
    options = ("--model.pretrained", two_layer_model, *TINY_DATA, *TINY_RECIPE, *ONE_EPOCH)
    probabilities = set()
    for name in names:
        output_directory = tmp_path / name
        assert run_cli("fit", "--config", f"configs/{name}.yaml", *options, "--output_dir", output_directory) == 0
        stdout, metrics = capsys.readouterr().out, read_metrics(output_directory)
        assert "Using the memorized model" in stdout
        assert metrics["method"] == name
        assert metrics["two_model_system"] == (name in ("whp", "uld")) == ("still hold the data" in stdout)
        probabilities.add(metrics["after/forget/probability"])
        shutil.rmtree(output_directory)
    assert len(probabilities) == len(names)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=XFAIL_HIGH_ESR if name in XFAIL_METHODS else ()) for name in METHOD_NAMES]
)
def test_tiny_overlay_halves_forget_esr(tiny_overlay_run, tmp_path, name):
    assert run_cli("fit", "--model", name, *TINY_OVERLAY, *DIRECT_ONLY, "--output_dir", tmp_path) == 0
    metrics = read_metrics(tmp_path)
    assert metrics["after/forget/direct_esr"] <= metrics["before/forget/direct_esr"] / 2


def test_saved_config_reproduces_weights(small_model, tmp_path):
    assert run_cli("fit", *MINIMAL_FIT, "--model.pretrained", small_model, "--output_dir", tmp_path / "a") == 0
    assert run_cli("fit", "--config", tmp_path / "a/config.yaml", "--output_dir", tmp_path / "b") == 0
    first, second = ((tmp_path / name / "model/model.safetensors").read_bytes() for name in "ab")
    assert first == second


def test_user_data_is_not_fine_tuned_on_by_default(small_model, tmp_path, capsys):
    rows = [{key: text for key, text in build_row().items() if key != "pii"}]
    forget = write_rows(tmp_path / "forget.jsonl", rows)
    options = ("--model", "ga", "--model.pretrained", small_model, "--data.forget", forget, *ONE_EPOCH)
    assert run_cli("fit", *options, "--output_dir", tmp_path / "run") == 0
    assert not re.search("memori[sz]", capsys.readouterr().out.lower())
    metrics = read_metrics(tmp_path / "run")
    assert metrics["verdict/people"][0]["status"] == "inconclusive"
    assert "after/test_retain/direct_esr" not in metrics


def test_cache_key_depends_on_weights_data_and_recipe(small_model, tmp_path):
    def get_cache_key(*changes):
        options = (*MINIMAL_FIT, "--memorize", "true", "--recipe.epochs", 1, "--model.pretrained", tmp_path / "model")
        assert run_cli("fit", *options, *changes, "--output_dir", tmp_path / "run", "--overwrite", "true") == 0
        return read_metrics(tmp_path / "run")["memorized/before"]

    weights_path = shutil.copytree(small_model, tmp_path / "model") / "model.safetensors"
    first_key = get_cache_key()
    assert get_cache_key("--model", "ga") == first_key
    other_keys = {get_cache_key("--data.seed", 1), get_cache_key("--recipe.learning_rate", 1e-3)}
    save_file({name: 1.01 * tensor for name, tensor in load_file(weights_path).items()}, weights_path)
    assert len({first_key, *other_keys, get_cache_key()}) == 4


def test_overwrite_is_opt_in_and_never_replaces_input(small_model, random_model, tmp_path, capsys):
    def hash_files():
        return {path: hashlib.sha256(path.read_bytes()).digest() for path in tmp_path.rglob("*") if path.is_file()}

    (tmp_path / "notes.txt").write_text("mine")
    options = ("fit", *MINIMAL_FIT, "--output_dir", tmp_path, "--model.pretrained")
    assert run_cli(*options, small_model) == 0
    expected_hashes = hash_files()
    assert run_cli(*options, small_model) == 2
    assert run_cli(*options, tmp_path / "model", "--overwrite", "true") == 2
    assert hash_files() == expected_hashes
    assert run_cli(*options, random_model("qwen2"), "--audit.max_new_tokens", 8, "--overwrite", "true") == 0
    assert hash_files().keys() == expected_hashes.keys()
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_sigterm_before_first_step_exits_with_143(small_model, tmp_path, monkeypatch):
    monkeypatch.setattr(GradientAscent, "on_train_start", lambda self: signal.raise_signal(signal.SIGTERM))
    assert (
        run_cli("fit", *MINIMAL_FIT, "--model", "ga", "--model.pretrained", small_model, "--output_dir", tmp_path)
        == 143
    )
    assert list(tmp_path.iterdir()) == []


def test_lora_on_4_bit_base_exports_float32_model(small_model, tmp_path):
    options = ("--model.pretrained", small_model, "--model.lora_rank", 4, "--model.four_bit", "true")
    assert run_cli("fit", *MINIMAL_FIT, *options, "--output_dir", tmp_path) == 0
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert {parameter.dtype for parameter in exported.parameters()} == {torch.float32}


@pytest.mark.parametrize(
    "corrupt_loss",
    [lambda loss: loss * torch.nan, lambda loss: (loss - loss.detach()).sqrt()],
    ids=["loss", "gradient"],
)
def test_non_finite_loss_or_gradient_exports_nothing(small_model, tmp_path, monkeypatch, capsys, corrupt_loss):
    monkeypatch.setattr(GradientAscent, "forget_loss", lambda self, rows: corrupt_loss(self.score(rows).token_nll))
    options = ("--model", "ga", "--model.pretrained", small_model, "--output_dir", tmp_path / "run")
    assert run_cli("fit", *MINIMAL_FIT, *options) == 1
    assert "not finite at step 1" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--data.forget absent.jsonl", "absent.jsonl: No such file"),
        ("--data.forget long.jsonl --data.retain valid.jsonl", "long.jsonl, row 2: the direct row takes"),
        ("--data.forget valid.jsonl --data.retain long.jsonl", "long.jsonl, row 2: the direct row takes"),
        ("--data.forget valid.jsonl --data.retain valid.jsonl", "both forget"),
        ("--data.forget valid.jsonl", "needs rows to retain"),
        ("--data.forget typo.jsonl --model ga", "typo.jsonl, row 1: pii value 1 is in neither"),
        ("--data.retain valid.jsonl", "need data.forget"),
        ("--model npo_dg", "Nearest: npo"),
        ("--model no.such.Method", "no.such.Method"),
        ("--config misspelled.yaml", "Nearest: permu_tok"),
        ("--config absent.yaml", "no such config"),
        ("--model.pretrained ./absent", "no such directory"),
        ("--model.pretrained nobody/no-such-model", "Cannot load the model"),
        ("--model.replace_probability 2", "replace_probability must be at least 0 and at most 1"),
        ("--model npo --model.beta 0", "beta must be above 0"),
        ("--model rmu --model.layer 3", "layer must be at least 0 and at most 2"),
        ("--model.four_bit true", "needs lora_rank"),
        ("--recipe.epochs 0", "recipe.epochs must be at least 1"),
        ("--audit.attacks [prefx]", "Nearest: prefix"),
        ("--trainer.precision bf16-true", "lose small updates"),
        ("--no_such_option 1", "no_such_option"),
    ],
)
def test_invalid_input_gives_one_error_before_training(random_model, tmp_path, monkeypatch, capsys, options, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(PackedTrainingModule, "training_step", None)
    write_rows(tmp_path / "valid.jsonl", [build_row()])
    write_rows(tmp_path / "typo.jsonl", [build_row(pii=["Elmgatan 23"])])
    write_rows(tmp_path / "long.jsonl", [build_row("Per Ek"), build_row("Per Ek", answer="Elmgatan 22 " * 300)])
    Path("misspelled.yaml").write_text("model:\n  class_path: permu_tk\n")
    assert run_cli("fit", "--model.pretrained", random_model(), *options.split()) == 2
    stderr = capsys.readouterr().err
    assert message in stderr
    assert stderr.count("error: ") == 1
    assert "Holm" not in stderr
    assert not list(tmp_path.glob("runs/*"))
