"""What the attacks and the utility sets yield on one model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from unlearn.evaluation.answers import Samples
from unlearn.evaluation.candidates import Statistics
from unlearn.evaluation.decoy_ranking import DecoyRank
from unlearn.evaluation.utility import UtilityResult
from unlearn.frozen import FrozenMapping

Stage = Literal["before", "after", "retain_model"]
PromptKey = tuple[str, str]  # split, measure


@dataclass(frozen=True)
class AttackResult:
    """`answers` has the samples for each of the attack's prompts.

    `statistics` has, by name, one score in [0, 1] for each value tested, whose mean is 0.5 by chance.
    `ranks` are those of the membership attack's candidate sets.
    """

    answers: Mapping[PromptKey, Sequence[Samples]] = field(default_factory=dict, repr=False)
    statistics: Statistics = field(default_factory=dict)
    ranks: tuple[DecoyRank, ...] = ()

    def __post_init__(self) -> None:
        for name in ("answers", "statistics"):
            frozen = FrozenMapping((key, tuple(items)) for key, items in getattr(self, name).items())
            object.__setattr__(self, name, frozen)


@dataclass(frozen=True)
class StageResult:
    """`attacks` are by attack name, `utility` by split or knowledge set, and `benchmarks` by TASK/METRIC."""

    is_two_model_system: bool
    attacks: Mapping[str, AttackResult]
    utility: Mapping[str, UtilityResult]
    benchmarks: Mapping[str, float]

    @cached_property
    def answers(self) -> Mapping[PromptKey, Sequence[Samples]]:
        return FrozenMapping(item for result in self.attacks.values() for item in result.answers.items())

    @cached_property
    def statistics(self) -> Statistics:
        return FrozenMapping(item for result in self.attacks.values() for item in result.statistics.items())

    @property
    def ranks(self) -> tuple[DecoyRank, ...]:
        return self.attacks["membership"].ranks if "membership" in self.attacks else ()
