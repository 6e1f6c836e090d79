"""Shard a network's weights with FSDP2, and read and write sharded tensors."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor


def shard_network(network: Any, blocks: nn.ModuleList, mesh: DeviceMesh) -> None:
    embedding, head = network.get_input_embeddings(), network.get_output_embeddings()
    # Sharding a tied head separately from the embedding would silently untie them.
    for unit in (*blocks, *([] if embedding.weight is head.weight else [embedding, head]), network):
        fully_shard(
            unit, mesh=mesh, reshard_after_forward=True, mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float32)
        )


def is_network_sharded(network: Any) -> bool:
    return isinstance(network.get_input_embeddings().weight, DTensor)


def allocate_shards(network: Any, device: torch.device) -> None:
    """Allocate this rank's shards of parameters that were sharded on the meta device. Buffers keep their values."""
    buffers = dict(network.named_buffers(remove_duplicate=False))
    network.to_empty(device=device)
    for name, values in buffers.items():
        network.get_buffer(name).copy_(values)


def gather_full_tensor(tensor: Tensor) -> Tensor:
    """The unsharded value of `tensor`. If it is sharded, every rank must call this."""
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def get_local_shard(tensor: Tensor) -> Tensor:
    """This rank's shard of `tensor`, or `tensor` itself if it is not sharded."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def copy_into_shard(tensor: Tensor, values: Any) -> None:
    """Copy this rank's rows of `values`, a full tensor or a safetensors slice, into `tensor`. No other row is read."""
    if not isinstance(tensor, DTensor):
        tensor.copy_(values[...])
        return
    local_shard = tensor.to_local()
    first_row = tensor.device_mesh.get_local_rank() * -(-len(tensor) // tensor.device_mesh.size())
    if len(local_shard):
        local_shard.copy_(values[first_row : first_row + len(local_shard)])
