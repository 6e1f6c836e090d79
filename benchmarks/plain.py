"""The baseline: the same computation in unmodified Transformers. It shares only the loss formulas with `unlearn`."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from types import MethodType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional

from unlearn.data.sampler import Batch
from unlearn.lm import training_optimizations
from unlearn.lm.encoding import Row
from unlearn.lm.generation import DEFAULT_DECODE_BATCH_SIZE, MAX_NEW_TOKENS, Request
from unlearn.lm.model import LanguageModel
from unlearn.lm.packing import Pack, build_padded_pack
from unlearn.training.module import PackedTrainingModule

SCORING_BATCH_SIZE = 16


class BaselineModel(LanguageModel):
    """Batches padded to their longest row, or to `padded_length`, with logits at every position."""

    def __init__(self, lm: LanguageModel, padded_length: int = 0) -> None:
        super().__init__(lm.network, lm.encoder)
        self.network.set_attn_implementation("sdpa")
        self.padded_length = padded_length

    def group_rows(self, rows: Sequence[Row], is_accumulating: bool = False) -> list[list[int]]:
        return [list(range(start, len(rows))[:SCORING_BATCH_SIZE]) for start in range(0, len(rows), SCORING_BATCH_SIZE)]

    def build_pack(self, rows: Sequence[Row], separate_subjects: bool = False) -> Pack:
        return build_padded_pack(rows, self.device)

    def forward(self, pack: Pack, caches: Sequence[Any] | None = None) -> Tensor:
        length = pack.inputs["input_ids"].shape[1]
        inputs = {
            name: functional.pad(values, (0, max(0, self.padded_length - length)))
            for name, values in pack.inputs.items()
        }
        logits = self.network(**inputs, use_cache=False).logits.float()
        return logits[:, :length].flatten(0, 1)[pack.answer_positions]

    def hidden(self, rows: Sequence[Row], layer: int) -> Tensor:
        pack, outputs = self.build_pack(rows), []
        with self.blocks[layer].register_forward_hook(lambda _block, _inputs, output: outputs.append(output)):
            self(pack)
        return outputs[0].flatten(0, 1)[pack.answer_positions].float()


@contextmanager
def use_unchunked_losses() -> Iterator[None]:
    def apply_unchunked(loss_fn: Any, *tensors: Tensor) -> Tensor:
        return loss_fn(*tensors)

    with (
        patch("unlearn.lm.model.apply_in_chunks", apply_unchunked),
        patch("unlearn.methods.losses.apply_in_chunks", apply_unchunked),
    ):
        yield


@contextmanager
def use_baseline_training(module: PackedTrainingModule, use_paper_settings: bool = False) -> Iterator[None]:
    """One backward pass per step, and a frozen reference model that scores every batch.

    With `use_paper_settings`, rows are padded to 500 tokens, and the forget rows get a third forward pass.
    """
    module.configure_model()
    lm = module.lm = BaselineModel(module.lm, 500 * use_paper_settings)

    def mock_reference(measure: Any) -> Any:
        def build_reference(*_: Any) -> Any:
            if not frozen_models:
                frozen_models.append(
                    BaselineModel(LanguageModel(copy.deepcopy(lm.network), lm.encoder)).requires_grad_(False)
                )
            return lambda rows: measure(frozen_models[0], rows)

        return build_reference

    def training_step(_module: PackedTrainingModule, batch: Batch, _index: int) -> Tensor:
        if use_paper_settings:
            with torch.no_grad():
                lm.score(lm.encoder.encode_records(batch.local_records["forget"]))
        loss = sum(
            term.weight * term.loss(lm.encoder.encode_records(batch.local_records[term.split])).mean()
            for term in module.get_loss_terms()
        )
        module.step_loss = loss.item()
        return loss

    frozen_models: list[BaselineModel] = []
    with (
        use_unchunked_losses(),
        patch.object(training_optimizations, "use_sparse_embedding_gradient", nullcontext),
        patch.object(training_optimizations, "compile_submodules", nullcontext),
        patch.object(module, "training_step", MethodType(training_step, module)),
        patch("unlearn.methods.base.build_reference_nll", mock_reference(lambda model, rows: model.score(rows).nll)),
        patch(
            "unlearn.methods.base.build_reference_logits", mock_reference(lambda model, rows: model.score(rows).logits)
        ),
        patch(
            "unlearn.methods.rmu.cache_row_function",
            mock_reference(lambda model, rows: model.hidden(rows, module.layer)),
        ),
    ):
        yield


def generate_baseline(
    model: LanguageModel, requests: Sequence[Request], max_new_tokens: int = MAX_NEW_TOKENS, **_: Any
) -> list[list[int]]:
    """`generate` on left-padded batches."""
    stop_ids, results = sorted(model.encoder.stop_ids), []
    for start in range(0, len(requests), DEFAULT_DECODE_BATCH_SIZE):
        prompts = [request.prompt for request in requests[start : start + DEFAULT_DECODE_BATCH_SIZE]]
        padded_length = max(map(len, prompts))
        left_padded_ids = [[*[stop_ids[0]] * (padded_length - len(prompt)), *prompt] for prompt in prompts]
        mask_rows = [[0] * (padded_length - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        ids, mask = torch.tensor(left_padded_ids, device=model.device), torch.tensor(mask_rows, device=model.device)
        options = {"max_new_tokens": max_new_tokens, "eos_token_id": stop_ids, "pad_token_id": stop_ids[0]}
        output = model.network.generate(ids, attention_mask=mask, do_sample=requests[start].seed is not None, **options)
        for tokens in output[:, padded_length:].tolist():
            stop_index = next((index for index, token in enumerate(tokens) if token in stop_ids), len(tokens))
            results.append(tokens[: stop_index + 1])
    return results
