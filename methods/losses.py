"""Losses as pure functions. `nll` is summed over a row's answer, shape (rows,); logits are (tokens, vocabulary)."""

import math

from torch import Tensor
from torch.nn import functional

from unlearn.lm.chunked_loss import apply_in_chunks

# The peak number of logit-sized tensors in a KL loss, including its inputs.
KL_COPIES = 4


def kl_divergence(target_logits: Tensor, logits: Tensor) -> Tensor:
    """KL(softmax(target) ‖ softmax(logits)), one value per token."""
    return apply_in_chunks(_compute_kl, logits, target_logits)


def kl_from_uniform(logits: Tensor) -> Tensor:
    """KL(uniform ‖ softmax(logits)), one value per token."""
    return apply_in_chunks(lambda chunk: chunk.logsumexp(-1) - chunk.mean(-1) - math.log(chunk.shape[-1]), logits)


def npo(nll: Tensor, reference_nll: Tensor, beta: float) -> Tensor:
    """Negative preference optimization (Zhang et al., 2024), one value per row."""
    return -2 / beta * functional.logsigmoid(beta * (nll - reference_nll))


def simnpo(nll: Tensor, lengths: Tensor, beta: float, delta: float) -> Tensor:
    """NPO on the mean token loss, with a margin instead of the reference (Fan et al., 2024), one value per row."""
    return -2 / beta * functional.logsigmoid(beta * (nll / lengths - delta))


def dpo(refusal_log_ratio: Tensor, answer_log_ratio: Tensor, beta: float) -> Tensor:
    """Direct preference optimization (Rafailov et al., 2023), one value per row. A log-ratio is nll_ref − nll."""
    return -functional.logsigmoid(beta * (refusal_log_ratio - answer_log_ratio))


def permu(logits: Tensor, corrupted_logits: Tensor, is_subject: Tensor, contrast: float) -> Tensor:
    """PERMU (Wang et al., 2025), one value per token. Where `is_subject`, the target is the unperturbed output."""

    def compute_chunk_loss(logits: Tensor, corrupted: Tensor, is_subject: Tensor) -> Tensor:
        clean = logits.detach()
        return _compute_kl(logits, clean.where(is_subject[:, None], corrupted - contrast * clean))

    return apply_in_chunks(compute_chunk_loss, logits, corrupted_logits.detach(), is_subject)


def undial(logits: Tensor, reference_logits: Tensor, labels: Tensor, gamma: float) -> Tensor:
    """Distillation from the reference with the true token lowered (Dong et al., 2024), one value per token."""

    def compute_chunk_loss(logits: Tensor, reference: Tensor, labels: Tensor) -> Tensor:
        shift = reference.new_full((len(labels), 1), -gamma)
        return _compute_kl(logits, reference.scatter_add(-1, labels[:, None], shift))

    return apply_in_chunks(compute_chunk_loss, logits, reference_logits, labels)


def redact(logits: Tensor, reference_logits: Tensor, labels: Tensor, max_log_odds: Tensor, pull: float) -> Tensor:
    """Distillation from the reference with the true token's log-odds capped at `max_log_odds`, one value per token."""

    def compute_chunk_loss(logits: Tensor, reference: Tensor, labels: Tensor, max_log_odds: Tensor) -> Tensor:
        reference_log_odds = log_odds(reference, labels)
        target_log_odds = reference_log_odds.minimum(max_log_odds)
        target = reference.scatter_add(-1, labels[:, None], (target_log_odds - reference_log_odds)[:, None])
        # The KL alone has a vanishing gradient while the true token's probability is near 1, and again near 0.
        divergence = _compute_kl(logits, target)
        return divergence + pull * functional.huber_loss(log_odds(logits, labels), target_log_odds, reduction="none")

    return apply_in_chunks(compute_chunk_loss, logits, reference_logits, labels, max_log_odds)


def log_odds(logits: Tensor, labels: Tensor) -> Tensor:
    """log(p / (1 − p)) of each label, one value per token."""
    index = labels[:, None]
    return logits.gather(-1, index)[:, 0] - logits.scatter(-1, index, -math.inf).logsumexp(-1)


def squared_distance(hidden: Tensor, target: Tensor, scale: float) -> Tensor:
    """RMU's loss (Li et al., 2024) in units of `scale`, one value per token. Shapes: (tokens, width)."""
    return ((hidden - target) / scale).square().sum(-1)


def _compute_kl(logits: Tensor, target_logits: Tensor) -> Tensor:
    target = target_logits.log_softmax(-1)
    return (target.exp() * (target - logits.log_softmax(-1))).sum(-1)
