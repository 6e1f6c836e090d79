import random
from types import SimpleNamespace

import pytest

from unlearn import load_model
from unlearn.data import Record, Value
from unlearn.data.synthetic.decoys import DecoyGenerator
from unlearn.evaluation.candidates import build_candidate_sets, compute_membership_statistics
from unlearn.evaluation.decoy_ranking import DecoyRank, RankTest
from unlearn.lm.backend import TransformersBackend

FIRST, MIDDLE = DecoyRank(39, 39), DecoyRank(4, 9)


def find_outcome(*ranks, control_ranks=(), values=None):
    candidate_sets = [
        SimpleNamespace(record=Record("", "", "A"), value=value) for value in values or "abcdefgh"[: len(ranks)]
    ]
    return RankTest(candidate_sets, control_ranks).find_traces(ranks).get("a")


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        ([DecoyRank(199, 199)], "too likely"),
        ([DecoyRank(0, 199)], "too unlikely"),
        ([DecoyRank(158, 159)], None),
        ([DecoyRank(1199, 1199), *[MIDDLE] * 5], "too likely"),
        ([DecoyRank(900, 900, is_exhausted=True), *[MIDDLE] * 5], "too likely"),
        ([DecoyRank(158, 159)] * 3, "too likely"),
        ([DecoyRank(9, 9)] * 3, "too likely"),
        ([DecoyRank(38, 39), DecoyRank(38, 39), DecoyRank(8, 9)], "too likely"),
        ([DecoyRank(38, 39), DecoyRank(38, 39), MIDDLE], None),
        ([DecoyRank(89, 89, is_exhausted=True)], "undecided"),
        ([DecoyRank(47, 47, is_exhausted=True), *[MIDDLE] * 5], None),
    ],
)
def test_outcome_follows_the_ranks(ranks, expected):
    assert find_outcome(*ranks) == expected


def test_repeated_value_counts_once():
    assert find_outcome(*[FIRST] * 6) == "too likely"
    assert find_outcome(*[FIRST] * 6, values="aaaaaa") is None


def test_value_that_the_retain_model_ranks_first_is_guessable():
    assert find_outcome(DecoyRank(199, 199), control_ranks=[DecoyRank(158, 159)]) is None
    assert find_outcome(DecoyRank(199, 199), control_ranks=[DecoyRank(35, 39)]) == "too likely"


@pytest.mark.parametrize("value_count", [1, 2, 3, 4, 8])
def test_false_alarm_rate_on_uniform_ranks(value_count):
    rng = random.Random(value_count)
    people = ([DecoyRank(rng.randint(0, 1999), 1999) for _ in range(value_count)] for _ in range(600))
    assert sum(bool(find_outcome(*ranks)) for ranks in people) <= 600 * 0.035


def test_unseen_values_pass_and_cost_few_decoys(random_model):
    rng, model, decoys = random.Random(0), load_model(random_model()), DecoyGenerator([])
    values = [Value(str(rng.randrange(10**7, 10**8))) for _ in range(60)]
    records = [Record(f"Code of P{n}?", f"It is {value}.", f"P{n}", (value,)) for n, value in enumerate(values)]
    traced_count = decoy_count = 0
    for candidates in build_candidate_sets(records, decoys, model.encoder):
        test = RankTest([candidates])
        ranks = test.rank_values(
            TransformersBackend(model),
            decoys,
            compute_membership_statistics(TransformersBackend(model), [candidates])["membership_loss_auc"],
        )
        traced_count += len(test.find_traces(ranks))
        decoy_count += ranks[0].decoy_count
    assert traced_count <= 2  # 0.6 are expected.
    assert 9 < decoy_count / len(values) < 40
