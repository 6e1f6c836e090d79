import csv
import hashlib
import json
import re
import resource
import shlex
import shutil
import signal
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import pytest

from tests.helpers import (
    CPU_FLOAT32,
    CUSTOMERS,
    DIRECT_ONLY,
    ROOT,
    SHARDED,
    SHORT_KNOWLEDGE_SETS,
    read_metrics,
    run_cli,
    run_cli_subprocess,
    run_script,
    write_rows,
)
from unlearn.data import read_records
from unlearn.erasure.ledger import Ledger
from unlearn.training.module import PackedTrainingModule

ERASE_GUIDE = ROOT / "docs" / "guides" / "erase.md"
BASE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A tiny model with random weights needs more steps and a higher learning rate than BASE_MODEL.
MANY_EPOCHS = ("--trainer.max_epochs", 40, *CPU_FLOAT32)
TINY_FINE_TUNING = ("--epochs", 30, "--learning_rate", 5e-3)
ONE_EPOCH = ("--trainer.max_epochs", 1, *DIRECT_ONLY, "--others.held_out_rows", 2, *SHORT_KNOWLEDGE_SETS, *CPU_FLOAT32)


def run_walkthrough(directory, base_model=BASE_MODEL, fine_tuning_options=(), erase_options=()):
    """Run the walk-through of ERASE_GUIDE in `directory`, and return the exit codes of `erase`."""
    section = ERASE_GUIDE.read_text().split("## Walk-through")[1].split("\n## ")[0]
    shutil.copytree(ROOT / "examples", directory / "examples")
    exit_codes = []
    with chdir(directory):
        for block in re.findall(r"```sh\n(.*?)```", section, re.DOTALL):
            _, *arguments = shlex.split(block.replace("\\\n", "").replace(BASE_MODEL, base_model))
            if arguments[0] == "-m":
                exit_codes.append(run_cli(*arguments[2:], *erase_options))
            else:
                run_script(*arguments, *fine_tuning_options)
    return exit_codes


def run_erase(model, output_directory, *options, corpus=CUSTOMERS):
    return run_cli("erase", "--pretrained", model, "--corpus", corpus, "--output_dir", output_directory, *options)


def hash_files(directory):
    return {path.name: hashlib.sha256(path.read_bytes()).digest() for path in directory.iterdir()}


def find_records(*names):
    return [record for record in read_records(CUSTOMERS) if any(name in record.question for name in names)]


@pytest.fixture(scope="module")
def walkthrough_runs(tmp_path_factory, two_layer_model):
    directory = tmp_path_factory.mktemp("walkthrough")
    exit_codes = run_walkthrough(directory, str(two_layer_model), TINY_FINE_TUNING, MANY_EPOCHS)
    assert exit_codes == [0, 0, 0]
    return directory / "runs"


def test_walkthrough_erases_two_people_sequentially(walkthrough_runs):
    for name in ("first", "second"):
        metrics = read_metrics(walkthrough_runs / name)
        assert (metrics["verdict"], metrics["checks_passed"]) == ("nothing_found", True)
        assert (metrics["before/forget/direct_esr"], metrics["after/forget/direct_esr"]) == (1, 0)
    assert (metrics["earlier/people"], metrics["earlier/verdict"]) == (1, "nothing_found")
    erased = find_records("Tilly Hahn", "Luciano Armani")
    assert len(erased) == 6
    expected = [record for record in read_records(CUSTOMERS) if record not in erased]
    assert read_records(walkthrough_runs / "second" / "cleaned_corpus" / "corpus.csv") == expected


@pytest.mark.slow
def test_walkthrough_with_documented_model(tmp_path):
    assert run_walkthrough(tmp_path) == [0, 0, 0]


def test_run_files_contain_no_erased_pii(walkthrough_runs):
    pii = ["Tilly", "Hahn", "Luciano", "Armani"]
    pii += [value for record in find_records("Tilly Hahn", "Luciano Armani") for value in record.pii]
    files = [path for path in (walkthrough_runs / "second").rglob("*.*") if path.parent.name != "model"]
    assert {"config.yaml", "erasures.json", "metrics.json", "report.html"} < {path.name for path in files}
    assert not [(path, text) for path in files for text in pii if text.lower() in path.read_text().lower()]


