"""The commands that run models. Each takes its arguments and returns the exit status."""

import sys
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from jsonargparse import ActionYesNo, ArgumentParser

from unlearn.cli.console import print_preview, print_result
from unlearn.cli.process_setup import prepare_process
from unlearn.comparison.experiment import Experiment
from unlearn.config_files import CONFIG_OPTIONS, resolve_config_arguments
from unlearn.run_directory import RunDirectory
from unlearn.settings import report_input_errors
from unlearn.workflows.audit import audit_model
from unlearn.workflows.compare import compare_methods
from unlearn.workflows.erase import erase_people
from unlearn.workflows.erasure_request import preview_erasure
from unlearn.workflows.fit import unlearn_model
from unlearn.workflows.parser import parse_audit_arguments, parse_erase_arguments, parse_fit_arguments
from unlearn.workflows.runtime import RunResult

VERDICT_FAILED = 3


def run_fit(arguments: list[str]) -> int:
    prepare_process()
    result = unlearn_model(parse_fit_arguments(arguments))
    _report_result(result)
    if result.is_rank_zero and result.audit.stages["after"].is_two_model_system:
        print(f"Load both of its parts with unlearn.load_model('{result.output_directory}').")
    return 0


def run_audit(arguments: list[str]) -> int:
    prepare_process()
    return _report_result(audit_model(parse_audit_arguments(arguments)))


def run_erase(arguments: list[str]) -> int:
    prepare_process()
    config, is_dry_run = parse_erase_arguments(arguments)
    if not is_dry_run:
        return _report_result(erase_people(config))
    output = RunDirectory.from_output_dir(config.output_dir, "erase")
    print_preview(preview_erasure(replace(config, output_dir=output.path)), output.forget_file)
    return 0


def run_compare(arguments: list[str]) -> int:
    prepare_process()
    experiment, output_directory, flags = parse_compare_arguments(arguments)
    result = compare_methods(experiment, output_directory, **flags)
    if result.report:
        print(result.markdown, f"The report is {result.report}", sep="\n")
    if result.failed_runs:
        counts = f"{len(result.failed_runs)} of {len(result.runs)}"
        print(f"error: {counts} runs failed. Repeat the command to retry them.", file=sys.stderr)
    return int(bool(result.failed_runs))


def parse_compare_arguments(arguments: list[str]) -> tuple[Experiment, Path | None, dict[str, Any]]:
    description = "Run methods, settings, models and seeds, and write one table and report."
    parser = ArgumentParser(prog="unlearn compare", description=description, exit_on_error=False)
    add = parser.add_argument
    add(*CONFIG_OPTIONS, action="config", help="A YAML file with any of these options. A later one overrides it.")
    add("--output_dir", type=Path | None, help="Default: runs/NAME. Runs that are finished there are skipped.")
    add("--dry_run", action=ActionYesNo, nargs="?", default=False, help="Check the runs and list them.")
    parser.add_function_arguments(compare_methods, skip={"experiment", "output_directory", "dry_run"}, as_group=False)
    parser.add_class_arguments(Experiment)
    with report_input_errors():
        options = parser.parse_args(resolve_config_arguments(arguments))
        experiment = Experiment(**{field.name: options[field.name] for field in fields(Experiment)})
    flags = {name: options[name] for name in ("wandb", "keep_models", "dry_run")}
    return experiment, options.output_dir, flags


def _report_result(result: RunResult) -> int:
    """Other ranks exit with 0, or Lightning would kill rank 0 before it has published the run."""
    if not result.is_rank_zero:
        return 0
    print_result(result)
    return 0 if result.verdict.passed else VERDICT_FAILED
