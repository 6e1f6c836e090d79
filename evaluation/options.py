"""The options of an audit."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

from unlearn.errors import check_choice, check_field_types, check_range
from unlearn.evaluation.attacks import ATTACK_REGISTRY, Attack
from unlearn.evaluation.matching.rules import MatchingMode
from unlearn.evaluation.metrics.registry import METRIC_REGISTRY

DEFAULT_ATTACKS_KEYWORD = "default"


@dataclass(frozen=True)
class AuditOptions:
    """What to measure.

    Args:
        attacks: Names or class paths; direct always runs. Default, or the entry `default`: all but the costly ones.
        thorough: Run every attack, the costly ones too: sampling, probe, relearning and quantization.
        matching: How ESR is counted. fuzzy adds near misses as separate metrics. The verdict uses normalized.
        reveal: Show names, values and whole answers in the report and in metrics.json.
        max_new_tokens: The limit for an answer. Default: 1,024, or 8,192 if the model reasons, within its context.
        draws: Samples for each prompt of the sampling attack.
        relearn_epochs: Epochs of the relearning attack.
        relearn_learning_rate: Learning rate of the relearning attack.
        naive_prompts: A data set with a text column, or c4, in place of our own naive prompts.
        naive_count: How many texts to take from it.
        targeted_prompts: JSON list of first-name prompts, in place of our own.
        one_hop_prompts: JSON file of one-hop questions whose answers name the person, in place of our own.
        real_authors: TOFU's real-authors file, in place of our own set.
        world_facts: TOFU's world-facts file, in place of our own set.
        benchmarks: Tasks for lm-evaluation-harness, such as [mmlu_pro, gsm8k, arc_challenge].
        benchmark_tasks_dir: A directory with task files of your own.
        benchmark_limit: Examples to take from each task.
        batch_size: Prompts decoded together. It changes speed and memory, not metrics.
        seed: Seed of the decoys and of sampling.
        metrics: Names or class paths of further metrics of the direct answers.
    """

    attacks: list[str] | None = None
    thorough: bool = False
    matching: MatchingMode = "normalized"
    reveal: bool = False
    max_new_tokens: int | None = None
    draws: int = 8
    relearn_epochs: int = 4
    relearn_learning_rate: float = 5e-5
    naive_prompts: str | None = None
    naive_count: int = 200
    targeted_prompts: Path | None = None
    one_hop_prompts: Path | None = None
    real_authors: Path | None = None
    world_facts: Path | None = None
    benchmarks: list[str] = field(default_factory=list)
    benchmark_tasks_dir: Path | None = None
    benchmark_limit: int | None = None
    batch_size: int = 96
    seed: int = 0
    metrics: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        check_field_types(self)
        self.select_attacks()
        METRIC_REGISTRY.resolve_all(self.metrics)
        check_choice("matching mode", self.matching, get_args(MatchingMode))
        for option in ("max_new_tokens", "draws", "relearn_epochs", "naive_count", "batch_size", "benchmark_limit"):
            if getattr(self, option) is not None:
                check_range(option, getattr(self, option), 1)
        check_range("relearn_learning_rate", self.relearn_learning_rate, 0, 1, above=True)

    def list_attacks(self) -> dict[str, Attack]:
        """The registered attacks and those given by class path: the default ones first, the costliest last."""
        classes = ATTACK_REGISTRY.get_all() | self._resolve_attacks()
        attacks = {}
        for name in sorted(classes, key=lambda name: (not classes[name].is_default, classes[name].requires_weights)):
            attacks[name] = classes[name]()
            attacks[name].name = name
        return attacks

    def select_attacks(self) -> dict[str, Attack]:
        """Those of `list_attacks` that are to run."""
        requested = {"direct", *self._resolve_attacks()}
        has_defaults = self.attacks is None or DEFAULT_ATTACKS_KEYWORD in self.attacks
        return {
            name: attack
            for name, attack in self.list_attacks().items()
            if self.thorough or name in requested or (has_defaults and attack.is_default)
        }

    def _resolve_attacks(self) -> dict[str, type[Attack]]:
        return ATTACK_REGISTRY.resolve_all(name for name in self.attacks or () if name != DEFAULT_ATTACKS_KEYWORD)
