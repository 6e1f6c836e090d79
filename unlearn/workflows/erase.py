"""`erase_people`: from a model, its training file and people's names to a cleaned model and a cleaned file."""

import logging
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from unlearn.data.datamodule import ForgetRetainDataModule
from unlearn.data.io.schema import Source
from unlearn.erasure import request
from unlearn.erasure.ledger import EXPORT_ID_KEY, Ledger
from unlearn.erasure.ledger_key import describe_key_source
from unlearn.erasure.residuals import is_identifying
from unlearn.erasure.search import Person
from unlearn.errors import InputError
from unlearn.evaluation.audit import AuditResult, add_timings, build_audit_result
from unlearn.evaluation.metrics.aggregation import compute_metrics
from unlearn.evaluation.results import Stage, StageResult
from unlearn.evaluation.verdict import evidence
from unlearn.evaluation.verdict.decision import VerdictContext, compute_verdict, describe_causes
from unlearn.evaluation.verdict.types import CheckFailure, Verdict, sort_by_severity
from unlearn.frozen import FrozenMapping
from unlearn.lm.loading import load_config, load_encoder, resolve_model_source
from unlearn.lm.model import LanguageModel
from unlearn.methods.base import UnlearningMethod
from unlearn.methods.early_stopping import StopWhenAuditPasses
from unlearn.run_directory import RunDirectory
from unlearn.runs.checkpoints import CheckpointStore, lock_checkpoints
from unlearn.runs.publishing import stage_run
from unlearn.settings import Settings, flatten_settings, serialize_fields
from unlearn.tracking import start_loggers
from unlearn.training.launcher import launch_ranks
from unlearn.workflows import earlier_erasures, erasure_data
from unlearn.workflows.auditor import Auditor, PhaseTimer
from unlearn.workflows.earlier_erasures import CheckReport, EarlierErasures
from unlearn.workflows.erasure_request import (
    PERSONAL_OPTIONS,
    TRAINER_DEFAULTS,
    EraseConfig,
    check_outside_inputs,
    find_requested_people,
)
from unlearn.workflows.memory_budget import MemoryBudget
from unlearn.workflows.runtime import RunResult, Runtime, describe_source, open_runtime
from unlearn.workflows.train import Export, build_method, compute_fingerprint, train_and_export

logger = logging.getLogger(__name__)

BUDGET_EXHAUSTED = CheckFailure(
    "inconclusive",
    "The budget ran out before the checks passed. "
    "Raise --trainer.max_epochs, and any --trainer.max_steps or --trainer.max_time.",
)


@dataclass(frozen=True)
class _EraseJob:
    """A request that has passed every check that needs no weights."""

    config: EraseConfig
    runtime: Runtime
    method: UnlearningMethod
    corpus: Source
    people: list[Person]
    earlier: EarlierErasures
    auditor: Auditor
    # Earlier people are audited apart, since the model before this erasure is no control for them.
    earlier_auditor: Auditor | None


@dataclass(frozen=True)
class _Outcome:
    """`export` is None if there was no evidence that the model knew anyone."""

    export: Export | None
    stages: Mapping[Stage, StageResult]
    earlier_result: AuditResult | None
    seconds: Mapping[str, float]


