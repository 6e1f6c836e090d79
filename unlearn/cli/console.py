"""What the commands print: the metrics table, the verdict, and the preview of an erasure."""

from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from unlearn.erasure.preview import DataSubject
from unlearn.erasure.request import format_origins
from unlearn.evaluation.metrics.keys import BENCHMARKS, STAGE_LABELS, format_label
from unlearn.evaluation.verdict.types import DISCLAIMER
from unlearn.run_directory import RunDirectory
from unlearn.workflows.runtime import RunResult

SUMMARY_MEASURES = ("fluency", "model_utility", "forget_quality")
MAX_QUESTION_CHARACTERS, MAX_ROW_CHARACTERS = 200, 300


def print_result(result: RunResult) -> None:
    verdict, has_model_audit = result.verdict, "after" in result.audit.stages
    if has_model_audit:
        _print_metrics(result)
    print(f"{verdict.headline}.")
    for line in (*verdict.reasons, *verdict.notes):
        print(f"  {line}")
    if not has_model_audit:
        print("The model was not changed, and no copy of it was written.")
        return
    for person in verdict.people:
        measures = ", ".join(dict.fromkeys(leak.measure for leak in person.leaks))
        print(f"  {person.label}: {format_label(person.status)}" + (f" ({measures})" if measures else ""))
    print(f"Ran: {', '.join(verdict.controls)}. Left out: {', '.join(verdict.left_out) or 'none'}.")
    if verdict.passed:
        print(DISCLAIMER)
    print(f"Saved to {result.output_directory}. The report is {RunDirectory(result.output_directory).report}")


def print_preview(subjects: Sequence[DataSubject], forget_file: Path) -> None:
    """This shows personal data, which the user has asked to see."""
    for number, subject in enumerate(subjects, 1):
        print(f"Name {number}, {_sanitize(subject.name)}: {subject.row_count} rows, {len(subject.values)} values")
        for record in subject.records:
            text = record.question[-MAX_QUESTION_CHARACTERS:] + " → " * (record.layout == "chat") + record.answer
            print(f"  {format_origins([record.origin])}: {_sanitize(text)}")
            for value in record.pii:
                print(f"      {value.type}: {_sanitize(value)}")
        for reason, rows in subject.skipped_rows.items():
            print(f"  Rows that {reason}:")
            for origin, text in rows:
                print(f"    {format_origins([origin])}: {_sanitize(text[:MAX_ROW_CHARACTERS])}")
    for warning in (warning for subject in subjects for warning in subject.warnings):
        print(f"Warning: {warning}")
    print(f"No model was changed. Check {forget_file}, which holds personal data, and pass it as --forget.")


def _print_metrics(result: RunResult) -> None:
    metrics, stages = result.metrics, [stage for stage in STAGE_LABELS if stage in result.audit.stages]
    table = Table("Measure", box=box.SIMPLE_HEAD)
    for heading in (*(STAGE_LABELS[stage] for stage in stages), "Prompts"):
        table.add_column(heading, justify="right")
    for key in metrics:
        is_score = key.is_auc or key.measure in SUMMARY_MEASURES or key.split == BENCHMARKS
        if key.stage == "after" and (key.is_overall_rate or is_score):
            values = (metrics.get(key.with_stage(stage)) for stage in stages)
            cells = ("" if value is None else format(value, ".1%" if key.is_rate else ".2f") for value in values)
            prompt_count = str(metrics[key.with_statistic("prompts")]) if key.is_rate else ""
            table.add_row(format_label(key.with_stage("")), *cells, prompt_count)
    Console(markup=False).print(table)


def _sanitize(text: str) -> str:
    """On one line, and without the escape codes by which a text could control the terminal."""
    return "".join(character if character.isprintable() else "\ufffd" for character in " ".join(text.split()))
