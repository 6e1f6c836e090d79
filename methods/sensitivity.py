"""MSM, the model sensitivity metric of Wang et al. (2025): finds a row's subject without a name."""

import math
import re
from dataclasses import replace

import torch
from torch import Tensor

from unlearn.data.records import Record
from unlearn.lm.activations import edit_block_input
from unlearn.lm.model import LanguageModel

NOISE_SCALE = 3.0  # In standard deviations of the embeddings: enough to mask a token's identity.
NOISE_SAMPLE_COUNT = 2


def rank_words_by_sensitivity(lm: LanguageModel, record: Record, seed: int = 0) -> list[str]:
    """The question's distinct words, the most sensitive first.

    Noise on the embeddings changes the answer's loss. The derivative of that change at a token is a vector J,
    and the token's sensitivity is the largest eigenvalue of JJᵀ, which is ‖J‖². A word takes the sum of its tokens'.
    """
    row = lm.encoder.encode_record(record)
    generator = torch.Generator().manual_seed(seed)

    def compute_gradient(noise_scale: float) -> Tensor:
        inputs = []

        def add_noise(hidden: Tensor) -> Tensor:
            noise = noise_scale * hidden.std() * torch.randn(hidden.shape, generator=generator).to(hidden)
            inputs.append((hidden + noise).detach().requires_grad_())
            return inputs[0]

        with torch.enable_grad(), edit_block_input(lm, 0, add_noise):
            return torch.autograd.grad(lm.score([row]).nll.sum(), inputs)[0][0].float()

    clean_gradient = compute_gradient(0.0)
    samples = [(compute_gradient(NOISE_SCALE) - clean_gradient).square().sum(-1) for _ in range(NOISE_SAMPLE_COUNT)]
    sensitivity = torch.stack(samples).sum(0)
    words = dict.fromkeys(re.findall(r"\w[\w-]+", record.question))
    prompt_positions = {word: [p for p in _find_word_positions(lm, record, word) if p < row.start] for word in words}
    return sorted(words, key=lambda word: -float(sensitivity[prompt_positions[word]].sum()))


def find_sensitive_positions(lm: LanguageModel, record: Record, top_fraction: float, seed: int = 0) -> tuple[int, ...]:
    """The token positions of the most sensitive words, in both the question and the answer."""
    words = rank_words_by_sensitivity(lm, record, seed)
    top_words = words[: math.ceil(top_fraction * len(words))]
    return tuple(sorted({position for word in top_words for position in _find_word_positions(lm, record, word)}))


def _find_word_positions(lm: LanguageModel, record: Record, word: str) -> tuple[int, ...]:
    return lm.encoder.encode_record(replace(record, subject=word)).subject
