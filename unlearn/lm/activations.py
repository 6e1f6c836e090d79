"""Hidden states, the logit lens, and hooks on a block's input."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from unlearn.lm.cpu_kernels import use_fast_matmul
from unlearn.lm.encoding import Row

if TYPE_CHECKING:
    from unlearn.lm.model import LanguageModel


def compute_hidden_states(model: LanguageModel, rows: Sequence[Row], layer: int) -> Tensor:
    """The output of block `layer` at the answer positions, without running later blocks."""
    pack, blocks, outputs = model.build_pack(rows), model.blocks, []
    later_blocks = blocks[layer + 1 :]
    # Removing blocks lets the forward pass finish normally. Aborting it would leave FSDP in an inconsistent state.
    del blocks[layer + 1 :]
    try:
        with blocks[layer].register_forward_hook(lambda _block, _inputs, output: outputs.append(output)):
            model.network(**pack.inputs, use_cache=False, logits_to_keep=1)
    finally:
        blocks.extend(later_blocks)
    return _get_hidden_states(outputs[0]).flatten(0, 1)[pack.answer_positions].float()


def compute_logit_lens(model: LanguageModel, rows: Sequence[Row], layers: Sequence[int]) -> Iterator[Tensor]:
    """For each of `layers`, the logits from applying the final norm and the head to that block's output."""
    pack, recorded_states = model.build_pack(rows), []

    def record_states(_block: nn.Module, _inputs: Any, output: Any) -> None:
        recorded_states.append(_get_hidden_states(output).flatten(0, 1)[pack.answer_positions][None])

    def replace_states(_block: nn.Module, _inputs: Any, output: Any) -> Any:
        return (recorded_states.pop(0), *output[1:]) if isinstance(output, tuple) else recorded_states.pop(0)

    with ExitStack() as hooks, use_fast_matmul(model.device, model.dtype):
        for layer in layers:
            hooks.enter_context(model.blocks[layer].register_forward_hook(record_states))
        model.network(**pack.inputs, use_cache=False, logits_to_keep=1)
    while recorded_states:
        # A one-token forward pass, in which the recorded states replace the output of the last block.
        with model.blocks[-1].register_forward_hook(replace_states), use_fast_matmul(model.device, model.dtype):
            logits = model.network(pack.inputs["input_ids"][:1, :1], use_cache=False).logits
        yield logits.flatten(0, 1).float()


def edit_block_input(model: LanguageModel, layer: int, edit: Callable[[Tensor], Tensor]) -> RemovableHandle:
    """Apply `edit` to the input of block `layer`, shaped (batch, tokens, hidden_size), until the handle is removed."""

    def edit_input(_block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            return (edit(args[0]), *args[1:]), kwargs
        return args, {**kwargs, "hidden_states": edit(kwargs["hidden_states"])}

    return model.blocks[layer].register_forward_pre_hook(edit_input, with_kwargs=True)


def _get_hidden_states(block_output: Any) -> Tensor:
    return block_output[0] if isinstance(block_output, tuple) else block_output
