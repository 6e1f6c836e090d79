from dataclasses import FrozenInstanceError

import pytest

from unlearn.data.synthetic.dataset import generate_records
from unlearn.erasure.retain_sampling import RetainSamplingOptions
from unlearn.erasure.search import find_people


def test_records_are_sampled_by_similarity_and_split_by_person(write_corpus):
    people = [record.subject for record in generate_records(13, 1)]
    templates = ("{} lives at Kaigata {}.", "{} is aged {}.", "{} owes us €{}.")
    source = write_corpus(
        *(template.format(name, index) for index, name in enumerate(people, 20) for template in templates)
    )
    erased = find_people(source, people[:2])
    forget = erased[0].records[1:2]
    retain, held_out = RetainSamplingOptions(retain_rows=5).sample_records(source, forget, erased, lambda _: True)
    assert ["is aged" in record.answer for record in retain] == [True] * 5
    retain, held_out = RetainSamplingOptions().sample_records(source, forget, erased, lambda _: True)
    names = [{record.subject for record in rows} for rows in (retain, held_out)]
    assert [len(group) for group in names] == [9, 2]
    assert set().union(*names) == set(people[2:])


def test_retain_set_is_padded_with_synthetic_records(write_corpus):
    source = write_corpus(("Ida Holm's phone?", "207-456-7890"), ("Per Ek's phone?", "208-111-2233"))
    erased = find_people(source, ["Ida Holm"])
    retain, held_out = RetainSamplingOptions().sample_records(source, erased[0].records, erased, lambda _: True)
    assert [record.subject for record in held_out] == ["Per Ek"]
    assert len({record.subject for record in retain}) == 16
    assert {(record.is_synthetic, record.pii[0].type) for record in retain} == {(True, "phone_number")}


def test_options_are_frozen():
    with pytest.raises(FrozenInstanceError):
        RetainSamplingOptions().seed = 1
