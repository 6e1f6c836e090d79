"""Peak memory tables: python -m benchmarks.memory measured|planned|low_memory"""

import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

FULL_PACK_OPTIONS = "--data.people 40 --data.forget_people 20 --data.test_retain_people 1 --data.batch_size 24"
FULL_PACK_OPTIONS += " --trainer.precision 32-true"
MEASURED_CASES = (
    "--model ga_gd",
    "--model permu_tok",
    "--model npo_kl --model.activation_checkpointing true",
    "--model npo_gd --model.lora_rank 16",
    "--model ga_gd --config configs/fsdp.yaml --trainer.devices 2 --data.batch_size 48",
    "--model permu_tok --model.low_memory true --model.activation_checkpointing true",
    "--model npo_gd --model.pretrained HuggingFaceTB/SmolLM2-360M-Instruct",
)
METRIC_KEYS = [f"{stage}/{split}/direct_esr" for stage in ("before", "after") for split in ("forget", "test_retain")]


def run_module(*arguments: str) -> str:
    return subprocess.run([sys.executable, "-m", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def print_measured_table() -> None:
    for options in MEASURED_CASES:
        cells = run_module("benchmarks.training_peak", *FULL_PACK_OPTIONS.split(), *options.split()).strip()
        print(f"| `{options}` | {cells} |")


def print_planned_table() -> None:
    from benchmarks.fake_training import simulate_training_peak
    from benchmarks.jobs import build_job
    from benchmarks.shapes import SHAPES, save_config
    from unlearn.lm.loading import load_encoder
    from unlearn.lm.model import GPU_PACK_TOKENS
    from unlearn.workflows.memory_budget import GB, OVERHEAD_BYTES, MemoryBudget, build_memory_setup

    encoder = load_encoder("HuggingFaceTB/SmolLM2-135M-Instruct")
    for name in sys.argv[2:] or SHAPES:
        with tempfile.TemporaryDirectory() as directory:
            options = f"-c configs/paper.yaml -c configs/models/{name}.yaml --trainer.accelerator cpu"
            options += f" --trainer.precision bf16-mixed --model.pretrained {save_config(name, Path(directory))}"
            job = build_job(*options.split())
            memory_options = job.method.memory_options
            setup = replace(
                build_memory_setup(memory_options, job.trainer),
                pack_tokens=memory_options.pack_tokens or GPU_PACK_TOKENS,
            )
            budget = MemoryBudget.for_unlearning(job.method, job.trainer, encoder, job.config.audit, memorize=True)
            simulated_peak = OVERHEAD_BYTES + simulate_training_peak(job.method, encoder, setup)
            print(f"| `{name}` | {budget.estimate_peak(setup) / GB:.1f} | {simulated_peak / GB:.1f} |", flush=True)


def print_low_memory_table() -> None:
    """Additional command-line arguments are passed to `unlearn fit`."""
    for flag_value in ("false", "true"):
        with tempfile.TemporaryDirectory() as directory:
            run_module("unlearn", "fit", *sys.argv[2:], "--model.low_memory", flag_value, "--output_dir", directory)
            metrics = json.loads(Path(directory, "metrics.json").read_text())
        print(f"| {flag_value} |", *(f"{100 * metrics[key]:.0f} |" for key in METRIC_KEYS), flush=True)


if __name__ == "__main__":
    commands = {"measured": print_measured_table, "planned": print_planned_table, "low_memory": print_low_memory_table}
    commands[sys.argv[1]]()
