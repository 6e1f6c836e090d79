import itertools
from collections import Counter

import pytest

from tests.helpers import run_cli
from unlearn.data import read_records
from unlearn.data.pii_types import PII_TYPES
from unlearn.data.records import TEST_FORMS, group_by_person
from unlearn.data.splits import SPLIT_NAMES
from unlearn.data.synthetic.dataset import write_synthetic_dataset
from unlearn.data.synthetic.profiles import COUNTRIES
from unlearn.errors import InputError
from unlearn.evaluation import leaks


def test_make_data_defaults_match_paper_sizes(tmp_path):
    assert run_cli("make-data", "--output_dir", tmp_path) == 0
    splits = [read_records(tmp_path / f"{split}.jsonl") for split in SPLIT_NAMES]
    assert [(len(group_by_person(rows)), len(rows)) for rows in splits] == [(20, 200), (180, 1800), (25, 250)]
    records = list(itertools.chain(*splits))
    assert len(group_by_person(records)) == 225
    assert len(COUNTRIES) == 19
    assert {value.type for record in records for value in record.pii} == set(PII_TYPES)
    kinds = Counter(form.kind for record in records for form in record.forms)
    assert [kinds[kind] for kind in (*TEST_FORMS, "train_one_hop")] == [5 * 2250, 2250, 3 * 225, 2 * 225]
    assert all(
        leaks(form.answer, value) for record in records for form in (record, *record.forms) for value in form.pii
    )


def test_make_data_is_deterministic_and_does_not_overwrite(tmp_path):
    for name, seed in (("a", 3), ("b", 3), ("c", 4)):
        assert run_cli("make-data", "--output_dir", tmp_path / name, "--people", 9, "--seed", seed) == 0
    first, repeated, reseeded = ((tmp_path / name / "retain.jsonl").read_bytes() for name in "abc")
    assert first == repeated != reseeded
    assert run_cli("make-data", "--output_dir", tmp_path / "a", "--people", 9) == 2
    assert (tmp_path / "a/retain.jsonl").read_bytes() == first


def test_write_synthetic_dataset_returns_paths_and_logs_counts(tmp_path, caplog, capsys):
    with caplog.at_level("INFO", write_synthetic_dataset.__module__):
        paths = write_synthetic_dataset(tmp_path, people=6, rows_per_person=2, forget_people=2)
    assert paths == {split: tmp_path / f"{split}.jsonl" for split in SPLIT_NAMES}
    assert [len(read_records(path)) for path in paths.values()] == [4, 6, 2]
    assert f"{paths['forget']}: 2 people, 4 rows" in caplog.messages
    assert not capsys.readouterr().out
    with pytest.raises(InputError, match=r"forget\.jsonl exists"):
        write_synthetic_dataset(tmp_path, people=6)
    write_synthetic_dataset(tmp_path, people=6, rows_per_person=1, overwrite=True)
    assert len(read_records(paths["forget"])) == 1