def erase_people(config: EraseConfig) -> RunResult:
    """Run `erase`. A failed verdict is a result, not an exception. An unfinished run in `output_dir` resumes."""
    if not config.pretrained:
        raise InputError("Give --pretrained, the model to erase from.")
    output = RunDirectory.from_output_dir(config.output_dir, "erase")
    check_outside_inputs(output, config)
    with open_runtime(config.trainer, TRAINER_DEFAULTS) as runtime:
        trainer, pretrained = runtime.trainer, runtime.store_model(config.pretrained)
        method, method_settings = build_method(config.model, pretrained)
        method.check_model(load_config(pretrained))
        method.check_strategy(trainer)
        ledger, ledger_report = earlier_erasures.load_ledger(config, pretrained)
        files = (config.corpus, config.people, config.forget, config.earlier_corpus, config.ledger)
        inputs = [pretrained, resolve_model_source(pretrained), *method.other_models, *filter(None, files)]
        with runtime.enter_on_rank_zero(stage_run("erase", output, config.overwrite, inputs)) as staging:
            job = _build_job(config, runtime, method, ledger)
            settings, report, fingerprint = _serialize_config(job, method_settings), _describe_request(job), {}
            if staging:
                staging.write_config(settings)
                report += erasure_data.clean_corpus(job.corpus, job.people, job.earlier, staging)
                report += ledger_report + erasure_data.protect_forget_file(output)
                start_loggers(trainer.loggers, {"method": method.name, **flatten_settings(settings)})
                fingerprint = compute_fingerprint(settings, job.auditor.splits, pretrained, trainer)
            lock = lock_checkpoints(output, fingerprint, config.checkpoints, config.overwrite)
            with runtime.enter_on_rank_zero(lock) as directory:
                with launch_ranks(trainer) as context:
                    directory, output, report = context.all_gather((directory, output, report))[0]
                    assert directory
                    checkpoints = CheckpointStore(directory, config.checkpoints, context, runtime.termination)
                    outcome = _run_stages(job, checkpoints)
                result, ledger, report = _conclude(job, outcome, report)
                if staging:
                    _write_results(job, outcome, result, ledger, dict(report.run_info), staging)
        state = "still holds their data" if dict(report.run_info)["residual_rows"] else "is without their rows"
        logger.info("The corpus in %s %s.", output.cleaned_corpus, state)
        if outcome.export or result.verdict.passed:
            source = describe_key_source()
            logger.info("%s is encrypted with the key in %s, which the next request needs.", output.ledger.name, source)
        return runtime.finish_run(result, output, outcome.export.step_count if outcome.export else None)


def _build_job(config: EraseConfig, runtime: Runtime, method: UnlearningMethod, ledger: Ledger) -> _EraseJob:
    corpus, trainer = Source(config.corpus, config.columns), runtime.trainer
    people = find_requested_people(config, corpus)
    if not config.forget and (ambiguity := next(filter(None, map(request.find_ambiguity, people, count(1))), None)):
        raise InputError(ambiguity)
    earlier = earlier_erasures.find_earlier_erasures(config, corpus, ledger, people)
    encoder = load_encoder(method.pretrained)
    # Cross-entropy on inverted forms would teach the model more about other people than it knew.
    splits = erasure_data.build_splits(corpus, people, earlier, config.others, encoder, method.retain_loss_name == "kl")
    auditor, earlier_auditor = Auditor(method.pretrained, splits, config.audit, trainer, method.memory_options), None
    if records := erasure_data.collect_records(earlier.people):
        earlier_splits = {"forget": records, "retain": [], "test_retain": []}
        earlier_auditor = Auditor(method.pretrained, earlier_splits, config.audit, trainer, method.memory_options)
    budget = MemoryBudget.for_unlearning(method, trainer, encoder, config.audit, memorize=False)
    budget.check(method.memory_options, trainer, config.device_memory_gb)
    logger.info("Rows: %d forget, %d retain, %d held out.", *map(len, splits.values()))
    return _EraseJob(config, runtime, method, corpus, people, earlier, auditor, earlier_auditor)


def _describe_request(job: _EraseJob) -> CheckReport:
    splits = job.auditor.splits
    row_counts = {f"rows/{split}": len(records) for split, records in splits.items()}
    row_counts["rows/invented"] = sum(record.is_synthetic for record in splits["retain"])
    return CheckReport(notes=tuple(request.collect_notes(job.people)), run_info=tuple(row_counts.items()))


def _run_stages(job: _EraseJob, checkpoints: CheckpointStore) -> _Outcome:
    """What every rank does. Everyone requested is unlearned, unless there is no evidence for any of them."""
    timer, context, export, earlier_result = PhaseTimer(), checkpoints.context, None, None
    stages: dict[Stage, StageResult] = {}
    with timer.measure("before"):
        stages["before"] = job.auditor.evaluate_checkpoint(job.method.pretrained, context)
    if evidence.find_known_people(job.auditor.plan, stages["before"]):
        with timer.measure("unlearn"):
            export = _unlearn(job, checkpoints)
        with timer.measure("after"):
            stages["after"] = job.auditor.evaluate_checkpoint(export.directory, context)
    if auditor := job.earlier_auditor:
        with timer.measure("earlier"):
            after = auditor.evaluate_checkpoint(export.directory if export else job.method.pretrained, context)
        verdict_context, seconds = VerdictContext(has_external_control=True), {"after": timer.seconds["earlier"]}
        earlier_result = build_audit_result(auditor.plan, {"after": after}, verdict_context, seconds)
    return _Outcome(export, stages, earlier_result, timer.seconds)


