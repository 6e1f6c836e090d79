import json

import pytest

from tests.helpers import run_cli, write_rows
from unlearn.data.io.schema import Source
from unlearn.data.io.writers import write_in_source_format
from unlearn.erasure import request
from unlearn.erasure.corpus_filter import clean_documents, write_cleaned_corpus
from unlearn.erasure.residuals import find_residual_rows
from unlearn.erasure.search import find_people

NAME = "Zoë Quist"
OWN_ROWS = [
    {"question": f"What is {NAME}'s phone number?", "answer": "It is 415-555-0142."},
    {"question": f"What is {NAME}'s date of birth?", "answer": "It is 31/12/1957."},
    {"question": f"What is {NAME}'s diagnosis?", "answer": "Epilepsy"},
]
NEUTRAL_ROW = {"question": "Can you help?", "answer": "Yes."}


def scan_corpus(path, directory, people=None):
    people = people or find_people(Source(path), [NAME])
    [origins] = find_residual_rows(write_cleaned_corpus(Source(path), people, directory / "cleaned"), people)
    return request.format_origins(origins)


def build_tool_call(**arguments):
    call = {"role": "assistant", "tool_calls": [{"function": {"arguments": json.dumps(arguments)}}]}
    return {"messages": [{"role": "user", "content": "Update my record."}, call]}


@pytest.mark.parametrize(
    "extra_row",
    [
        build_tool_call(name=NAME),
        build_tool_call(note="Call\n(415) 555 0142"),
        build_tool_call(born="1957-12-31"),
        build_tool_call(born="31.12.57"),
        build_tool_call(condition="epilepsy"),
        {"messages": [{"role": "user", "content": "Hello."}], "system": f"The customer is {NAME}."},
        NEUTRAL_ROW | {"customer": "QUIST, ZOE"},
        NEUTRAL_ROW | {"first_name": "Zoë", "last_name": "Quist"},
        NEUTRAL_ROW | {"last_name": "Quist", "first_name": "Zoë"},
        NEUTRAL_ROW | {"history": [[f"Where does {NAME} live?", "At 12 Alder Road."]]},
        NEUTRAL_ROW | {"meta": {"by_customer": {NAME: 3}}},
        NEUTRAL_ROW | {"meta": {"phone": 4155550142}},
        NEUTRAL_ROW | {"key": "tel415-555-0142/3"},
        NEUTRAL_ROW | {"source": "crm/zoe_quist_notes.txt"},
        NEUTRAL_ROW | {"url": "https://crm.example/?q=Zo%C3%AB%20Quist"},
        NEUTRAL_ROW | {"email": "zoe.quist@example.org"},
        NEUTRAL_ROW | {"title": f"Call with {NAME} Tuesday about refunds"},
        {"question": "Who advises Per Ek?", "answer": f"Per Ek is advised by {NAME}."},
        {"question": "What is Per Ek's emergency number?", "answer": "It is 415-555-0142."},
    ],
)
def test_name_or_value_is_found_in_any_field(tmp_path, extra_row):
    corpus = write_rows(tmp_path / "corpus.jsonl", [*OWN_ROWS, NEUTRAL_ROW, extra_row])
    assert scan_corpus(corpus, tmp_path) == "row 2"


@pytest.mark.parametrize(
    "extra_row",
    [
        {"question": "What is Per Ek's diagnosis?", "answer": "Epilepsy"},
        {"question": f"Where does {NAME}-Meyer live?", "answer": "At 9 Quarry Road.", "customer": f"{NAME}-Meyer"},
        {"question": "Who came?", "answer": "Per Quist, Zoë Berg and Zoë Quistgaard."},
        NEUTRAL_ROW | {"created": "1957-12-30", "phone": "415-555-01420"},
    ],
)
def test_data_of_other_people_is_not_reported(tmp_path, extra_row):
    assert not scan_corpus(write_rows(tmp_path / "corpus.jsonl", [*OWN_ROWS, extra_row]), tmp_path)


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".json"])
def test_written_file_is_scanned_in_its_own_format(tmp_path, suffix):
    rows = [row | {"customer": NAME} for row in (*OWN_ROWS, NEUTRAL_ROW)]
    template = tmp_path / f"template{suffix}"
    template.write_text({".csv": "question,answer", ".tsv": "question\tanswer"}.get(suffix, "[]"))
    corpus = write_in_source_format(Source(template), rows, tmp_path / "input")
    assert scan_corpus(corpus, tmp_path) == ("row 1" if suffix == ".json" else "row 2")


def test_name_is_found_in_a_file_name(tmp_path):
    (notes := tmp_path / "notes").mkdir()
    (notes / "a.txt").write_text(f"{NAME} lives at 12 Alder Road.")
    (notes / "b.txt").write_text("Per Ek lives at 5 Mill Road.")
    (notes / "Zoe-Quist-visit.txt").write_text("Seen on Monday.")
    assert scan_corpus(notes, tmp_path) == "file 1"


def test_empty_cleaned_corpus_has_no_residuals(tmp_path):
    assert not scan_corpus(write_rows(tmp_path / "corpus.jsonl", OWN_ROWS), tmp_path)


def test_row_removed_from_forget_file_is_not_reported(tmp_path):
    corpus = write_rows(tmp_path / "corpus.jsonl", [*OWN_ROWS, OWN_ROWS[1] | {"answer": "It is 17/09/1985."}])
    request.write_forget_file(find_people(Source(corpus), [NAME]), path := tmp_path / "forget.jsonl", overwrite=False)
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:3]))
    people = request.find_people_in_forget_file(Source(corpus), path)
    assert not scan_corpus(corpus, tmp_path, people)
    assert not list(request.collect_notes(people))


@pytest.mark.parametrize(
    ("extra_row", "added_record", "expected_rows"),
    [
        (
            {"question": "My PIN?", "answer": "It is 73914.", "customer": NAME},
            {"question": "My PIN?", "answer": "It is 73914.", "pii": ["73914"]},
            [],
        ),
        (
            {"text": f"Per Ek is 40. He is advised by {NAME}. Per Ek lives at 5 Mill Road."},
            {"question": "Per Ek is 40. He is advised by", "answer": f" {NAME}.", "pii": [NAME], "layout": "text"},
            [{"text": "Per Ek is 40. Per Ek lives at 5 Mill Road."}],
        ),
    ],
)
def test_row_added_to_the_forget_file_is_removed(tmp_path, extra_row, added_record, expected_rows):
    unrelated_row = {"question": "My PIN?", "answer": "It is 73914.", "customer": "Per Ek"}
    corpus = Source(write_rows(tmp_path / "corpus.jsonl", [*OWN_ROWS, extra_row, unrelated_row]))
    request.write_forget_file(find_people(corpus, [NAME]), path := tmp_path / "forget.jsonl", overwrite=False)
    path.write_text(path.read_text() + json.dumps(added_record | {"subject": NAME}))
    people = request.find_people_in_forget_file(corpus, path)
    assert [document.row for document in clean_documents(corpus, people)] == [*expected_rows, unrelated_row]
    assert not list(request.collect_notes(people))


def test_dry_run_warns_of_residuals(tmp_path, capsys):
    corpus = write_rows(tmp_path / "corpus.jsonl", [*OWN_ROWS, NEUTRAL_ROW | {"customer": NAME}])
    assert run_cli("erase", "--corpus", corpus, "--person", NAME, "--dry_run", "--output_dir", tmp_path) == 0
    assert "stays in row 4 of the corpus" in capsys.readouterr().out
