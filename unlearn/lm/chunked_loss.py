"""Compute a per-token loss in chunks of tokens, to bound the size of its temporary tensors."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

# A chunk fits in a CPU's cache, or is large enough to saturate a GPU.
CPU_LOGITS_PER_CHUNK = 2**20
GPU_LOGITS_PER_CHUNK = 2**25


def apply_in_chunks(loss_fn: Callable[..., Tensor], logits: Tensor, *args: Tensor) -> Tensor:
    """`loss_fn(logits, *args)`. Dimension 0 of each tensor indexes tokens, whose losses must be independent."""
    chunk_size = max(1, (CPU_LOGITS_PER_CHUNK if logits.is_cpu else GPU_LOGITS_PER_CHUNK) // logits.shape[-1])
    if logits.ndim != 2 or any(tensor.requires_grad or len(tensor) != len(logits) for tensor in args):
        return loss_fn(logits, *args)
    if logits.requires_grad and torch.is_grad_enabled():
        return _ChunkedLossFunction.apply(loss_fn, chunk_size, logits, *args)
    return torch.cat([loss_fn(*chunks) for chunks in _split_tensors(chunk_size, logits, *args)])


def _split_tensors(chunk_size: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(tensor.split(chunk_size) for tensor in tensors), strict=True)


class _ChunkedLossFunction(torch.autograd.Function):
    """Differentiates each chunk in the forward pass, and saves only the gradient with respect to `logits`."""

    @staticmethod
    def forward(ctx: Any, loss_fn: Callable[..., Tensor], chunk_size: int, logits: Tensor, *args: Tensor) -> Tensor:
        gradient, losses = torch.empty_like(logits), []
        ctx.argument_count = len(args)
        for gradient_chunk, logit_chunk, *arg_chunks in _split_tensors(chunk_size, gradient, logits.detach(), *args):
            with torch.enable_grad():
                loss = loss_fn(leaf := logit_chunk.detach().requires_grad_(), *arg_chunks)
                gradient_chunk.copy_(torch.autograd.grad(loss.sum(), leaf)[0])
            losses.append(loss.detach())
        ctx.save_for_backward(gradient)
        return torch.cat(losses)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_gradient: Tensor) -> Any:
        return None, None, ctx.saved_tensors[0] * output_gradient[:, None], *[None] * ctx.argument_count
