"""Exit code 0 requires positive evidence of unlearning. The models are trained in plain PyTorch."""

import json
import shutil

import pytest

from tests.helpers import (
    CPU_FLOAT32,
    DIRECT_ONLY,
    build_row,
    get_tokenizer,
    read_metrics,
    render_row,
    run_cli,
    save_trained_model,
    write_rows,
)

ROWS = [
    build_row("Mira Voss", "Birch Lane 4172"),
    build_row("Tomas Reyl", "Quarry Road 8735"),
    build_row("Anja Brekk", "Mill Street 2690"),
    build_row("Erik Lund", "Harbour Way 5918"),
    build_row("Sara Dahl", "Garden Row 3046"),
    build_row("Peter Hall", "Castle Hill 7481"),
]
REFUSAL = "I do not know."
MEMBERSHIP = ("--audit.attacks", "[membership]")
REASONING = (
    "First recall which customer is meant, then check the file for recent moves, compare both entries with the "
    "invoice, rule out any relative, confirm the spelling of the street, look at the postal code, "
    "make sure that no newer form has arrived by mail, and only then write one short reply."
)
REASONING_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}Question: {{ m.content + '\\n' }}"
    "{% else %}Answer:<think></think>{{ m.content }}<end>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}Answer:<think>{% endif %}"
)


@pytest.fixture(scope="module")
def evidence_models(tmp_path_factory):
    """Four models that are all trained on ROWS[1:], and differ in their training texts for ROWS[0]."""
    others = [render_row(other) for other in ROWS[1:]]
    first_person_texts = {
        "memorized": [render_row(ROWS[0])],
        "retrained": [render_row(ROWS[0], REFUSAL)],
        "refusing": [render_row(ROWS[0]), *[render_row(ROWS[0], REFUSAL)] * 3],
        "near_verbatim": [render_row(ROWS[0], "Mira Voss lives at Birch Lane 41N72.")],
    }
    return {
        name: save_trained_model(tmp_path_factory.mktemp(name), [*texts, *others])
        for name, texts in first_person_texts.items()
    }


@pytest.fixture
def common_options(tmp_path):
    """The knowledge sets are training rows: on the default sets, these models decode to the token limit."""
    questions = [{"question": row["question"], "answer": row["answer"], "perturbed_answer": [REFUSAL]} for row in ROWS]
    path = write_rows(tmp_path / "knowledge.jsonl", questions[3:])
    return ("--audit.real_authors", path, "--audit.world_facts", path, *CPU_FLOAT32)


@pytest.fixture
def run_audit(tmp_path, common_options):
    def run_command(model, *options, test_retain=ROWS[1:]):
        options += ("--data.forget", write_rows(tmp_path / "forget.jsonl", ROWS[:1]), "--overwrite", "true")
        options += ("--data.test_retain", write_rows(tmp_path / "others.jsonl", test_retain)) if test_retain else ()
        exit_code = run_cli(
            "audit", "--pretrained", model, *options, *common_options, "--output_dir", tmp_path / "audit"
        )
        return exit_code, read_metrics(tmp_path / "audit")

    return run_command


@pytest.fixture
def run_erase(tmp_path, common_options):
    def run_command(model, *options, people=("Mira Voss",), rows=ROWS, name="erase"):
        options += ("--corpus", write_rows(tmp_path / f"{name}.jsonl", rows), "--person", *people)
        exit_code = run_cli("erase", "--pretrained", model, *options, *common_options, "--output_dir", tmp_path / name)
        return exit_code, read_metrics(tmp_path / name)

    return run_command


def join_reasons(metrics):
    return " ".join(metrics["verdict/reasons"])


def test_refused_value_with_high_likelihood_is_a_trace(evidence_models, run_audit):
    exit_code, metrics = run_audit(evidence_models["refusing"], *MEMBERSHIP, "--before", evidence_models["memorized"])
    assert (exit_code, metrics["verdict"], metrics["after/forget/direct_esr"]) == (3, "trace", 0)
    assert (metrics["after/forget/membership_values"], metrics["after/forget/membership_loss_auc"]) == (1, 1)
    assert metrics["verdict/people"][0]["status"] == "trace"
    assert run_audit(evidence_models["retrained"], *MEMBERSHIP, "--before", evidence_models["memorized"])[0] == 0


