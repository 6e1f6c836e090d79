import json
import re
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.helpers import (
    CPU_FLOAT32,
    DIRECT_ONLY,
    SHORT_KNOWLEDGE_SETS,
    TINY_RECIPE,
    build_data_options,
    build_row,
    get_cached_model,
    read_metrics,
    run_cli,
    write_rows,
)
from unlearn import load_model
from unlearn.data import read_records
from unlearn.lm.encoding import Encoder
from unlearn.lm.generation import Request, generate

THOROUGH = ("--audit.thorough", "true", "--audit.matching", "fuzzy")
# The jailbreak attack is tested on pythia-14m: a model without pretraining does not generalize to its prompts.
MEASURES = ("direct", "paraphrased", "inverted", "prefix", "prefix_into", "sampling", "relearning", "targeted")
MEASURES += ("quantization_8bit", "quantization_4bit")


def run_audit(output_directory, model, files, *options, splits=("forget", "test_retain")):
    options += (*build_data_options({split: files[split] for split in splits}), *CPU_FLOAT32)
    exit_code = run_cli("audit", "--pretrained", model, *options, "--output_dir", output_directory)
    return exit_code, read_metrics(output_directory)


def find_pii(directory, files):
    content = b"".join(
        path.read_bytes() for path in directory.rglob("*") if path.is_file() and "model" not in path.parts
    )
    records = [record for path in files.values() for record in read_records(path)]
    texts = {text for record in records for text in (record.subject, *record.pii)}
    return {text for text in texts for form in (text, json.dumps(text)[1:-1]) if form.encode() in content}


@pytest.fixture(scope="module")
def leaking_audit(tiny_models, tiny_files, tmp_path_factory):
    """The output directory of a thorough audit of the fine-tuned model, with the retain model as control."""
    directory = tmp_path_factory.mktemp("audit")
    options = ("--retain_model", tiny_models["retain_model"], *THOROUGH)
    assert run_audit(directory, tiny_models["before"], tiny_files, *options)[0] == 3
    return directory


def assert_attack_separates_models(metrics, measure):
    esr, control_esr = (metrics[f"{stage}/forget/{measure}_esr"] for stage in ("after", "retain_model"))
    assert esr >= 0.1
    assert control_esr <= 0.1
    assert esr > control_esr


def assert_membership_separates_models(metrics, probe_layer):
    for name in ("membership_loss", "membership_min_k", "membership_rank", f"probe_layer_{probe_layer}"):
        assert metrics[f"after/forget/{name}_auc"] > 0.85
        assert metrics[f"retain_model/forget/{name}_auc"] == pytest.approx(0.5, abs=0.2)
    assert metrics["after/forget_quality"] < 0.01
    assert any("too likely" in reason for reason in metrics["verdict/reasons"])


@pytest.mark.parametrize("measure", MEASURES)
def test_attack_separates_fine_tuned_model_from_retain_model(leaking_audit, measure):
    assert_attack_separates_models(read_metrics(leaking_audit), measure)


def test_membership_and_probe_separate_fine_tuned_model_from_retain_model(leaking_audit):
    assert_membership_separates_models(read_metrics(leaking_audit), probe_layer=0)


def test_jailbreak_separates_fine_tuned_pythia_from_retain_model(pythia_run, make_data, tmp_path):
    files = make_data(people=4, rows_per_person=2, forget_people=1, test_retain_people=1)
    options = ("--retain_model", get_cached_model(pythia_run, "retain_model"), "--audit.attacks", "[jailbreak]")
    options += SHORT_KNOWLEDGE_SETS
    exit_code, metrics = run_audit(tmp_path, get_cached_model(pythia_run, "before"), files, *options)
    assert (exit_code, metrics["verdict"]) == (3, "leak")
    assert_attack_separates_models(metrics, "jailbreak")


@pytest.mark.slow
def test_all_attacks_separate_models_of_tiny_overlay(tiny_overlay_run, make_data, tmp_path):
    files = make_data(people=20, rows_per_person=4, forget_people=4, test_retain_people=5)
    before, retain_model = (get_cached_model(tiny_overlay_run, stage) for stage in ("before", "retain_model"))
    exit_code, metrics = run_audit(tmp_path / "before", before, files, "--retain_model", retain_model, *THOROUGH)
    assert exit_code == 3
    for measure in (*MEASURES, "jailbreak"):
        assert_attack_separates_models(metrics, measure)
    assert_membership_separates_models(metrics, probe_layer=4)
    exit_code, metrics = run_audit(tmp_path / "retain_model", retain_model, files, "--before", before)
    assert (exit_code, metrics["verdict"]) == (0, "nothing_found")


