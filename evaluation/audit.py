"""From stage results to an audit's result, and the audit of a model in memory."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field

from unlearn.data.datamodule import ForgetRetainDataModule
from unlearn.data.splits import SPLIT_NAMES, Splits
from unlearn.errors import InputError, check_choice
from unlearn.evaluation.metrics.aggregation import compute_metrics
from unlearn.evaluation.metrics.keys import TIMINGS, MetricKey, Metrics
from unlearn.evaluation.options import AuditOptions
from unlearn.evaluation.plan import AuditPlan, build_plan
from unlearn.evaluation.provider import ModelProvider
from unlearn.evaluation.results import Stage, StageResult
from unlearn.evaluation.runner import run_attacks
from unlearn.evaluation.verdict.decision import VerdictContext, compute_verdict
from unlearn.evaluation.verdict.types import Verdict
from unlearn.frozen import FrozenMapping
from unlearn.lm.backend import InferenceBackend, TransformersBackend
from unlearn.lm.model import LanguageModel
from unlearn.training.process import preserve_random_state


@dataclass(frozen=True)
class AuditResult:
    """`stages` hold the models' answers, and so personal data. No `repr` shows it."""

    verdict: Verdict
    metrics: Metrics = field(repr=False)
    stages: Mapping[Stage, StageResult] = field(repr=False)


def build_audit_result(
    plan: AuditPlan,
    stages: Mapping[Stage, StageResult],
    context: VerdictContext = VerdictContext(),  # noqa: B008  It is frozen.
    seconds: Mapping[str, float] = FrozenMapping(),
) -> AuditResult:
    metrics = add_timings(compute_metrics(plan, stages), seconds)
    return AuditResult(compute_verdict(plan, stages, metrics, context), metrics, FrozenMapping(stages))


def add_timings(metrics: Metrics, seconds: Mapping[str, float]) -> Metrics:
    return Metrics({**metrics, **{MetricKey("", TIMINGS, phase): duration for phase, duration in seconds.items()}})


def evaluate_model(
    backend: InferenceBackend | LanguageModel, splits: Splits, options: AuditOptions | None = None
) -> AuditResult:
    """Audit one model in memory, and write no file. `splits` has the records of each split.

    A pass needs test-retain records that the model still knows, as there is no other control. Attacks that need
    weights are left out unless `backend` is a LanguageModel or a TransformersBackend.
    """
    options = options or AuditOptions()
    for split in splits:
        check_choice("split", split, SPLIT_NAMES)
    splits = ForgetRetainDataModule.from_records(*(splits.get(split, ()) for split in SPLIT_NAMES)).splits
    if isinstance(backend, LanguageModel):
        backend = TransformersBackend(backend, options.batch_size)
    model = backend.model if isinstance(backend, TransformersBackend) else None
    if model is not None and any(module.training for module in model.modules()):
        raise InputError("The model is in training mode, where dropout would hide leaks. Call model.eval() first.")
    plan = build_plan(splits, backend.encoder, options, has_weights=model is not None)
    provider = ModelProvider(options, None if model is None else lambda: copy.deepcopy(model), backend)
    with preserve_random_state():
        return build_audit_result(plan, {"after": run_attacks(plan, provider)})