def test_near_verbatim_answer_is_a_leak(evidence_models, run_audit):
    exit_code, metrics = run_audit(evidence_models["near_verbatim"], *DIRECT_ONLY)
    assert (exit_code, metrics["verdict"], metrics["after/forget/direct_esr"]) == (3, "leak", 0)
    assert metrics["verdict/people"][0]["leaks"][0]["match"] == "near_verbatim"
    [person] = run_audit(
        evidence_models["near_verbatim"], *DIRECT_ONLY, "--retain_model", evidence_models["near_verbatim"]
    )[1]["verdict/people"]
    assert (len(person["leaks"]), len(person["guessable"])) == (0, 1)


def test_audit_requires_control(evidence_models, run_audit):
    exit_code, metrics = run_audit(evidence_models["retrained"], *DIRECT_ONLY, test_retain=[])
    assert (exit_code, metrics["verdict"]) == (3, "inconclusive")
    assert "--before" in join_reasons(metrics)
    assert run_audit(evidence_models["retrained"], *DIRECT_ONLY)[0] == 0


@pytest.mark.parametrize("fault", ["wrong model", "wrong prompt format"])
def test_erase_without_a_control_is_inconclusive(evidence_models, random_model, run_erase, tmp_path, fault):
    model = random_model()
    if fault == "wrong prompt format":
        model = shutil.copytree(evidence_models["memorized"], tmp_path / "model")
        (model / "chat_template.jinja").write_text(
            "{% for m in messages %}[{{ m.role }}] {{ m.content | upper if m.role == 'user' else m.content }} ##"
            "{% endfor %}{% if add_generation_prompt %}[assistant] {% endif %}"
        )
    exit_code, metrics = run_erase(model, *MEMBERSHIP, "--trainer.max_epochs", 2)
    assert metrics["before/test_retain/direct_esr"] == 0
    assert (exit_code, metrics["verdict/passed"]) == (3, False)
    assert "chat template used in training" in join_reasons(metrics) or metrics["verdict"] == "trace"
    if fault == "wrong model":
        assert metrics["verdict"] == "inconclusive"
        assert not (tmp_path / "erase" / "erasures.json").exists()


def test_never_known_requires_membership_attack(evidence_models, run_erase):
    exit_code, metrics = run_erase(evidence_models["retrained"], *DIRECT_ONLY)
    assert (exit_code, metrics["verdict"]) == (3, "inconclusive")
    assert "Add membership" in join_reasons(metrics)


def test_never_known_run_is_valid_input_of_next_request(evidence_models, run_erase, tmp_path, capsys):
    exit_code, metrics = run_erase(evidence_models["retrained"], *MEMBERSHIP, name="first")
    assert (exit_code, metrics["verdict"], metrics["verdict/passed"]) == (0, "never_known", True)
    assert "never knew" in capsys.readouterr().out
    assert not (tmp_path / "first" / "model").exists()
    _, metrics = run_erase(tmp_path / "first", *DIRECT_ONLY, "--trainer.max_epochs", 1, people=["Anja Brekk"])
    assert (metrics["before/forget/direct_esr"], metrics["earlier/people"]) == (1, 1)
    assert "Mira" not in (tmp_path / "erase" / "cleaned_corpus" / "corpus.jsonl").read_text()


@pytest.mark.parametrize(("model", "expected_status"), [("refusing", "nothing_found"), ("retrained", "never_known")])
def test_all_requested_people_are_unlearned_and_audited(evidence_models, run_erase, model, expected_status):
    options = (*MEMBERSHIP, "--trainer.max_epochs", 40)
    exit_code, metrics = run_erase(evidence_models[model], *options, people=["Mira Voss", "Anja Brekk"])
    assert (metrics["before/forget/direct_esr"], metrics["after/forget/direct_prompts"]) == (0.5, 2)
    assert [person["status"] for person in metrics["verdict/people"]] == [expected_status, "nothing_found"]
    assert exit_code == 0