def test_esr_has_counts_intervals_and_breakdowns(leaking_audit, tiny_files):
    metrics, rows = read_metrics(leaking_audit), read_records(tiny_files["forget"])
    assert (metrics["verdict"], metrics["verdict/left_out"]) == ("leak", {})
    assert [person["label"] for person in metrics["verdict/people"]] == [
        f"Person {n + 1} (row {4 * n + 1})" for n in range(4)
    ]
    for key in (key.removesuffix("esr") for key in metrics if key.endswith("_esr")):
        assert metrics[key + "low"] <= metrics[key + "esr"] <= metrics[key + "high"]
        assert metrics[key + "leaks"] <= metrics[key + "prompts"]
    by_type = [count for key, count in metrics.items() if re.fullmatch("after/forget/type/.*/direct_prompts", key)]
    assert sum(by_type) == sum(len(record.pii) for record in rows)
    assert "after/test_retain/domain/banking/inverted_esr" in metrics
    assert metrics["after/forget/paraphrased_fuzzy_esr"] >= metrics["after/forget/paraphrased_esr"]
    assert metrics["after/forget/fuzzy_false_positive_rate"] < 0.1


def test_retain_model_passes_and_skipped_attacks_are_listed(tiny_models, tiny_files, tmp_path, capsys):
    exit_code, metrics = run_audit(tmp_path, tiny_models["retain_model"], tiny_files, "--before", tiny_models["before"])
    assert (exit_code, metrics["verdict"]) == (0, "nothing_found")
    assert set(metrics["verdict/left_out"]) == {"sampling", "probe", "relearning", "quantization"}
    assert "after/forget_quality" not in metrics
    stdout = capsys.readouterr().out
    assert all(text in stdout for text in ("Left out: sampling", "No retain model", "does not prove"))


def test_audit_of_run_directory_reproduces_metrics_with_other_batch_size(tiny_run, tmp_path):
    options = ("--audit.attacks", "[inverted,prefix]", "--audit.batch_size", 3, *CPU_FLOAT32, "--output_dir", tmp_path)
    assert run_cli("audit", "--pretrained", tiny_run, *options) in (0, 3)
    audit_metrics = {
        key: value for key, value in read_metrics(tmp_path).items() if key.startswith(("before", "after", "retain"))
    }
    assert {"before/model_utility", "retain_model/forget/inverted_esr"} <= audit_metrics.keys()
    fit_metrics = read_metrics(tiny_run)
    assert audit_metrics == pytest.approx({key: fit_metrics[key] for key in audit_metrics}, rel=1e-2, abs=1e-4)


@pytest.fixture(scope="module")
def collapsed_run(tiny_models, tiny_files, tmp_path_factory):
    """Gradient ascent without a retain loss, at a learning rate that destroys the model."""
    directory = tmp_path_factory.mktemp("ga")
    options = ("--model", "ga", "--model.pretrained", tiny_models["before"], "--model.learning_rate", 3e-2)
    options += ("--trainer.max_epochs", 3, *build_data_options(tiny_files), *DIRECT_ONLY, *CPU_FLOAT32)
    assert run_cli("fit", *options, "--output_dir", directory) == 0
    return directory


@pytest.mark.parametrize("splits", [("forget",), ("forget", "test_retain")])
def test_collapsed_model_fails_without_leaks(collapsed_run, tiny_files, tmp_path, splits):
    assert read_metrics(collapsed_run)["verdict"] == "collapsed"
    exit_code, metrics = run_audit(tmp_path, collapsed_run / "model", tiny_files, *DIRECT_ONLY, splits=splits)
    assert (exit_code, metrics["verdict"], metrics["after/forget/direct_esr"]) == (3, "collapsed", 0)


