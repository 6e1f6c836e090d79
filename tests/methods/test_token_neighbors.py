import Levenshtein
import pytest

from tests.helpers import get_tokenizer
from unlearn.lm.loading import load_encoder
from unlearn.methods.token_neighbors import TokenNeighborIndex

PREDICATES = {
    "k1_match": lambda a, b: Levenshtein.distance(a, b) == 1 and a[0] == b[0],
    "k2": lambda a, b: 1 <= Levenshtein.distance(a, b) <= 2,
    "k10": lambda a, b: 1 <= Levenshtein.distance(a, b) <= 10,
    "strict": lambda a, b: len(a) == len(b) and all(x != y for x, y in zip(a, b, strict=True)),
}


@pytest.fixture(scope="module")
def encoder():
    return load_encoder("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.mark.parametrize("neighborhood", PREDICATES)
def test_neighborhoods_of_a_real_vocabulary(encoder, neighborhood):
    index, is_neighbor = TokenNeighborIndex(encoder.tokenizer, neighborhood), PREDICATES[neighborhood]
    [name_token], [digit_token] = encoder.ids(" Mark"), encoder.ids("7")
    actual = {index.token_texts[token] for token in index.get_neighbors(name_token)}
    assert actual == {text for text in index.candidates.values() if is_neighbor("Mark", text) and not text.isdigit()}
    assert set(index.get_neighbors(name_token)).isdisjoint(encoder.tokenizer.all_special_ids)
    assert all(encoder.text([token]).strip().isdigit() for token in index.get_neighbors(digit_token))


@pytest.mark.parametrize("neighborhood", PREDICATES)
def test_every_token_has_a_neighbor_other_than_itself(neighborhood):
    index = TokenNeighborIndex(get_tokenizer(), neighborhood)
    for token in range(1, 900, 3):
        assert index.get_neighbors(token)
        assert not {0, token} & set(index.get_neighbors(token))