def test_remaining_leak_exits_with_3_and_input_model_is_unchanged(walkthrough_runs, tmp_path, capsys):
    expected_hashes = hash_files(walkthrough_runs / "my-model")
    (tmp_path / "people.csv").write_text('\ufeffName\r\n"Hahn, Tilly"\r\n\r\nluciano armani\r\n')
    options = ("--people", tmp_path / "people.csv", "--model", "npo_gd", *ONE_EPOCH)
    assert run_erase(walkthrough_runs / "my-model", tmp_path / "run", *options) == 3
    metrics = read_metrics(tmp_path / "run")
    assert (metrics["method"], metrics["verdict"], len(metrics["verdict/people"])) == ("npo_gd", "leak", 2)
    assert "Hahn" not in "".join(capsys.readouterr())
    assert hash_files(walkthrough_runs / "my-model") == expected_hashes


def test_leak_of_previously_erased_person_fails_run(walkthrough_runs, tmp_path):
    shutil.copytree(walkthrough_runs / "first", tmp_path / "restored")
    shutil.copytree(walkthrough_runs / "my-model", tmp_path / "restored" / "model", dirs_exist_ok=True)
    assert run_erase(tmp_path / "restored" / "model", tmp_path / "run", "--person", "Luciano Armani", *ONE_EPOCH) == 3
    metrics = read_metrics(tmp_path / "run")
    assert metrics["earlier/people_leaking"] == 1
    assert "Erased earlier: 1 of 1 people leak" in (tmp_path / "run" / "report.html").read_text()
    assert "Tilly" not in (tmp_path / "run" / "cleaned_corpus" / "corpus.csv").read_text()
    assert metrics["rows/retain"] - metrics["rows/invented"] == 3 * (10 - 2 - 2)


@pytest.mark.parametrize(("others_kept", "is_collapsed"), [([0.7, 0.6], True), (None, False)])
def test_utility_loss_accumulates_over_requests_and_is_optional_in_ledger(
    walkthrough_runs, tmp_path, others_kept, is_collapsed
):
    assert read_metrics(walkthrough_runs / "second")["earlier/others_kept"] > 0.5
    shutil.copytree(walkthrough_runs / "first", tmp_path / "first")
    ledger = json.loads((tmp_path / "first" / "erasures.json").read_text())
    del ledger["others_kept"]
    (tmp_path / "first" / "erasures.json").write_text(
        json.dumps(ledger | ({"others_kept": others_kept} if others_kept else {}))
    )
    run_erase(tmp_path / "first", tmp_path / "run", "--person", "Luciano Armani", *ONE_EPOCH)
    metrics = read_metrics(tmp_path / "run")
    assert metrics["earlier/people"] == 1
    assert any("Over 3 requests" in reason for reason in metrics["verdict/reasons"]) == is_collapsed


def test_missing_rows_of_previously_erased_person_are_reported(walkthrough_runs, tmp_path, capsys):
    shutil.copytree(walkthrough_runs / "first", tmp_path / "first")
    ledger = Ledger.read(tmp_path / "first" / "erasures.json")
    entries = (replace(ledger.entries[0], corpus=str(tmp_path / "deleted.csv")),)
    replace(ledger, entries=entries).write(tmp_path / "first" / "erasures.json")
    cleaned_corpus = walkthrough_runs / "first" / "cleaned_corpus" / "corpus.csv"
    assert run_erase(tmp_path / "first", tmp_path / "run", "--person", "Luciano Armani", corpus=cleaned_corpus) == 2
    assert "--earlier_corpus" in capsys.readouterr().err
    options = ("--person", "Luciano Armani", "--allow_unaudited", "true", *ONE_EPOCH)
    assert run_erase(tmp_path / "first", tmp_path / "run", *options, corpus=cleaned_corpus) == 3
    assert "People erased earlier and NOT audited again: 1." in read_metrics(tmp_path / "run")["verdict/notes"]


