"""Files that the release 7af65f5 wrote still open, and its fixed-seed runs still give the same results."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.golden.commands import COMMANDS, ERASE, GOLDEN_DIRECTORY, RESUMABLE, TRAINER
from unlearn import load_model
from unlearn.cli import main
from unlearn.data import read_records

# Another CPU rounds differently, which can change a few generated tokens of a model that was trained here.
WEIGHT_TOLERANCE, LIKELIHOOD_TOLERANCE, METRIC_TOLERANCE = 0.01, 0.01, 0.15


@pytest.fixture(autouse=True)
def working_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(GOLDEN_DIRECTORY, tmp_path / "files"))


def run_command(*arguments):
    return main([str(argument) for argument in arguments])


def read_metrics(directory):
    with open(f"{directory}/metrics.json") as file:  # noqa: PTH123
        return {key: value for key, value in json.load(file).items() if not key.startswith("seconds/")}


def read_weights(directory):
    return torch.cat([weight.flatten() for _, weight in sorted(load_file(f"{directory}/model.safetensors").items())])


def assert_matches_golden_run(directory, name):
    actual, expected = read_metrics(directory), read_metrics(f"runs/{name}")
    assert actual.keys() == expected.keys()
    for key in ("verdict", "verdict/passed", "verdict/attacks", "verdict/left_out", "method", "steps"):
        assert actual.get(key) == expected.get(key)
    for key, value in expected.items():
        if key.endswith("_prompts") or key.startswith("rows/"):
            assert actual[key] == value, key
        elif key.endswith("/probability"):
            assert actual[key] == pytest.approx(value, abs=LIKELIHOOD_TOLERANCE), key
        elif isinstance(value, float) and key.count("/") <= 2:
            assert actual[key] == pytest.approx(value, abs=METRIC_TOLERANCE, rel=METRIC_TOLERANCE), key
    if name != "audit":
        model = "model/assistant" if name == "whp" else "model"
        golden = read_weights(f"runs/{name}/{model}")
        error = (read_weights(f"{directory}/{model}") - golden).norm()
        assert error <= WEIGHT_TOLERANCE * (golden - read_weights("base")).norm()


@pytest.mark.parametrize("name", COMMANDS)
def test_command_reproduces_golden_run(name):
    assert run_command(*COMMANDS[name], "--output_dir", "new") == (3 if name in ("audit", "erase") else 0)
    assert_matches_golden_run("new", name)


@pytest.mark.parametrize("name", RESUMABLE)
def test_golden_checkpoint_resumes(name, capsys):
    assert run_command(*COMMANDS[name], "--output_dir", f"unfinished/{name}") == 0
    assert "Resuming after step 4." in capsys.readouterr().out
    assert_matches_golden_run(f"unfinished/{name}", name)


def test_golden_config_reproduces_its_run():
    assert run_command("fit", "--config", "runs/permu_tok/config.yaml", "--output_dir", "new") == 0
    assert_matches_golden_run("new", "permu_tok")


@pytest.mark.parametrize("name", ["permu_tok", "redact", "whp", "erase"])
def test_golden_run_directory_loads_as_a_model(name):
    assert len(load_model(f"runs/{name}").networks) == (2 if name == "whp" else 1)


def test_golden_ledger_is_continued():
    second_person = read_records("forget.jsonl")[-1].subject
    options = ("--person", second_person, "--audit.attacks", "[direct]", *TRAINER)
    assert run_command(*ERASE, "--pretrained", "runs/erase", *options, "--output_dir", "new") in (0, 3)
    assert read_metrics("new")["earlier/people"] == 1
    assert len(read_records("new/cleaned_corpus/corpus.jsonl")) == len(read_records("corpus.jsonl")) - 6
