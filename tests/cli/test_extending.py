"""Custom methods and trainers, and the installed package."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.helpers import METHOD_NAMES, MINIMAL_FIT, ROOT, flatten_weights, read_metrics, run_cli, run_script
from unlearn import UnlearningMethod, load_model, register
from unlearn.errors import InputError


def run_python(*arguments, cwd=ROOT, path=ROOT):
    command, environment = [sys.executable, *map(str, arguments)], os.environ | {"PYTHONPATH": str(path)}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_cli_without_torch(arguments):
    return run_python(
        "-c", f"import sys; from unlearn.cli import main; main({arguments.split()}); assert 'torch' not in sys.modules"
    )


def test_methods_lists_builtin_methods_without_importing_torch():
    names = [line.split()[0] for line in run_cli_without_torch("methods").splitlines()]
    assert names == METHOD_NAMES
    assert len(names) == 17


@pytest.mark.parametrize("arguments", ["--help", "fit --data.forget=absent.csv", "audit --config absent.yaml"])
def test_help_and_missing_file_error_do_not_import_torch(arguments):
    run_cli_without_torch(arguments)


def test_duplicate_registration_is_rejected():
    with pytest.raises(InputError, match=r"'npo' is already registered, by unlearn\.methods\.npo\.NPO"):
        register("npo")(type("Mine", (UnlearningMethod,), {}))


def test_example_method_loads_by_class_path(small_model, tmp_path):
    options = (
        "--model",
        "examples.my_method.ValueAscent",
        "--model.retain_loss=none",
        "--model.ceiling",
        20,
        "--model.pretrained",
        small_model,
    )
    assert run_cli("fit", "--config", "configs/permu_tok.yaml", *MINIMAL_FIT, *options, "--output_dir", tmp_path) == 0
    metrics = read_metrics(tmp_path)
    assert metrics["method"] == "value_ascent"
    assert metrics["after/forget/probability"] < 0.99 * metrics["before/forget/probability"]


def test_example_trainer_updates_weights(small_model, tiny_files, tmp_path):
    run_script("examples/own_trainer.py", small_model, tiny_files["forget"], tiny_files["retain"], tmp_path)
    assert (flatten_weights(load_model(tmp_path)) != flatten_weights(load_model(small_model))).any()


def ignore_outputs(directory, names):
    return (
        shutil.ignore_patterns(".*", "runs", "build", "*.egg-info")(directory, names) if directory == str(ROOT) else ()
    )


def test_installed_wheel_loads_plugin_and_ignores_shadowing_modules(small_model, tmp_path):
    source, site, working_directory, plugin = (
        tmp_path / name for name in ("source", "site", "working_directory", "plugin")
    )
    shutil.copytree(str(ROOT), source, symlinks=True, ignore=ignore_outputs)
    plugin.mkdir()
    shutil.copy(ROOT / "examples/my_method.py", plugin)
    (plugin / "pyproject.toml").write_text(
        '[project]\nname = "my-method"\nversion = "1"\n'
        '[project.entry-points."unlearn.methods"]\nvalue_ascent = "my_method"\n'
    )
    run_python("-m", "pip", "install", "--no-deps", "--target", site, source, plugin, cwd=tmp_path, path="")
    for package in ("data", "evaluation", "configs"):
        expected_files = {path.name for path in (ROOT / package).iterdir() if path.is_file()}
        assert expected_files <= {path.name for path in (site / "unlearn" / package).iterdir()}
    modules = {path.relative_to(ROOT) for path in (ROOT / "unlearn").rglob("*.py", recurse_symlinks=True)}
    assert modules == {path.relative_to(site) for path in (site / "unlearn").rglob("*.py")}
    working_directory.mkdir()
    for name in ("data", "methods", "evaluation"):
        (working_directory / f"{name}.py").write_text("raise SystemExit('the user\\'s own file was imported')")
    assert run_python("-c", "import unlearn.data as d; print(d.__file__)", cwd=working_directory, path=site).startswith(
        str(site)
    )
    options = ("--model", "value_ascent", "--model.pretrained", small_model, *MINIMAL_FIT)
    options += ("--audit.real_authors=null", "--audit.world_facts=null")  # Read the packaged sets.
    run_python("-m", "unlearn", "fit", "--config", "configs/permu_tok.yaml", *options, cwd=working_directory, path=site)
    assert read_metrics(working_directory / "runs/value_ascent")["method"] == "value_ascent"
