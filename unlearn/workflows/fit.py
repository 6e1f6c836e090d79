"""`unlearn_model`: memorize if asked, attack, unlearn, export, and attack the export."""

import random
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Trainer

from unlearn.data.datamodule import ForgetRetainDataModule
from unlearn.data.splits import SPLIT_NAMES
from unlearn.errors import InputError, check_field_types, check_range
from unlearn.evaluation.audit import build_audit_result
from unlearn.evaluation.options import AuditOptions
from unlearn.evaluation.results import Stage, StageResult
from unlearn.lm.loading import load_config, resolve_model_source
from unlearn.methods.base import UnlearningMethod
from unlearn.run_directory import RunDirectory
from unlearn.runs.checkpoints import CheckpointOptions, CheckpointStore, lock_checkpoints
from unlearn.runs.publishing import stage_run
from unlearn.settings import Settings, flatten_settings, serialize_fields
from unlearn.tracking import start_loggers
from unlearn.training.fine_tuning import FineTuningConfig
from unlearn.training.launcher import launch_ranks
from unlearn.workflows.auditor import Auditor, PhaseTimer
from unlearn.workflows.fine_tune import memorize_records
from unlearn.workflows.memory_budget import MemoryBudget
from unlearn.workflows.runtime import ModelSource, RunResult, Runtime, open_runtime, serialize_data
from unlearn.workflows.train import (
    Export,
    MethodSpec,
    build_method,
    compute_fingerprint,
    read_method_defaults,
    train_and_export,
)

DEFAULT_METHOD = "permu_tok"
DEFAULT_ATTACKS = ("direct", "paraphrased", "inverted", "prefix")


@dataclass(frozen=True, kw_only=True)
class FitConfig:
    """Unlearn people's data from a model, and attack it before and after.

    Args:
        seed_everything: Seed of the global random number generators during the run; false leaves them unseeded.
        trainer: Arguments of lightning.Trainer.
        model: The method. A built-in name also takes `data` and `trainer` defaults from its shipped config.
        pretrained: The model to unlearn from, in place of the method's `pretrained`.
        data: The rows to forget and retain. Default: the built-in people.
        output_dir: The run directory. Default: a new one under runs/.
        overwrite: Replace a finished run in output_dir.
        memorize: Fine-tune the model on the data first. Default: only for the built-in people.
        retain_model: Also memorize without the forget people, and attack that model as the control.
        reuse_controls: Attack a memorized model only once, and keep the answers in the cache beside it.
        device_memory_gb: The memory that a run may use on each device. Default: all that the device has.
    """

    seed_everything: bool | int = 0
    trainer: Mapping[str, Any] = field(default_factory=dict)
    model: MethodSpec = DEFAULT_METHOD
    pretrained: ModelSource | None = field(default=None, repr=False)
    data: ForgetRetainDataModule = field(default_factory=ForgetRetainDataModule, repr=False)
    output_dir: str | Path | None = None
    overwrite: bool = False
    memorize: bool | None = None
    retain_model: bool = False
    reuse_controls: bool = False
    device_memory_gb: float | None = None
    checkpoints: CheckpointOptions = field(default_factory=CheckpointOptions)
    recipe: FineTuningConfig = field(default_factory=FineTuningConfig)
    audit: AuditOptions = field(default_factory=lambda: AuditOptions(list(DEFAULT_ATTACKS)))

    def __post_init__(self) -> None:
        check_field_types(self)

    @property
    def should_memorize(self) -> bool:
        return self.data.is_built_in if self.memorize is None else self.memorize


@dataclass(frozen=True)
class FitJob:
    """A config with its objects built and checked against each other. No weights are loaded yet."""

    config: FitConfig
    runtime: Runtime
    method: UnlearningMethod
    data: ForgetRetainDataModule
    settings: Settings

    @property
    def trainer(self) -> Trainer:
        return self.runtime.trainer

    @property
    def fingerprint(self) -> Settings:
        return compute_fingerprint(self.settings, self.data.splits, self.method.pretrained, self.trainer)


