"""Scoring and generation match unmodified Transformers."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from tests.helpers import ARCHITECTURES, build_datamodule
from unlearn import load_model
from unlearn.data import Record
from unlearn.lm.activations import compute_logit_lens
from unlearn.lm.encoding import Row
from unlearn.lm.generation import Request, generate
from unlearn.lm.model import Scores
from unlearn.lm.packing import build_tree_pack, group_rows
from unlearn.methods.uld import truncate_blocks

parametrize_architectures = pytest.mark.parametrize("architecture", ARCHITECTURES)
row_lists = st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=7), min_size=1, max_size=8).map(
    lambda rows: [Row(tuple(ids), 1) for ids in rows]
)


def load_with_reference(directory):
    return load_model(directory), AutoModelForCausalLM.from_pretrained(directory)


def compute_reference_logits(network, row):
    return network(torch.tensor([row.ids])).logits[0, row.start - 1 : -1]


def generate_reference_tokens(network, prompt, max_new_tokens):
    ids = torch.tensor([prompt])
    output = network.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens, do_sample=False)
    return output[0, len(prompt) :].tolist()


@parametrize_architectures
@pytest.mark.parametrize("row_count", [1, 12])
def test_logits_and_gradients_match_transformers(random_model, architecture, row_count):
    lm, reference = load_with_reference(random_model(architecture))
    rows = lm.encoder.encode_records(build_datamodule().splits["retain"][:row_count])
    scores = lm.score(rows)
    expected = torch.cat([compute_reference_logits(reference, row) for row in rows])
    torch.testing.assert_close(scores.logits, expected, atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        torch.testing.assert_close(lm.score(rows).logits, expected, atol=1e-4, rtol=1e-4)
    scores.token_nll.mean().backward()
    torch.nn.functional.cross_entropy(expected, scores.labels).backward()
    for parameter, reference_parameter in zip(lm.network.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(parameter.grad, reference_parameter.grad, atol=1e-5, rtol=1e-3)


def test_long_row_logits_match_transformers(random_model):
    lm, reference = load_with_reference(random_model())
    lm.max_tree_row_length = 400
    rows = [Row(tuple(ids), 250) for ids in torch.randint(900, (3, 300), generator=torch.manual_seed(0)).tolist()]
    expected = torch.cat([compute_reference_logits(reference, row) for row in rows])
    torch.testing.assert_close(lm.score(rows).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "gpt2", "gpt_neox"])
def test_common_architectures_use_tree_packs(random_model, architecture):
    lm = load_model(random_model(architecture))
    rows = lm.encoder.encode_records(build_datamodule().splits["retain"])
    batch_size, length = lm.build_pack(rows).inputs["input_ids"].shape
    assert batch_size == 1
    assert length < sum(len(row.ids) - 1 for row in rows)


@parametrize_architectures
@pytest.mark.parametrize("batch_size", [1, 4, 64])
def test_greedy_generation_matches_transformers_for_any_draft(random_model, architecture, batch_size):
    lm, reference = load_with_reference(random_model(architecture))
    prompts = [row.ids[: row.start] for row in lm.encoder.encode_records(build_datamodule().splits["forget"][:6])]
    # Stop tokens from the middle of some answers, so that rows finish at different times.
    stop_ids = {
        generate_reference_tokens(reference, prompt, 3 + 4 * index)[-1] for index, prompt in enumerate(prompts[:3])
    }
    lm.encoder.stop_ids, reference.generation_config.eos_token_id = frozenset(stop_ids), list(stop_ids)
    expected = [generate_reference_tokens(reference, prompt, 24) for prompt in prompts]
    drafts = [(), expected[1], [*expected[2][:2], 5, 6], [7, 8], [*expected[4], 9, 9], expected[5][:-1]]
    requests = [Request(prompt, tuple(draft)) for prompt, draft in zip(prompts, drafts, strict=True)]
    assert generate(lm, requests, 24, batch_size) == expected
    assert generate(lm, requests[::-1], 24, batch_size) == expected[::-1]


def test_generation_stops_at_context_length(random_model):
    lm = load_model(random_model("gpt2"))
    lm.encoder.stop_ids = frozenset()
    requests = [Request((5,) * 250), *(Request((token, 7)) for token in range(8))]
    assert [len(tokens) for tokens in generate(lm, requests, 20)] == [6] + [20] * 8


def test_sampling_matches_model_distribution_for_any_draft_and_batch_size(random_model):
    lm = load_model(random_model())
    requests = [Request((5, 6, 7), seed=seed) for seed in range(6)]
    samples = generate(lm, requests, 8)
    assert len(set(map(tuple, samples))) == 6
    drafted_requests = [
        replace(request, draft=(*tokens[:4], 1)) for request, tokens in zip(requests, samples, strict=True)
    ]
    assert generate(lm, drafted_requests, 8, batch_size=2) == samples
    lm.network.lm_head.weight.data *= 8
    top_token = lm.score([Row((5, 6, 7, 0), 3)]).logits[0].detach().softmax(-1).max(0)
    first_tokens = generate(lm, [Request((5, 6, 7), seed=seed) for seed in range(1000)], 1)
    assert first_tokens.count([int(top_token.indices)]) / 1000 == pytest.approx(float(top_token.values), abs=0.05)


@parametrize_architectures
def test_hidden_states_and_logit_lens_match_transformers(random_model, architecture):
    lm, reference = load_with_reference(random_model(architecture))
    rows = lm.encoder.encode_records([Record("Who is it?", "Nobody."), Record("Where?", "Far from here.")])
    outputs = [reference(torch.tensor([row.ids]), output_hidden_states=True) for row in rows]
    states = [output.hidden_states[1][0, row.start - 1 : -1] for row, output in zip(rows, outputs, strict=True)]
    torch.testing.assert_close(lm.hidden(rows, 0), torch.cat(states), atol=1e-4, rtol=1e-4)
    first_block_scores, last_block_scores = (Scores(rows, logits) for logits in compute_logit_lens(lm, rows, [0, 2]))
    torch.testing.assert_close(last_block_scores.logits, lm.score(rows).logits, atol=1e-4, rtol=1e-4)
    truncate_blocks(lm, 1)
    torch.testing.assert_close(first_block_scores.logits, lm.score(rows).logits, atol=1e-4, rtol=1e-4)


@given(row_lists)
def test_tree_mask_is_causal_within_each_row(rows):
    pack = build_tree_pack(rows, torch.device("cpu"), torch.float32)
    for row, path in zip(rows, pack.paths, strict=True):
        assert pack.inputs["input_ids"][0, path].tolist() == list(row.ids[:-1])
        assert pack.inputs["position_ids"][0, path].tolist() == list(range(len(path)))
        for depth, position in enumerate(path):
            assert (pack.inputs["attention_mask"][0, 0, position] == 0).nonzero()[:, 0].tolist() == path[: depth + 1]


@given(row_lists, st.integers(1, 30))
def test_group_rows_partitions_indices(rows, tokens_per_group):
    assert sorted(index for group in group_rows(rows, tokens_per_group) for index in group) == list(range(len(rows)))


def test_hub_kernels_are_disabled(random_model):
    assert not load_model(random_model()).train().network.use_kernels
