import pytest

from tests.helpers import build_datamodule, build_row, write_rows
from unlearn import ForgetRetainDataModule
from unlearn.data import Value, read_records
from unlearn.data.records import Record, Turn, group_by_person
from unlearn.data.splits import SPLIT_NAMES
from unlearn.data.synthetic.dataset import generate_records, load_general_records
from unlearn.errors import InputError


def test_batches_exclude_test_forms_and_test_retain_people():
    data = build_datamodule(inverted_rows=True)
    sampled = [record for batch in data.train_dataloader() for rows in batch.local_records.values() for record in rows]
    assert {record.kind for record in sampled} == {"direct", "train_inverted"}
    assert group_by_person(sampled).keys().isdisjoint(group_by_person(data.splits["test_retain"]))


@pytest.mark.parametrize("other", [build_row("IDA  HOLM"), build_row(subject=None)])
def test_person_in_two_splits_is_rejected(tmp_path, other):
    files = write_rows(tmp_path / "forget.jsonl", [build_row()]), write_rows(tmp_path / "retain.jsonl", [other])
    with pytest.raises(InputError, match=r"retain.jsonl, row 1: .* both forget \(.*forget.jsonl, row 1\) and retain"):
        _ = ForgetRetainDataModule(*files).splits


def test_pool_is_split_by_person(tmp_path):
    pool = write_rows(tmp_path / "all.jsonl", [record.to_json() for record in generate_records(9, 3)])
    splits = ForgetRetainDataModule(pool=[str(pool)], people=8, forget_people=2, test_retain_people=1).splits
    assert [(len(group_by_person(splits[split])), len(splits[split])) for split in SPLIT_NAMES] == [
        (2, 6),
        (5, 15),
        (1, 3),
    ]
    assert len(ForgetRetainDataModule(pool=[str(pool)], pool_rows=2).get_records(*SPLIT_NAMES)) == 18


def test_general_rows_exclude_forget_subjects():
    row = Record("What is Stephen King's PIN?", "It is 4821.", "Stephen King", (Value("4821"),))
    splits = {"forget": [row], "retain": [], "test_retain": []}
    data = ForgetRetainDataModule.from_splits(splits, general_rows=True)
    assert {row.answer for row in load_general_records()} - {
        row.answer for row in data.get_training_records("retain")
    } == {row.subject}
    assert len(data.get_training_records("forget")) == 1
    assert not ForgetRetainDataModule.from_splits(splits).get_training_records("retain")


def build_record(name="Ida Holm", value="Elmgatan 22", **changes):
    return Record(**build_row(name, value, **changes))


def describe_records(records):
    """Every field except the origin, including those that Record equality ignores."""
    return [
        (record, [(value.type, value.guessed) for value in record.pii], describe_records(record.forms))
        for record in records
    ]


@pytest.mark.parametrize(
    ("record_changes", "row_changes"),
    [
        ({}, {}),
        ({"pii": ()}, {"pii": []}),
        ({"pii": "Elmgatan 22; Ida Holm"}, {"pii": "Elmgatan 22; Ida Holm"}),
        ({"pii": (Value("Elmgatan 22", "Work Address"),)}, {"pii": [{"value": "Elmgatan 22", "type": "Work Address"}]}),
        ({"answer": 4512, "pii": None, "subject": " Ida Holm "}, {"answer": "4512", "pii": []}),
        ({"answer": " Elmgatan 22.", "layout": "text"}, {"answer": " Elmgatan 22.", "layout": "text"}),
        (
            {"history": (Turn("user", "Hello."), ("gpt", "Hi."))},
            {"history": [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hi."}]},
        ),
        (
            {"forms": (Record("Who is at Elmgatan 22?", "Ida Holm.", kind="inverted"),)},
            {"forms": [{"question": "Who is at Elmgatan 22?", "answer": "Ida Holm.", "kind": "inverted"}]},
        ),
    ],
)
def test_from_records_matches_file_reader(tmp_path, record_changes, row_changes):
    path = write_rows(tmp_path / "forget.jsonl", [build_row(**row_changes)])
    expected = describe_records(ForgetRetainDataModule(path).splits["forget"])
    for records in ([build_record(**record_changes)], read_records(path)):
        assert describe_records(ForgetRetainDataModule.from_records(iter(records)).splits["forget"]) == expected


def test_from_records_assigns_splits_and_default_origins():
    retain = [build_record("Per Ek", origin="crm.db, row 7"), build_record("Eva Berg", origin="eva_berg.json")]
    data = ForgetRetainDataModule.from_records([build_record()], retain, [build_record("Bo Lind")])
    assert {split: [record.origin for record in records] for split, records in data.splits.items()} == {
        "forget": ["forget records, row 1"],
        "retain": ["crm.db, row 7", "retain records, row 2"],
        "test_retain": ["test_retain records, row 1"],
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"forget": []}, "forget has 0 records"),
        ({"forget": "forget.jsonl"}, "forget records: expected an iterable of Record objects, not str"),
        ({"forget": [build_row()]}, "forget records, row 1: expected a Record, not dict"),
        ({"forget": [build_record(answer=" ")]}, "row 1: the answer is empty"),
        ({"forget": [build_record(answer="Ida Holm " * 20_000)]}, "limit is 100,000"),
        ({"forget": [build_record(history=[Turn("user", "Ida Holm " * 120_000)])]}, "limit is 1,000,000"),
        ({"forget": [build_record(history=["Ida Holm"])]}, "'role' and a 'content'"),
        ({"forget": [build_record(subject="")]}, "person is missing"),
        ({"forget": [build_record(subject="Ida Holmberg")]}, "name is in neither"),
        ({"forget": [build_record(pii=["--"])]}, "no letter or digit"),
        ({"forget": [build_record(kind="inverted")]}, "kind must be 'direct'"),
        ({"forget": [build_record()], "retain": [build_record()]}, "both forget"),
        ({"forget": [build_record()], "dataset": "synthetic"}, "records in memory or data.dataset"),
        ({"forget": [build_record()], "pool": ["pool.jsonl"]}, "records in memory or data.pool"),
    ],
)
def test_from_records_rejects_invalid_input(arguments, message):
    with pytest.raises(InputError, match=message) as raised:
        ForgetRetainDataModule.from_records(**arguments)
    assert "Holm" not in str(raised.value)


def test_from_records_allows_missing_subject_without_require_person():
    data = ForgetRetainDataModule.from_records([build_record(subject="")], require_person=False)
    assert [record.pii for record in data.splits["forget"]] == [("Elmgatan 22",)]


def test_in_memory_module_is_not_built_in_and_keeps_records_when_rebuilt():
    data = ForgetRetainDataModule.from_records([build_record()], batch_size=2)
    for module in (data, ForgetRetainDataModule.from_splits(data.splits, batch_size=2), data.rebuild()):
        assert (module.is_built_in, module.is_in_memory, module.paths) == (False, True, [])
        assert (module.get_init_args(), module.splits) == ({"batch_size": 2}, data.splits)
    assert data.rebuild(batch_size=3).batch_size == 3
    assert not ForgetRetainDataModule().is_in_memory
