import pytest

from unlearn.data.pii_heuristics import find_values


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("You can reach Ida Holm on 207 - 456 - 7890 or ida7@example.com.", ["207 - 456 - 7890", "ida7@example.com"]),
        ("Ida Holm's doctor is Dr. Per Ek.", ["Per Ek"]),
        ("She has chronic asthma.", ["chronic asthma"]),
        ("Yes, Ida Holm does.", []),
    ],
)
def test_values_are_detected_in_unlabeled_rows(answer, expected):
    assert find_values("What about Ida Holm?", answer, "Ida Holm") == expected
