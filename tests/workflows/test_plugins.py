"""Attacks and metrics that are defined outside the project."""

import csv
import importlib.metadata
import runpy
from pathlib import Path
from unittest.mock import Mock

import pytest
from lightning.pytorch.loggers import WandbLogger
from torchmetrics import SumMetric

import unlearn
from tests.golden.commands import DATA, TRAINER
from tests.helpers import ROOT, SHORT_KNOWLEDGE_SETS, read_metrics, run_cli
from tests.workflows.test_api import CPU, FILES, build_options
from unlearn.data import Record
from unlearn.errors import InputError, RunError
from unlearn.evaluation import (
    Attack,
    AttackInputs,
    AttackResult,
    PromptAttack,
    QuestionAttack,
    build_prompt,
    evaluate_model,
)
from unlearn.evaluation.attacks import ATTACK_REGISTRY
from unlearn.evaluation.attacks.extraction import DirectAttack
from unlearn.tracking import log_results

EXAMPLE_ATTACK = "examples.my_attack.CasingAttack"


class AnswerCount(SumMetric):
    def update(self, answers, records):
        super().update(len(answers))


def evaluate_base(*attacks, model="base", **options):
    splits = unlearn.ForgetRetainDataModule(**FILES).splits
    return evaluate_model(unlearn.load_model(model), splits, build_options(*attacks, **options))


def test_example_attack_has_at_most_30_lines():
    assert len((ROOT / "examples/my_attack.py").read_text().splitlines()) <= 30


def test_plugins_reach_verdict_report_and_wandb():
    runpy.run_path("examples/my_attack.py")
    unlearn.register_metric("answer_count")(AnswerCount)
    data, options = unlearn.ForgetRetainDataModule(**FILES), build_options("casing", metrics=["answer_count"])
    result = unlearn.audit_model(unlearn.AuditConfig(pretrained="base", data=data, audit=options, trainer=CPU))
    assert "2 of 2 people leak, through: direct, casing." in result.verdict.reasons
    stored = read_metrics(result.output_directory)
    assert (stored["after/forget/casing_prompts"], stored["after/forget/answer_count"]) == (18, 6)
    report = (result.output_directory / "report.html").read_text()
    assert "The question in lower case" in report
    assert "forget answer count" in report
    log_results([logger := Mock(WandbLogger)], result.metrics, 0)
    assert logger.log_metrics.call_args.args[0]["after/forget/answer_count"] == 6
    charts = logger.experiment.log.call_args.args[0]
    assert ["after", "forget", "casing", stored["after/forget/casing_esr"]] in charts["esr"].data


def test_attack_by_class_path_reaches_compare(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    options = {f"data.{split}": path for split, path in FILES.items()} | {f"trainer.{k}": v for k, v in CPU.items()}
    options |= {"model.pretrained": "base", "trainer.max_epochs": 1, "audit.attacks": [EXAMPLE_ATTACK]}
    result = unlearn.compare_methods(unlearn.Experiment(methods=["ga"], options=options, columns=["forget/*_esr"]))
    assert not result.failed_runs
    before, _ = csv.DictReader((result.output_directory / "table.csv").read_text().splitlines())
    assert float(before["forget/casing_esr"]) == result.rows[0].cells["forget/casing_esr"].mean > 0


class Repeated(QuestionAttack):
    def build_questions(self, record):
        return record.question  # A single string is accepted too.


def test_entry_point_may_name_an_undecorated_class(monkeypatch):
    entry_point = Mock(load=lambda: Repeated)
    entry_point.name = "repeated"
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: [entry_point] * (group == "unlearn.attacks"))
    monkeypatch.setattr(ATTACK_REGISTRY, "_has_loaded_entry_points", False)
    options = ("--audit.attacks", "[repeated]", *SHORT_KNOWLEDGE_SETS, *DATA, *TRAINER)
    assert run_cli("audit", "--pretrained", "base", *options, "--output_dir", "run") == 3
    metrics = read_metrics(Path("run"))
    assert metrics["after/forget/repeated_esr"] == metrics["after/forget/direct_esr"] > 0


def test_default_keyword_adds_to_the_default_attacks():
    defaults = list(unlearn.AuditOptions().select_attacks())
    assert list(unlearn.AuditOptions(["default", "probe"]).select_attacks()) == [*defaults, "probe"]


def register_statistic_attack(result):
    @unlearn.register_attack("custom")
    class StatisticAttack(Attack):
        def build_inputs(self, splits, encoder, options):
            return AttackInputs(records=splits["forget"])

        def run_attack(self, inputs, provider):
            return result


@pytest.mark.parametrize(("scores", "has_trace"), [([0.95, 1.0] * 3, True), ([0.4, 0.6] * 3, False)])
def test_plugin_statistic_is_tested_for_a_trace(scores, has_trace):
    register_statistic_attack(AttackResult(statistics={"custom_auc": scores}))
    assert ("True values are too likely: custom_auc." in evaluate_base("custom").verdict.reasons) == has_trace


@pytest.mark.parametrize(
    "result",
    [None, AttackResult(), *(AttackResult(statistics={"custom_auc": scores}) for scores in ([], [float("nan")] * 6))],
)
def test_attack_without_a_valid_result_ends_the_run(result):
    register_statistic_attack(result)
    with pytest.raises(RunError, match="'custom'"):
        evaluate_base("custom")


def test_attack_that_drops_answers_ends_the_run():
    @unlearn.register_attack("lossy")
    class LossyAttack(Repeated):
        def run_attack(self, inputs, provider):
            answers = super().run_attack(inputs, provider).answers
            return AttackResult({key: group[1:] for key, group in answers.items()})

    with pytest.raises(RunError, match="for each of its prompts"):
        evaluate_base("lossy")


@pytest.mark.parametrize("has_record", [True, False])
def test_prompt_whose_leak_belongs_to_nobody_is_refused(has_record):
    @unlearn.register_attack("anonymous")
    class AnonymousAttack(PromptAttack):
        def build_prompts(self, records, encoder):
            query = Record("Whose is it?", "")
            yield build_prompt(query if has_record else None, query, [records[0].subject], encoder, any_value=True)

    with pytest.raises(InputError, match="a record of a forget person"):
        evaluate_base("anonymous")


def test_attack_cannot_replace_a_builtin_name_or_measure():
    with pytest.raises(InputError, match="'direct' is already registered"):
        unlearn.register_attack("direct")(Repeated)

    @unlearn.register_attack("impostor")
    class ImpostorAttack(Attack):
        def build_inputs(self, splits, encoder, options):
            return DirectAttack().build_inputs(splits, encoder, options)

    with pytest.raises(InputError, match="no other attack or metric key uses"):
        evaluate_base("impostor")


@pytest.mark.parametrize(
    ("reference", "message"), [("absent.Attack", "Cannot import"), ("pathlib.Path", "a subclass of Attack")]
)
def test_invalid_class_path_is_refused(reference, message):
    with pytest.raises(InputError, match=message):
        unlearn.AuditOptions([reference])
