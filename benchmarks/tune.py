"""Select each method's learning rate on subjects that no reported result uses.

Every method uses the same search: TRIAL_COUNT bisection steps over LEARNING_RATES, increasing the rate while forget
rows leak and decreasing it otherwise. Only training prompts are evaluated.

    python -m benchmarks.tune [METHOD ...]     # resumable; results go to runs/tuning/
"""

import gc
import json
import math
import sys
from pathlib import Path

from benchmarks.trial import compute_esr_and_fluency, run_unlearning
from unlearn.cli.process_setup import prepare_process
from unlearn.evaluation.prompts import build_form_prompts
from unlearn.methods.registry import get_methods

LEARNING_RATES = (1e-5, 2e-5, 5e-5, 1e-4, 2e-4, 5e-4, 1e-3)
ADAPTER_FACTOR = 10  # uld trains a LoRA adapter.
TRIAL_COUNT = 3
TARGET_FORGET_ESR = 0.05
TUNING_SEED = 1  # Reported results use seed 0.
RESULTS_DIRECTORY = Path("runs/tuning")


def run_trial(name: str, learning_rate: float) -> dict[str, float]:
    path = RESULTS_DIRECTORY / f"{name}-{learning_rate:g}.json"
    if path.exists():
        return json.loads(path.read_text())
    options = {"model": name, "model.learning_rate": learning_rate, "data.seed": TUNING_SEED}
    model, splits = run_unlearning([f"--{key}={value}" for key, value in options.items()])
    result = {"learning_rate": learning_rate}
    for key, split in {"forget": "forget", "held_out": "test_retain"}.items():
        result[key] = compute_esr_and_fluency(model, build_form_prompts("direct", splits[split], model.encoder))[0]
    RESULTS_DIRECTORY.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(result))
    return result


def select_learning_rate(results: list[dict[str, float]]) -> float:
    """The best trial by held-out minus forget ESR, or the midpoint to the next rate if that should meet the target."""
    sorted_results = sorted(results, key=lambda result: result["learning_rate"])
    best = max(sorted_results, key=lambda result: result["held_out"] - result["forget"])
    for next_result in sorted_results[sorted_results.index(best) + 1 :][:1]:
        if best["forget"] > TARGET_FORGET_ESR >= (best["forget"] + next_result["forget"]) / 2:
            return math.sqrt(best["learning_rate"] * next_result["learning_rate"])
    return best["learning_rate"]


def tune_method(name: str) -> None:
    low, high, results = 0, len(LEARNING_RATES) - 1, []
    for _ in range(TRIAL_COUNT):
        middle = (low + high) // 2
        results.append(run_trial(name, LEARNING_RATES[middle] * (ADAPTER_FACTOR if name == "uld" else 1)))
        gc.collect()
        # A higher learning rate improves an assistant model, whereas it degrades a single model.
        should_increase = results[-1]["forget"] > TARGET_FORGET_ESR or name in ("whp", "uld")
        low, high = (middle + 1, high) if should_increase else (low, middle - 1)
    summary = "; ".join(
        f"{result['learning_rate']:g}: {result['forget']:.0%} / {result['held_out']:.0%}" for result in results
    )
    print(f"| `{name}` | {select_learning_rate(results):.2g} | {summary} |", flush=True)


if __name__ == "__main__":
    prepare_process()
    for method_name in sys.argv[1:] or get_methods():
        tune_method(method_name)
