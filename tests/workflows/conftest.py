import shutil

import pytest

import unlearn
from tests.golden.commands import GOLDEN_DIRECTORY
from tests.helpers import CUSTOMERS, ROOT
from unlearn.evaluation.attacks import ATTACK_REGISTRY


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Holds the examples, and as `base` a tiny model that has memorized the three split files."""
    shutil.copytree(GOLDEN_DIRECTORY, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("runs", "unfinished"))
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def isolated_attack_registry(monkeypatch):
    """A registered attack would join the thorough audits of later tests."""
    for name in ("_items", "_class_paths"):
        monkeypatch.setattr(ATTACK_REGISTRY, name, dict(getattr(ATTACK_REGISTRY, name)))


@pytest.fixture(scope="session")
def customer_model(two_layer_model, tmp_path_factory):
    config = unlearn.FineTuningConfig(epochs=30, learning_rate=5e-3, batch_size=6)
    trainer = {"accelerator": "cpu", "precision": "32-true"}
    return unlearn.fine_tune_model(
        two_layer_model, CUSTOMERS, config, tmp_path_factory.mktemp("model"), trainer=trainer
    )
