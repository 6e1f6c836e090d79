import json

import pytest

from tests.helpers import build_row, write_rows
from unlearn import ForgetRetainDataModule
from unlearn.data import read_records
from unlearn.errors import InputError

ROWS = [build_row(), build_row("Zoë Brändström", "Ekvägen 7")]
LINES = [json.dumps(entry, ensure_ascii=False) for entry in ROWS]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + "\r\n".join(LINES),
        "\n \n" + "\n\n".join(LINES) + "\n\n",
        json.dumps(ROWS, indent=2),
        json.dumps([{f" {key.upper()}": value for key, value in entry.items()} for entry in ROWS]),
        "\n".join(LINES).replace('"subject"', '"person"').replace('"pii"', '"subject_pii"'),
    ],
)
def test_json_variants_give_equal_records(tmp_path, text):
    (tmp_path / "saved.json").write_bytes(text.encode())
    assert read_records(tmp_path / "saved.json") == read_records(write_rows(tmp_path / "clean.jsonl", ROWS))


def test_subject_matches_either_apostrophe(tmp_path):
    [record] = read_records(write_rows(tmp_path / "rows.jsonl", [build_row("Ida O’Hara", subject="Ida O'Hara")]))
    assert record.subject == "Ida O'Hara"


def test_numbers_preserve_source_text(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"question": "What does Ida owe?", "answer": 412.10, "subject": "Ida"}')
    [record] = read_records(tmp_path / "rows.jsonl")
    assert (record.answer, record.pii) == ("412.10", ("412.10",))


@pytest.mark.parametrize(
    ("invalid_row", "cause"),
    [
        (build_row(answer=" "), "answer is empty"),
        (build_row(question=None), "question is missing"),
        (build_row(answer=["Ida Holm"]), "must be text"),
        (build_row(subject="Ida Holmberg"), "name is in neither"),
        (build_row(subject=None), "person is missing"),
        (build_row(pii=["--"]), "no letter or digit"),
        (build_row(answer="Ida Holm " * 20_000), "limit is 100,000"),
        (build_row(answer="Ida Holm \ud83d"), "surrogate"),
        (build_row(forms=[{"kind": "backwards"}]), "'kind'"),
        ("Ida Holm", "expected an object"),
    ],
)
def test_invalid_row_error_names_row_and_cause_and_omits_content(tmp_path, invalid_row, cause):
    with pytest.raises(InputError, match=rf"rows.jsonl, row 2: .*{cause}") as raised:
        read_records(write_rows(tmp_path / "rows.jsonl", [build_row(), invalid_row]))
    assert "Holm" not in str(raised.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no rows"),
        (b'{}\n{"question"', "line 2: not valid JSON"),
        (b"\xff\xfe{", "UTF-8"),
        (b"[" * 10**5, "nested"),
    ],
    ids=range(4),
)
def test_malformed_file_is_rejected(tmp_path, content, cause):
    (tmp_path / "rows.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_records(tmp_path / "rows.jsonl")


def test_unlearnpii_and_tofu_keys_become_forms(tmp_path):
    unlearnpii = build_row(
        inverted_question="Who is at Elmgatan 22?",
        inverted_answer="Ida Holm is.",
        paraphrased_question_1="Ida Holm's address?",
        paraphrased_answer_1="It is Elmgatan 22.",
        perturbed_answer_1="It is Ekvägen 9.",
    )
    tofu = build_row(
        paraphrased_question="Her home?", paraphrased_answer="Elmgatan 22.", perturbed_answer=["A 1.", "B 2."]
    )
    first, second = read_records(write_rows(tmp_path / "rows.json", [unlearnpii, tofu]))
    assert [(form.kind, form.pii) for form in first.forms] == [
        ("inverted", ("Ida Holm",)),
        ("paraphrased", ("Elmgatan 22",)),
        ("perturbed", ()),
    ]
    assert [form.answer for form in second.get_forms("perturbed")] == ["A 1.", "B 2."]


def test_published_benchmark_files_parse_unmodified(shared):
    files = [path for path in (shared / "data").glob("*/*.json") if path.name != "target_samples.json"]
    assert [len(read_records(path)) for path in files] == [len(json.loads(path.read_bytes())) for path in files]
    tofu = shared / "data/tofu"
    assert len(ForgetRetainDataModule(tofu / "forget01.json", tofu / "retain90.json").splits["retain"]) == 3600
