"""A comparison's table as Markdown, as CSV, and as a page with the plot of forgetting against retention."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path

from unlearn.comparison.aggregation import RETAIN_RATE, WORST_RATE, Cell, TableRow
from unlearn.evaluation.metrics.keys import TIMINGS, MetricKey, format_label
from unlearn.evaluation.report import load_report_template

OUTPUT_FILES = MARKDOWN_FILE, CSV_FILE, REPORT_FILE = "table.md", "table.csv", "report.html"
CAPTION = (
    "Means over seeds, with 95% intervals. ESR is in percent, and the worst ESR is that of a run's strongest attack. "
    "A run passes if its audit finds nothing."
)
MAX_COLUMN_COUNT = 16
PLOT_RESOLUTION = 25  # Points in the same cell of a grid with this many steps share a label.


def write_comparison(directory: Path, title: str, rows: Sequence[TableRow], columns: Sequence[str]) -> str:
    """Returns the Markdown."""
    grid = _build_grid(rows, columns)
    lines = [[re.sub(r"([\\|`*<\[])", r"\\\1", " ".join(text.split())) for text in line] for line in grid]
    lines.insert(1, ["---", *["---:"] * (len(grid[0]) - 1)])
    markdown = "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n{CAPTION}\n"
    (directory / MARKDOWN_FILE).write_text(markdown, encoding="utf-8")
    _write_csv(directory / CSV_FILE, rows, columns)
    axes = {"x": str(WORST_RATE), "y": str(RETAIN_RATE)}
    clusters: dict[tuple[int, ...], list[tuple[str, TableRow]]] = {}
    for label, row in zip(_build_labels(rows), rows, strict=True):
        if all(key in row.cells for key in axes.values()):
            position = tuple(round(PLOT_RESOLUTION * row.cells[key].mean) for key in axes.values())
            clusters.setdefault(position, []).append((label, row))
    template = load_report_template("unlearn.comparison")
    page = template.render(title=title, caption=CAPTION, grid=grid, clusters=list(clusters.values()), **axes)
    (directory / REPORT_FILE).write_text(page, encoding="utf-8")
    return markdown


def _build_labels(rows: Sequence[TableRow]) -> list[str]:
    has_several_models = len({row.variant.model for row in rows}) > 1
    return [(row.variant if has_several_models else row.variant._replace(model="")).label for row in rows]


def _build_grid(rows: Sequence[TableRow], columns: Sequence[str]) -> list[list[str]]:
    """Transposed if it would be very wide."""
    grid = [["", *map(format_label, columns), "runs", "passed"]]
    for label, row in zip(_build_labels(rows), rows, strict=True):
        runs = f"{row.run_count} ({row.failed_count} failed)" if row.failed_count else str(row.run_count)
        cells = (_format_cell(MetricKey.parse(key), row.cells.get(key)) for key in columns)
        grid.append([label, *cells, runs, "" if row.passed_count is None else str(row.passed_count)])
    is_wide = len(columns) > max(MAX_COLUMN_COUNT, len(rows))
    return [list(column) for column in zip(*grid, strict=True)] if is_wide else grid


def _format_cell(key: MetricKey, cell: Cell | None) -> str:
    if not cell:
        return "–"
    scale, digit_count = (100, 1) if key.is_rate else (1, 0 if key.split == TIMINGS else 2)
    mean, *bounds = (f"{scale * value:.{digit_count}f}" for value in (cell.mean, *(cell.interval or ())))
    return f"{mean} ({'–'.join(bounds)})" if bounds else mean


def _write_csv(path: Path, rows: Sequence[TableRow], columns: Sequence[str]) -> None:
    def escape_formula(label: str) -> str:  # A spreadsheet would evaluate it.
        return f"'{label}" if re.match(r"\s*[=+@-]", label) else label

    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        names = (escape_formula(key) + suffix for key in columns for suffix in ("", ":low", ":high"))
        writer.writerow(["model", "method", "setting", "runs", "failed", "passed", *names])
        for row in rows:
            cells = (row.cells.get(key) for key in columns)
            triples = ((cell.mean, *(cell.interval or ("", ""))) if cell else ("", "", "") for cell in cells)
            counts = (row.run_count, row.failed_count, row.passed_count)
            writer.writerow([*map(escape_formula, row.variant), *counts, *(v for triple in triples for v in triple)])
