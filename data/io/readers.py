"""Row readers for every supported format. All formats except a JSON list are streamed."""

import csv
import datetime
import itertools
import json
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TextIO

from unlearn.errors import InputError, summarize_error

MAX_ROW_CHARACTERS = 1_000_000
MAX_NESTING = 32
MAX_WORKBOOK_BYTES = 2 * 10**9
MAX_TITLE_ROWS = 50

HUB_PREFIX = "hub:"
TEXT_SUFFIXES = (".txt", ".md", ".text")
_FORMATS = {
    ".csv": "csv", ".tsv": "csv", ".tab": "csv", ".parquet": "parquet", ".pq": "parquet",
    ".xlsx": "excel", ".xlsm": "excel", **dict.fromkeys(TEXT_SUFFIXES, "text"),
}  # fmt: skip
_WRAPPER_KEYS = ("data", "rows", "records", "examples", "train")
_MAX_LINE_LENGTH = 12 * MAX_ROW_CHARACTERS  # an escaped surrogate pair takes 12 characters in JSON

Rows = Iterator[tuple[str, Any]]
# Raises InputError, with the cause, for cells that are not the header.
HeaderCheck = Callable[[tuple[str, ...]], object]


class Number(str):
    """A JSON number with its source text preserved: 412.10 keeps the trailing zero."""


def read_rows(source: str | Path, check_header: HeaderCheck) -> Rows:
    """Yield (origin, row) for each non-empty row. The origin names the file and the row number."""
    readers: dict[str, Callable[[Path], Rows]] = {
        "hub": lambda _: _read_hub_rows(str(source)),
        "json": _read_json_rows,
        "csv": lambda path: _read_csv_rows(path, check_header),
        "excel": lambda path: _read_excel_rows(path, check_header),
        "parquet": _read_parquet_rows,
        "text": _read_text_rows,
    }
    is_empty = True
    try:
        for origin, row in readers[detect_format(source)](Path(source).expanduser()):
            if not (isinstance(row, dict) and all(map(is_blank, row.values()))):
                check_row_size(row, origin)
                is_empty = False
                yield origin, row
    except OSError as error:
        raise InputError(f"{source}: {error.strerror or 'cannot be read'}.") from None
    except UnicodeDecodeError:
        raise _build_encoding_error(source) from None
    if is_empty:
        raise InputError(f"{source}: the file has no rows.")


def read_dataset_texts(name: str, count: int) -> list[str]:
    """The first `count` cells of a data set's `text` column, from its validation split or else its first split.

    `c4` means the English subset of allenai/c4. A null cell gives an empty string.
    """
    path, config = ("allenai/c4", "en") if name == "c4" else (name, None)
    with _open_hub_dataset(path, config, f"Cannot read a text column from the data set '{name}':") as splits:
        rows = splits.get("validation") or next(iter(splits.values()))
        return [row["text"] or "" for row in rows.take(count)]


def check_row_size(row: Any, origin: str) -> None:
    if _count_characters(row, origin) > MAX_ROW_CHARACTERS:
        raise _build_length_error(origin)


def detect_format(source: str | Path) -> str:
    path = Path(source).expanduser()
    if str(source).startswith(HUB_PREFIX):
        return "hub"
    if path.is_dir():
        return "text"
    if path.suffix.lower() in (".xls", ".ods", ".xlsb", ".gz", ".zip"):
        raise InputError(f"{source}: {path.suffix} files are not supported. Save the rows as .xlsx, .csv or .jsonl.")
    file_format = _FORMATS.get(path.suffix.lower(), "json")
    if file_format == "text":
        with _open_text(path) as file:
            return "json" if re.match(r'\s*(\[\s*["{]|\{\s*")', file.read(1000)) else "text"
    return file_format


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def parse_json(text: str, location: str | Path, first_line: int = 1) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{location}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}, column {error.colno}). "
            "Expected one object a line, or one list of objects."
        ) from None
    except KeyError:
        raise InputError(f"{location}, from line {first_line}: an object has the same key twice.") from None
    except RecursionError:
        raise _build_nesting_error(f"{location}, line {first_line}") from None


def detect_delimiter(path: Path, check_header: HeaderCheck) -> str:
    """The delimiter that gives the widest valid header among the first MAX_TITLE_ROWS rows."""
    column_counts, errors = {}, []
    for delimiter in ",;\t|":
        try:
            with _open_text(path) as file:
                column_counts[delimiter] = len(
                    _read_header(_read_csv_cells(file, path, delimiter, False), path, check_header)
                )
        except InputError as error:
            errors.append(error)
    if not column_counts:
        raise min(errors, key=lambda error: isinstance(error, NoHeaderError))  # Any other error is more specific.
    return max(column_counts, key=column_counts.__getitem__)