def unlearn_model(config: FitConfig) -> RunResult:
    """Run `fit`. An unfinished run in `config.output_dir` resumes."""
    with open_fit_runtime(config) as runtime:
        job, trainer = build_fit_job(config, runtime), runtime.trainer
        method, output = job.method, RunDirectory.from_output_dir(config.output_dir, job.method.name)
        inputs = [method.pretrained, resolve_model_source(method.pretrained), *method.other_models, *job.data.paths]
        with runtime.enter_on_rank_zero(stage_run("fit", output, config.overwrite, inputs)) as staging:
            auditor, timer = _build_auditor(job), PhaseTimer()
            if staging:
                staging.write_config(job.settings)
                start_loggers(trainer.loggers, {"method": method.name, **flatten_settings(job.settings)})
            lock = lock_checkpoints(output, job.fingerprint if staging else {}, config.checkpoints, config.overwrite)
            with runtime.enter_on_rank_zero(lock) as directory:
                with launch_ranks(trainer) as context:
                    directory, output = context.all_gather((directory, output))[0]
                    assert directory
                    checkpoints = CheckpointStore(directory, config.checkpoints, context, runtime.termination)
                    export, stages, cached_models = _run_stages(job, auditor, checkpoints, timer)
                result = build_audit_result(auditor.plan, stages, seconds=timer.seconds)
                if staging:
                    keys = {f"memorized/{stage}": path.name for stage, path in cached_models.items()}
                    auditor.write_result(staging, result, {"method": method.name, "steps": export.step_count, **keys})
                    export.directory.rename(staging.model)
        return runtime.finish_run(result, output, export.step_count)


def open_fit_runtime(config: FitConfig) -> AbstractContextManager[Runtime]:
    return open_runtime(config.trainer, read_method_defaults(config.model).get("trainer", {}))


def build_fit_job(config: FitConfig, runtime: Runtime) -> FitJob:
    if config.seed_everything is not False:
        check_range(
            "seed_everything", seed := 0 if config.seed_everything is True else config.seed_everything, 0, 2**32 - 1
        )
        for seed_generator in (random.seed, np.random.seed, torch.manual_seed):
            seed_generator(seed)
    if config.retain_model and not config.should_memorize:
        raise InputError("--retain_model true needs --memorize true. To use a retain model of your own, run audit.")
    pretrained = None if config.pretrained is None else runtime.store_model(config.pretrained)
    method, method_settings = build_method(config.model, pretrained)
    if pretrained and not isinstance(config.pretrained, str | Path):
        method_settings["init_args"]["pretrained"] = None
    method.base_pretrained = method.pretrained if config.should_memorize else None
    data = config.data.rebuild(**read_method_defaults(config.model).get("data", {}) | config.data.get_init_args())
    objects = {"trainer": runtime.trainer_settings, "model": method_settings, "data": serialize_data(data)}
    settings = serialize_fields(config, pretrained=None, **objects)
    del settings["pretrained"]
    return FitJob(config, runtime, method, data, settings)


def check_method(job: FitJob) -> None:
    job.method.check_data(job.data)
    job.method.check_model(load_config(job.method.pretrained))
    job.method.check_strategy(job.trainer)


def _build_auditor(job: FitJob) -> Auditor:
    """Also runs every check that needs no weights."""
    config, method, trainer = job.config, job.method, job.trainer
    check_method(job)
    auditor = Auditor(method.pretrained, job.data.splits, config.audit, trainer, method.memory_options)
    budget = MemoryBudget.for_unlearning(method, trainer, auditor.encoder, config.audit, config.should_memorize)
    budget.check(method.memory_options, trainer, config.device_memory_gb)
    records = job.data.get_records(*SPLIT_NAMES)
    has_forms = config.should_memorize or job.data.inverted_rows
    auditor.encoder.encode_records(config.recipe.select_records(records) if has_forms else records)
    return auditor


def _run_stages(
    job: FitJob, auditor: Auditor, checkpoints: CheckpointStore, timer: PhaseTimer
) -> tuple[Export, dict[Stage, StageResult], dict[Stage, Path]]:
    """What every rank does. Returns the export, the stage results and the memorized models."""
    config, method, trainer, context = job.config, job.method, job.trainer, checkpoints.context
    stages: dict[Stage, StageResult] = {}
    cached_models: dict[Stage, Path] = {}

    def memorize(phase: str, *splits: str) -> Path:
        with timer.measure(phase):
            records, options = job.data.get_records(*splits), method.memory_options
            return memorize_records(job.method.pretrained, records, config.recipe, trainer, options, checkpoints)

    def evaluate(stage: Stage, source: str | Path) -> None:
        with timer.measure(stage):
            control = stages.get("retain_model") if stage == "after" else None
            use_cache = config.reuse_controls and stage in cached_models
            stages[stage] = auditor.evaluate_checkpoint(source, context, control, use_cache)

    if config.should_memorize:
        cached_models["before"] = memorize("memorize", *SPLIT_NAMES)
        if config.retain_model:
            cached_models["retain_model"] = memorize("memorize_retain_model", "retain", "test_retain")
            evaluate("retain_model", cached_models["retain_model"])
        method = method.rebuild(pretrained=str(cached_models["before"]))
        method.base_pretrained = job.method.pretrained
    evaluate("before", method.pretrained)
    with timer.measure("unlearn"):
        export = train_and_export(method, job.data, trainer, checkpoints)
    evaluate("after", export.directory)  # The metrics describe the files that the user gets.
    return export, stages, cached_models