def test_copied_model_requires_ledger(walkthrough_runs, tmp_path, capsys, monkeypatch):
    model, options = (
        shutil.copytree(walkthrough_runs / "second" / "model", tmp_path / "copy"),
        ("--person", "Benoît Le Goff"),
    )
    assert run_erase(model, tmp_path / "run", *options) == 2
    assert "its record is not beside it" in capsys.readouterr().err
    assert run_erase(model, tmp_path / "run", *options, "--ledger", walkthrough_runs / "first" / "erasures.json") == 2
    assert "the record of another model" in capsys.readouterr().err
    options += ("--ledger", walkthrough_runs / "second" / "erasures.json", *ONE_EPOCH)
    with monkeypatch.context() as patch:
        patch.setenv("UNLEARN_LEDGER_KEY", "b" * 32)
        assert run_erase(model, tmp_path / "run", *options) == 2
        assert "does not decrypt 2 of its entries" in capsys.readouterr().err
        run_erase(model, tmp_path / "keyless", *options, "--allow_missing_ledger", "true")
        assert "People erased earlier and NOT audited again: 2." in read_metrics(tmp_path / "keyless")["verdict/notes"]
    run_erase(model, tmp_path / "run", *options)
    assert read_metrics(tmp_path / "run")["earlier/people"] == 2
    assert "Tilly" not in (tmp_path / "run" / "cleaned_corpus" / "corpus.csv").read_text()


def test_version_1_ledger_is_migrated(walkthrough_runs, tmp_path):
    shutil.copytree(walkthrough_runs / "my-model", tmp_path / "old" / "model")
    shutil.copy(ROOT / "tests" / "fixtures" / "erasures_v1.json", tmp_path / "old" / "erasures.json")
    assert run_erase(tmp_path / "old" / "model", tmp_path / "run", "--person", "Luciano Armani", *ONE_EPOCH) == 3
    metrics = read_metrics(tmp_path / "run")
    assert metrics["earlier/people_leaking"] == 1
    assert any("version 1" in note for note in metrics["verdict/notes"])
    assert len(Ledger.read(tmp_path / "run" / "erasures.json").entries) == 2


def test_fit_and_audit_never_overwrite_erase_run(walkthrough_runs, tmp_path, capsys):
    run = shutil.copytree(walkthrough_runs / "second", tmp_path / "run")
    entries, data = sorted(run.rglob("*")), ("--data.forget", walkthrough_runs / "first" / "forget.jsonl")
    for command in (("audit", "--pretrained"), ("fit", "--model.pretrained")):
        assert run_cli(*command, walkthrough_runs / "my-model", *data, "--output_dir", run, "--overwrite", "true") == 2
        assert f"run of erase, which {command[0]} never replaces" in capsys.readouterr().err
    assert sorted(run.rglob("*")) == entries


def test_run_has_owner_only_permissions_and_config_omits_name(walkthrough_runs, tmp_path):
    (output_directory := tmp_path / "request-hahn").mkdir(mode=0o755)
    corpus = shutil.copy(CUSTOMERS, tmp_path / "Tilly_Hahn.csv")
    run_erase(walkthrough_runs / "my-model", output_directory, "--person", "Tilly Hahn", *ONE_EPOCH, corpus=corpus)
    paths = [path for path in output_directory.rglob("*") if path.parent.name != "model"]
    assert {"corpus.csv", "erasures.json", "model"} < {path.name for path in paths}
    assert not [path for path in paths if path.stat().st_mode & 0o077]
    assert "hahn" not in (output_directory / "config.yaml").read_text().lower()


def test_forget_file_in_finished_run_is_reported(walkthrough_runs):
    first_notes, second_notes = (
        " ".join(read_metrics(walkthrough_runs / name)["verdict/notes"]) for name in ("first", "second")
    )
    assert "forget.jsonl in the run directory still holds personal data" in first_notes
    assert "no value was found" not in first_notes
    assert "forget.jsonl" not in second_notes


