"""The examples and the code blocks of the guides run, with a tiny model in place of the default one."""

import json
import re
import shlex
from pathlib import Path

import pytest

from tests.helpers import CPU_FLOAT32, KNOWLEDGE_SET, ROOT, SHORT_KNOWLEDGE_SETS, TINY_DATA, TINY_RECIPE, run_cli

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GUIDES = ROOT / "docs" / "guides"
SHORT_RUN = {"recipe.epochs": 1, "trainer.max_epochs": 1, "audit.attacks": ["direct"], "retain_model": False}
SHORT_RUN |= {"audit.real_authors": str(KNOWLEDGE_SET), "audit.world_facts": str(KNOWLEDGE_SET)}


def read_code_blocks(page, model):
    text = (GUIDES / page).read_text().replace(DEFAULT_MODEL, str(model))
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def run_python_blocks(page, model):
    namespace = {"__name__": "guide"}
    for language, code in read_code_blocks(page, model):
        if language == "python":
            exec(code, namespace)
    return namespace


def run_shell_blocks(page, model, extra_options):
    """Returns the exit codes. `extra_options` shorten the runs of each command."""
    exit_codes = []
    for language, code in read_code_blocks(page, model):
        if language == "yaml":
            Path(code.split()[1]).write_text(code)
        for line in code.replace("\\\n", "").splitlines() if language == "sh" else ():
            command, *options = shlex.split(line, comments=True)[3:]
            exit_codes.append(run_cli(command, *options, *extra_options.get(command, ())))
    return exit_codes


def test_fit_guide():
    options = [f"--{key}={json.dumps(value).strip('"')}" for key, value in SHORT_RUN.items()]
    assert run_shell_blocks("fit.md", "base", {"fit": (*options, *CPU_FLOAT32)}) == [0, 0, 0]
    assert Path("runs/permu_tok/report.html").exists()


@pytest.mark.usefixtures("tiny_run")  # It has cached the memorized model.
def test_audit_guide(two_layer_model):
    options = {"fit": (*TINY_DATA, *TINY_RECIPE, *SHORT_KNOWLEDGE_SETS), "audit": (*CPU_FLOAT32, *SHORT_KNOWLEDGE_SETS)}
    assert run_shell_blocks("audit.md", two_layer_model, options) == [0, 3, 3]


def test_compare_guide():
    options = ("--methods", "[npo_gd]", "--options", json.dumps(SHORT_RUN))
    assert run_shell_blocks("compare.md", "base", {"compare": options}) == [0, 0]
    assert "npo_gd, constant learning rate" in Path("runs/constant/table.md").read_text()


def test_notebook_example_erases_and_audits(customer_model):
    namespace = {"__name__": "example"}
    exec(Path("examples/erase_and_audit.py").read_text().replace(DEFAULT_MODEL, str(customer_model)), namespace)
    for result in (namespace["erasure"], namespace["audit"]):
        assert (result.metrics["before/forget/direct_esr"], result.metrics["after/forget/direct_esr"]) == (1, 0)
    assert {"sampling", "probe"} < namespace["audit"].verdict.controls.keys()


def test_python_guide(customer_model):
    namespace = run_python_blocks("python.md", customer_model)
    assert namespace["result"].metrics["before/forget/direct_esr"] == 1
    key = "after/forget/paraphrased_esr"
    assert namespace["audit"].metrics[key] == namespace["result"].metrics[key]


def test_extending_guide():
    result = run_python_blocks("extending.md", "base")["result"]
    assert (result.metrics["after/forget/polite_prompts"], result.output_directory.name) == (1, "capped_ascent")
    assert result.metrics["after/forget/word_count"] > 0


def test_relative_links_resolve():
    def collect_anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").rglob("*.md")):
        for target, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            assert not anchor or anchor in collect_anchors(path), (page, target, anchor)
