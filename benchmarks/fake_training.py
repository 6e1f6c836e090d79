"""Train on fake tensors, which have shapes but no data, as one rank of a fake process group."""

from contextlib import nullcontext
from unittest.mock import patch

import torch
from torch import distributed
from torch._subclasses import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torchao.optim.subclass_8bit import get_qmap_signed, get_qmap_unsigned

from benchmarks.tensor_peak import track_tensor_memory
from unlearn.data.synthetic.dataset import generate_records
from unlearn.lm.encoding import Encoder
from unlearn.lm.memory_estimate import MemorySetup
from unlearn.lm.model import LanguageModel
from unlearn.lm.sharded_io import build_empty_network
from unlearn.lm.sharding import shard_network
from unlearn.lm.training_optimizations import enable_activation_checkpointing
from unlearn.methods.base import UnlearningMethod
from unlearn.training.optimizers import build_adamw


@patch("unlearn.lm.cpu_kernels.cpu_has_bf16", lambda: True)  # Like a GPU, make no float32 copies for matmul.
def simulate_training_peak(method: UnlearningMethod, encoder: Encoder, setup: MemorySetup) -> int:
    """Peak tensor bytes of the forward and backward passes of `method` on full packs, including optimizer state."""
    lm = method.lm = LanguageModel(
        build_empty_network(method.pretrained, method.memory_options.dtype), encoder, setup.pack_tokens
    )
    lm.max_tree_row_length = encoder.context_length
    method.adapt(lm)
    rows = encoder.encode_records(generate_records(100, 10))
    packs = [[rows[index] for index in indices] for indices in lm.group_rows(rows)[:2]]
    method.prepare([], [])
    if setup.activation_checkpointing:
        enable_activation_checkpointing(lm)
    get_qmap_signed(), get_qmap_unsigned()  # torchao caches these tables, which it cannot compute on fake tensors.
    distributed.init_process_group("fake", rank=0, world_size=max(1, setup.shard_count), store=FakeStore())
    try:
        mesh = distributed.init_device_mesh("cpu", (max(1, setup.shard_count),))
        with FakeTensorMode(allow_non_fake_inputs=True), track_tensor_memory() as tracker:
            _install_fake_weights(lm, mesh if setup.shard_count else None)
            optimizer = build_adamw(
                [weight for weight in lm.parameters() if weight.requires_grad], 1e-5, 0.01, setup.low_memory
            )
            _initialize_optimizer_state(optimizer)
            tracker.peak = tracker.allocated  # A real run shards on the meta device, and compiles torchao's step.
            for pack_index, term in enumerate(method.get_loss_terms()[:1] + method.get_loss_terms()):
                with torch.autocast("cpu", cache_enabled=False) if setup.mixed_precision else nullcontext():
                    loss = term.loss(packs[pack_index % 2]).sum()
                loss.backward()
    finally:
        distributed.destroy_process_group()
    return tracker.peak


def _initialize_optimizer_state(optimizer: torch.optim.Optimizer) -> None:
    """Two moments for each weight, in the optimizer's state dtype."""
    for weight in optimizer.param_groups[0]["params"]:
        create_buffer = getattr(optimizer, "_new_buffer", lambda weight, _: torch.zeros_like(weight))
        optimizer.state[weight] = {"exp_avg": create_buffer(weight, True), "exp_avg_sq": create_buffer(weight, False)}


def _install_fake_weights(lm: LanguageModel, mesh: object) -> None:
    fake_parameters = {
        weight: torch.nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype), weight.requires_grad)
        for weight in lm.parameters()
    }
    for module in lm.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, fake_parameters[parameter])
    del fake_parameters
    if mesh:
        shard_network(lm.network, lm.blocks, mesh)
