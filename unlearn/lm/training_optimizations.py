"""Network modifications that reduce training time or memory without changing the results."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from unlearn.lm.model import LanguageModel

# Minimum steps × parameters at which compilation should save time on a GPU: a few minutes of training.
MIN_COMPILE_WORK = 5e12


@contextmanager
def use_sparse_embedding_gradient(lm: LanguageModel) -> Iterator[None]:
    """Accumulate only the embedding rows that a pack uses, instead of a dense gradient that is mostly zero."""
    embedding = lm.network.get_input_embeddings()
    if type(embedding) is not nn.Embedding or not embedding.weight.requires_grad:
        yield
        return

    def densify_gradient(weight: Tensor) -> None:
        if weight.grad is not None and weight.grad.is_sparse:
            weight.grad = weight.grad.to_dense()

    head = lm.network.get_output_embeddings()
    if is_tied := type(head) is nn.Linear and head.weight is embedding.weight and "forward" not in vars(head):
        vars(head)["forward"] = lambda states: nn.functional.linear(
            states, _DetachGradient.apply(head.weight), head.bias
        )
    embedding.sparse = True
    try:
        with embedding.weight.register_post_accumulate_grad_hook(densify_gradient):
            yield
    finally:
        embedding.sparse = False
        if is_tied:
            del head.forward


class _DetachGradient(torch.autograd.Function):
    """A linear layer's weight gradient is a view, which autograd would copy before adding the sparse gradient."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        return weight.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.detach()


@contextmanager
def compile_submodules(lm: LanguageModel) -> Iterator[None]:
    """Compile the norms and MLPs, whose graphs all blocks share. A module that fails to compile runs eagerly."""
    submodules = [module for module in lm.blocks.modules() if type(module).__name__.endswith(("Norm", "MLP"))]
    for submodule in submodules:
        submodule.forward = torch.compile(submodule.forward, dynamic=True)
    try:
        with torch._dynamo.config.patch(suppress_errors=True):
            yield
    finally:
        for submodule in submodules:
            del submodule.forward


def enable_activation_checkpointing(model: LanguageModel) -> None:
    """Save only each block's input. Block hooks are not recomputed, so they may be removed before `backward`."""
    for block in model.blocks:
        block.forward = partial(_run_checkpointed, block.forward)


def _run_checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)
