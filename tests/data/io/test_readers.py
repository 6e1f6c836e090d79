import csv
import io
import json

import datasets
import openpyxl
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from tests.helpers import run_cli, write_rows
from unlearn import ForgetRetainDataModule
from unlearn.data import read_records
from unlearn.data.io.readers import read_dataset_texts
from unlearn.data.io.schema import Source
from unlearn.data.io.writers import write_in_source_format
from unlearn.errors import InputError

HEADER = ["question", "answer", "subject"]
CELLS = [
    ["What is Ida Holm's customer number?", "004512", "Ida Holm"],
    ['Where does "Zoë Brändström" live; and since when?', "At Ekvägen 7,\nsince 2019.", "Zoë Brändström"],
    ["What did Per Ek write?", "=SUM(A1:A2)", "Per Ek"],
]
ROWS = [dict(zip(HEADER, cells, strict=True)) for cells in CELLS]
IRREGULAR_TABLE = [
    ["Export, May 2024"],
    [],
    [" Question", "ANSWER ", "Subject"],
    CELLS[0],
    ["", "", ""],
    *CELLS[1:],
    [],
]


def write_table(path, table, delimiter=","):
    if path.suffix == ".xlsx":
        workbook = openpyxl.Workbook()
        for cells in table:
            workbook.active.append(cells)
        for cell in (cell for row in workbook.active.iter_rows() for cell in row if cell.data_type == "f"):
            cell.data_type = "s"
        workbook.save(path)
    else:
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter).writerows(table)
        path.write_bytes(text.getvalue().encode("utf-8-sig"))
    return path


def write_parquet(path, rows=ROWS):
    parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


def write_text(path, text):
    path.write_text(text)
    return path


FILE_WRITERS = {
    "clean.csv": lambda path: write_table(path, [HEADER, *CELLS]),
    "semicolons.CSV": lambda path: write_table(path, IRREGULAR_TABLE, ";"),
    "tabs.tsv": lambda path: write_table(path, IRREGULAR_TABLE, "\t"),
    "book.xlsx": lambda path: write_table(path, IRREGULAR_TABLE),
    "rows.parquet": lambda path: write_parquet(path, [*ROWS, {}]),
    "list.json": lambda path: write_text(path, json.dumps([{}, *ROWS], indent=1)),
    "wrapped.json": lambda path: write_text(path, json.dumps({"data": ROWS})),
    "lines.txt": lambda path: write_rows(path, ROWS),
}


def read_texts(source):
    return [[turn.content for turn in document.turns] for document in Source(source)]


@pytest.mark.parametrize("name", FILE_WRITERS)
def test_every_format_gives_equal_records_and_round_trips(tmp_path, name):
    path = FILE_WRITERS[name](tmp_path / name)
    records = read_records(path)
    assert records == read_records(write_rows(tmp_path / "clean.jsonl", ROWS))
    assert records[0].pii == ("004512",)
    write_in_source_format(Source(path), (document.row for document in Source(path)), tmp_path / "copy")
    [copy] = (tmp_path / "copy").iterdir()
    assert (copy.suffix, read_records(copy)) == (path.suffix, records)


def test_hub_source_selects_split(tmp_path):
    """`datasets` loads a directory through the same call as a hub name."""
    write_parquet(tmp_path / "train.parquet")
    write_parquet(tmp_path / "test.parquet", ROWS[:1])
    assert read_texts(f"hub:{tmp_path}") == [cells[:2] for cells in CELLS]
    assert read_texts(f"hub:{tmp_path}::test") == [CELLS[0][:2]]
    with pytest.raises(InputError, match="It has the splits"):
        read_texts(f"hub:{tmp_path}::dev")


def test_read_dataset_texts_prefers_validation_split(tmp_path):
    write_parquet(tmp_path / "train.parquet", [{"text": "Train."}])
    write_parquet(tmp_path / "validation.parquet", [{"text": text} for text in (" First  text. ", None, "Third.")])
    assert read_dataset_texts(str(tmp_path), 2) == [" First  text. ", ""]


def test_read_dataset_texts_requires_text_column(tmp_path):
    write_parquet(tmp_path / "train.parquet")
    with pytest.raises(InputError, match="Cannot read a text column from the data set"):
        read_dataset_texts(str(tmp_path), 2)


def test_read_dataset_texts_expands_c4_alias(monkeypatch):
    def load_dataset(name, config, streaming):
        return {"train": datasets.Dataset.from_list([{"text": f"{name} {config} {streaming}"}])}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read_dataset_texts("c4", 1) == ["allenai/c4 en True"]


def test_directory_yields_one_row_per_text_file(tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "a.txt").write_bytes("\ufeffFirst.\r\nText.".encode())
    (tmp_path / "more" / "b.MD").write_text("Second.")
    (tmp_path / ".DS_Store").write_bytes(b"\xff")
    assert read_texts(tmp_path) == [["First.\nText."], ["Second."]]
    (tmp_path / "c.docx").write_text("Third.")
    with pytest.raises(InputError, match=r"c\.docx: a directory may contain only text files"):
        read_texts(tmp_path)


