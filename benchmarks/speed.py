"""`make bench`: python -m benchmarks.speed [PATTERN ...], where a pattern such as 'train/npo*' selects cases."""

import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import yaml

RESULTS_PATH = Path("runs/bench.json")
RUNS_DIRECTORY = Path("runs/bench-commands")
# 16 + 16 rows per step for the paper's 8 epochs, with enough retain rows that none is sampled twice.
COMMON_OPTIONS = "--data.people 40 --data.rows_per_person 8 --data.forget_people 4 --data.test_retain_people 1"
COMMON_OPTIONS += " --data.batch_size 16 --trainer.max_epochs 8"
NPO_OPTIONS = f"--model npo_gd {COMMON_OPTIONS}"
SMALL_MODEL = "EleutherAI/pythia-14m"
STARTUP_COMMANDS = {
    "help": "-m unlearn --help",
    "methods": "-m unlearn methods",
    "missing_file": "-m unlearn fit --data.forget absent.jsonl",
    "import": "-c 'import unlearn'",
}
COMMANDS = {
    "make-data": "make-data --people 20 --rows_per_person 4",
    "fit": "fit",
    "audit": f"audit --pretrained {RUNS_DIRECTORY}/fit",
    "erase_dry_run": "erase --corpus examples/customers.csv --person 'Tilly Hahn' --dry_run",
}
GPU_SHAPES = ("qwen2.5-1.5b", "llama-3.1-8b")
COLUMNS = ("seconds", "baseline_seconds", "speedup", "peak_gb", "baseline_peak_gb")

Metrics = dict[str, Any]


def run_python(arguments: str, allowed_statuses: tuple[int, ...] = (0,), **environment: str) -> str:
    argv = [sys.executable, *shlex.split(arguments)]
    process = subprocess.run(argv, env=os.environ | environment, capture_output=True, text=True)
    if process.returncode not in allowed_statuses:
        raise ChildProcessError(f"{arguments} failed:\n{process.stderr[-2000:]}")
    return process.stdout


def read_subprocess_metrics(arguments: str, **environment: str) -> Metrics:
    return json.loads(run_python(arguments, **environment).splitlines()[-1])


def time_workload(workload: str, implementation: str, options: str) -> Metrics:
    # The CLI sets this variable before it imports torch.
    environment = {"THP_MEM_ALLOC_ENABLE": str(int(implementation == "ours"))}
    return read_subprocess_metrics(f"-m benchmarks.timed {workload} {implementation} {options}", **environment)


@cache
def compare_with_baseline(workload: str, options: str, baseline: str = "plain") -> Metrics:
    baseline_metrics, metrics = time_workload(workload, baseline, options), time_workload(workload, "ours", options)
    return metrics | {f"baseline_{name}": value for name, value in baseline_metrics.items()}


def time_cold_start(arguments: str, allowed_statuses: tuple[int, ...] = (0,)) -> Metrics:
    start_time = time.perf_counter()
    run_python(arguments, allowed_statuses)
    return {"seconds": time.perf_counter() - start_time}


@cache
def time_command(name: str) -> Metrics:
    """`audit` depends on the output of `fit`. The time of `fit` excludes fine-tuning."""
    if name == "audit":
        get_fit_metrics()
    arguments = f"-m unlearn {COMMANDS[name]} --output_dir {RUNS_DIRECTORY / name} --overwrite true"
    metrics = time_cold_start(arguments, (0, 3))
    return {"seconds": metrics["seconds"] - get_fit_metrics()["seconds/memorize"]} if name == "fit" else metrics


def get_fit_metrics() -> Metrics:
    if not (RUNS_DIRECTORY / "fit/metrics.json").exists():
        time_command("fit")
    return json.loads((RUNS_DIRECTORY / "fit/metrics.json").read_text())


def time_own_trainer() -> Metrics:
    time_command("make-data")
    files = f"{RUNS_DIRECTORY}/make-data/forget.jsonl {RUNS_DIRECTORY}/make-data/retain.jsonl"
    return time_cold_start(
        f"examples/own_trainer.py HuggingFaceTB/SmolLM2-135M-Instruct {files} {RUNS_DIRECTORY}/own_trainer"
    )


def time_default_attacks() -> Metrics:
    initial_model = generate_input("get_cached_model_directory", get_fit_metrics()["memorized/before"])
    models = (shlex.quote(initial_model), RUNS_DIRECTORY / "fit")
    before, after = (compare_with_baseline("attack", f"--model.pretrained {model}") for model in models)
    return {name: (max if "peak" in name else sum)((before[name], after[name])) for name in before}


def time_attack(name: str) -> Metrics:
    get_fit_metrics()
    metrics = compare_with_baseline("each_attack", f"--model.pretrained {RUNS_DIRECTORY}/fit")
    return {"seconds": metrics[name], "baseline_seconds": metrics[f"baseline_{name}"]}