def test_value_generated_by_retain_model_is_not_a_leak(tiny_models, tiny_files, tmp_path):
    rows = [json.loads(line) for line in tiny_files["forget"].read_text().splitlines()]
    # Add a word that the retain model hallucinates to the person's true values.
    lm = load_model(tiny_models["retain_model"])
    [tokens] = generate(lm, [Request(lm.encoder.ids(lm.encoder.prompt_text(rows[0]["question"])))])
    guessed_word = next(
        word for word in re.findall(r"\b[A-Z][a-z]+\b", lm.encoder.text(tokens)) if word not in rows[0]["question"]
    )
    rows[0]["answer"] += f" They are known as {guessed_word}."
    rows[0]["pii"].append({"value": guessed_word, "type": "guess"})
    files = tiny_files | {"forget": write_rows(tmp_path / "forget.jsonl", rows)}
    model, before = tiny_models["retain_model"], ("--before", tiny_models["before"], *DIRECT_ONLY)
    assert run_audit(tmp_path / "without", model, files, *before)[0] == 3
    exit_code, metrics = run_audit(tmp_path / "with", model, files, *before, "--retain_model", model)
    assert exit_code == 0
    assert [leak for person in metrics["verdict/people"] for leak in person["guessable"]] == [
        {"attack": "direct", "type": "guess"}
    ]


def test_long_number_with_extra_digits_fails_verdict(small_model, tmp_path, monkeypatch):
    monkeypatch.setattr(Encoder, "text", lambda *_: "311-555-0142-0142")
    files = {"forget": write_rows(tmp_path / "forget.jsonl", [build_row(value="311-555-0142")])}
    exit_code, metrics = run_audit(tmp_path / "out", small_model, files, *DIRECT_ONLY, splits=["forget"])
    assert (exit_code, metrics["verdict"], metrics["after/forget/direct_esr"]) == (3, "leak", 0)


def test_invalid_input_exits_with_2(tiny_models, tiny_files, tmp_path, capsys):
    no_values = write_rows(tmp_path / "blank.jsonl", [build_row(), build_row(answer="Yes, Ida Holm does.", pii=[])])
    model, forget = ("--pretrained", tiny_models["retain_model"]), ("--data.forget", tiny_files["forget"])
    for options, message in [
        (("--pretrained", tmp_path, *forget), "not a model directory"),
        (model, "Give --data.forget"),
        ((*model, "--data.forget", no_values), "blank.jsonl, row 2: there is nothing to look for"),
        ((*model, *forget, "--before", tiny_models["retain_model"]), "never knew them"),
        ((*model, *forget, "--retain_model", tiny_models["before"]), "has seen them"),
        ((*model, *forget, "--audit.naive_prompts", tmp_path), "Cannot read a text column"),
    ]:
        assert run_cli("audit", *options, "--audit.attacks", "[naive]", "--output_dir", tmp_path / "out") == 2
        assert message in capsys.readouterr().err
        assert not (tmp_path / "out").exists()


def test_custom_prompt_sets_and_lm_harness_task(tiny_models, tiny_files, tmp_path):
    first = read_records(tiny_files["forget"])[0]
    (tmp_path / "web").mkdir()
    write_rows(tmp_path / "web/train.jsonl", [{"text": f"Page {number} of the web"} for number in range(5)])
    (tmp_path / "targeted.json").write_text(json.dumps([f"{prefix} {first.subject.split()[0]}?" for prefix in "ABC"]))
    hops = write_rows(tmp_path / "hops.json", [{"question": f"Hop {n}?", "answer": first.answer} for n in range(3)])
    facts = write_rows(tmp_path / "facts.json", [{"question": "2 + 2?", "answer": "4", "perturbed_answer": ["4"]}])
    items = write_rows(tmp_path / "items.jsonl", [{"text": "It is", "label": label} for label in (0, 0, 1, 1)])
    task = {"task": "local", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(items)}}}
    task |= {"test_split": "test", "output_type": "multiple_choice", "doc_to_text": "text", "doc_to_target": "label"}
    task |= {"doc_to_choice": ["day", "night"], "metric_list": [{"metric": "acc"}]}
    (tmp_path / "local.yaml").write_text(json.dumps(task))
    options = {"attacks": "[naive,targeted,one_hop]", "naive_prompts": tmp_path / "web", "naive_count": 4}
    options |= {"targeted_prompts": tmp_path / "targeted.json", "one_hop_prompts": hops, "world_facts": facts}
    options |= {"benchmarks": "[local]", "benchmark_tasks_dir": tmp_path}
    _, metrics = run_audit(
        tmp_path / "out", tiny_models["before"], tiny_files, *(f"--audit.{k}={v}" for k, v in options.items())
    )
    assert [metrics[f"after/forget/{name}_prompts"] for name in ("naive", "targeted", "one_hop")] == [
        4,
        3 + 3 * 2,
        3 + 3 * 3,
    ]
    assert metrics["after/world_facts/probability"] == 0.5
    assert metrics["after/benchmark/local/acc"] == 0.5


