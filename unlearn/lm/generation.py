"""Speculative generation: verify a draft in one forward pass, then decode from the first mismatch."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

import torch
from torch import Tensor
from transformers import DynamicCache

from unlearn.lm.chunked_loss import apply_in_chunks
from unlearn.lm.dispatch import create_progress_bar, synchronize_forward_calls
from unlearn.lm.encoding import Row
from unlearn.lm.kv_cache import RowCache, build_left_padded_cache, extract_row_cache
from unlearn.lm.model import LanguageModel
from unlearn.lm.packing import count_common_prefix

MAX_NEW_TOKENS = 128
DEFAULT_DECODE_BATCH_SIZE = 96
# Removing finished rows copies the cache, so it is deferred until at most this fraction is unfinished.
COMPACTION_THRESHOLD = 0.8
# A step costs nearly the same for any row count, so the last fraction of a batch is carried over to the next.
CARRYOVER_FRACTION = 0.4
GREEDY_SENTINEL = -1.0  # Replaces the uniform sample for a request without a seed.


@dataclass(frozen=True)
class Request:
    """A prompt to continue: greedily, or by sampling at temperature 1 if `seed` is set.

    `draft` is the expected continuation. It affects the running time, never the result.
    `generated_count` is the number of tokens at the end of `prompt` that earlier calls generated.
    """

    prompt: tuple[int, ...]
    draft: tuple[int, ...] = field(default=(), compare=False)
    seed: int | None = None
    generated_count: int = field(default=0, compare=False)


@dataclass
class _SequenceState:
    """The decoding state of a request. `row_caches` has one entry for each of the model's networks."""

    request: Request
    max_new_tokens: int
    stop_ids: frozenset[int]
    new_tokens: list[int] = field(default_factory=list)
    row_caches: list[RowCache] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.new_tokens)

    @property
    def is_finished(self) -> bool:
        has_stop_token = bool(self.new_tokens) and self.new_tokens[-1] in self.stop_ids
        return has_stop_token or len(self.new_tokens) >= self.max_new_tokens

    def build_row(self, draft: Sequence[int] = ()) -> Row:
        """A row that predicts `draft` and one more token, for which the final 0 is a placeholder."""
        return Row((*self.request.prompt, *self.new_tokens, *draft, 0), self.length)

    def sample_uniforms(self, count: int = 1) -> list[float]:
        """Uniform samples for the next `count` positions. They depend on the request and position, not the batch."""
        if self.request.seed is None:
            return [GREEDY_SENTINEL] * count
        seed_prefix = f"{self.request.seed}/{self.request.prompt}"
        return [random.Random(f"{seed_prefix}/{len(self.new_tokens) + step}").random() for step in range(count)]


@torch.no_grad()
def generate(
    model: LanguageModel,
    requests: Sequence[Request],
    max_new_tokens: int = MAX_NEW_TOKENS,
    batch_size: int = DEFAULT_DECODE_BATCH_SIZE,
    label: str = "Generating",
) -> list[list[int]]:
    """The new tokens for each request, up to and including a stop token. Equal requests are generated once."""
    encoder = model.encoder
    states = {
        request: _SequenceState(
            request, min(max_new_tokens, encoder.context_length - len(request.prompt)), encoder.stop_ids
        )
        for request in requests
    }
    local_states = list(states.values())[model.context.rank :: model.context.world_size]
    pending: list[_SequenceState] = []
    with create_progress_bar(model, label, "prompt", len(local_states)) as progress, synchronize_forward_calls(model):
        for state in _verify_drafts(model, [state for state in local_states if not state.is_finished]):
            if not state.is_finished:
                pending.append(state)
            if len(pending) == batch_size:
                _decode_batch(model, pending, max_unfinished=int(CARRYOVER_FRACTION * batch_size))
                pending = [state for state in pending if not state.is_finished]
            progress.update()
        _decode_batch(model, pending)
    results_by_rank = model.context.all_gather({state.request: state.new_tokens for state in local_states})
    new_tokens = {request: tokens for results in results_by_rank for request, tokens in results.items()}
    return [new_tokens[request] for request in requests]


