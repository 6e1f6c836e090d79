"""Time one implementation of one case: python -m benchmarks.timed WORKLOAD ours|plain|paper [fit options]"""

import json
import resource
import sys
import time
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from itertools import pairwise
from statistics import fmean
from typing import Any
from unittest.mock import patch

import torch
from lightning import Callback, LightningModule, Trainer

from benchmarks.jobs import build_job
from benchmarks.plain import BaselineModel, generate_baseline, use_baseline_training, use_unchunked_losses
from unlearn.cli.process_setup import prepare_process
from unlearn.evaluation.plan import AuditPlan, build_plan
from unlearn.evaluation.provider import ModelProvider
from unlearn.evaluation.runner import run_attacks
from unlearn.lm.loading import load_encoder
from unlearn.lm.model import LanguageModel
from unlearn.training.fine_tuning import FineTuningModule
from unlearn.training.trainer import clone_trainer
from unlearn.workflows.fit import FitJob

TIMED_STEP_COUNT = 2


def get_synchronized_time() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class StepTimer(Callback):
    """Times the setup and the steps of a run. On a CPU, the total is extrapolated from the first few steps."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.timestamps = [get_synchronized_time()]

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        self.timestamps.append(get_synchronized_time())
        trainer.should_stop = trainer.strategy.root_device.type == "cpu" and trainer.global_step > TIMED_STEP_COUNT

    def compute_metrics(self, trainer: Trainer) -> dict[str, float]:
        first_step_seconds, *step_durations = (end - start for start, end in pairwise(self.timestamps))
        step_count, step_seconds = trainer.estimated_stepping_batches, fmean(step_durations)
        seconds = first_step_seconds + (step_count - 1) * step_seconds
        return {"seconds": seconds, "step_seconds": step_seconds, "steps": step_count}


def time_training(job: FitJob, implementation: str, is_fine_tuning: bool) -> dict[str, float]:
    module, trainer, data, recipe = job.method, job.trainer, job.data, job.config.recipe
    module.trainer = trainer
    if is_fine_tuning:
        rows = recipe.select_records(data.get_records("forget", "retain", "test_retain"))
        module = FineTuningModule(
            module.memory_options.load_model(module.pretrained, trainer), rows, recipe, module.memory_options
        )
        trainer, data = clone_trainer(trainer, recipe.epochs), None
    trainer.callbacks.append(timer := StepTimer())
    with (
        nullcontext()
        if implementation == "ours"
        else use_baseline_training(module, use_paper_settings=implementation == "paper")
    ):
        trainer.fit(module, datamodule=data)
    return timer.compute_metrics(trainer)


def time_attacks(job: FitJob, implementation: str, per_attack: bool) -> dict[str, float]:
    """Time the evaluation or, with `per_attack`, each attack on the forget rows. Excludes model loading."""
    method, splits, options = job.method, job.data.splits, job.config.audit
    if per_attack:
        splits, options = {**splits, "test_retain": []}, replace(options, thorough=True)
    full_plan, load_durations = build_plan(splits, load_encoder(method.pretrained), options), []

    def load_timed_model() -> LanguageModel:
        start_time = get_synchronized_time()
        lm = method.memory_options.load_model(method.pretrained, job.trainer).to(job.trainer.strategy.root_device)
        lm = lm if implementation == "ours" else BaselineModel(lm)
        load_durations.append(get_synchronized_time() - start_time)
        return lm

    def time_plan(plan: AuditPlan) -> float:
        load_durations.clear()
        start_time = get_synchronized_time()
        run_attacks(plan, ModelProvider(options, load_timed_model, None, job.trainer, method.memory_options))
        return get_synchronized_time() - start_time - sum(load_durations)

    def build_baseline_module(*arguments: Any) -> FineTuningModule:
        patches.enter_context(use_baseline_training(module := FineTuningModule(*arguments)))
        return module

    with ExitStack() as patches:
        if implementation != "ours":
            patches.enter_context(use_unchunked_losses())
            patches.enter_context(patch("unlearn.evaluation.provider.FineTuningModule", build_baseline_module))
            patches.enter_context(patch("unlearn.lm.backend.generate", generate_baseline))
        if per_attack:
            return {
                name: time_plan(replace(full_plan, inputs={name: inputs}, utility_examples={}))
                for name, inputs in full_plan.inputs.items()
            }
        return {"seconds": time_plan(full_plan)}


if __name__ == "__main__":
    workload, implementation, *options = sys.argv[1:]
    if implementation == "ours":
        prepare_process()
    job = build_job(*options)
    if "attack" in workload:
        metrics = time_attacks(job, implementation, workload == "each_attack")
    else:
        metrics = time_training(job, implementation, workload == "memorize")
    is_gpu = job.trainer.strategy.root_device.type == "cuda"
    peak_bytes = (
        torch.cuda.max_memory_reserved() if is_gpu else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    )
    print(json.dumps({**metrics, "peak_gb": peak_bytes / 1e9}))