def generate_input(generator: str, *arguments: str) -> str:
    """Runs in a subprocess, because child processes would inherit this process's peak memory."""
    return run_python(f"-m benchmarks.inputs {generator} {' '.join(arguments)}").splitlines()[-1]


def time_long_rows() -> Metrics:
    options = f"--model npo_gd {generate_input('long_rows')} --data.batch_size 4 --trainer.max_epochs 8"
    return compare_with_baseline("unlearn", options)


def time_large_model(shape: str, method: str) -> Metrics:
    options = f"--model {method} --config configs/models/{shape}.yaml {COMMON_OPTIONS}"
    return compare_with_baseline("unlearn", f"{options} --model.pretrained {generate_input('random_model', shape)}")


def iterate_cases() -> Iterator[tuple[str, Callable[[], Metrics]]]:
    for name, arguments in STARTUP_COMMANDS.items():
        yield f"start/{name}", partial(time_cold_start, arguments, (0, 2))
    for name in COMMANDS:
        yield f"command/{name}", partial(time_command, name)
    yield "python/own_trainer", time_own_trainer
    for count in (1_000, 10_000):
        yield f"match/{count}", partial(read_subprocess_metrics, f"-m benchmarks.texts match {count}")
    for suffix, count in product((".jsonl", ".csv"), (10_000, 100_000)):
        yield f"read/{count}{suffix}", partial(read_subprocess_metrics, f"-m benchmarks.texts read {count} {suffix}")
    for config in sorted(Path("configs").glob("*.yaml")):
        if "class_path" in yaml.safe_load(config.read_text()).get("model", {}):
            options = f"--config {config} {COMMON_OPTIONS}"
            yield f"train/{config.stem}", partial(compare_with_baseline, "unlearn", options)
    yield "train/memorize", partial(compare_with_baseline, "memorize", "")
    larger_model_options = f"{NPO_OPTIONS} --model.pretrained HuggingFaceTB/SmolLM2-360M-Instruct"
    yield "train/npo_gd/360m", partial(compare_with_baseline, "unlearn", larger_model_options)
    yield "train/npo_gd/long_rows", time_long_rows
    more_rows_options = f"{NPO_OPTIONS} --data.people 400 --data.forget_people 40"
    yield "train/npo_gd/ten_times_the_rows", partial(time_workload, "unlearn", "ours", more_rows_options)
    # Padded to 500 tokens, larger batches need over 20 GB.
    small_batch_options = f"--model permu_tok {COMMON_OPTIONS} --data.batch_size 2"
    yield "train/permu_tok/as_the_paper", partial(compare_with_baseline, "unlearn", small_batch_options, "paper")
    yield "attacks/default_run", time_default_attacks
    for name in generate_input("attacks").split():
        yield f"attacks/{name}", partial(time_attack, name)
    for subject_count in (1, 10):
        options = f"--model.pretrained {SMALL_MODEL} --audit.attacks null --data.people {4 * subject_count}"
        options += f" --data.forget_people {subject_count} --data.test_retain_people {subject_count}"
        yield f"attacks/14m/{subject_count}_to_forget", partial(time_workload, "attack", "ours", options)
    for shape in GPU_SHAPES if generate_input("has_gpu") == "True" else ():
        for method in ("npo_gd", "permu_tok"):
            yield f"gpu/{shape}/{method}", partial(time_large_model, shape, method)


def main(patterns: list[str]) -> int:
    """Cases that `patterns` does not select keep their previous results. A failure does not stop later cases."""
    RESULTS_PATH.parent.mkdir(exist_ok=True)
    previous_results = json.loads(RESULTS_PATH.read_text()) if patterns and RESULTS_PATH.exists() else []
    results, has_failure = {result["case"]: result for result in previous_results}, False
    print("| Case | Seconds | Baseline | Speed-up | Peak GB | Baseline |\n|---|---:|---:|---:|---:|---:|")
    for name, measure in iterate_cases():
        if not any(fnmatch(name, pattern) for pattern in patterns or ["*"]):
            continue
        try:
            metrics = {"baseline_seconds": None} | measure()
        except ChildProcessError as error:
            print(error, file=sys.stderr)
            has_failure = True
            continue
        metrics["speedup"] = metrics["baseline_seconds"] and metrics["baseline_seconds"] / metrics["seconds"]
        results[name] = {"case": name, **metrics}
        print(f"| `{name}` |", *(f"{metrics[key]:.1f} |" if metrics.get(key) else "|" for key in COLUMNS), flush=True)
        RESULTS_PATH.write_text(json.dumps(list(results.values()), indent=2) + "\n")
    return int(has_failure)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
