"""The part of an audit that all workflows share: run a plan on stored models, and write the result."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning import Trainer

from unlearn.data.splits import Splits
from unlearn.errors import InputError
from unlearn.evaluation.audit import AuditResult
from unlearn.evaluation.options import AuditOptions
from unlearn.evaluation.plan import AuditPlan, build_plan
from unlearn.evaluation.provider import ModelProvider
from unlearn.evaluation.report import render_report
from unlearn.evaluation.results import StageResult
from unlearn.evaluation.runner import run_attacks
from unlearn.lm.distributed import DistributedContext
from unlearn.lm.loading import load_encoder
from unlearn.lm.model import LanguageModel
from unlearn.run_directory import RunDirectory
from unlearn.runs.cache import get_stage_result_path, read_stage_result, write_stage_result
from unlearn.training.memory_options import MemoryOptions
from unlearn.training.process import release_memory


class PhaseTimer:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def measure(self, phase: str) -> Iterator[None]:
        """Also frees the phase's memory."""
        start = time.perf_counter()
        yield
        release_memory()
        self.seconds[phase] = round(time.perf_counter() - start, 1)


class Auditor:
    """A plan for the model at `source`. `trainer` gives the devices, and the precision of attacks that train."""

    def __init__(
        self, source: str, splits: Splits, options: AuditOptions, trainer: Trainer, memory_options: MemoryOptions
    ) -> None:
        self.encoder = load_encoder(source)
        self.plan = build_plan(splits, self.encoder, options)
        self.splits, self.trainer, self.memory_options = splits, trainer, memory_options

    def evaluate_checkpoint(
        self,
        source: str | Path,
        context: DistributedContext,
        control: StageResult | None = None,
        use_cache: bool = False,
    ) -> StageResult:
        """`control` is the retain model's result. `use_cache` is for a model in the cache, which never changes."""
        plan, trainer, device = self._adapt_plan(source), self.trainer, self.trainer.strategy.root_device

        def load_weights() -> LanguageModel:
            release_memory()
            return self.memory_options.load_model(source, trainer, context=context).to(device)

        path = get_stage_result_path(Path(source), plan, (device.type, trainer.precision)) if use_cache else None
        if path and (cached := context.run_on_rank_zero(lambda: read_stage_result(path))):
            return cached
        result = run_attacks(
            plan, ModelProvider(plan.options, load_weights, None, trainer, self.memory_options, control)
        )
        if path and context.is_rank_zero:
            write_stage_result(result, path)
        return result

    def write_result(self, run: RunDirectory, result: AuditResult, run_info: Mapping[str, Any]) -> None:
        """Write metrics.json, with `run_info` first, and report.html if a model was audited after unlearning."""
        if after := result.stages.get("after"):
            run.report.write_text(render_report(self.plan, result), encoding="utf-8")
            run_info = {**run_info, "two_model_system": after.is_two_model_system}
        run.write_metrics({**run_info, **result.verdict.to_json(self.plan.options.reveal), **result.metrics.to_json()})

    def _adapt_plan(self, source: str | Path) -> AuditPlan:
        """A plan holds token ids, so a model with another tokenizer or chat template needs its own."""
        encoder = load_encoder(source)
        if encoder.fingerprint == self.encoder.fingerprint:
            return self.plan
        plan = build_plan(self.splits, encoder, self.plan.options)
        if list(map(len, plan.prompts.values())) != list(map(len, self.plan.prompts.values())):
            raise InputError(f"'{source}' has another tokenizer than the audited model, so it is no control for it.")
        return plan