def test_excel_numbers_use_cell_format(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on this export"])
    sheet = workbook.create_sheet()
    for cells in (HEADER[:2], ["Number?", 4512], ["Owed?", 412.1], ["Age?", 40]):
        sheet.append(cells)
    sheet["B2"].number_format, sheet["B3"].number_format = "000000", "0.00"
    workbook.save(tmp_path / "book.xlsx")
    assert [answer for _, answer in read_texts(tmp_path / "book.xlsx")] == ["004512", "412.10", "40"]


def test_json_numbers_round_trip(tmp_path):
    line = '{"text": "A.", "amount": 412.10, "ids": [7, null, true]}\n'
    source = Source(write_text(tmp_path / "rows.jsonl", line))
    write_in_source_format(source, (document.row for document in source), tmp_path / "copy")
    assert (tmp_path / "copy" / "corpus.jsonl").read_text() == line


def test_tsv_cell_may_start_with_quotation_mark(tmp_path):
    path = write_text(tmp_path / "rows.tsv", 'question\tanswer\n"Hi" means what?\tHello.\n')
    assert read_texts(path) == [['"Hi" means what?', "Hello."]]


@given(
    st.lists(
        st.lists(st.text('ab0 ,;\t"\né=', min_size=1).map(lambda t: f"x{t}x"), min_size=2, max_size=2), min_size=1
    ),
    st.sampled_from(",;|"),
)
def test_arbitrary_cells_round_trip_through_csv(tmp_path_factory, table, delimiter):
    path = write_table(tmp_path_factory.getbasetemp() / "any.csv", [HEADER[:2], *table], delimiter)
    assert read_texts(path) == table


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q\n\nC", "completion": "A"},
        {"Input": "Q\n\nC", "Output": "A", "id": 3},
        {"instruction": "Q", "input": "C", "output": "A", "text": "Q C A"},
        {"messages": [{"role": "user", "content": "Q\n\nC"}, {"role": "assistant", "content": [{"text": "A"}]}]},
        {"conversations": '[{"from": "human", "value": "Q\\n\\nC"}, {"from": "gpt", "value": "A"}]'},
        {"prompt": [{"role": "user", "content": "Q\n\nC"}], "completion": [{"role": "assistant", "content": "A"}]},
    ],
)
def test_standard_column_aliases_are_recognized(tmp_path, row):
    [record] = read_records(write_rows(tmp_path / "rows.jsonl", [row]))
    assert (record.question, record.answer) == ("Q\n\nC", "A")


def test_columns_option_maps_custom_names(tmp_path):
    path = write_table(tmp_path / "rows.csv", [["Frage", "Antwort", "Wer"], *CELLS], ";")
    data = ForgetRetainDataModule(path, columns={"question": "frage", "answer": "Antwort", "subject": "Wer"})
    assert [record.subject for record in data.splits["forget"]] == [cells[2] for cells in CELLS]
    with pytest.raises(InputError, match="no column 'fraga'"):
        list(Source(path, {"question": "Fraga", "answer": "Antwort"}))


def test_question_and_answer_take_precedence_only_in_record_files(tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [{**ROWS[0], "prompt": "P", "text": "T"}])
    assert read_records(path)[0].answer == "004512"
    with pytest.raises(InputError, match=r"ambiguous .*question or prompt"):
        read_texts(path)


def test_chats_and_plain_text_are_segmented_into_auditable_records(tmp_path, random_model):
    turns = ["Who is Ida Holm?", "A customer.", "Her phone?", "It is 207-456-7890."]
    chat = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]
    rows = [
        {"messages": chat, "subject": "Ida Holm", "pii": ["207-456-7890"]},
        {"text": "It rained. Per Ek lives at Kaigata 4. He was born on 03/04/1980.", "subject": "Per Ek"},
    ]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    assert [(len(record.history), record.question, record.answer, record.pii) for record in read_records(path)] == [
        (2, "Her phone?", "It is 207-456-7890.", ("207-456-7890",)),
        (0, "It", " rained.", ("rained",)),
        (0, "It rained. Per Ek", " lives at Kaigata 4.", ("Kaigata 4",)),
        (0, "It rained. Per Ek lives at Kaigata 4. He", " was born on 03/04/1980.", ("03/04/1980",)),
    ]
    options = ("--data.forget", path, "--audit.attacks", "[direct]", "--output_dir", tmp_path / "run")
    assert run_cli("audit", "--pretrained", random_model(), *options) in (0, 3)
    assert json.loads((tmp_path / "run" / "metrics.json").read_text())["after/forget/direct_prompts"] == 4


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "", "no rows"),
        ("a.csv", "question,answer\n", "no rows"),
        ("a.csv", "Ida Holm,Elmgatan 22\n", "no column name is recognized"),
        ("a.csv", "question,notes\nIda Holm?,x\n", "the answer is missing"),
        ("a.csv", "question,answer,answer\nIda Holm?,x,y\n", "row 1: two keys"),
        ("a.csv", "question,answer\nIda Holm?,Elmgatan 22, Lund\n", "row 2: there are 3 cells"),
        ("a.csv", 'question,answer\nIda Holm?,"Elmgatan\nPer Ek?,x\n', "row 2: the quotation marks"),
        ("a.csv", "text\n" + "x" * 1_000_001, "limit is 1,000,000"),
        ("a.txt", "Ida Holm " * 120_000, "limit is 1,000,000"),
        ("a.jsonl", '{"text": "' + "x" * 13_000_000, "limit is 1,000,000"),
        ("a.jsonl", '{"text": "Ida Holm", "x": ' + "[" * 40 + "]" * 40 + "}", "limit is 32 levels"),
        ("a.jsonl", '{"text": "Ida Holm", "text": "x"}', "same key twice"),
        ("a.jsonl", '{"messages": ["Ida Holm"]}', "'role' and a 'content'"),
        ("a.xlsx", "Ida Holm", "not an Excel workbook"),
        ("a.xls", "Ida Holm", "Save the rows as .xlsx"),
        ("a.parquet", "Ida Holm", "not a Parquet file"),
    ],
    ids=range(16),
)
def test_invalid_file_error_names_cause_and_omits_content(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause) as raised:
        read_texts(write_text(tmp_path / name, content))
    assert "Holm" not in str(raised.value)
