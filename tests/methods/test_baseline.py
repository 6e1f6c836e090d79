"""The benchmark's plain baseline must compute the same results, or its speed ratios are invalid."""

import pytest

from benchmarks import inputs, shapes, timed
from benchmarks.jobs import build_job
from benchmarks.plain import BaselineModel, generate_baseline, use_baseline_training
from tests.helpers import SMALL, build_datamodule
from tests.methods.helpers import FAMILIES, encode_forget_rows, run_first_step
from unlearn import load_model
from unlearn.evaluation.attacks import ATTACK_REGISTRY
from unlearn.lm.generation import Request, generate
from unlearn.methods.registry import get_method


@pytest.mark.parametrize(("name", "uses_paper_settings"), [*((name, False) for name in FAMILIES), ("permu_tok", True)])
def test_baseline_has_the_same_gradient(random_model, name, uses_paper_settings):
    method, baseline = (get_method(name)(pretrained=random_model()) for _ in range(2))
    expected = run_first_step(method, build_datamodule()).gradient
    baseline.trainer = method.trainer
    with use_baseline_training(baseline, uses_paper_settings):
        gradient = run_first_step(baseline, build_datamodule()).gradient
    assert (gradient - expected).norm() < 1e-3 * expected.norm()


def test_baseline_gives_the_same_answers(small_model):
    lm = load_model(small_model)
    requests = [Request(row.ids[: row.start], row.answer) for row in encode_forget_rows(lm)]
    assert generate(lm, requests) == generate_baseline(BaselineModel(lm), requests)


@pytest.mark.parametrize("side", ["ours", "plain"])
def test_each_attack_is_timed(small_model, side):
    audit_options = ("--audit.draws", 1, "--audit.max_new_tokens", 4, "--audit.relearn_epochs", 1)
    job = build_job(*map(str, (*SMALL, *audit_options, "--model.pretrained", small_model)))
    assert timed.time_attacks(job, side, per_attack=True).keys() == ATTACK_REGISTRY.get_all().keys()


def test_gpu_case_runs_with_a_small_model(monkeypatch, tmp_path):
    monkeypatch.setattr(inputs, "INPUT_DIRECTORY", tmp_path)
    monkeypatch.setitem(shapes.SHAPES, "small", ("qwen2", 50_000, (32, 64, 2, 2, 1)))
    job = build_job(
        "--model", "npo_gd", *map(str, SMALL), "--model.pretrained", str(inputs.random_model("small", "cpu"))
    )
    assert timed.time_training(job, "plain", is_fine_tuning=False)["steps"] == 9
