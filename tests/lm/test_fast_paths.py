"""Tree attention, chunked losses and the training optimizations match their reference implementations."""

from contextlib import nullcontext
from functools import partial
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from tests.helpers import build_datamodule, save_random_model
from unlearn import load_model
from unlearn.lm import attention, chunked_loss, training_optimizations
from unlearn.lm.encoding import Row
from unlearn.lm.packing import build_tree_pack
from unlearn.methods import losses

CPU = torch.device("cpu")
token_id_lists = st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=30), min_size=1, max_size=8)


def compute_reference_varlen(
    query, key, value, query_offsets, key_offsets, max_query_length, max_key_length, *, scale, window_size
):
    """The documented behavior of PyTorch's varlen_attn."""
    assert (query_offsets.dtype, window_size, query.shape) == (torch.int32, (-1, 0), key.shape)
    assert torch.equal(query_offsets, key_offsets)
    assert max_query_length == max_key_length == query_offsets.diff().max()
    outputs = []
    for start, end in pairwise(query_offsets):
        row_states = (states[start:end].transpose(0, 1) for states in (query, key, value))
        outputs.append(scaled_dot_product_attention(*row_states, is_causal=True, scale=scale).transpose(0, 1))
    return torch.cat(outputs)


def assert_matches_dense_attention(rows, method_name, device=CPU, dtype=torch.float32, tolerance=1e-4):
    inputs = build_tree_pack([Row(tuple(ids), 1) for ids in rows], device, dtype).inputs
    generator, position_count = torch.manual_seed(0), inputs["input_ids"].shape[1]
    states = [
        torch.randn(position_count, head_count, 16, generator=generator).to(device, dtype).requires_grad_()
        for head_count in (4, 2, 2)
    ]
    head_major_states = (tensor.transpose(0, 1)[None] for tensor in states)
    dense_output = scaled_dot_product_attention(
        *head_major_states, inputs["attention_mask"], scale=0.3, enable_gqa=True
    )
    outputs = [getattr(inputs["layout"], method_name)(*states, 0.3), dense_output[0].transpose(0, 1)]
    actual, expected = ([output, *torch.autograd.grad(output.square().sum(), states)] for output in outputs)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@given(token_id_lists)
def test_block_and_varlen_attention_match_dense_attention(rows):
    assert_matches_dense_attention(rows, "compute_block_attention")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "varlen_attn", compute_reference_varlen)
        assert_matches_dense_attention(rows, "compute_varlen_attention")


def test_varlen_support_requires_a_matching_output(monkeypatch):
    is_supported = attention.is_varlen_supported.__wrapped__
    assert not is_supported(CPU, torch.float32, 16, 16)
    monkeypatch.setattr(attention, "varlen_attn", compute_reference_varlen)
    assert is_supported(CPU, torch.float32, 16, 16)
    monkeypatch.setattr(attention, "varlen_attn", lambda query, *_, **__: query)
    assert not is_supported(CPU, torch.float32, 16, 16)


def test_varlen_kernel_accepts_layout_arguments():
    rows = [Row((1, 2, 3, 4), 1), Row((1, 5, 6), 1)]
    layout = build_tree_pack(rows, torch.device("meta"), torch.bfloat16).inputs["layout"]
    states = [torch.empty(4, head_count, 16, device="meta", dtype=torch.bfloat16) for head_count in (4, 2, 2)]
    assert layout.compute_varlen_attention(*states, None).shape == (4, 4, 16)


@pytest.mark.gpu
@pytest.mark.parametrize("method_name", ["compute_varlen_attention", "compute_block_attention"])
def test_gpu_attention_matches_dense_attention(method_name):
    assert attention.is_varlen_supported(torch.device("cuda"), torch.bfloat16, 16, 16)
    rows = torch.randint(3, (8, 70), generator=torch.manual_seed(0)).tolist()
    assert_matches_dense_attention(rows, method_name, torch.device("cuda"), torch.bfloat16, 0.2)


@pytest.mark.parametrize("target_requires_grad", [False, True])
def test_chunked_losses_match_unchunked_losses(monkeypatch, target_requires_grad):
    monkeypatch.setattr(chunked_loss, "CPU_LOGITS_PER_CHUNK", 3 * 50)
    logits, target = torch.randn(2, 11, 50, generator=torch.manual_seed(0)).unbind()
    leaves = [logits.requires_grad_(), *[target.requires_grad_(target_requires_grad)] * target_requires_grad]
    labels, weights = torch.arange(11), torch.linspace(-1, 2, 11)
    actual = losses.kl_divergence(target, logits)
    actual = actual + chunked_loss.apply_in_chunks(partial(cross_entropy, reduction="none"), logits, labels)
    expected = (target.softmax(-1) * (target.log_softmax(-1) - logits.log_softmax(-1))).sum(-1)
    expected = expected + cross_entropy(logits, labels, reduction="none")
    torch.testing.assert_close(*([loss, *torch.autograd.grad(loss @ weights, leaves)] for loss in (actual, expected)))


def compute_gradients(model_directory, optimization):
    lm = load_model(model_directory)
    rows = lm.encoder.encode_records(build_datamodule().splits["retain"])
    with optimization(lm):
        for pack_rows in (rows[:3], rows[3:]):
            lm.score(pack_rows).token_nll.mean().backward()
    return [parameter.grad for parameter in lm.parameters()]


@pytest.mark.parametrize("is_tied", [False, True])
def test_sparse_embedding_gradient_matches_dense_gradient(tmp_path, is_tied):
    model_directory = save_random_model("llama", tmp_path, tie_word_embeddings=is_tied)
    torch.testing.assert_close(
        compute_gradients(model_directory, training_optimizations.use_sparse_embedding_gradient),
        compute_gradients(model_directory, nullcontext),
    )


@pytest.mark.slow
def test_compiled_gradients_match_eager_gradients(random_model):
    with torch._dynamo.config.patch(disable=False):
        actual = compute_gradients(random_model(), training_optimizations.compile_submodules)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
    torch.testing.assert_close(actual, compute_gradients(random_model(), nullcontext), atol=1e-5, rtol=1e-3)
