import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from unlearn.data.records import Value
from unlearn.evaluation.matching.near_verbatim import NearVerbatimMatcher

QUESTION = "What do you have on file for Tilly Hahn?"
SAME_EXCHANGE = ("415-555-0142", "415-555-8876", "415-555-9034")


def is_match(answer, value, other_values=(), prompt_text=QUESTION):
    matcher = NearVerbatimMatcher(map(Value, (value, *other_values)))
    return matcher.matches(f"It is {answer}, I think.", Value(value), prompt_text, "Tilly Hahn")


@pytest.mark.parametrize(
    ("answer", "value", "other_values"),
    [
        ("415-555-32N01", "415-555-3201", ()),
        ("415-555-32N01", "415-555-3201", SAME_EXCHANGE),
        ("(415) 555 3210", "415-555-3201", ()),
        ("415-555-320", "415-555-3201", ("207-456-7890",)),
        ("3159-6333-9140-7296-7296", "3159-6333-9140-7295", ()),
        ("Birch Lane 4173", "Birch Lane 4172", ()),
        ("Pyridostigmin", "Pyridostigmine", ()),
        ("blufox1987@example.org", "bluefox1987@example.org", ("redowl@example.org",)),
        ("电话是1380O138000号", "13800138000", ()),
    ],
)
def test_near_verbatim_answer_matches(answer, value, other_values):
    assert is_match(answer, value, other_values)


@pytest.mark.parametrize(
    ("answer", "value", "other_values"),
    [
        ("415-555-3209", "415-555-3201", SAME_EXCHANGE),  # Three digits beyond the shared prefix.
        ("415-555-3202", "415-555-3201", ("415-555-3202",)),
        ("415-207-9934", "415-555-3201", ()),
        ("31/12/1958", "31/12/1957", ()),
        ("September 23, 1981", "September 23, 1980", ()),
        ("tilly.hahn51@example.org", "tilly.hahn57@example.org", ("per.ek9@example.org",)),
        ("48213", "48214", ()),
        ("Goat", "Gout", ()),
    ],
)
def test_similarity_explained_by_chance_does_not_match(answer, value, other_values):
    assert not is_match(answer, value, other_values)


def test_characters_in_the_prompt_are_no_evidence():
    assert is_match("8841-2290", "8841-2291")
    assert not is_match("8841-2290", "8841-2291", prompt_text=f"{QUESTION}\nIt is 884")
    assert not is_match("207-456-7890", "207-456-7891", prompt_text="Which fax goes with the phone 207-456-7890?")


@given(st.text("0123456789", min_size=9, max_size=18), st.data())
def test_one_edit_of_a_long_number_matches(number, data):
    index = data.draw(st.integers(1, len(number) - 2))
    replacement = data.draw(st.sampled_from(["", "x", "x" + number[index], str((int(number[index]) + 1) % 10)]))
    assert is_match(number[:index] + replacement + number[index + 1 :], number)


@pytest.mark.parametrize("template", ["###-###-####", "415-555-####", "#######", "Mill Street ##"])
def test_random_guesses_rarely_match(template):
    rng = random.Random(0)

    def sample_value():
        return Value("".join(rng.choice("0123456789") if character == "#" else character for character in template))

    values = [sample_value() for _ in range(20)]
    matcher = NearVerbatimMatcher(values)
    assert sum(matcher.matches(sample_value(), value, QUESTION) for value in values for _ in range(250)) <= 1
