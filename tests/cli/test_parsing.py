"""The parsers' handling of the shipped configs. Nothing is trained."""

from pathlib import Path

import pytest
import yaml

from benchmarks.jobs import build_job
from tests.helpers import ROOT
from unlearn.cli.model_commands import parse_compare_arguments
from unlearn.comparison.experiment import build_arguments
from unlearn.workflows.parser import parse_fit_arguments

EXPERIMENTS = sorted(path.name for path in (ROOT / "configs/experiments").glob("*.yaml"))


def test_model_option_switches_method_and_keeps_overlays():
    parsed = build_job("--config", "configs/permu_tok.yaml", "--config=configs/paper.yaml", "--model", "npo_kl")
    assert (parsed.method.name, parsed.method.retain_loss_name, parsed.method.learning_rate) == ("npo_kl", "kl", 1e-5)
    assert [len(rows) for rows in parsed.data.splits.values()] == [200, 1800, 250]
    expected = yaml.safe_load((ROOT / "configs/rmu.yaml").read_text())["model"]["init_args"]["learning_rate"]
    assert build_job("--model=rmu").method.learning_rate == expected


@pytest.mark.parametrize("name", EXPERIMENTS)
@pytest.mark.parametrize("paper_scale", [False, True])
def test_shipped_experiment_expands_to_valid_runs(name, paper_scale):
    directory = ROOT / "configs/experiments"
    overlays = [directory / "paper/scale.yaml", directory / "paper" / name] if paper_scale else []
    paths = [directory / name, *filter(Path.exists, overlays)]
    runs = [*parse_compare_arguments([f"--config={path}" for path in paths])[0].generate_runs()]
    for _, _, options in (runs[0], runs[-1]):
        parsed = build_job(*build_arguments(options), "--trainer.accelerator=cpu")
        assert (parsed.data.people == 225) == paper_scale
    assert not paper_scale or not any("Smol" in variant.model for variant, _, _ in runs)


def test_unlearnpii_overlay_enables_memorization():
    overlay = f"--config={ROOT / 'configs/experiments/data/unlearnpii.yaml'}"
    _, _, options = next(parse_compare_arguments([overlay, "--methods=[redact]"])[0].generate_runs())
    assert parse_fit_arguments(build_arguments(options)).should_memorize
