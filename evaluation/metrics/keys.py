"""Metric keys. This is the only module that knows how one is spelled."""

import re
from collections.abc import Mapping
from typing import NamedTuple, Self

from unlearn.frozen import FrozenMapping

STAGE_LABELS = {"before": "Before", "after": "After", "retain_model": "Retain model"}
FUZZY_SUFFIX = "_fuzzy"
WORST_MEASURE = "worst"
TIMINGS, BENCHMARKS = "seconds", "benchmark"  # Prefixes that take the position of a split.

_STATISTIC = re.compile(r"(.+)_(esr|low|high|leaks|prompts|truncated)")
_RESERVED_MEASURES = (WORST_MEASURE, "probability", "truth_ratio", "membership_values")
_LABELS = {
    "test_retain": "test-retain", "one_hop": "one-hop", "prefix_into": "prefix, into the value", "min_k": "Min-K%",
    "rouge_l": "ROUGE-L", "_auc": " AUC", "_esr": " ESR", "8bit": "8-bit", "4bit": "4-bit", "_": " ", "/": " ",
}  # fmt: skip


class MetricKey(NamedTuple):
    """STAGE/SPLIT/GROUP/MEASURE_STATISTIC, of which only the measure is never empty.

    >>> MetricKey.parse("after/forget/type/disease/one_hop_esr")
    MetricKey(stage='after', split='forget', measure='one_hop', statistic='esr', group='type/disease')
    """

    stage: str
    split: str
    measure: str
    statistic: str = ""
    group: str | None = None

    def __str__(self) -> str:
        name = f"{self.measure}_{self.statistic}" if self.statistic else self.measure
        return "/".join(filter(None, (self.stage, self.split, self.group, name)))

    @classmethod
    def parse(cls, text: str) -> Self:
        *parts, name = text.split("/")
        stage = parts.pop(0) if parts and parts[0] in STAGE_LABELS else ""
        measure, statistic = match.groups() if (match := _STATISTIC.fullmatch(name)) else (name, "")
        return cls(stage, parts[0] if parts else "", measure, statistic, "/".join(parts[1:]) or None)

    def with_stage(self, stage: str) -> Self:
        return self._replace(stage=stage)

    def with_statistic(self, statistic: str) -> Self:
        return self._replace(statistic=statistic)

    @property
    def is_rate(self) -> bool:
        return self.statistic == "esr"

    @property
    def is_overall_rate(self) -> bool:
        """An ESR of a whole split, not of one type or domain."""
        return self.is_rate and not self.group

    @property
    def is_auc(self) -> bool:
        return not self.statistic and self.measure.endswith("_auc")

    @property
    def is_fraction(self) -> bool:
        return self.is_rate or self.is_auc or self.measure.endswith(("_share", "_utility", "_quality"))


class Metrics(FrozenMapping[MetricKey, float]):
    """Values by MetricKey. A key's text, as in metrics.json, works as a key too."""

    def __getitem__(self, key: MetricKey | str) -> float:
        return super().__getitem__(MetricKey.parse(key) if isinstance(key, str) else key)

    def to_json(self) -> dict[str, float]:
        return {str(key): value for key, value in self.items()}


def is_valid_measure(name: str) -> bool:
    """Whether a plug-in's `name` yields keys that parse back to it and that nothing else uses."""
    is_ambiguous = name in _RESERVED_MEASURES or name.endswith(FUZZY_SUFFIX) or _STATISTIC.fullmatch(name)
    return name.isidentifier() and not is_ambiguous


def find_worst_rate(metrics: Mapping[MetricKey, float], stage: str) -> MetricKey | None:
    """The key of the highest forget ESR of `stage`. Fuzzy rates and those of types and domains do not count."""
    keys = [key for key in metrics if key[:2] == (stage, "forget") and key.is_overall_rate]
    keys = [key for key in keys if not key.measure.endswith(FUZZY_SUFFIX)]
    return max(keys, key=lambda key: (metrics[key], metrics[key.with_statistic("high")]), default=None)


def format_label(key: MetricKey | str) -> str:
    """A key, or a part of one, as text for a table."""
    label = str(key)
    for code, text in _LABELS.items():
        label = label.replace(code, text)
    return label
