"""Losses against closed-form values."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from torch import tensor

from unlearn.lm.encoding import Row
from unlearn.lm.model import Scores
from unlearn.lm.model_pair import compute_uld_logits, compute_whp_logits
from unlearn.methods import losses

LN2, LN3 = math.log(2), math.log(3)
UNIFORM, THREE_TO_ONE = tensor([[0.0, 0.0]]), tensor([[LN3, 0.0]])


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        # ¾·ln(3/2) + ¼·ln(1/2), and ½·ln(2/3) + ½·ln 2
        (losses.kl_divergence(THREE_TO_ONE, UNIFORM), 0.130812),
        (losses.kl_from_uniform(THREE_TO_ONE), 0.143841),
        # σ(ln 3) = ¾, and −ln ¾ = 0.287682
        (losses.npo(tensor([2 + 10 * LN3]), tensor([2.0]), beta=0.1), 20 * 0.287682),
        (losses.simnpo(tensor([4 * (1 + LN3 / 2)]), tensor([4]), beta=2, delta=1), 0.287682),
        (losses.dpo(tensor([LN3]), tensor([-LN3]), beta=0.5), 0.287682),
        # The target is (½·ln 3, 0) − ½·(ln 3, 0), which is uniform.
        (losses.permu(THREE_TO_ONE, THREE_TO_ONE / 2, tensor([False]), contrast=0.5), 0.143841),
        (losses.permu(THREE_TO_ONE, UNIFORM, tensor([True]), contrast=0.5), 0),
        # Lowering the second of two equal logits by ln 3 makes the target 3 to 1.
        (losses.undial(UNIFORM, UNIFORM, tensor([1]), gamma=LN3), 0.130812),
        (losses.squared_distance(tensor([[4.0, 5.0]]), tensor([1.0, 1.0]), scale=2), 25 / 4),
        # Two tokens with probabilities ¾ and ½.
        (Scores([Row((1, 0, 1), 1)], torch.cat([THREE_TO_ONE, UNIFORM])).nll, 0.287682 + LN2),
    ],
)
def test_loss_matches_closed_form(loss, expected):
    assert loss.tolist() == approx([expected], abs=1e-5)


def compute_forget_losses(logits, reference):
    rows = [Row((0, 1, 2), 1)]
    scores, reference_scores = Scores(rows, logits), Scores(rows, reference)
    return {
        "npo": losses.npo(scores.nll, reference_scores.nll, 0.1),
        "simnpo": losses.simnpo(scores.nll, scores.lengths, 4.5, 0),
        "dpo": losses.dpo(tensor([0.0]), reference_scores.nll - scores.nll, 0.1),
        "permu": losses.permu(logits, 0 * reference, tensor([False, False]), 0.1),
        "undial": losses.undial(logits, reference, scores.labels, 10),
        "uniform": losses.kl_from_uniform(logits),
    }


LOGITS = tensor([[0.0, 3.0, 1.0], [0.5, 0.0, 2.0]])


@pytest.mark.parametrize("name", compute_forget_losses(LOGITS, LOGITS))
def test_gradient_descent_lowers_the_label_logits(name):
    logits = LOGITS.clone().requires_grad_()
    compute_forget_losses(logits, LOGITS)[name].sum().backward()
    assert (logits.grad[[0, 1], [1, 2]] > 0).all()


@given(st.floats(-30, 30), st.floats(-30, 30))
def test_losses_are_invariant_to_a_logit_shift(shift, reference_shift):
    shifted = compute_forget_losses(LOGITS + shift, LOGITS.flip(0) + reference_shift)
    torch.testing.assert_close(shifted, compute_forget_losses(LOGITS, LOGITS.flip(0)), atol=1e-4, rtol=1e-4)


def test_whp_subtracts_only_gains():
    assert compute_whp_logits(tensor([[1.0, 2.0]]), tensor([[4.0, 0.0]]), alpha=2).tolist() == [[-5, 2]]


def test_uld_never_prefers_an_implausible_token():
    base, assistant = tensor([[5.0, 4.0, 0.0]]), tensor([[10.0, 2.0, -100.0]])
    assert compute_uld_logits(base, assistant, weight=0.5, cut=0.1, keep_share=0).tolist() == [[0, 3, -5]]
    assert compute_uld_logits(base, assistant, weight=0.5, cut=0.1, keep_share=1).tolist() == [[0, 3, 50]]
    assert torch.equal(compute_uld_logits(base, assistant, weight=0, cut=0.1, keep_share=0), base)