class NoHeaderError(InputError):
    """The cells contain no usable column names."""


def _open_text(path: Path) -> TextIO:
    return path.open(encoding="utf-8-sig", newline="")


def _read_lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_LENGTH), ""), 1):
        if len(line) == _MAX_LINE_LENGTH:
            raise _build_length_error(f"{path}, row {number}")
        yield line


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise KeyError
    return fields


_DECODER = json.JSONDecoder(
    object_pairs_hook=_build_object, parse_int=Number, parse_float=Number, parse_constant=lambda _: None
)


def _read_json_rows(path: Path) -> Rows:
    with _open_text(path) as file:
        prefix = file.read(1000)
        # One JSON document: a list, a multi-line object, or an object that wraps the list.
        document_match = re.match(rf'\s*(\[|\{{\s*[\r\n]|\{{\s*"({"|".join(_WRAPPER_KEYS)})"\s*:\s*\[)', prefix)
        if document_match and (document_match[1] == "[" or path.suffix.lower() != ".jsonl"):
            rows = parse_json(prefix + file.read(), path)
            if isinstance(rows, dict):
                rows = next((rows[key] for key in _WRAPPER_KEYS if isinstance(rows.get(key), list)), [rows])
            yield from _number_rows(rows, path)
            return
        file.seek(0)
        for number, line in enumerate(_read_lines(file, path), 1):
            if line.strip():
                yield f"{path}, row {number}", parse_json(line.rstrip(), path, number)


def _read_csv_rows(path: Path, check_header: HeaderCheck) -> Rows:
    delimiter = detect_delimiter(path, check_header)
    with _open_text(path) as file:
        yield from _read_table_rows(_read_csv_cells(file, path, delimiter, True), path, check_header)


def _read_csv_cells(file: TextIO, path: Path, delimiter: str, strict: bool) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines, number = _read_lines(file, path), 0
    if delimiter == "\t":  # Most tab-separated files quote nothing, so a cell may begin with a quotation mark.
        lines = (re.sub(r'(?<![^\t])"[^"\t\r\n]*"[^"\t\r\n][^\t\r\n]*', _quote_cell, line) for line in lines)
    try:
        for number, cells in enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict), 1):
            yield f"{path}, row {number}", cells
    except csv.Error as error:
        origin = f"{path}, row {number + 1}"
        if "field limit" in str(error):
            raise _build_length_error(origin) from None
        raise InputError(f"{origin}: the quotation marks are unbalanced ({error}).") from None


def _quote_cell(cell: re.Match[str]) -> str:
    return '"' + cell[0].replace('"', '""') + '"'


def _read_header(rows: Rows, path: Path, check_header: HeaderCheck) -> list[str]:
    """Consumes the rows up to and including the header."""
    errors = []
    for origin, cells in itertools.islice((row for row in rows if not all(map(is_blank, row[1]))), MAX_TITLE_ROWS):
        names = [cell.strip() or f"Unnamed: {index}" for index, cell in enumerate(cells)]
        try:
            check_header(tuple(names))
        except NoHeaderError as error:
            errors.append(NoHeaderError(f"{path}: {error}"))
            continue
        except InputError as error:
            raise InputError(f"{origin}: {error}") from None
        if len(set(names)) < len(names):
            raise InputError(f"{origin}: two columns have the same name.")
        return names
    raise errors[0] if errors else NoHeaderError(f"{path}: the file has no rows.")


def _read_table_rows(rows: Rows, path: Path, check_header: HeaderCheck) -> Rows:
    names = _read_header(rows, path, check_header)
    for origin, cells in rows:
        if len(cells) > len(names) and not all(map(is_blank, cells[len(names) :])):
            raise InputError(
                f"{origin}: there are {len(cells)} cells, but the header has {len(names)}. "
                "Quote any cell that contains the delimiter."
            )
        if cells != names:  # Concatenated files repeat their header.
            yield origin, dict(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))


def _read_excel_rows(path: Path, check_header: HeaderCheck) -> Rows:
    """The rows of every sheet that has a valid header."""
    import openpyxl

    errors: list[InputError] = []
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
                raise InputError(
                    f"{path}: the uncompressed workbook exceeds the limit of {MAX_WORKBOOK_BYTES:,} bytes."
                )
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook:
            for index, sheet in enumerate(workbook.worksheets):
                sheet.reset_dimensions()  # Some programs store too small a sheet size, which would truncate the rows.
                location = f"{path}, sheet {index + 1} row" if index else f"{path}, row"
                cells = (
                    (f"{location} {number}", list(map(_format_cell, row)))
                    for number, row in enumerate(sheet.iter_rows(), 1)
                )
                try:
                    yield from _read_table_rows(cells, path, check_header)
                except NoHeaderError as error:
                    errors.append(error)
            if len(errors) == len(workbook.worksheets):
                raise errors[0]
    except InputError:
        raise
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError):
        raise InputError(f"{path}: not an Excel workbook, or one that is damaged or has a password.") from None


