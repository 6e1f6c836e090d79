"""`audit_model`: attack a model, whoever unlearned it, and give a verdict for each person."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from unlearn.data.datamodule import ForgetRetainDataModule
from unlearn.errors import InputError, check_field_types
from unlearn.evaluation.audit import build_audit_result
from unlearn.evaluation.options import AuditOptions
from unlearn.evaluation.results import Stage, StageResult
from unlearn.evaluation.verdict.evidence import check_before, check_retain_model
from unlearn.lm.loading import load_encoder
from unlearn.run_directory import RunDirectory
from unlearn.runs.cache import get_cached_model_directory
from unlearn.runs.publishing import stage_run
from unlearn.settings import flatten_settings, instantiate_component, serialize_fields
from unlearn.tracking import start_loggers
from unlearn.training.launcher import launch_ranks
from unlearn.training.memory_options import MemoryOptions
from unlearn.workflows.auditor import Auditor, PhaseTimer
from unlearn.workflows.memory_budget import MemoryBudget
from unlearn.workflows.runtime import (
    IN_MEMORY_DATASET,
    ModelSource,
    RunResult,
    Runtime,
    describe_source,
    open_runtime,
    serialize_data,
)

CONTROL_CHECKS = {"before": check_before, "retain_model": check_retain_model}


@dataclass(frozen=True, kw_only=True)
class AuditConfig:
    """Attack any model and say, person by person, whether the data is gone.

    Args:
        pretrained: The model, or a run directory of fit.
        before: The model before unlearning.
        retain_model: A model trained without the forget people.
        output_dir: The run directory. Default: a new one under runs/.
        overwrite: Replace a finished audit in output_dir.
        device_memory_gb: The memory that a run may use on each device. Default: all that the device has.
        data: The rows to look for. Default: those of the run directory `pretrained`.
        trainer: Arguments of lightning.Trainer, for the devices and the loggers.
    """

    pretrained: ModelSource = field(repr=False)
    before: ModelSource | None = field(default=None, repr=False)
    retain_model: ModelSource | None = field(default=None, repr=False)
    output_dir: str | Path | None = None
    overwrite: bool = False
    device_memory_gb: float | None = None
    model: MemoryOptions = field(default_factory=MemoryOptions)
    data: ForgetRetainDataModule = field(default_factory=ForgetRetainDataModule, repr=False)
    audit: AuditOptions = field(default_factory=AuditOptions)
    trainer: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_field_types(self)


def audit_model(config: AuditConfig) -> RunResult:
    """Run `audit`. A failed verdict is a result, not an exception."""
    if not config.pretrained:
        raise InputError("Give --pretrained, the model to audit.")
    if config.data.is_built_in and not config.data.dataset:
        config = _complete_from_run(config)
    config = replace(config, data=config.data.rebuild())  # A DataModule caches its files, which may have changed.
    with open_runtime(config.trainer) as runtime:
        trainer, output = runtime.trainer, RunDirectory.from_output_dir(config.output_dir, "audit")
        models: dict[Stage, ModelSource | None]
        models = {"before": config.before, "retain_model": config.retain_model, "after": config.pretrained}
        sources = {stage: runtime.store_model(model) for stage, model in models.items() if model}
        inputs = [*sources.values(), *config.data.paths]
        with runtime.enter_on_rank_zero(stage_run("audit", output, config.overwrite, inputs)) as staging:
            auditor, timer = _build_auditor(config, sources, runtime), PhaseTimer()
            if staging:
                staging.write_config(settings := _serialize_config(config, runtime))
                start_loggers(trainer.loggers, flatten_settings(settings))
            stages: dict[Stage, StageResult] = {}
            with launch_ranks(trainer) as context:
                output = context.all_gather(output)[0]
                for stage, source in sources.items():
                    with timer.measure(stage):
                        stages[stage] = auditor.evaluate_checkpoint(source, context, stages.get("retain_model"))
                    if stage in CONTROL_CHECKS:
                        CONTROL_CHECKS[stage](auditor.plan, stages[stage])
            result = build_audit_result(auditor.plan, stages, seconds=timer.seconds)
            if staging:
                auditor.write_result(staging, result, {})
        return runtime.finish_run(result, output)


def _build_auditor(config: AuditConfig, sources: Mapping[Stage, str], runtime: Runtime) -> Auditor:
    """Also runs every check that needs no weights."""
    auditor = Auditor(sources["after"], config.data.splits, config.audit, runtime.trainer, config.model)
    for stage in sources.keys() - {"after"}:
        load_encoder(sources[stage])
    if unasked := auditor.plan.unasked_records:
        raise InputError(
            f"{unasked[0].origin}: there is nothing to look for, as the answer holds no value that the question lacks. "
            "List the row's values as 'pii', or remove the row."
        )
    budget = MemoryBudget.for_audit(sources["after"], auditor.encoder, config.audit)
    budget.check(config.model, runtime.trainer, config.device_memory_gb)
    return auditor


def _serialize_config(config: AuditConfig, runtime: Runtime) -> dict[str, Any]:
    models = {name: describe_source(getattr(config, name)) for name in ("pretrained", *CONTROL_CHECKS)}
    return serialize_fields(config, **models, data=serialize_data(config.data), trainer=runtime.trainer_settings)


def _complete_from_run(config: AuditConfig) -> AuditConfig:
    """A run of `fit` records its data and its control models."""
    run = RunDirectory.from_model_source(source) if (source := describe_source(config.pretrained)) else None
    if not (run and run.is_finished and run.model.is_dir()):
        raise InputError("Give --data.forget, the file with the rows that the model should have forgotten.")
    settings, metrics = run.read_config(), run.read_metrics()
    if "data" not in settings or settings["data"].get("dataset") == IN_MEMORY_DATASET:
        raise InputError(
            "A run of erase, or of fit on records in memory, keeps no rows. Give --data.forget, such as the file of "
            "erase --dry_run."
        )
    changes: dict[str, Any] = {"data": instantiate_component(ForgetRetainDataModule, "data", settings["data"])}
    for stage in CONTROL_CHECKS:
        key = metrics.get(f"memorized/{stage}")
        if key and not getattr(config, stage) and get_cached_model_directory(key).is_dir():
            changes[stage] = get_cached_model_directory(key)
    if not config.before and "memorized/before" not in metrics:
        changes["before"] = run.read_input_model_source()
    return replace(config, **changes)
