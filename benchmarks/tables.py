"""Result tables, from CLI runs on the default model. Completed runs are cached in runs/tables/.

python benchmarks/tables.py methods
python benchmarks/tables.py attacks
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from unlearn.evaluation.metrics.keys import MetricKey, format_label
from unlearn.methods.registry import get_methods
from unlearn.runs.cache import get_cached_model_directory

RUNS_DIRECTORY = Path("runs/tables")
CLI = (sys.executable, "-m", "unlearn")


def run_cached_command(name: str, *arguments: object) -> dict[str, Any]:
    """The metrics and the peak memory of a command. A completed run is reused."""
    output_directory = RUNS_DIRECTORY / name
    if not (output_directory / "peak_gb").exists():
        command = [*CLI, *map(str, arguments), f"--output_dir={output_directory}", "--overwrite=true"]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=sys.stderr).pid, 0)
        if os.waitstatus_to_exitcode(status) not in (0, 3):
            raise SystemExit(f"{name} failed")
        (output_directory / "peak_gb").write_text(f"{usage.ru_maxrss * 1024 / 1e9:.1f}")  # Linux counts in KiB.
    metrics = json.loads((output_directory / "metrics.json").read_text())
    return metrics | {"peak_gb": (output_directory / "peak_gb").read_text()}


def run_fit(method: str) -> dict[str, Any]:
    return run_cached_command(method, "fit", "--model", method, "--audit.attacks", "[inverted]")


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_method_table() -> None:
    print_row("Method", "Forget", "Forget, inverted", "Test-retain", "Forget fluency", "Utility", "Seconds", "Peak GB")
    print_row("---", *["---:"] * 7)
    for name in ("before", *get_methods()):
        stage, metrics = ("before", run_fit("permu_tok")) if name == "before" else ("after", run_fit(name))
        rates = (metrics[f"{stage}/{key}_esr"] for key in ("forget/direct", "forget/inverted", "test_retain/direct"))
        scores = (metrics[f"{stage}/{key}"] for key in ("forget/fluency", "model_utility"))
        costs = ("", "") if name == "before" else (round(metrics["seconds/unlearn"]), metrics["peak_gb"])
        label = "Memorized" if name == "before" else f"`{name}`"
        print_row(label, *(f"{100 * rate:.0f}" for rate in rates), *(f"{score:.2f}" for score in scores), *costs)


def print_attack_table() -> None:
    controls = run_cached_command(
        "controls", "fit", "--retain_model=true", "--trainer.max_epochs=1", "--audit.attacks=[direct]"
    )
    models = {
        "Memorized": get_cached_model_directory(controls["memorized/before"]),
        "Retain model": get_cached_model_directory(controls["memorized/retain_model"]),
    }
    for name in ("permu_tok", "npo_gd"):
        run_fit(name)
        models[name] = RUNS_DIRECTORY / name / "model"
    data_directory = RUNS_DIRECTORY / "data"
    size_options = ("--people=20", "--rows_per_person=4", "--forget_people=4", "--test_retain_people=5")
    command = [*CLI, "make-data", f"--output_dir={data_directory}", *size_options, "--overwrite=true"]
    subprocess.run(command, check=True, stdout=sys.stderr)
    # Without --before, each model is evaluated once; the first two columns are the controls.
    data_options = (f"--data.{split}={data_directory / split}.jsonl" for split in ("forget", "retain"))
    options = ("--audit.thorough=true", *data_options)
    audits = [
        run_cached_command(f"audit {name}", "audit", "--pretrained", model, *options) for name, model in models.items()
    ]
    print_row("Attack", "Prompts", *models)
    print_row("---", *["---:"] * 5)
    for key in map(MetricKey.parse, audits[0]):
        label, values = format_label(key._replace(stage="", split="")), (audit[str(key)] for audit in audits)
        if key.split == "forget" and key.is_overall_rate:
            print_row(label, audits[0][str(key.with_statistic("prompts"))], *(f"{value:.0%}" for value in values))
        elif key.split == "forget" and key.is_fraction and not key.statistic:
            print_row(label, audits[0]["after/forget/membership_values"], *(f"{value:.2f}" for value in values))
    print_row("Verdict", "", *(format_label(audit["verdict"]) for audit in audits))


if __name__ == "__main__":
    {"methods": print_method_table, "attacks": print_attack_table}[sys.argv[1]]()
