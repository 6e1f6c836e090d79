import atexit
import gc
import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tests.helpers import (
    DIRECT_ONLY,
    MINIMAL_DATA,
    SHORT_KNOWLEDGE_SETS,
    SMALL,
    TINY_DATA,
    TINY_OVERLAY,
    TINY_RECIPE,
    get_cached_model,
    run_cli,
    save_random_model,
)

os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
os.environ["UNLEARN_LEDGER_KEY"] = "the ledger key of the test suite, 0123456789"
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
os.environ |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}
# Compiling torchao's optimizer takes longer than training a tiny model. The tests of compilation set this to 0.
os.environ["TORCH_COMPILE_DISABLE"] = "1"
torch._dynamo.config.disable = True
atexit.register(gc.unfreeze)  # Triton reports its frozen types as leaks.
settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


# Each of these fixtures trains a model, so all tests that use it run on one xdist worker. A test uses at most one.
GROUPED_FIXTURES = {
    "tiny_run",
    "pythia_run",
    "tiny_overlay_run",
    "walkthrough_runs",
    "evidence_models",
    "two_ranks",
    "customer_model",
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="there is no CUDA device"))
        for fixture in GROUPED_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group(fixture))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["UNLEARN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Runs call gc.collect() between phases. Exclude the objects that earlier test modules imported or kept."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def shared():
    """The directory of the authors' data. It is not in the repository, so its tests are skipped if it is absent."""
    directory = Path(__file__).parents[2] / "shared"
    if not directory.is_dir():
        pytest.skip("the authors' data is absent")
    return directory


@pytest.fixture(scope="session")
def random_model(tmp_path_factory):
    """A function from an architecture's name to the directory of a tiny model with random weights."""
    directories = {}

    def get_directory(architecture="llama"):
        if architecture not in directories:
            directories[architecture] = str(save_random_model(architecture, tmp_path_factory.mktemp(architecture)))
        return directories[architecture]

    return get_directory


@pytest.fixture(scope="session")
def small_model(random_model, tmp_path_factory, private_cache):
    """The random Llama, fine-tuned on the data of SMALL."""
    directory = tmp_path_factory.mktemp("small")
    recipe = ("--recipe.epochs", 25, "--recipe.learning_rate", 6e-3, "--recipe.batch_size", 24, "--memorize", "true")
    assert run_cli("fit", *SMALL, *recipe, "--model.pretrained", random_model(), "--output_dir", directory) == 0
    return get_cached_model(directory, "before")


@pytest.fixture(scope="session")
def two_layer_model(tmp_path_factory):
    """A Llama with two layers and random weights."""
    return save_random_model("llama", tmp_path_factory.mktemp("two_layers"), num_hidden_layers=2)


def run_permu_tok(tmp_path_factory, *options):
    directory = tmp_path_factory.mktemp("runs") / "permu_tok"
    options += ("--retain_model", "true", "--output_dir", directory)
    assert run_cli("fit", "--config", "configs/permu_tok.yaml", *options) == 0
    return directory


@pytest.fixture(scope="session")
def tiny_run(two_layer_model, tmp_path_factory, private_cache):
    """PERMU_tok on `two_layer_model` and ten people, with a retain model."""
    unlearning = ("--model.learning_rate", 1e-3, "--trainer.max_epochs", 10)
    return run_permu_tok(tmp_path_factory, "--model.pretrained", two_layer_model, *TINY_DATA, *TINY_RECIPE, *unlearning)


@pytest.fixture(scope="session")
def tiny_models(tiny_run):
    return {stage: get_cached_model(tiny_run, stage) for stage in ("before", "retain_model")}


@pytest.fixture(scope="session")
def pythia_run(tmp_path_factory, private_cache):
    """PERMU_tok on pythia-14m and four people, with a retain model."""
    recipe = ("--recipe.epochs", 20, "--recipe.batch_size", 8, "--recipe.rewordings", 0, "--recipe.general_rows=false")
    return run_permu_tok(tmp_path_factory, *TINY_OVERLAY, *MINIMAL_DATA, *recipe, *DIRECT_ONLY, *SHORT_KNOWLEDGE_SETS)


@pytest.fixture(scope="session")
def tiny_overlay_run(tmp_path_factory, private_cache):
    """PERMU_tok with configs/tiny.yaml unchanged, with a retain model. It takes minutes: only for slow tests."""
    return run_permu_tok(tmp_path_factory, *TINY_OVERLAY)


@pytest.fixture(scope="session")
def make_data(tmp_path_factory):
    """A function that writes built-in people with `make-data`, and returns the path of each split."""

    def write_splits(**sizes):
        directory = tmp_path_factory.mktemp("data")
        assert run_cli("make-data", "--output_dir", directory, *(f"--{key}={size}" for key, size in sizes.items())) == 0
        return {split: directory / f"{split}.jsonl" for split in ("forget", "retain", "test_retain")}

    return write_splits


@pytest.fixture(scope="session")
def tiny_files(make_data):
    """The data of `tiny_run`."""
    return make_data(people=10, rows_per_person=4, forget_people=4, test_retain_people=3)