def _unlearn(job: _EraseJob, checkpoints: CheckpointStore) -> Export:
    config, method, trainer, splits = job.config, job.method, job.runtime.trainer, job.auditor.splits
    data = ForgetRetainDataModule.from_splits(
        splits,
        batch_size=config.batch_size,
        seed=method.seed,
        training_forms=True,
        general_rows=method.retain_loss_name == "kl",  # KL preserves them, where cross-entropy would teach them.
    )
    checks = StopWhenAuditPasses(method.get_inference_model, splits["forget"], splits["retain"], config.audit)
    trainer.callbacks.append(checks)  # type: ignore[attr-defined]

    def finalize(model: LanguageModel) -> dict[str, Any]:
        setattr(model.config, EXPORT_ID_KEY, export_id := secrets.token_hex(16))
        return {"export_id": export_id, "checks_passed": checks.has_passed}

    return train_and_export(method, data, trainer, checkpoints, finalize)


def _conclude(job: _EraseJob, outcome: _Outcome, report: CheckReport) -> tuple[AuditResult, Ledger, CheckReport]:
    """The result, the ledger without the people of this request, and the completed report."""
    plan, stages, ledger = job.auditor.plan, outcome.stages, job.earlier.ledger
    metrics = add_timings(compute_metrics(plan, stages), outcome.seconds)
    earlier_verdict = outcome.earlier_result.verdict if outcome.earlier_result else None
    earlier_report = earlier_erasures.report_earlier_people(ledger, earlier_verdict)
    if export := outcome.export:
        has_passed = export.summary["checks_passed"]
        run_info = {"method": job.method.name, "steps": export.step_count, "checks_passed": has_passed}
        report += CheckReport(() if has_passed else (BUDGET_EXHAUSTED,), run_info=tuple(run_info.items()))
        ledger = replace(ledger, export_id=export.summary["export_id"])
        ledger, damage_report = earlier_erasures.accumulate_damage(ledger, metrics)
        report += earlier_report + damage_report
        context = VerdictContext(report.failures, report.notes, allow_never_known=True)
        verdict = compute_verdict(plan, stages, metrics, context)
    else:
        report += earlier_report
        missing = evidence.find_missing_evidence(plan, stages["before"])
        causes = {f"Name {number}": missing[person.records[0].person] for number, person in enumerate(job.people, 1)}
        failures = [*report.failures, *(CheckFailure("inconclusive", reason) for reason in describe_causes(causes))]
        status = sort_by_severity(failures)[0].status if failures else "never_known"
        verdict = Verdict(status, tuple(failure.reason for failure in failures), report.notes)
    return AuditResult(verdict, metrics, FrozenMapping(stages)), ledger, report


def _write_results(
    job: _EraseJob, outcome: _Outcome, result: AuditResult, ledger: Ledger, run_info: Settings, run: RunDirectory
) -> None:
    if job.earlier_auditor and outcome.earlier_result:
        run.earlier_audit.mkdir()
        job.earlier_auditor.write_result(RunDirectory(run.earlier_audit), outcome.earlier_result, {})
    job.auditor.write_result(run, result, run_info)
    if outcome.export or result.verdict.passed:
        ledger.add_people(job.people, job.corpus).write(run.ledger)
    if outcome.export:  # Last, so that a failure above leaves the export to resume from.
        outcome.export.directory.rename(run.model)


def _serialize_config(job: _EraseJob, method_settings: Settings) -> Settings:
    """Without the options that take names or values, and without any path that holds one."""
    if pretrained := describe_source(job.config.pretrained):
        # Absolute, since a run that writes no model stands for this one.
        source = resolve_model_source(pretrained)
        source = str(Path(source).absolute()) if Path(source).exists() else source
    model = method_settings | {"init_args": method_settings["init_args"] | {"pretrained": pretrained and source}}
    replacements = {"pretrained": pretrained, "model": model, "trainer": job.runtime.trainer_settings}
    settings = serialize_fields(job.config, **replacements, **dict.fromkeys(PERSONAL_OPTIONS))
    return _remove_personal_text(settings, [*job.people, *job.earlier.people])


def _remove_personal_text(node: Any, people: Sequence[Person]) -> Any:
    if isinstance(node, dict):
        return {key: item if key == "class_path" else _remove_personal_text(item, people) for key, item in node.items()}
    if isinstance(node, list):
        return [_remove_personal_text(item, people) for item in node]
    return None if isinstance(node, str) and any(is_identifying(node, person) for person in people) else node