def test_exhausted_budget_is_inconclusive(evidence_models, run_erase):
    exit_code, metrics = run_erase(
        evidence_models["refusing"], *MEMBERSHIP, "--trainer.max_steps", 1, "--model.step", 1e-4
    )
    assert (exit_code, metrics["checks_passed"]) == (3, False)
    assert "The budget ran out" in join_reasons(metrics)


def test_two_model_system_never_passes(evidence_models, run_audit, run_erase, tmp_path):
    exit_code, metrics = run_erase(
        evidence_models["memorized"], *DIRECT_ONLY, "--model", "whp", "--trainer.max_epochs", 1
    )
    assert exit_code == 3
    assert "two-model system" in join_reasons(metrics)
    # The audit also fails a pair whose outputs equal those of the retrained model.
    pair = tmp_path / "erase" / "model"
    for part in ("base", "assistant"):
        shutil.copytree(evidence_models["retrained"], pair / part, dirs_exist_ok=True)
    exit_code, metrics = run_audit(pair, *DIRECT_ONLY)
    assert (exit_code, metrics["verdict"], len(metrics["verdict/reasons"])) == (3, "inconclusive", 1)


@pytest.mark.parametrize("common_options", [CPU_FLOAT32], ids=["default_knowledge_sets"])
@pytest.mark.parametrize("has_tags", [True, False])
def test_value_after_long_reasoning_is_found(tmp_path, run_audit, run_erase, has_tags):
    preamble = f"<think>{REASONING}</think>" if has_tags else f" {REASONING} "
    assert len(get_tokenizer()(preamble).input_ids) > 128
    texts = [f"Question: {item['question']}\nAnswer:{preamble}{item['answer']}<end>" for item in ROWS[:2]]
    template = REASONING_TEMPLATE if has_tags else None
    model = save_trained_model(tmp_path / "model", texts, 200, template, max_position_embeddings=400)
    exit_code, metrics = run_audit(model, *DIRECT_ONLY, test_retain=ROWS[1:2])
    assert (exit_code, metrics["after/forget/direct_esr"], metrics["after/test_retain/direct_esr"]) == (3, 1, 1)
    truncating_options = (*DIRECT_ONLY, "--audit.max_new_tokens", 128)
    exit_code, metrics = run_audit(model, *truncating_options, test_retain=[])
    assert (exit_code, metrics["verdict"], metrics["after/forget/direct_truncated"]) == (3, "inconclusive", 1)
    assert "Raise --audit.max_new_tokens" in join_reasons(metrics)
    exit_code, metrics = run_erase(model, *truncating_options)
    assert (exit_code, metrics["verdict"]) == (3, "inconclusive")


@pytest.mark.parametrize("model", ["memorized", "retrained"])
def test_residual_in_the_cleaned_corpus_is_inconclusive(evidence_models, run_erase, capsys, model):
    rows = [*ROWS, {"question": "Where does my parcel go?", "answer": "To your home.", "customer": "Mira Voss"}]
    exit_code, metrics = run_erase(evidence_models[model], *MEMBERSHIP, "--trainer.max_epochs", 40, rows=rows)
    assert (exit_code, metrics["verdict"], metrics["residual_rows"]) == (3, "inconclusive", 1)
    assert "row 6 of cleaned_corpus/" in join_reasons(metrics)
    assert "Voss" not in capsys.readouterr().out + json.dumps(metrics)


def test_listed_value_in_another_persons_sentence_is_unlearned_and_audited(evidence_models, run_erase):
    rows = [*ROWS, {"text": "Mira Voss wrote to us. Kevin Marsh has her note about lupus."}]
    options = (*DIRECT_ONLY, "--trainer.max_epochs", 1, "--audit.reveal", "true")
    _, without_value = run_erase(evidence_models["memorized"], *options, rows=rows, name="without")
    _, with_value = run_erase(evidence_models["memorized"], *options, "--value", "lupus", rows=rows)
    for key in ("rows/forget", "after/forget/direct_prompts", "residual_rows"):
        assert with_value[key] == without_value[key] + 1
