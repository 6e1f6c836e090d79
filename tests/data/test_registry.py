import subprocess
import sys

import pytest
from jsonargparse import ArgumentParser

from tests.helpers import ROOT, build_row, write_rows
from unlearn import ForgetRetainDataModule
from unlearn.data import Record, register_dataset
from unlearn.data.records import group_by_person
from unlearn.data.registry import DATASET_REGISTRY, load_dataset
from unlearn.data.splits import SPLIT_NAMES
from unlearn.errors import InputError

NAMES = ("Ida Holm", "Per Ek", "Eva Berg", "Bo Lind", "Ann Falk", "Ulf Dahl")
ROWS = [build_row(name, f"Elmgatan {index}{row}") for index, name in enumerate(NAMES, 1) for row in range(3)]
RECORDS = [Record(**row) for row in ROWS]
PLUGIN_SOURCE = """
from unlearn.data import Record

def load_people(seed):
    return {"forget": [Record("What is Ida Holm's PIN?", f"It is 482{seed}.", "Ida Holm")]}
"""


@pytest.fixture(autouse=True)
def isolate_registry(monkeypatch):
    monkeypatch.setattr(DATASET_REGISTRY, "_items", DATASET_REGISTRY.get_all())
    monkeypatch.setattr(DATASET_REGISTRY, "_class_paths", dict(DATASET_REGISTRY._class_paths))


@pytest.fixture
def plugin_directory(tmp_path, monkeypatch):
    (tmp_path / "dataset_plugin.py").write_text(PLUGIN_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("dataset_plugin", None)


def build_plugin_datamodule(data, **options):
    register_dataset("customers")(lambda seed: data)
    return ForgetRetainDataModule(dataset="customers", **options)


def test_records_are_split_like_pool(tmp_path):
    options = {"people": 5, "pool_rows": 2, "forget_people": 2, "test_retain_people": 1, "seed": 3}
    data = build_plugin_datamodule(iter(RECORDS), **options)
    expected = ForgetRetainDataModule(pool=[str(write_rows(tmp_path / "pool.jsonl", ROWS))], **options)
    assert [len(data.splits[split]) for split in SPLIT_NAMES] == [4, 4, 2]
    for record, expected_record in zip(data.get_records(*SPLIT_NAMES), expected.get_records(*SPLIT_NAMES), strict=True):
        assert record.to_json() == expected_record.to_json()
        assert record.origin == f"data set customers, {expected_record.origin.rpartition(', ')[2]}"
    assert (data.is_built_in, data.is_in_memory, data.paths) == (False, False, [])


def test_mapping_defines_splits():
    splits = build_plugin_datamodule({"test_retain": RECORDS[3:6], "forget": RECORDS[:3]}).splits
    assert list(splits) == list(SPLIT_NAMES)
    assert [list(group_by_person(records)) for records in splits.values()] == [["ida holm"], [], ["per ek"]]
    record = splits["forget"][2]
    assert (record.origin, record.pii[0].type) == ("data set customers, split forget, row 3", "home_address")
    assert record.get_forms("paraphrased")


@pytest.mark.parametrize("options", [{}, {"people": 6, "rows_per_person": 2, "seed": 1}])
def test_synthetic_dataset_equals_default_data(options):
    data = ForgetRetainDataModule(dataset="synthetic", **options)
    assert data.is_built_in
    assert data.splits == ForgetRetainDataModule(**options).splits


def test_synthetic_loader_returns_default_people():
    assert set(load_dataset("synthetic", 0)) == set(ForgetRetainDataModule().get_records(*SPLIT_NAMES))


def test_class_path_option_calls_loader_with_seed(plugin_directory):
    parser = ArgumentParser()
    parser.add_class_arguments(ForgetRetainDataModule, "data")
    config = parser.parse_args(["--data.dataset", "dataset_plugin.load_people", "--data.seed", "7"])
    data = parser.instantiate(config).data
    [record] = data.splits["forget"]
    assert (record.pii, record.origin) == (("4827",), "data set load_people, split forget, row 1")
    assert not data.is_built_in


@pytest.mark.parametrize("names_module", [False, True])
def test_entry_point_registers_dataset(plugin_directory, monkeypatch, names_module):
    if names_module:
        decorator = "from unlearn.data import register_dataset\n@register_dataset('crm')\ndef "
        (plugin_directory / "dataset_plugin.py").write_text(PLUGIN_SOURCE.replace("def ", decorator))
    (metadata := plugin_directory / "dataset_plugin-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: dataset-plugin\nVersion: 1.0\n")
    target = "dataset_plugin" if names_module else "dataset_plugin:load_people"
    (metadata / "entry_points.txt").write_text(f"[unlearn.datasets]\ncrm = {target}\n")
    monkeypatch.setattr(DATASET_REGISTRY, "_has_loaded_entry_points", False)
    [record] = ForgetRetainDataModule(dataset="crm").splits["forget"]
    assert (record.pii, record.origin) == (("4820",), "data set crm, split forget, row 1")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "expected an iterable of Record objects, not NoneType"),
        ("Ida Holm", "expected an iterable of Record objects, not str"),
        (RECORDS[0], "expected an iterable of Record objects, not Record"),
        (ROWS, "row 1: expected a Record, not dict"),
        ([], "returned 0 records"),
        ([*RECORDS, Record("Who is Ida Holm?", "")], "row 19: the answer is empty"),
        ([Record("Who is Ida Holm?", "A Florist.")], "row 1: the person is missing"),
        ({"forget": RECORDS[:3], "Ida Holm": []}, "must be among forget, retain, test_retain, but it has 1 more"),
        ({"retain": RECORDS}, "forget has 0 records"),
        ({"forget": RECORDS[:3], "retain": None}, "split retain: expected an iterable"),
        ({"forget": [Record("Who is Ida Holm?", "A Florist.")]}, "row 1: the person is missing"),
        ({"forget": RECORDS[:1], "retain": RECORDS[1:]}, "both forget"),
    ],
)
def test_invalid_return_value_is_rejected(data, message):
    with pytest.raises(InputError, match=f"^data set customers.*{message}") as raised:
        _ = build_plugin_datamodule(data).splits
    assert "Holm" not in str(raised.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": "synthetik"}, "Unknown data set 'synthetik'. Nearest: synthetic"),
        ({"dataset": ""}, "Unknown data set ''"),
        ({"dataset": "absent_module.load_people"}, "Cannot import the data set"),
        ({"dataset": "math.pi"}, "must be a function that takes a seed"),
        ({"dataset": "synthetic", "forget": "forget.jsonl"}, "data.dataset or data.forget, not both"),
        ({"dataset": "synthetic", "pool": ["pool.jsonl"]}, "data.dataset or data.pool, not both"),
    ],
)
def test_invalid_dataset_option_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        ForgetRetainDataModule(**options)


@pytest.mark.parametrize(
    ("name", "loader", "message"),
    [("synthetic", lambda seed: RECORDS, "already registered"), ("customers", lambda: RECORDS, "takes a seed")],
)
def test_invalid_registration_is_rejected(name, loader, message):
    with pytest.raises(InputError, match=message):
        register_dataset(name)(loader)


def test_registration_does_not_import_torch():
    code = "import sys, unlearn.data; unlearn.data.register_dataset('crm')(lambda seed: []); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert "unlearn.data.registry" in modules
    assert "torch" not in modules
