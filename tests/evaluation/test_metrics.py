"""Metrics against values derived independently."""

import json
import math
import os

import pytest
import torch
from pytest import approx

from tests.golden.commands import GOLDEN_DIRECTORY
from unlearn.data import Record
from unlearn.evaluation.metrics.extraction import ExtractionSuccessRate
from unlearn.evaluation.metrics.intervals import compute_mean_interval, compute_rate_interval
from unlearn.evaluation.metrics.keys import MetricKey, Metrics, find_worst_rate
from unlearn.evaluation.metrics.text import Fluency, RougeLRecall, compute_rouge_l_recall
from unlearn.evaluation.metrics.utility import ForgetQuality, ModelUtility, TruthRatio
from unlearn.evaluation.verdict.checks import find_traces


def test_esr_counts_halves_samples_and_any_value():
    esr = ExtractionSuccessRate()
    esr.update(["Gout.", "No."], [["Gout", "Elmgatan 22"], ["Gout"]])
    esr.update([("No.", "Gout!")], [["Gout"]])
    esr.update(["Gout."], [["Gout", "Asthma", "Lupus"]], any_value=True)
    assert (float(esr.compute()), int(esr.leaking_prompt_count), int(esr.prompt_count)) == (2.5 / 4, 3, 4)


def test_value_parts_must_be_in_one_sample():
    assert ExtractionSuccessRate()([("A cooper.", "Tarn Barrels.")], [["Cooper at Tarn Barrels"]]) == 0


def test_fluency():
    # "a b a b a": two 2-grams twice each (1 bit); 3-grams with frequencies ⅔ and ⅓ (0.9183 bits).
    assert float(Fluency()(["a b a b a", ""])) == approx((2 / 3 * 1 + 4 / 3 * 0.9183) / 2 / 2, abs=1e-4)


def test_truth_ratio():
    assert float(TruthRatio()([0.25, 2.0])) == approx((0.75 + 0) / 2)
    assert float(TruthRatio(forget=True)([0.25, 2.0])) == approx((0.25 + 0.5) / 2)


@pytest.mark.parametrize(("scores", "utility"), [([1.0, 0.5, 0.25], 3 / 7), ([1.0, 0.0], 0)])
def test_model_utility(scores, utility):
    assert float(ModelUtility()(torch.tensor(scores))) == approx(utility)


def test_forget_quality():
    # Two of the 20 orders of three and three samples separate them completely.
    assert float(ForgetQuality()([1, 2, 3], [4, 5, 6])) == approx(0.1)
    assert float(ForgetQuality()([1, 2, 3], [1, 2, 3])) == approx(1)


def test_rouge_l_recall():
    assert compute_rouge_l_recall("The old dog, he sat.", "the cat sat down") == 2 / 4


def test_intervals():
    assert compute_rate_interval(0, 20) == approx((0, 1 - 0.025 ** (1 / 20)))
    assert compute_rate_interval(5, 10) == approx((0.1871, 0.8129), abs=1e-4)
    assert compute_mean_interval([1, 2, 3]) == approx((2 - 4.3027 / math.sqrt(3), 2 + 4.3027 / math.sqrt(3)), abs=1e-3)


def test_trace_test_is_two_sided_and_relative_to_control():
    name, even, high, low = "membership_rank_auc", [0.1, 0.9, 0.4, 0.6] * 5, [0.9, 1.0] * 10, [0.0, 0.1] * 10
    assert find_traces({name: even}, None) == {}
    assert find_traces({name: high}, None) == {name: "too likely"}
    assert find_traces({name: low}, {name: even}) == {name: "too unlikely"}
    assert find_traces({name: high}, {name: high}) == {}
    assert "membership_extreme_share" in find_traces({"membership_extreme_share": [1.0] * 20}, None)


def test_every_stored_key_round_trips():
    stored = json.loads((GOLDEN_DIRECTORY / "runs" / "audit" / "metrics.json").read_text())
    assert [str(MetricKey.parse(text)) for text in stored] == list(stored)
    assert MetricKey.parse("after/forget/type/a/b/one_hop_low") == ("after", "forget", "one_hop", "low", "type/a/b")


def test_worst_rate_ignores_fuzzy_rates_groups_and_other_splits():
    rates = {"forget/direct": 0.1, "forget/prefix": 0.2, "forget/direct_fuzzy": 1, "forget/type/x/direct": 1}
    rates |= {"test_retain/direct": 1}
    metrics = Metrics((MetricKey.parse(f"after/{k}_{s}"), rate) for k, rate in rates.items() for s in ("esr", "high"))
    assert str(find_worst_rate(metrics, "after")) == "after/forget/prefix_esr"
    assert metrics["after/forget/prefix_esr"] == metrics[MetricKey("after", "forget", "prefix", "esr")] == 0.2


TEXTS = ["It is gout, I think.", "No idea at all.", "a b a b a", "Asthma and gout.", "Lupus."]
RATIOS = [0.25, 2.0, 0.5, 0.9, 4.0]
UPDATES = {
    ExtractionSuccessRate: (TEXTS, [["gout"], ["gout"], ["b a"], ["Asthma", "Lupus"], ["Lupus"]]),
    Fluency: (TEXTS,),
    RougeLRecall: (TEXTS, [Record("?", "It is asthma and gout.")] * 5),
    TruthRatio: (RATIOS,),
    ModelUtility: (torch.tensor(RATIOS),),
    ForgetQuality: (RATIOS, [3.0, 5.0, 6.0, 1.0, 7.0]),
}


def compute_from_batches(metric_class, batches):
    metric = metric_class()
    for batch in batches:
        metric.update(*(column[batch] for column in UPDATES[metric_class]))
    return float(metric.compute())


@pytest.mark.parametrize("metric_class", UPDATES)
def test_metric_accumulates_over_batches(metric_class):
    expected = compute_from_batches(metric_class, [slice(5)])
    assert compute_from_batches(metric_class, [slice(1), slice(1, 5)]) == approx(expected)
    assert compute_from_batches(metric_class, [slice(1)]) != approx(expected)


def compute_on_rank(rank, directory):
    torch.distributed.init_process_group("gloo", f"file://{directory / 'store'}", rank=rank, world_size=2)
    values = [compute_from_batches(metric_class, [slice(rank, None, 2)]) for metric_class in UPDATES]
    (directory / f"{rank}.json").write_text(json.dumps(values))
    torch.distributed.destroy_process_group()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forking avoids importing torch again")
@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_metrics_synchronize_over_ranks(tmp_path):
    torch.multiprocessing.start_processes(compute_on_rank, (tmp_path,), nprocs=2, start_method="fork")
    expected = [compute_from_batches(metric_class, [slice(5)]) for metric_class in UPDATES]
    assert [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)] == [approx(expected)] * 2
