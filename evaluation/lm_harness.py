"""General benchmarks, through lm-evaluation-harness."""

import importlib.util
from functools import cache
from pathlib import Path
from typing import Any

from unlearn.errors import InputError
from unlearn.evaluation.options import AuditOptions
from unlearn.hub import limit_hub_timeout
from unlearn.lm.model import LanguageModel


def check_benchmarks(options: AuditOptions) -> None:
    if not options.benchmarks:
        return
    if importlib.util.find_spec("lm_eval") is None:
        raise InputError(
            "Benchmarks need lm-evaluation-harness. In the project directory, run: pip install '.[benchmarks]'"
        )
    if unknown := set(options.benchmarks) - set(_load_task_manager(options.benchmark_tasks_dir).all_tasks):
        raise InputError(f"lm-evaluation-harness has no task named {', '.join(sorted(unknown))}.")


@limit_hub_timeout()
def run_benchmarks(model: LanguageModel, options: AuditOptions) -> dict[str, float]:
    """Scores by keys such as `gsm8k/exact_match_strict-match`, each task with the harness's own settings."""
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM

    report = simple_evaluate(
        HFLM(model.network, tokenizer=model.encoder.tokenizer, backend="causal", batch_size=8),
        tasks=list(options.benchmarks),
        task_manager=_load_task_manager(options.benchmark_tasks_dir),
        limit=options.benchmark_limit,
        log_samples=False,
    )
    return {
        f"{task}/{key.removesuffix(',none').replace(',', '_')}": float(score)
        for task, scores in report["results"].items()
        for key, score in scores.items()
        if "," in key and isinstance(score, int | float)
    }


@cache
def _load_task_manager(directory: Path | None) -> Any:
    from lm_eval.tasks import TaskManager

    return TaskManager(include_path=str(directory) if directory else None)
