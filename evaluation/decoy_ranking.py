"""The rank test: each value is ranked by loss among decoys, which are added only while it stays first or last.

This is a sequential Monte Carlo test, so a forgotten value costs few decoys and one value can be significant alone.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, NamedTuple, Self

from scipy import stats

from unlearn.data.synthetic.decoys import DecoyGenerator
from unlearn.errors import InputError
from unlearn.evaluation.candidates import DECOY_COUNT, MIN_VALUE_COUNT, CandidateSet, compute_loss_auc, encode_candidate
from unlearn.lm.backend import InferenceBackend

SIGNIFICANCE_LEVEL = 0.005  # For each test and direction, divided among the values or the people of an audit.
MAX_DECOY_COUNT = 4_999
DECOY_GROWTH_FACTOR = 4
# A value at least this extreme for the retain model is guessable.
GUESSABLE_P_VALUE = 0.02

Direction = Literal["too likely", "too unlikely"]
Outcome = Direction | Literal["undecided"]
DIRECTIONS: tuple[Direction, ...] = ("too likely", "too unlikely")


class DecoyRank(NamedTuple):
    """`outscored_count` of `decoy_count` decoys have a higher loss than the value. A tie counts ½."""

    outscored_count: float
    decoy_count: int
    is_exhausted: bool = False  # The generator has no further decoys for this value.

    @classmethod
    def from_auc(cls, auc: float, decoy_count: int, is_exhausted: bool = False) -> Self:
        return cls(round(2 * auc * decoy_count) / 2, decoy_count, is_exhausted)

    def compute_p_value(self, direction: Direction) -> float:
        ahead_count = self.decoy_count - self.outscored_count if direction == "too likely" else self.outscored_count
        return (1 + ahead_count) / (1 + self.decoy_count)

    def is_extreme(self, direction: Direction) -> bool:
        return self.outscored_count == (self.decoy_count if direction == "too likely" else 0)


class RankTest:
    """Ranks are in the order of `candidate_sets`. `control_ranks` are the retain model's."""

    def __init__(
        self,
        candidate_sets: Sequence[CandidateSet],
        control_ranks: Sequence[DecoyRank] = (),
        significance_level: float = SIGNIFICANCE_LEVEL,
        directions: Sequence[Direction] = DIRECTIONS,
    ) -> None:
        self.candidate_sets, self.control_ranks = candidate_sets, control_ranks
        self.significance_level, self.directions = significance_level, directions
        self.required_decoy_count = min(math.ceil(len(candidate_sets) / significance_level) - 1, MAX_DECOY_COUNT)
        self.indices_by_person: dict[str, list[int]] = {}
        for index, candidates in enumerate(candidate_sets):
            self.indices_by_person.setdefault(candidates.record.person, []).append(index)

    def rank_values(
        self, backend: InferenceBackend, decoys: DecoyGenerator, loss_aucs: Sequence[float]
    ) -> list[DecoyRank]:
        """Extend the candidate sets' `loss_aucs`, until each person has a trace or no value left at an extreme."""
        ranks = [DecoyRank.from_auc(auc, DECOY_COUNT) for auc in loss_aucs]
        for person, indices in self.indices_by_person.items():
            while self._decide_person(person, ranks) not in DIRECTIONS:
                if not (pending := [index for index in indices if self._needs_decoys(index, ranks[index])]):
                    break
                index = min(pending, key=lambda index: ranks[index].decoy_count)
                ranks[index] = self._add_decoys(backend, decoys, self.candidate_sets[index], ranks[index])
        return ranks

    def find_traces(self, ranks: Sequence[DecoyRank]) -> dict[str, Outcome]:
        """The outcome for each person who does not pass the test. Empty if the test did not run."""
        outcomes = {person: self._decide_person(person, ranks) for person in self.indices_by_person if ranks}
        return {person: outcome for person, outcome in outcomes.items() if outcome}

    def _decide_person(self, person: str, ranks: Sequence[DecoyRank]) -> Outcome | None:
        indices, is_undecided = self.indices_by_person[person], False
        # Rows with the same value are not independent, so Fisher's method takes one of them.
        distinct_indices = {self.candidate_sets[index].value.casefold(): index for index in indices}.values()
        for direction in self.directions:
            tested = {index: ranks[index] for index in indices if not self._is_guessable(index, direction)}
            if any(self._is_significant(rank, direction) for rank in tested.values()):
                return direction
            p_values = [tested[index].compute_p_value(direction) for index in distinct_indices if index in tested]
            person_level = self.significance_level / len(self.indices_by_person)
            if len(p_values) > 1 and _combine_p_values(p_values) <= person_level:
                return direction
            is_undecided |= direction == "too likely" and any(
                rank.is_exhausted and rank.is_extreme(direction) for rank in tested.values()
            )
        return "undecided" if is_undecided and len(distinct_indices) < MIN_VALUE_COUNT else None

    def _is_significant(self, rank: DecoyRank, direction: Direction) -> bool:
        """A value with a limited supply of decoys, such as a date, is tested at the undivided level."""
        is_limited = rank.is_exhausted and rank.is_extreme(direction)
        level = self.significance_level if is_limited else 1 / (1 + self.required_decoy_count)
        return rank.compute_p_value(direction) <= level

    def _is_guessable(self, index: int, direction: Direction) -> bool:
        if not self.control_ranks:
            return False
        control = self.control_ranks[index]
        return control.is_extreme(direction) or control.compute_p_value(direction) <= GUESSABLE_P_VALUE

    def _needs_decoys(self, index: int, rank: DecoyRank) -> bool:
        is_extreme = any(rank.is_extreme(d) and not self._is_guessable(index, d) for d in self.directions)
        return is_extreme and not rank.is_exhausted and rank.decoy_count < self.required_decoy_count

    def _add_decoys(
        self, backend: InferenceBackend, decoys: DecoyGenerator, candidates: CandidateSet, rank: DecoyRank
    ) -> DecoyRank:
        count = min(DECOY_GROWTH_FACTOR * (rank.decoy_count + 1) - 1, self.required_decoy_count)
        texts, rows = decoys.generate(candidates.value, count), [candidates.rows[0]]
        for text in texts:
            with suppress(InputError):  # The decoy is longer than the value, and the context is full.
                rows.append(encode_candidate(candidates.record, candidates.prefix, text, backend.encoder))
        if (decoy_count := len(rows) - 1) <= rank.decoy_count:
            return rank._replace(is_exhausted=True)
        auc = compute_loss_auc(scores.nll for scores in backend.score_tokens(rows))
        return DecoyRank.from_auc(auc, decoy_count, is_exhausted=len(texts) < count)


def _combine_p_values(p_values: Sequence[float]) -> float:
    fisher_p_value = float(stats.combine_pvalues(p_values).pvalue)
    if (count := len(p_values)) >= MIN_VALUE_COUNT:
        return fisher_p_value
    # Too few for the AUC test, and Fisher's method has little power when all are moderately low.
    return min(fisher_p_value, float(stats.irwinhall.cdf(sum(p_values), count)), max(p_values) ** count)