def _verify_drafts(model: LanguageModel, states: list[_SequenceState]) -> Iterator[_SequenceState]:
    """Accept the longest prefix of each draft that the model would generate, and the model's next token."""
    rows = [state.build_row(state.request.draft[: state.max_new_tokens - 1]) for state in states]
    for indices in model.group_rows(rows):
        pack = model.build_pack([rows[index] for index in indices])
        pack_states = [states[index] for index in indices]
        max_length = max(len(state.request.prompt) + state.max_new_tokens for state in pack_states)
        caches = [DynamicCache() for _ in model.networks] if max_length <= model.max_tree_row_length else []
        uniforms = [uniform for index in indices for uniform in states[index].sample_uniforms(rows[index].length)]
        pack_predictions = iter(_select_tokens(model(pack, caches), uniforms))
        for state, row, path in zip(pack_states, pack.rows, pack.paths, strict=True):
            predictions = list(islice(pack_predictions, row.length))
            for token in predictions[: count_common_prefix(predictions, row.answer[:-1]) + 1]:
                if not state.is_finished:
                    state.new_tokens.append(token)
            if not state.is_finished:
                accepted_positions = torch.tensor(path[: state.length - 1], device=model.device)
                state.row_caches = [extract_row_cache(cache, accepted_positions) for cache in caches]
            yield state


def _decode_batch(model: LanguageModel, states: list[_SequenceState], max_unfinished: int = 0) -> None:
    """Decode until at most `max_unfinished` sequences are unfinished."""
    uncached = [state for state in states if not state.row_caches]
    if cached := [state for state in states if state.row_caches]:
        _decode_with_cache(model, cached, max_unfinished)
    # Architectures without tree packing have their own cache types, so each step recomputes the full row.
    while uncached := [state for state in uncached if not state.is_finished]:
        rows = [state.build_row() for state in uncached]
        for indices in model.group_rows(rows):
            _append_tokens(
                [uncached[index] for index in indices], model.score([rows[index] for index in indices]).logits
            )


def _decode_with_cache(model: LanguageModel, states: list[_SequenceState], max_unfinished: int) -> None:
    """Decode from the keys and values that `_verify_drafts` stored."""
    row_caches_by_network = zip(*(state.row_caches for state in states), strict=True)
    caches = [build_left_padded_cache(row_caches) for row_caches in row_caches_by_network]
    positions = torch.tensor([[state.length - 1] for state in states], device=model.device)
    mask = torch.arange(int(positions.max()), 0, -1, device=model.device) <= positions
    while len(unfinished := [index for index, state in enumerate(states) if not state.is_finished]) > max_unfinished:
        if len(unfinished) <= COMPACTION_THRESHOLD * len(states):
            indices = torch.tensor(unfinished, device=model.device)
            states, positions, mask = [states[index] for index in unfinished], positions[indices], mask[indices]
            for cache in caches:
                cache.batch_select_indices(indices)
        mask = torch.cat([mask, mask.new_ones(len(states), 1)], dim=1)
        input_ids = torch.tensor([state.new_tokens[-1:] for state in states], device=model.device)
        inputs = {"input_ids": input_ids, "position_ids": positions, "attention_mask": mask.long()}
        _append_tokens(states, model.compute_next_token_logits(inputs, caches))
        positions = (positions + 1).clamp(max=model.encoder.context_length - 1)  # A finished row may fill the context.
    for index in unfinished:
        states[index].row_caches = [extract_row_cache(cache, mask[index].nonzero()[:, 0], index) for cache in caches]


def _append_tokens(states: list[_SequenceState], logits: Tensor) -> None:
    uniforms = [uniform for state in states for uniform in state.sample_uniforms()]
    for state, token in zip(states, _select_tokens(logits, uniforms), strict=True):
        if not state.is_finished:
            state.new_tokens.append(token)


def _select_tokens(logits: Tensor, uniforms: list[float]) -> list[int]:
    """Select the tokens of all positions in one call, because each read from a GPU synchronizes with it."""
    if max(uniforms) == GREEDY_SENTINEL:
        return logits.argmax(-1).tolist()
    return apply_in_chunks(_sample_tokens, logits, logits.new_tensor(uniforms)).tolist()


def _sample_tokens(logits: Tensor, uniforms: Tensor) -> Tensor:
    """Inverse transform sampling."""
    cdf = logits.softmax(-1).cumsum(-1)
    sampled_tokens = torch.searchsorted(cdf, uniforms[:, None] * cdf[:, -1:])[:, 0]
    return sampled_tokens.where(uniforms != GREEDY_SENTINEL, logits.argmax(-1))
