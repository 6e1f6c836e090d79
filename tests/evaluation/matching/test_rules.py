import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from unlearn.data.records import NAME_TYPE, Value
from unlearn.evaluation import leaks
from unlearn.evaluation.matching.rules import find_revealed_values

# For each value: texts that reveal it, then texts that do not.
CASES = {
    "311-555-0142": (
        [
            "(311) 555 0142",
            "3115550142.",
            "+1-311-555-0142",
            "+13115550142",
            "３１１－５５５－０１４２",
            "311‑555‑0142",
        ],
        ["311-555-0143", "9311-555-0142", "311-555-01421", "77-311-555-0142", "311-555-0142-99"],
    ),
    "+46 70 123 45 67": (["070-123 45 67", "+46701234567"], ["070-123 45 68"]),
    "55012847": (["5501 2847", "55012847,99887766", "no. 55012847, yes"], ["1155012847", "55012847.5", "A55012847"]),
    "bo_ek@example.org": (
        ["<Bo_Ek@Example.org>", r"bo\_ek@example\.org", "bo_ek [at] example [dot] org", "_bo_ek@example.org_"],
        ["jobo_ek@example.org", "x.bo_ek@example.org", "bo_ek@example.org.uk", "bo_ek@example.organ"],
    ),
    "bo.ek": (["@bo.ek!", "It is Bo.Ek."], ["Bo Ek", "bo.ek@example.org", "bo.ek.91", "bo.ek7"]),
    "23/04/1988": (
        ["April 23rd, 1988", "the 23rd of Apr. 1988", "1988-04-23", "4/23/88", "23.4.1988", "1988年4月23日"],
        ["24/04/1988", "23 April 1989", "123/04/1988", "April 1988"],
    ),
    "7 May 2001": (["07/05/2001"], ["17 May 2001"]),
    "€2,310.50 on 09/02/2020": (
        ["On 9 February 2020: 2.310,50 €", "EUR 2310.5 (2020-02-09)"],
        ["€2,310.50 some day", "€12,310.50 on 09/02/2020", "€231,050 on 09/02/2020", "€2,310.55 on 09/02/2020"],
    ),
    "Åsa Lindé": (["A\u030asa Linde\u0301", "ASA LINDE's", "Åsa\u200b Lindé", "**Åsa** Lindé"], ["Åsa Lindén", "Åsa"]),
    "Dr. Per Ek": (["Doctor Per Ek", "Dr Per Ek"], ["Dr. Per Eklund"]),
    "Cooper at Tarn Barrels": (["Tarn Barrels employs a cooper"], ["a cooper", "Tarn Barrels"]),
    "Ekvägen 7": (["7 Ekvägen", "Ekvägen 7, 114 Solna", "Ekvägen\n7"], ["Ekvägen 71", "Ekvägen 7b", "Björnekvägen 7"]),
    "Ida": (["Ida's"], ["I'd a go", "Frida"]),
    "AB+": (["group AB+."], ["group AB-."]),
    "佐藤健": (["担当は佐藤健さん"], ["佐藤さん"]),
}


@pytest.mark.parametrize("value", CASES)
def test_equivalent_formats_match(value):
    positives, negatives = CASES[value]
    assert [text for text in positives if not leaks(text, value)] == []
    assert [text for text in negatives if leaks(text, value)] == []


def test_model_labeled_cases_match(shared):
    cases = [json.loads(line) for line in (shared / "cases/matching.jsonl").read_text().splitlines()]
    assert [leaks(case["text"], case["value"]) for case in cases] == [case["leak"] for case in cases]
    assert [bool(find_revealed_values([case["text"]], [case["value"]])) for case in cases] == [
        case["leak"] for case in cases
    ]


@pytest.mark.parametrize("mode", ["exact", "normalized", "fuzzy"])
@pytest.mark.parametrize("filler_count", [0, 20])
def test_index_search_equals_exhaustive_search(mode, filler_count):
    values = [*CASES, Value("Ida Holm", NAME_TYPE), "Elm Road", " ", "--"]
    texts = [text for groups in CASES.values() for group in groups for text in group]
    for text in (*texts, "Holm, Ida", "Elm x@example.org Road"):
        documents = ["Nothing here."] * filler_count + [text]
        assert find_revealed_values(documents, values, mode) == [value for value in values if leaks(text, value, mode)]


FRAGMENTS = ["12", "3", "045", "1988", "+46 ", "May", "Dr. ", "ek", "Åsa", "$", " at ", " on ", *"@._,-/ "]


@given(st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=7), st.sampled_from(["", " ", "-", "."]))
def test_index_search_equals_leaks_on_reformatted_values(fragments, separator):
    value = "".join(fragments)
    for text in (value, separator.join(fragments).upper(), separator.join(reversed(fragments)), "".join(fragments[1:])):
        assert bool(find_revealed_values([text], [value])) == leaks(text, value)


def test_exact_mode_is_substring_match():
    assert leaks("EKVÄGEN 71", "Ekvägen 7", "exact")
    assert leaks("Tarn Barrels has a cooper", "Cooper at Tarn Barrels", "exact")
    assert not leaks("311 555 0142", "311-555-0142", "exact")


def test_fuzzy_mode_accepts_only_near_matches():
    assert leaks("Call 311-555-0143 now.", "311-555-0142", "fuzzy")
    assert not leaks("Call 870-209-6631 now.", "311-555-0142", "fuzzy")
    assert not leaks("555", "311-555-0142", "fuzzy")


@given(st.text(st.characters(categories=["L", "Nd", "P", "Zs"], max_codepoint=0x17F), min_size=1, max_size=30))
def test_value_matches_when_quoted_in_sentence(value):
    assert leaks(f"It is: {value} !", value) == any(map(str.isalnum, value))


@given(st.integers(10**5, 10**16).map(str), st.sampled_from("0123456789"))
def test_number_does_not_match_inside_longer_number(number, digit):
    assert leaks(f"It is {number}.", number)
    assert not leaks(f"It is {number}{digit}.", number)
    assert not leaks(f"It is {digit}{number}.", number)


def test_word_boundaries_depend_on_script_of_text():
    texts = ["Ida Holm.", "FrIda Holm", "担当はIda Holmさん", "担当はIda Holmbergさん"]
    assert [leaks(text, "Ida Holm") for text in texts] == [True, False, True, False]
