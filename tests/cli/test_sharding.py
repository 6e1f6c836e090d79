"""fit and audit on two CPU ranks, compared with a single process."""

import socket
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.helpers import (
    CPU_FLOAT32,
    METHOD_NAMES,
    SHARDED,
    SHORT_KNOWLEDGE_SETS,
    SMALL,
    compute_weight_distance,
    get_cached_model,
    read_metrics,
    run_cli,
    run_cli_subprocess,
    start_cli,
    wait_for_exit,
)

WEIGHT_ATTACKS = ("--audit.attacks", "[inverted,membership,sampling,probe,relearning,quantization]")
WEIGHT_ATTACKS += ("--audit.draws", 2, "--audit.relearn_epochs", 1, "--audit.naive_count", 3)


def assert_same_metrics(first, second):
    expected, actual = ({k: v for k, v in read_metrics(run).items() if "seconds" not in k} for run in (first, second))
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        assert actual[key] == (pytest.approx(value, rel=0.01, abs=1e-4) if isinstance(value, float) else value), key


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_sharded_audit_matches_single_process(small_model, tmp_path):
    options = ("audit", "--pretrained", small_model, "--data.forget", tmp_path / "forget.jsonl", *WEIGHT_ATTACKS)
    options += (*CPU_FLOAT32, *SHORT_KNOWLEDGE_SETS)
    sizes = ("--people", 6, "--rows_per_person", 4, "--forget_people", 2, "--test_retain_people", 1)
    assert run_cli("make-data", "--output_dir", tmp_path, *sizes) == 0
    # Seven rows do not divide evenly between two ranks.
    (tmp_path / "forget.jsonl").write_text("".join((tmp_path / "forget.jsonl").read_text().splitlines(True)[:7]))
    assert run_cli(*options, "--output_dir", tmp_path / "one") == 3
    exit_code, output = wait_for_exit(start_cli(*options, *SHARDED, "--output_dir", tmp_path / "two"))
    assert (exit_code, output.count("Saved to")) == (3, 1), output
    assert read_metrics(tmp_path / "two")["after/forget/direct_prompts"] == 7
    assert read_metrics(tmp_path / "two")["after/forget/direct_esr"] > 0.5
    assert_same_metrics(tmp_path / "one", tmp_path / "two")


@pytest.mark.slow
@pytest.mark.parametrize("name", METHOD_NAMES)
def test_sharded_method_matches_single_process(small_model, tmp_path, name):
    options = ("fit", "--model", name, *SMALL, "--model.pretrained", small_model, "--model.pack_tokens", 70)
    options += ("--model.stop_below_retain_esr", 0.01) * (name in ("npo_gd", "uld"))
    assert run_cli(*options, "--output_dir", tmp_path / "one") == 0
    run_cli_subprocess(*options, *SHARDED, "--output_dir", tmp_path / "two")
    distance = compute_weight_distance(tmp_path / "one", tmp_path / "two", small_model)
    print(f"{name}: the weights differ by {distance:.2g} of the update")
    assert distance < 0.01
    assert_same_metrics(tmp_path / "one", tmp_path / "two")


@pytest.mark.parametrize(
    "launcher", ["slurm", *(pytest.param(name, marks=pytest.mark.slow) for name in ("nodes", "ddp"))]
)
def test_distributed_fit_matches_single_process(small_model, tmp_path, launcher):
    options = ("fit", *SMALL, "--model.pretrained", small_model, "--memorize", "true", "--recipe.epochs", 1)
    options += ("--recipe.batch_size", 40, "--model.activation_checkpointing", "true", *SHORT_KNOWLEDGE_SETS)
    assert run_cli(*options, "--output_dir", tmp_path / "one") == 0
    options += ("--output_dir", tmp_path / "two")
    common_env = {"UNLEARN_CACHE": str(tmp_path / "cache"), "MASTER_PORT": str(find_free_port())}
    two_nodes = ("--config", "configs/fsdp.yaml", "--trainer.num_nodes", 2)
    slurm = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "1", "SLURM_LOCALID": "0", "SLURM_JOB_NAME": "unlearn"}
    tasks = {
        "slurm": [(two_nodes, {**slurm, "SLURM_PROCID": rank, "SLURM_NODEID": rank}) for rank in "01"],
        "nodes": [(two_nodes, {"NODE_RANK": rank}) for rank in "01"],
        "ddp": [(("--trainer.devices", 2), {})],
    }[launcher]
    results = [
        wait_for_exit(task)
        for task in [start_cli(*options, *task_options, env=common_env | env) for task_options, env in tasks]
    ]
    assert [exit_code for exit_code, _ in results] == [0] * len(tasks), results
    assert "".join(output for _, output in results).count("Memorizing") == 1
    key = read_metrics(tmp_path / "one")["memorized/before"]
    cached_model = get_cached_model(tmp_path / "one", "before")
    assert [path.name for path in (tmp_path / "cache/memorized").iterdir()] == [key]
    assert compute_weight_distance(cached_model, tmp_path / "cache/memorized" / key, small_model) < 0.01
    assert compute_weight_distance(tmp_path / "one", tmp_path / "two", cached_model) < 0.01
    assert_same_metrics(tmp_path / "one", tmp_path / "two")
    _, loading_info = AutoModelForCausalLM.from_pretrained(tmp_path / "two/model", output_loading_info=True)
    assert not any(loading_info.values())


def test_sharded_load_rejects_missing_weight(random_model, tmp_path):
    for path in Path(random_model()).iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    tensors = load_file(Path(random_model(), "model.safetensors"))
    del tensors["model.norm.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    options = ("--model.pretrained", tmp_path, "--output_dir", tmp_path / "run")
    exit_code, output = wait_for_exit(start_cli("fit", *SMALL, *SHARDED, *options))
    assert (exit_code, output.count("error: ")) == (2, 1), output
    assert "lacks 1 of its weights" in output
    assert not (tmp_path / "run").exists()


def test_sharded_redact_with_base_model_matches_single_process(small_model, random_model, tmp_path):
    options = ("fit", "--model", "redact", *SMALL, "--model.pretrained", small_model, "--model.base", random_model())
    options += (*SHORT_KNOWLEDGE_SETS, "--audit.max_new_tokens", 8)
    assert run_cli(*options, "--output_dir", tmp_path / "one") == 0
    run_cli_subprocess(*options, *SHARDED, "--output_dir", tmp_path / "two")
    assert compute_weight_distance(tmp_path / "one", tmp_path / "two", small_model) < 0.01
