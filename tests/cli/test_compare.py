import csv
import os
import shutil
import signal

import pytest
import yaml

from tests.helpers import KNOWLEDGE_SET, ROOT, read_metrics, run_cli, start_cli, wait_for_exit

MARKUP_LABEL = "=1+1 | <script>"


def write_experiment(directory, model, **changes):
    """Write experiment.yaml into `directory`, and return the command that runs it."""
    options = {
        "data": {"people": 4, "rows_per_person": 2, "forget_people": 1, "test_retain_people": 1},
        "recipe": {"epochs": 2, "general_rows": False},
        "model.pretrained": str(model),
        "trainer.max_epochs": 1,
        "audit.attacks": ["direct"],
        "audit.real_authors": str(KNOWLEDGE_SET),
        "audit.world_facts": str(KNOWLEDGE_SET),
    }
    settings = {
        MARKUP_LABEL: {},
        "too large": {"device_memory_gb": 0.1, "model.beta": 0.2},
        "slow": {"model.beta": 0.5},
    }
    experiment = {"name": "trial", "methods": ["npo_gd"], "settings": settings, "options": options} | changes
    (path := directory / "experiment.yaml").write_text(yaml.safe_dump(experiment, sort_keys=False))
    return ("compare", "--config", path, "--output_dir", directory / "out")


def read_table(directory):
    with (directory / "table.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_compare_shares_controls_continues_after_failure_and_skips_finished_runs(
    small_model, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("UNLEARN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("WANDB_SERVICE", raising=False)  # An earlier test's service has another working directory.
    monkeypatch.chdir(tmp_path)
    command, output_directory = write_experiment(tmp_path, small_model), tmp_path / "out"
    assert run_cli(*command, "--wandb", "project") == 1
    assert "1 of 3 runs failed" in capsys.readouterr().err
    assert [(row["method"], row["setting"], row["runs"], row["failed"]) for row in read_table(output_directory)] == [
        ("Before", "", "1", "0"),
        ("Retain model", "", "1", "0"),
        ("npo_gd", f"'{MARKUP_LABEL}", "1", "0"),
        ("npo_gd", "too large", "0", "1"),
        ("npo_gd", "slow", "1", "0"),
    ]
    assert "<script>" not in (output_directory / "report.html").read_text()
    assert r"=1+1 \| \<script>" in (output_directory / "table.md").read_text()
    assert [len([*model.glob("findings-*")]) for model in (tmp_path / "cache/memorized").iterdir()] == [1, 1]
    runs = {path.parent: path.stat().st_mtime_ns for path in output_directory.glob("runs/*/metrics.json")}
    first, second = ({k: v for k, v in read_metrics(run).items() if k.startswith(("before", "retain"))} for run in runs)
    assert first == second
    assert float(read_table(output_directory)[0]["forget/fluency"]) == first["before/forget/fluency"]
    assert [b"trial" in path.read_bytes() for path in tmp_path.glob("wandb/offline-run-*/*.wandb")] == [True] * 2

    assert run_cli(*command, "--settings", '{"renamed": {"model.beta": 0.5}}') == 0
    assert [row["setting"] for row in read_table(output_directory)] == ["", "", "renamed"]
    assert runs == {path.parent: path.stat().st_mtime_ns for path in output_directory.glob("runs/*/metrics.json")}


def test_changed_weights_at_same_path_invalidate_finished_run(small_model, random_model, tmp_path, capsys):
    shutil.copytree(small_model, tmp_path / "model")
    command = write_experiment(tmp_path, tmp_path / "model", settings={"own": {"memorize": False}})
    assert run_cli(*command, "--keep_models", "false") == 0
    assert not [*tmp_path.glob("out/runs/*/model")]
    for source, is_finished in ((small_model, True), (random_model(), False)):
        shutil.copytree(source, tmp_path / "model", dirs_exist_ok=True)
        capsys.readouterr()
        assert run_cli(*command, "--dry_run") == 0
        assert ("finished earlier" in capsys.readouterr().out) == is_finished


@pytest.mark.slow
def test_sigterm_terminates_child_process(random_model, tmp_path):
    process = start_cli(*write_experiment(tmp_path, random_model()), start_new_session=True)
    while not [*tmp_path.glob("out/runs/.*partial*")]:
        assert process.poll() is None
    process.terminate()
    assert wait_for_exit(process)[0] == 128 + signal.SIGTERM
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"methods": ["npo_gd", "permu_tock"], "settings": {}}, "Nearest: permu_tok"),
        ({"settings": {"mine": {"model.betta": 1}}}, "npo_gd, mine:"),
        ({"settings": {"mine": {"data.seed": 1}}}, "compare sets data.seed"),
        ({"seeds": [0, 0]}, "twice"),
        ({"seeds": []}, "number of runs"),
        ({"methods": [], "settings": {}}, "Name what to compare"),
        ({"method": "npo"}, "method"),
    ],
)
def test_invalid_experiment_is_rejected_before_first_run(random_model, tmp_path, capsys, changes, message):
    assert run_cli(*write_experiment(tmp_path, random_model(), **changes)) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_report_of_other_command_is_not_overwritten(random_model, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/report.html").write_text("mine")
    assert run_cli(*write_experiment(tmp_path, random_model())) == 2
