"""Write rows in the format of the source that they came from."""

import csv
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from unlearn.data.io.readers import Number, detect_delimiter, detect_format
from unlearn.data.io.schema import Source

Row = dict[str, Any]


def write_in_source_format(source: Source, rows: Iterable[Row], directory: Path) -> Path:
    """Create `directory` with a file named corpus, or with the source's text files. Returns the path to read."""
    directory.mkdir()
    file_format, source_path = detect_format(source.path), Path(source.path).expanduser()
    suffix = {"hub": ".jsonl", "excel": ".xlsx"}.get(file_format, source_path.suffix)
    path = directory / f"corpus{suffix}"
    if file_format == "text":
        for row in rows:
            file = directory / row["file"] if source_path.is_dir() else path
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(row["text"], encoding="utf-8")
    elif file_format == "csv":
        with path.open("w", encoding="utf-8", newline="") as stream:
            csv.writer(stream, delimiter=detect_delimiter(source_path, source.map_columns)).writerows(
                _build_table(rows)
            )
    elif file_format == "excel":
        _write_excel(rows, path)
    elif file_format == "parquet":
        _write_parquet(rows, path, source_path)
    else:
        write_json(rows, path, as_list=file_format == "json" and _is_json_list(source_path))
    return directory if source_path.is_dir() else path


def write_json(rows: Iterable[Row], path: Path, as_list: bool = False) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for index, row in enumerate(rows):
            file.write(f"{',' if index else '['}\n{encode_json(row)}" if as_list else f"{encode_json(row)}\n")
        if as_list:
            file.write("\n]\n" if file.tell() else "[]\n")


def encode_json(value: Any) -> str:
    """Unlike `json.dumps`, preserves the source text of each Number."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{encode_json(key)}: {encode_json(child)}" for key, child in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(encode_json, value)) + "]"
    return value if isinstance(value, Number) else _ENCODER.encode(value)


_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)


def _is_json_list(path: Path) -> bool:
    with path.open(encoding="utf-8-sig") as file:
        return file.read(1000).lstrip().startswith("[")


def _build_table(rows: Iterable[Row]) -> Iterator[list[str]]:
    for names, group in itertools.groupby(rows, list):
        yield names
        yield from (list(row.values()) for row in group)


def _write_excel(rows: Iterable[Row], path: Path) -> None:
    import openpyxl

    workbook = openpyxl.Workbook(write_only=True)
    for _, group in itertools.groupby(rows, list):
        sheet = workbook.create_sheet()
        for texts in _build_table(group):
            cells = [openpyxl.cell.WriteOnlyCell(sheet, text) for text in texts]
            for cell in cells:
                cell.data_type = "s"  # Text that begins with = would become a formula.
            sheet.append(cells)
    workbook.save(path)


def _write_parquet(rows: Iterable[Row], path: Path, source_path: Path) -> None:
    from pyarrow import Table, parquet

    schema = parquet.read_schema(source_path)
    with parquet.ParquetWriter(path, schema) as writer:
        for batch in itertools.batched(rows, 10_000):
            writer.write_table(Table.from_pylist(list(batch), schema))
