"""Estimate a run's memory before anything loads, and refuse a run that cannot fit."""

import itertools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch
from lightning import Trainer

from unlearn.errors import InputError, check_range
from unlearn.evaluation.options import AuditOptions
from unlearn.lm.encoding import Encoder
from unlearn.lm.loading import list_model_parts, load_meta_model
from unlearn.lm.memory_estimate import (
    MemorySetup,
    ModelShape,
    estimate_inference_bytes,
    estimate_training_bytes,
    estimate_weight_bytes,
)
from unlearn.lm.model import get_default_pack_tokens
from unlearn.methods.base import UnlearningMethod
from unlearn.training.fine_tuning import FineTuningModule
from unlearn.training.memory_options import MemoryOptions, is_sharded

logger = logging.getLogger(__name__)

GB = 1e9
# The libraries on a CPU; the CUDA context and communication buffers on a GPU.
OVERHEAD_BYTES = 1 * GB
SMALL_PACK_TOKENS = 512
DEVICE_COUNTS = (2, 4, 8, 16, 32, 64)

Estimate = Callable[[MemorySetup], float]


@dataclass(frozen=True)
class MemoryBudget:
    """The memory that each phase of a run needs, for any setup."""

    phases: dict[str, Estimate]

    @classmethod
    def for_audit(cls, source: str, encoder: Encoder, options: AuditOptions) -> "MemoryBudget":
        return cls._for_attacks(
            [ModelShape.from_model(load_meta_model(part, encoder)) for part in list_model_parts(source)], options
        )

    @classmethod
    def for_unlearning(
        cls, method: UnlearningMethod, trainer: Trainer, encoder: Encoder, options: AuditOptions, memorize: bool
    ) -> "MemoryBudget":
        lm = load_meta_model(method.pretrained, encoder)
        model = ModelShape.from_model(lm)
        method.adapt(lm)
        trained = ModelShape.from_model(lm)
        budget = cls._for_attacks([model, trained] if method.is_two_model_system else [model], options)
        if memorize:
            budget.phases["memorizing"] = _estimate_fine_tuning(model)
        if method.other_models:
            budget.phases["preparing"] = lambda setup: estimate_inference_bytes(
                [model, model], replace(setup, four_bit=method.four_bit), decode_batch_size=0
            )
        extra_bytes = method.bytes_beside(lm)
        keeps_head = method.uses_distillation and not method.lora_rank
        keeps_base = method.is_two_model_system and method.evaluates_during_training(trainer)
        budget.phases["unlearning"] = lambda setup: (
            estimate_training_bytes(trained, replace(setup, four_bit=method.four_bit), method.logit_copies, keeps_head)
            + keeps_base * estimate_weight_bytes(model, setup)
            + extra_bytes
        )
        return budget

    @classmethod
    def _for_attacks(cls, shapes: list[ModelShape], options: AuditOptions) -> "MemoryBudget":
        phases: dict[str, Estimate] = {
            "attacking": lambda setup: estimate_inference_bytes(shapes, setup, options.batch_size)
        }
        if any(attack.requires_training for attack in options.select_attacks().values()):
            phases["relearning"] = _estimate_fine_tuning(shapes[0])
        return cls(phases)

    def estimate_peak(self, setup: MemorySetup) -> float:
        return OVERHEAD_BYTES + max(estimate(setup) for estimate in self.phases.values())

    def check(self, memory_options: MemoryOptions, trainer: Trainer, device_gb: float | None) -> None:
        setup, available = build_memory_setup(memory_options, trainer), _get_device_bytes(trainer, device_gb)
        phases = ", ".join(f"{name} {(OVERHEAD_BYTES + size(setup)) / GB:.1f}" for name, size in self.phases.items())
        summary = f"{self.estimate_peak(setup) / GB:.1f} GB on each device, of {available / GB:.1f} ({phases})"
        if self.estimate_peak(setup) <= available:
            logger.info("Estimated memory: %s.", summary)
            return
        advice = "No setting for saving memory would be enough."
        is_memory_shared = trainer.strategy.root_device.type == "cpu" and device_gb is None
        for smaller, options in _generate_smaller_setups(setup, can_add_devices=not is_memory_shared):
            if self.estimate_peak(smaller) <= available:
                advice = f"It would need {self.estimate_peak(smaller) / GB:.1f} GB with: {options}"
                break
        raise InputError(
            f"This run would need an estimated {summary}. {advice}\nTo try it anyway, give a larger --device_memory_gb."
        )


def build_memory_setup(memory_options: MemoryOptions, trainer: Trainer) -> MemorySetup:
    has_shards = is_sharded(trainer)
    return MemorySetup(
        pack_tokens=memory_options.pack_tokens or get_default_pack_tokens(trainer.strategy.root_device),
        shard_count=trainer.world_size if has_shards else 0,
        replica_count=1 if has_shards else trainer.world_size,
        low_memory=memory_options.low_memory,
        mixed_precision=trainer.precision == "bf16-mixed",
        activation_checkpointing=memory_options.activation_checkpointing,
    )


def _estimate_fine_tuning(shape: ModelShape) -> Estimate:
    return lambda setup: estimate_training_bytes(shape, setup, FineTuningModule.logit_copies)


def _get_device_bytes(trainer: Trainer, device_gb: float | None) -> float:
    device = trainer.strategy.root_device
    if device_gb is not None:
        check_range("device_memory_gb", device_gb, 0, above=True)
        return device_gb * GB
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total / trainer.num_devices


def _generate_smaller_setups(setup: MemorySetup, can_add_devices: bool) -> Iterator[tuple[MemorySetup, str]]:
    """On the fewest devices first; there, changes that keep the results before those that do not."""
    devices = max(setup.shard_count, setup.replica_count)
    for count in (devices, *(more for more in DEVICE_COUNTS if more > devices and can_add_devices)):
        distributed = replace(setup, shard_count=count, replica_count=1) if count > 1 else setup
        device_options = [f"--config configs/fsdp.yaml --trainer.devices {count}"] if distributed != setup else []
        for low_memory, recompute, pack_tokens in itertools.product(
            (setup.low_memory, True),
            (setup.activation_checkpointing, True),
            (setup.pack_tokens, min(SMALL_PACK_TOKENS, setup.pack_tokens)),
        ):
            candidate = {"low_memory": low_memory, "activation_checkpointing": recompute, "pack_tokens": pack_tokens}
            changes: dict[str, Any] = {
                name: value for name, value in candidate.items() if value != getattr(setup, name)
            }
            options = (f"--model.{name} {str(value).lower()}" for name, value in changes.items())
            yield replace(distributed, **changes), " ".join((*device_options, *options))
