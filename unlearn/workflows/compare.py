"""`compare_methods`: run methods, settings, models and seeds, and write one table and report."""

import hashlib
import json
import logging
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from unlearn.comparison.aggregation import TableRow, build_table_rows, select_columns
from unlearn.comparison.experiment import Experiment, Variant, build_arguments, sanitize_file_name
from unlearn.comparison.report import OUTPUT_FILES, REPORT_FILE, write_comparison
from unlearn.errors import InputError
from unlearn.run_directory import RunDirectory
from unlearn.training.signals import TerminationHandler
from unlearn.workflows.fit import build_fit_job, check_method, open_fit_runtime
from unlearn.workflows.parser import parse_fit_arguments

logger = logging.getLogger(__name__)

RUNS_DIRECTORY = "runs"


@dataclass(frozen=True)
class PlannedRun:
    variant: Variant
    seed: int
    arguments: tuple[str, ...] = field(repr=False)
    directory: RunDirectory

    @property
    def label(self) -> str:
        return f"{self.variant.label}, seed {self.seed}"


@dataclass(frozen=True)
class ComparisonResult:
    """`rows` are the table's, and `markdown` is its text. After a dry run, both are empty and `report` is None."""

    output_directory: Path
    runs: tuple[PlannedRun, ...] = field(repr=False)
    failed_runs: tuple[PlannedRun, ...] = ()
    rows: tuple[TableRow, ...] = field(default=(), repr=False)
    markdown: str = field(default="", repr=False)
    report: Path | None = None


def compare_methods(
    experiment: Experiment,
    output_directory: str | Path | None = None,
    *,
    wandb: str | None = None,
    keep_models: bool = True,
    dry_run: bool = False,
) -> ComparisonResult:
    """Run `compare`. Each run is a subprocess, so plug-ins are given by class path or installed with an entry point.

    Args:
        experiment: What to compare.
        output_directory: Default: runs/NAME. Runs that are finished there are skipped.
        wandb: Log the runs to this W&B project, as one group.
        keep_models: If false, delete each new run's model once it is audited.
        dry_run: Only check the runs and list them.
    """
    directory = Path(output_directory or Path("runs", sanitize_file_name(experiment.name))).expanduser()
    if not (directory / RUNS_DIRECTORY).is_dir() and any((directory / name).exists() for name in OUTPUT_FILES):
        raise InputError(f"{directory} holds a table or report that is not from compare. Choose another --output_dir.")
    runs = _plan_runs(experiment, directory / RUNS_DIRECTORY)
    failed_runs: list[PlannedRun] = []
    for number, run in enumerate(runs, 1):
        is_finished = run.directory.is_finished
        logger.info("Run %d of %d: %s%s", number, len(runs), run.label, " (finished earlier)" * is_finished)
        if not (is_finished or dry_run):
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not _run_subprocess(run, _build_logger_arguments(wandb, experiment, run)):
                failed_runs.append(run)
            elif not keep_models:
                shutil.rmtree(run.directory.model)
            _write_results(experiment, runs, failed_runs, directory)
    return ComparisonResult(directory, runs) if dry_run else _write_results(experiment, runs, failed_runs, directory)


def _plan_runs(experiment: Experiment, directory: Path) -> tuple[PlannedRun, ...]:
    """Validates every run before the first starts. A run's directory is named by all that determines its metrics."""
    runs = []
    for variant, seed, options in experiment.generate_runs():
        arguments = build_arguments(options)
        try:
            config = parse_fit_arguments(arguments)
            with open_fit_runtime(config) as runtime:
                check_method(job := build_fit_job(config, runtime))
                fingerprint = job.fingerprint
        except InputError as error:
            raise InputError(f"{variant.label}: {error}") from None
        has_control = options.get("retain_model", config.should_memorize)
        arguments += [f"--retain_model={json.dumps(has_control)}", "--reuse_controls=true"]
        # Without an empty `metrics`, so that the names of stored runs stay valid.
        audit = {key: value for key, value in asdict(config.audit).items() if key != "metrics" or value}
        text = json.dumps([fingerprint, audit, has_control], sort_keys=True, default=str)
        name = f"{sanitize_file_name(job.method.name)}-{seed}-{hashlib.sha256(text.encode()).hexdigest()[:12]}"
        variant = variant._replace(method=variant.method or job.method.name)
        runs.append(PlannedRun(variant, seed, tuple(arguments), RunDirectory(directory / name)))
    return tuple(runs)


def _build_logger_arguments(project: str | None, experiment: Experiment, run: PlannedRun) -> list[str]:
    init_args = {"project": project, "group": experiment.name, "name": run.label}
    spec = {"class_path": "unlearn.tracking.PrivateWandbLogger", "init_args": init_args}
    return [f"--trainer.logger={json.dumps(spec)}"] if project else []


def _run_subprocess(run: PlannedRun, logger_arguments: list[str]) -> bool:
    """Even running out of memory then ends only this run. Returns whether it finished."""
    path = run.directory.path
    path.parent.mkdir(exist_ok=True)
    log_path = path.with_name(f"{path.name}.log")
    command = [sys.executable, "-m", "unlearn", "fit", *run.arguments, *logger_arguments, f"--output_dir={path}"]
    with (
        log_path.open("wb") as log,
        TerminationHandler().install(),
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        try:
            process.wait()
        finally:
            process.terminate()  # It saves a checkpoint, and leaving the block waits for that.
    if not run.directory.is_finished:
        logger.info("  It failed with exit status %d: see %s", process.returncode, log_path)
    return run.directory.is_finished


def _write_results(
    experiment: Experiment, runs: tuple[PlannedRun, ...], failed_runs: Sequence[PlannedRun], directory: Path
) -> ComparisonResult:
    results: dict[Variant, list[Any]] = {run.variant: [] for run in runs}
    for run in runs:
        if run.directory.is_finished:
            results[run.variant].append(run.directory.read_metrics())
        elif run in failed_runs:
            results[run.variant].append(None)
    rows = build_table_rows(results)
    markdown = write_comparison(directory, experiment.title, rows, select_columns(experiment.columns, rows))
    return ComparisonResult(directory, runs, tuple(failed_runs), tuple(rows), markdown, directory / REPORT_FILE)
