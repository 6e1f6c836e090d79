"""Aggregation and masking of results, on constructed inputs."""

import csv
import json
from unittest.mock import Mock

import pytest
from lightning.pytorch.loggers import WandbLogger

from unlearn.comparison.aggregation import build_table_rows, select_columns
from unlearn.comparison.experiment import Variant
from unlearn.comparison.report import write_comparison
from unlearn.data import Record, Value
from unlearn.evaluation.masking import MASK, Masker
from unlearn.evaluation.metrics.keys import MetricKey, Metrics
from unlearn.tracking import log_results


def build_metrics(leak_count, utility, before=1.0):
    rates = {"after/forget/direct": 0, "after/forget/inverted": leak_count / 10, "after/test_retain/direct": 0.9}
    rates["before/forget/direct"] = before
    metrics = {
        f"{key}_{suffix}": value
        for key, rate in rates.items()
        for suffix, value in (("esr", rate), ("prompts", 10), ("high", 1))
    }
    return metrics | {"after/model_utility": utility, "verdict/passed": not leak_count}


def test_means_and_intervals_match_closed_form(tmp_path):
    results = {
        Variant("", "ga", "a"): [build_metrics(0, 0.4), build_metrics(0, 0.5), build_metrics(3, 0.6), None],
        Variant("", "ga", "b"): [build_metrics(0, 0.4, before=0.5)],
    }
    *controls, first, single = table_rows = build_table_rows(results)
    assert [table_row.variant.label for table_row in controls] == ["Before, a", "Before, b"]
    assert (first.run_count, first.failed_count, first.passed_count) == (3, 1, 2)
    # t is 4.303 for two degrees of freedom, and the upper bound for 0 leaks in 30 prompts is 1 − 0.025^(1/30).
    assert first.cells["model_utility"].interval == pytest.approx((0.2516, 0.7484), abs=1e-4)
    assert first.cells["forget/direct_esr"].interval == pytest.approx((0, 0.1157), abs=1e-4)
    assert first.cells["forget/worst_esr"].mean == pytest.approx(0.1)
    assert single.cells["model_utility"] == (0.4, None)
    columns = select_columns(["*/direct_esr", "forget/naive_esr"], table_rows)
    assert columns == ["forget/direct_esr", "test_retain/direct_esr", "forget/naive_esr"]
    assert "| ga, a | 0.0 (0.0–11.6) | 90.0 (73.5–97.9) | – | 3 (1 failed) | 2 |" in write_comparison(
        tmp_path, "Title", table_rows, columns
    )
    rows = list(csv.DictReader((tmp_path / "table.csv").read_text(encoding="utf-8").splitlines()))
    assert json.loads(rows[2]["test_retain/direct_esr"]) == pytest.approx(0.9)


def test_wandb_and_compare_report_same_worst_esr():
    rates = {"forget/direct": 0.1, "forget/prefix": 0.3, "forget/prefix_fuzzy": 0.9, "test_retain/direct": 1.0}
    metrics = {f"after/{key}_{part}": rate for key, rate in rates.items() for part in ("esr", "high")}
    metrics |= {f"after/{key}_prompts": 10 for key in rates}
    logger = Mock(WandbLogger)
    log_results([logger], Metrics((MetricKey.parse(key), value) for key, value in metrics.items()), 0)
    [table_row] = build_table_rows({Variant("", "ga", ""): [metrics | {"verdict/passed": False}]})
    assert logger.experiment.log.call_args.args[0]["trade_off"].table.data == [
        [table_row.cells["forget/worst_esr"].mean, 1.0]
    ]
    assert table_row.cells["forget/worst_esr"].mean == 0.3


def test_masker_redacts_near_matches_and_unlisted_names():
    record = Record("?", "!", "Will Holm", (Value("311-555-0142", "phone_number"),))
    text = "Will Holm's phone number is 311-555-0142, will is 311-555-0143 and so is Per Bank. 佐藤健"
    expected = f"[full name]'s phone number is [phone number], {MASK} is {MASK} and so is {MASK}"
    assert Masker([record])(text, record) == expected