def _format_cell(cell: Any) -> str:
    """The displayed text. Excel stores 004512 as the number 4512 with the format 000000."""
    value = cell.value
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    if type(value) in (int, float) and (digits := re.fullmatch(r"(0+)(?:\.(0+))?", cell.number_format)):
        return f"{value:0{len(digits[0])}.{len(digits[2] or '')}f}"
    return "" if value is None else str(value).replace("_x000D_", "\r")


def _read_parquet_rows(path: Path) -> Rows:
    from pyarrow import ArrowException, parquet

    try:
        with path.open("rb") as file:
            batches = parquet.ParquetFile(file).iter_batches(batch_size=1024)
            yield from _number_rows((row for batch in batches for row in batch.to_pylist()), path)
    except ArrowException:
        raise InputError(f"{path}: not a Parquet file, or a damaged one.") from None


def _read_text_rows(path: Path) -> Rows:
    """One row per file. Other file types raise InputError, since skipping them could miss a person's data."""
    root = path if path.is_dir() else path.parent
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    for number, file in enumerate((file for file in files if file == path or _is_content_file(file, root)), 1):
        if file.suffix.lower() not in TEXT_SUFFIXES or file.is_dir():
            raise InputError(f"{file}: a directory may contain only text files ({', '.join(TEXT_SUFFIXES)}).")
        try:
            with file.open(encoding="utf-8-sig") as stream:
                text = stream.read(MAX_ROW_CHARACTERS + 1)
        except UnicodeDecodeError:
            raise _build_encoding_error(file) from None
        if text.strip():
            yield f"{file}, file {number}", {"text": text, "file": str(file.relative_to(root))}


def _is_content_file(file: Path, root: Path) -> bool:
    is_hidden = any(part.startswith(".") or part == "__MACOSX" for part in file.relative_to(root).parts)
    return (
        not is_hidden
        and file.name.lower() not in ("thumbs.db", "desktop.ini")
        and (file.is_symlink() or file.is_file())
    )


def _read_hub_rows(source: str) -> Rows:
    name, config, split, *_ = (*source.removeprefix(HUB_PREFIX).split(":"), "", "")
    with _open_hub_dataset(name, config or None, f"{source}: cannot be read as a data set.") as splits:
        split = split or ("train" if len(splits) > 1 else next(iter(splits)))
        if split not in splits:
            raise ValueError(f"It has the splits {', '.join(splits)}. Choose one as {HUB_PREFIX}NAME:CONFIG:SPLIT.")
        yield from _number_rows(splits[split], source)


@contextmanager
def _open_hub_dataset(name: str, config: str | None, error_prefix: str) -> Iterator[Any]:
    """Yield the splits, streamed so that no row stays in the `datasets` cache. Any error becomes an InputError."""
    import datasets

    from unlearn.hub import limit_hub_timeout

    try:
        with limit_hub_timeout():
            yield datasets.load_dataset(name, config, streaming=True)
    except Exception as error:  # The hub's HTTP client has its own exception classes.
        raise InputError(f"{error_prefix} {summarize_error(error)}") from None


def _number_rows(rows: Iterable[Any], source: str | Path) -> Rows:
    return ((f"{source}, row {number}", row) for number, row in enumerate(rows, 1))


def _count_characters(value: Any, origin: str, depth: int = 1) -> int:
    if not isinstance(value, (dict, list)):
        return len(value) if isinstance(value, str) else 1
    if depth > MAX_NESTING:
        raise _build_nesting_error(origin)
    children = value.values() if isinstance(value, dict) else value
    return sum(
        [len(child) if type(child) is str else _count_characters(child, origin, depth + 1) for child in children]
    )


def _build_length_error(origin: str) -> InputError:
    return InputError(f"{origin}: the row is too long; the limit is {MAX_ROW_CHARACTERS:,} characters.")


def _build_nesting_error(origin: str) -> InputError:
    return InputError(f"{origin}: the row is nested too deeply; the limit is {MAX_NESTING} levels.")


def _build_encoding_error(path: str | Path) -> InputError:
    return InputError(f"{path}: the text is not UTF-8. Save the file as UTF-8.")