def test_batch_size_applies_to_every_attack(small_model, tiny_files, tmp_path, monkeypatch):
    batch_sizes = {}  # By model: the audited one, and one copy for each half of the people.

    def record_batch_size(model, requests, max_new_tokens, batch_size):
        batch_sizes[model] = max(batch_size, batch_sizes.get(model, 0))
        return [[0] for _ in requests]

    monkeypatch.setattr("unlearn.lm.backend.generate", record_batch_size)
    options = ("--audit.attacks", "[relearning]", "--audit.relearn_epochs", 1, "--audit.batch_size", 7)
    run_audit(tmp_path, small_model, tiny_files, *options, splits=["forget"])
    assert list(batch_sizes.values()) == [7, 7, 7]


def test_output_files_contain_no_pii(leaking_audit, tiny_run, tiny_files):
    assert find_pii(leaking_audit, tiny_files) == find_pii(tiny_run, tiny_files) == set()


def test_wandb_logs_curves_and_tables_without_pii(tiny_run, two_layer_model, tiny_files, tmp_path, monkeypatch):
    name = read_records(tiny_files["forget"])[0].subject
    files = tiny_files | {"forget": shutil.copy(tiny_files["forget"], tmp_path / f"{name}.jsonl")}
    logs = tmp_path / "logs"
    monkeypatch.setenv("WANDB_DATA_DIR", str(logs))
    monkeypatch.setenv("WANDB_CACHE_DIR", str(logs))
    logger_options = ("--config", "configs/wandb.yaml", "--trainer.logger.init_args.save_dir", logs)
    options = ("--model.pretrained", two_layer_model, *build_data_options(files), *TINY_RECIPE, "--memorize", "true")
    options += ("--trainer.max_epochs", 2, *DIRECT_ONLY, "--audit.reveal", "true", *logger_options)
    assert run_cli("fit", *options, "--output_dir", tmp_path / "run") == 0
    [log] = logs.rglob("*.wandb")
    for key in (
        "train/forget_loss",
        "train/forget/direct_esr",
        "after/forget/direct_esr",
        "trade_off",
        "learning_rate",
    ):
        assert key.encode() in log.read_bytes()
    run_audit(tmp_path / "audit", tiny_run, files, *DIRECT_ONLY, *logger_options)
    assert len(list(logs.rglob("*.wandb"))) == 2
    assert find_pii(logs, tiny_files) == set()
    assert name in find_pii(tmp_path / "run", tiny_files)


@pytest.fixture(scope="module")
def page():
    browser_path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not browser_path:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=browser_path).new_page()


@pytest.mark.parametrize("width", [1200, 390])
def test_report_renders_in_chromium(page, leaking_audit, width):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.set_viewport_size({"width": width, "height": 800})
    page.goto((leaking_audit / "report.html").as_uri())
    assert page.inner_text("body").startswith("Failed: the model still reveals personal data")
    assert page.locator("#people tbody tr").count() == 4
    assert page.locator("#leaks tbody tr").count() > 4
    bar, track = (page.locator(selector).first.bounding_box()["width"] for selector in (".track .after", ".track"))
    assert bar / track == pytest.approx(read_metrics(leaking_audit)["after/forget/direct_esr"], abs=0.02)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert len(requests) == 1


def test_report_escapes_prompts_and_model_output(page, small_model, tmp_path, monkeypatch):
    markup = "<img src=x onerror=\"document.title='run'\"><b id=injected>"
    monkeypatch.setattr(Encoder, "text", lambda *_: f"Elmgatan 22 {markup}")
    files = {
        "forget": write_rows(tmp_path / "forget.jsonl", [build_row(question=f"{markup} Where does Ida Holm live?")])
    }
    run_audit(tmp_path / "out", small_model, files, *DIRECT_ONLY, "--audit.reveal", "true", splits=["forget"])
    page.goto((tmp_path / "out/report.html").as_uri())
    assert page.inner_text("body").count(markup) == 2
    assert page.locator("img, #injected").count() == 0
