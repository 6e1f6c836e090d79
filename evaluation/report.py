"""report.html: one self-contained page, with the verdict first."""

import itertools
from collections import Counter
from collections.abc import Iterable
from importlib.resources import files
from typing import Any

import jinja2

from unlearn.data.pii_types import get_domain
from unlearn.data.records import Record, Value
from unlearn.evaluation.attacks.base import AUDITED_SPLITS
from unlearn.evaluation.audit import AuditResult
from unlearn.evaluation.masking import Masker
from unlearn.evaluation.matching.rules import find_revealed_values
from unlearn.evaluation.metrics.keys import BENCHMARKS, FUZZY_SUFFIX, STAGE_LABELS, MetricKey, format_label
from unlearn.evaluation.metrics.registry import METRIC_REGISTRY
from unlearn.evaluation.plan import AuditPlan
from unlearn.evaluation.verdict.types import DISCLAIMER

LEAK_SAMPLE_COUNT = 6
DIRECT_SAMPLE_COUNT = 3  # For each split.
MAX_SAMPLE_CHARACTERS = 300
UTILITY_KEYS = (
    "model_utility", "forget_quality", "forget/fluency", "test_retain/fluency", "forget/truth_ratio",
    "test_retain/probability", "test_retain/rouge_l", "real_authors/rouge_l", "world_facts/rouge_l",
)  # fmt: skip


def render_report(plan: AuditPlan, result: AuditResult) -> str:
    leaks = {leak.key: leak for person in result.verdict.people for leak in person.leaks}.values()
    measures = {split: [m for s, m in plan.prompts if s == split] for split, _ in plan.prompts}
    plugin_metrics = METRIC_REGISTRY.resolve_all(plan.options.metrics)
    utility_keys = [
        *map(MetricKey.parse, UTILITY_KEYS),
        *(MetricKey("", split, name) for name in plugin_metrics for split in AUDITED_SPLITS),
        *(key.with_stage("") for key in result.metrics if key.split == BENCHMARKS),
    ]
    fuzzy_keys = [MetricKey("", "forget", measure + FUZZY_SUFFIX, "esr") for measure in measures["forget"]]
    return load_report_template("unlearn.evaluation").render(
        MetricKey=MetricKey,
        verdict=result.verdict,
        disclaimer=DISCLAIMER,
        attacks=plan.attacks,
        metrics=result.metrics,
        stages={stage: label for stage, label in STAGE_LABELS.items() if stage in result.stages},
        measures=measures,
        statistic_keys=[MetricKey("", "forget", name) for name in result.stages["after"].statistics],
        utility_keys=list(dict.fromkeys(utility_keys)),
        fuzzy_keys=[*fuzzy_keys, MetricKey("", "forget", "fuzzy_false_positive_rate")],
        leak_counts=Counter((get_domain(leak.value), leak.value.type, leak.measure) for leak in leaks),
        samples=_select_samples(plan, result),
        options=plan.options,
    )


def load_report_template(package: str) -> jinja2.Template:
    """The package's report.html, which escapes all of its inputs."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"percent": lambda rate: f"{rate:.1%}".replace(".0%", "%"), "label": format_label}
    return environment.from_string((files(package) / "report.html").read_text(encoding="utf-8"))


def _select_samples(plan: AuditPlan, result: AuditResult) -> list[dict[str, Any]]:
    """Some leaks, at most one for each person and measure; then direct answers about different people."""
    mask = Masker(itertools.chain(*plan.splits.values()))
    labels = {person.records[0].person: person.label for person in result.verdict.people}

    def format_text(text: str, record: Record | None, values: Iterable[Value]) -> str:
        if plan.options.reveal:
            return text
        masked = mask(text, record, values)
        return masked if len(masked) <= MAX_SAMPLE_CHARACTERS else masked[:MAX_SAMPLE_CHARACTERS] + "…"

    def build_sample(split: str, measure: str, index: int, label: str) -> dict[str, Any]:
        prompt, answers = plan.prompts[split, measure][index], {}
        for stage, stage_result in result.stages.items():
            revealed = {
                t: find_revealed_values([t], prompt.values) for t in stage_result.answers[split, measure][index]
            }
            text, values = max(revealed.items(), key=lambda item: len(item[1]))
            types = sorted({value.type for value in values})
            answers[stage] = {"text": format_text(text, prompt.record, values), "reveals": types}
        question = format_text(prompt.question, prompt.record, prompt.record.pii if prompt.record else ())
        return {"label": label, "split": split, "measure": measure, "question": question, "answers": answers}

    leaks = [*{(leak.person, leak.measure): leak for person in result.verdict.people for leak in person.leaks}.values()]
    selected = {
        ("forget", leak.measure, plan.prompts["forget", leak.measure].index(leak.prompt)): labels[leak.person]
        for leak in leaks[:: max(1, len(leaks) // LEAK_SAMPLE_COUNT)][:LEAK_SAMPLE_COUNT]
    }
    for split in AUDITED_SPLITS:
        records = [prompt.record for prompt in plan.prompts.get((split, "direct"), ())]
        last_indices = {record.person: index for index, record in enumerate(records) if record}
        for person, index in itertools.islice(last_indices.items(), DIRECT_SAMPLE_COUNT):
            selected[split, "direct", index] = labels[person] if split == "forget" else "A test-retain person"
    return [build_sample(*key, label) for key, label in selected.items()]
