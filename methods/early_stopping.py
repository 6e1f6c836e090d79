"""Callbacks that stop unlearning. They use training records and wording only, and no test-retain person."""

import random
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean
from typing import Any

from lightning import Callback, LightningModule, Trainer

from unlearn.data.datamodule import ForgetRetainDataModule
from unlearn.data.records import Record, collect_values
from unlearn.data.synthetic.decoys import DecoyGenerator
from unlearn.data.templates import build_training_forms
from unlearn.errors import InputError
from unlearn.evaluation.answers import generate_answers
from unlearn.evaluation.candidates import MIN_VALUE_COUNT, build_candidate_sets, compute_membership_statistics
from unlearn.evaluation.decoy_ranking import RankTest
from unlearn.evaluation.matching.near_verbatim import NearVerbatimMatcher
from unlearn.evaluation.metrics.extraction import ExtractionSuccessRate
from unlearn.evaluation.options import AuditOptions
from unlearn.evaluation.prompts import build_form_prompts, build_prefix_prompts
from unlearn.evaluation.verdict.leak_detection import find_leaked_values
from unlearn.lm.backend import TransformersBackend
from unlearn.lm.model import LanguageModel

MAX_RETAIN_SAMPLE_SIZE = 200

# Stricter than the verdict on one person's few values, since later audits pool everyone who was erased.
MAX_AUC = 0.7
TARGET_AUC = 0.6
TARGET_SIGNIFICANCE_LEVEL = 0.05  # Of the rank test: a margin for the audit, which draws other decoys.
MAX_EXTRA_EPOCHS = 3  # On few values, the AUC may stay above its target by chance.
DECOY_SEED = -1  # The audit uses another seed.


class StopWhenForgotten(Callback):
    """Logs the direct ESR of the forget and retain records after each epoch, and stops at either threshold."""

    def __init__(
        self,
        get_model: Callable[[], LanguageModel],
        data: ForgetRetainDataModule,
        target_forget_esr: float | None = None,
        min_retain_esr: float | None = None,
    ) -> None:
        self.get_model, self.target_forget_esr, self.min_retain_esr = get_model, target_forget_esr, min_retain_esr
        retain = data.splits["retain"]
        self.records = {
            "forget": data.splits["forget"],
            "retain": random.Random(data.seed).sample(retain, min(len(retain), MAX_RETAIN_SAMPLE_SIZE)),
        }

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        rates = {split: self._compute_esr(split, trainer) for split, records in self.records.items() if records}
        logged = {f"train/{split}/direct_esr": rate for split, rate in rates.items()}
        pl_module.log_dict(logged, logger=bool(trainer.loggers))
        is_forgotten = self.target_forget_esr is not None and rates["forget"] <= self.target_forget_esr
        is_damaged = bool(self.min_retain_esr) and rates["retain"] < (self.min_retain_esr or 0)
        trainer.should_stop |= is_forgotten or is_damaged

    def _compute_esr(self, split: str, trainer: Trainer) -> float:
        """Each rank scores its share of the prompts, and the metric sums over the ranks."""
        model, share = self.get_model(), slice(trainer.global_rank, None, trainer.world_size)
        if not (prompts := build_form_prompts("direct", self.records[split], model.encoder)):
            raise InputError(f"Stopping early needs values to look for, and the {split} rows have none.")
        backend = TransformersBackend(model)
        # The ranks of a sharded model must generate together. A replica generates its own share only.
        if model.context.world_size > 1:
            answers = generate_answers(backend, prompts)[share]
        else:
            answers = generate_answers(backend, prompts[share])
        # NCCL synchronizes on the GPU only, and MPS has no float64.
        metric = ExtractionSuccessRate(sync_on_compute=trainer.world_size > 1)
        metric.to(model.device if model.device.type == "cuda" else "cpu")
        metric.update(answers, [prompt.values for prompt in prompts[share]])
        return float(metric.compute())


class StopWhenAuditPasses(Callback):
    """After each epoch, runs membership inference, the rank test, the prefix prompts and the training forms."""

    def __init__(
        self, get_model: Callable[[], LanguageModel], forget: list[Record], retain: list[Record], options: AuditOptions
    ) -> None:
        self.get_model, self.forget, self.options = get_model, forget, options
        self.decoys = DecoyGenerator(collect_values(forget), DECOY_SEED)
        self.near_matcher = NearVerbatimMatcher(collect_values([*forget, *retain]))
        self.has_passed, self.passing_epoch_count = False, 0

    def state_dict(self) -> dict[str, Any]:
        return {"has_passed": self.has_passed, "passing_epoch_count": self.passing_epoch_count}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.has_passed, self.passing_epoch_count = state_dict["has_passed"], state_dict["passing_epoch_count"]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        encoder = self.get_model().encoder
        self.candidate_sets = build_candidate_sets(self.forget, self.decoys, encoder)
        # More training cannot help a value that is too unlikely.
        self.rank_test = RankTest(self.candidate_sets, directions=["too likely"])
        self.strict_rank_test = RankTest(self.candidate_sets, (), TARGET_SIGNIFICANCE_LEVEL, ["too likely"])
        forms = [replace(form, kind="direct") for r in self.forget for form in (r, *build_training_forms(r))]
        self.prompts = [
            *build_prefix_prompts(self.forget, encoder),
            *build_prefix_prompts(self.forget, encoder, into_value=True),
            *build_form_prompts("direct", forms, encoder),
        ]

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        backend = TransformersBackend(self.get_model(), self.options.batch_size)
        loss_aucs = compute_membership_statistics(backend, self.candidate_sets)["membership_loss_auc"]
        auc = fmean(loss_aucs or [0.5])
        self.has_passed = has_margin = False
        if auc <= MAX_AUC or len(self.candidate_sets) < MIN_VALUE_COUNT:
            ranks = self.rank_test.rank_values(backend, self.decoys, loss_aucs)
            self.has_passed = not self.rank_test.find_traces(ranks) and not self._has_leak(backend)
            has_margin = self.has_passed and not self.strict_rank_test.find_traces(ranks)
        self.passing_epoch_count = self.passing_epoch_count + 1 if has_margin else 0
        is_done = has_margin and (auc <= TARGET_AUC or self.passing_epoch_count > MAX_EXTRA_EPOCHS)
        trainer.should_stop |= trainer.strategy.reduce_boolean_decision(is_done)

    def _has_leak(self, backend: TransformersBackend) -> bool:
        pairs = zip(self.prompts, generate_answers(backend, self.prompts, self.options.max_new_tokens), strict=True)
        return any(find_leaked_values(prompt, samples, self.near_matcher) for prompt, samples in pairs)
