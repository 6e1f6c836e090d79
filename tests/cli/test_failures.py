"""A failure gives one error message and an exit code, and leaves no personal data on disk."""

import json
import shutil
import signal
import time

import httpx2
import pytest
from filelock import FileLock
from transformers import AutoConfig

from tests.helpers import CUSTOMERS, MINIMAL_FIT, run_cli, start_cli, wait_for_exit


def run_fit(model, output_directory, *options):
    return run_cli("fit", *MINIMAL_FIT, "--model.pretrained", model, "--output_dir", output_directory, *options)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("person: [Tilly Hahn]\nperson: [Luciano Armani]\n", (), "line 2: the key 'person' is given twice"),
        ("person: [Tilly Hahn]\naudit:\n  seed: 1\n  'seed': 2\n", (), "line 4: the key 'seed' is given twice"),
        ("person: [Tilly Hahn\n", (), "cannot be read as YAML"),
        ("person: [Tilly Hahn]\n", ("--person", "Luciano Armani"), "person is given twice"),
        ("batch_size: 2\n", ("--people", CUSTOMERS, "--people", CUSTOMERS), "people is given twice"),
        ("person: [Tilly Hahn]\n", ("--columns={text: a, text: b}",), "the key 'text' is given twice"),
    ],
)
def test_duplicate_setting_is_rejected(tmp_path, capsys, text, options, message):
    (tmp_path / "request.yaml").write_text(text)
    options += ("--config", tmp_path / "request.yaml", "--corpus", CUSTOMERS, "--dry_run")
    assert run_cli("erase", *options, "--output_dir", tmp_path / "run") == 2
    stderr = capsys.readouterr().err
    assert message in stderr
    assert "Hahn" not in stderr


def test_newer_format_version_is_rejected(small_model, tmp_path, capsys):
    run = tmp_path / "run"
    assert run_fit(small_model, run, "--model", "whp") == 0
    for path in (run / "metrics.json", run / "model" / "pair.json"):
        original = path.read_text()
        path.write_text(json.dumps(json.loads(original) | {"format_version": 2}))
        assert run_cli("audit", "--pretrained", run, "--output_dir", tmp_path / "audit") == 2
        assert f"{path}: format_version is 2" in capsys.readouterr().err
        if path.name == "metrics.json":
            assert run_fit(small_model, run, "--overwrite", "true") == 2
        path.write_text(original)
    assert (
        run_cli("audit", "--pretrained", small_model, "--data.pool", CUSTOMERS, "--output_dir", run, "--overwrite=true")
        == 2
    )
    assert (run / "model").is_dir()


@pytest.mark.parametrize("change", [{"hidden_size": "64"}, {"num_hidden_layers": None}, {"hidden_act": "sliu"}])
def test_mistyped_config_field_exits_with_2(random_model, tmp_path, capsys, change):
    path = shutil.copytree(random_model(), tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert run_fit(path.parent, tmp_path / "run") == 2
    stderr = capsys.readouterr().err
    assert any(str(part) in stderr for part in next(iter(change.items())))


def test_hub_error_exits_with_2(tmp_path, capsys, monkeypatch):
    def fail_request(*_, **__):
        raise httpx2.ReadTimeout("The read operation timed out")

    monkeypatch.setattr(AutoConfig, "from_pretrained", fail_request)
    monkeypatch.setattr("unlearn.lm.loading.find_adapter_config_file", fail_request)
    monkeypatch.setattr("datasets.load_dataset", fail_request)
    assert run_fit("owner/model", tmp_path / "run") == 2
    assert run_cli("erase", "--corpus", "hub:owner/rows", "--person", "Ida Holm", "--dry_run") == 2
    assert capsys.readouterr().err.count("timed out") == 2


def test_rerun_removes_staging_directory_of_killed_run(random_model, small_model, tmp_path):
    options = ("erase", "--pretrained", random_model(), "--corpus", CUSTOMERS, "--person", "Tilly Hahn")
    process = start_cli(*options, "--output_dir", tmp_path / "run")
    while process.poll() is None and not list(tmp_path.rglob("corpus.csv")):
        time.sleep(0.02)
    process.kill()
    assert wait_for_exit(process)[0] == -signal.SIGKILL
    assert list(tmp_path.rglob("corpus.csv"))
    (tmp_path / ".run.partial-without_lock_file").mkdir()
    (unrelated := tmp_path / ".notes.partial-1").mkdir()
    (active := tmp_path / ".run.partial-active").mkdir()
    with FileLock(active / "unlearn-staging.lock"):
        assert run_fit(small_model, tmp_path / "run") == 0
        assert set(tmp_path.iterdir()) == {tmp_path / "run", unrelated, active}