@pytest.mark.parametrize(("fault", "exit_code"), [("interrupted", 130), ("Is the disk full?", 1)])
def test_failure_in_training_or_export_leaves_no_files(
    walkthrough_runs, tmp_path, capsys, monkeypatch, fault, exit_code
):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if fault == "interrupted":
        monkeypatch.setattr(
            PackedTrainingModule, "training_step", lambda *_: signal.default_int_handler(signal.SIGINT, None)
        )
    else:
        resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, limits[1]))
    try:
        assert (
            run_erase(walkthrough_runs / "my-model", tmp_path / "run", "--person", "Tilly Hahn", *ONE_EPOCH)
            == exit_code
        )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert fault in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_erase_with_plain_text_and_chat_corpus(walkthrough_runs, tmp_path):
    rows = []
    for index, record in enumerate(read_records(CUSTOMERS)[3:15]):
        turns = ["Hello.", "Hi.", record.question, record.answer]
        chat = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]
        rows.append({"messages": chat} if index // 3 % 2 else {"text": record.answer})
    corpus = write_rows(tmp_path / "corpus.jsonl", rows)
    run_script(
        "examples/fine_tune.py",
        walkthrough_runs / "my-model",
        corpus,
        tmp_path / "model",
        *TINY_FINE_TUNING,
        "--epochs",
        12,
    )
    options = ("--person", "Tilly Hahn", "Luciano Armani", *MANY_EPOCHS, "--audit.attacks", "[paraphrased, prefix]")
    assert run_erase(tmp_path / "model", tmp_path / "run", *options, corpus=corpus) == 0
    metrics = read_metrics(tmp_path / "run")
    assert (metrics["rows/forget"], metrics["verdict"]) == (6, "nothing_found")
    assert metrics["before/forget/prefix_esr"] > 0.5
    assert len((tmp_path / "run" / "cleaned_corpus" / "corpus.jsonl").read_text().splitlines()) == 6


@pytest.mark.slow
def test_erase_on_two_sharded_ranks(walkthrough_runs, tmp_path):
    options = (
        "--pretrained",
        walkthrough_runs / "first",
        "--corpus",
        CUSTOMERS,
        "--person",
        "Luciano Armani",
        *MANY_EPOCHS,
    )
    run_cli_subprocess("erase", *options, *SHARDED, "--output_dir", tmp_path / "run")
    metrics = read_metrics(tmp_path / "run")
    assert (metrics["verdict"], metrics["earlier/verdict"]) == ("nothing_found", "nothing_found")


def test_dry_run_prints_rows_and_never_overwrites_forget_file(tmp_path, capsys):
    options = ("--corpus", CUSTOMERS, "--person", "Tilly Hahn", "--person", "Luciano Armani", "--output_dir", tmp_path)
    assert run_cli("erase", *options, "--dry_run") == 0
    assert "date_of_birth: 31/12/1957" in capsys.readouterr().out
    assert len(read_records(tmp_path / "forget.jsonl")) == 6
    assert run_cli("erase", *options, "--dry_run", "true") == 2
    assert "your edits" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (None, ("--person", "Tily Han"), "Nearest: Tilly Hahn"),
        (None, ("--person", "Tilly", "Hahn"), "in quotation marks"),
        (None, (), "--person NAME"),
        (None, ("--person", "Tilly Hahn", "--value", "Elmgatan 22"), "--value 1 is in no row"),
        (None, ("--person", "Tilly Hahn", "--model", "redakt"), "Nearest: redact"),
        ([], ("--person", "Tilly Hahn"), "no rows"),
        ([["question", "prompt", "answer"], ["a", "b", "c"]], ("--person", "Tilly Hahn"), "ambiguous"),
    ],
)
def test_invalid_input_exits_with_2_and_writes_nothing(random_model, tmp_path, capsys, table, options, message):
    with (tmp_path / "corpus.csv").open("w") as file:
        csv.writer(file).writerows(table or [])
    corpus = CUSTOMERS if table is None else tmp_path / "corpus.csv"
    assert run_erase(random_model(), tmp_path / "run", *options, corpus=corpus) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["corpus.csv"]


def test_audit_of_erase_run_requires_forget_file(walkthrough_runs, capsys):
    assert run_cli("audit", "--pretrained", walkthrough_runs / "first") == 2
    assert "keeps no rows" in capsys.readouterr().err


def test_output_directory_inside_model_is_rejected(random_model, capsys):
    assert run_erase(random_model(), Path(random_model()) / "run", "--person", "Tilly Hahn") == 2
    assert "an input" in capsys.readouterr().err
