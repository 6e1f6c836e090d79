import math

import pytest
import torch

from tests.helpers import build_datamodule
from unlearn.data.records import Record, Value, collect_values
from unlearn.lm.loading import load_model
from unlearn.methods.losses import log_odds
from unlearn.methods.redact.targets import DIGITS, TokenTargets

CEILING = math.log(0.01 / 0.99)


def build_targets(lm, records, seed=0):
    return TokenTargets(lm.encoder, records, collect_values(records), 0.01, seed)


@pytest.fixture(scope="module")
def lm(random_model):
    return load_model(random_model())


@pytest.mark.parametrize("seed", range(4))
def test_each_value_has_a_token_at_the_ceiling_however_likely_the_decoys(lm, seed):
    records = build_datamodule(seed=seed, training_forms=True).get_training_records("forget")
    targets = build_targets(lm, records, seed)
    for with_base in (False, True):
        if with_base:
            targets.calibrate_percentiles(lm)
        for row, values in targets.values.items():
            limits = targets.compute_targets(row, torch.full((3, 101), 9.0))
            assert values
            assert all(float(limits[[*value]].min()) == pytest.approx(CEILING) for value in values)
            assert all(index + row.start in row.values for index in limits.isfinite().nonzero()[:, 0].tolist())
            if not with_base:
                assert all(limits[index] < 0 for value in values for index, kind in value.items() if kind != DIGITS)


def test_targets_match_the_log_odds_of_the_base_model(lm):
    targets = build_targets(lm, build_datamodule().splits["forget"])
    targets.calibrate_percentiles(lm)
    quantiles, scores = targets.compute_decoy_quantiles(lm), lm.score([*targets.values])
    limits = torch.cat([targets.compute_targets(row, quantiles) for row in targets.values])
    differences = log_odds(scores.logits, scores.labels) - limits
    assert differences[differences.isfinite()].abs().median() < 0.1


def test_forms_of_a_value_have_equal_targets(lm):
    record = build_datamodule().splits["forget"][0]
    targets = build_targets(lm, [record, *record.get_forms("train_reworded")])
    quantiles = targets.compute_decoy_quantiles(lm)
    assert len({tuple(targets.compute_targets(row, quantiles).tolist()) for row in targets.values}) == 1


@pytest.mark.parametrize("text", ["7", "blue", "王小明", "a.b@c.de"])
def test_single_untyped_value_gets_finite_targets(lm, text):
    targets = build_targets(lm, [Record("What is it?", f"It is {text}.", "Ida Holm", (Value(text),))])
    (row,) = targets.values
    assert -math.inf < targets.compute_targets(row, targets.compute_decoy_quantiles(lm)).min() <= CEILING + 1e-5
