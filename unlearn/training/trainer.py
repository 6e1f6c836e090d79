"""Lightning trainers with this project's defaults."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from unlearn.errors import InputError
from unlearn.lm.cpu_kernels import cpu_has_bf16
from unlearn.settings import instantiate_component
from unlearn.training.memory_options import is_sharded
from unlearn.training.signals import TerminationHandler


def get_trainer_defaults() -> dict[str, Any]:
    return {
        "max_epochs": 8,
        "devices": 1,
        "precision": _get_default_precision(),
        "gradient_clip_val": 1.0,
        "logger": False,
        "log_every_n_steps": 1,
        "enable_checkpointing": False,  # Lightning's checkpoints would remain, with weights that still hold the data.
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "inference_mode": False,
    }


def build_trainer(arguments: Mapping[str, Any]) -> Trainer:
    """`arguments` are those of lightning.Trainer, and override the defaults."""
    try:
        trainer = instantiate_component(Trainer, "trainer", get_trainer_defaults() | dict(arguments))
    except MisconfigurationException as error:
        raise InputError(f"trainer: {error}") from None
    validate_trainer(trainer)
    return trainer


def validate_trainer(trainer: Trainer) -> None:
    strategy = trainer.strategy
    # Spawned and forked ranks would train a copy of the model, and exit when training ends.
    is_subprocess_ddp = type(strategy) is DDPStrategy and strategy._start_method == "popen"
    if not (is_subprocess_ddp or isinstance(strategy, SingleDeviceStrategy | ModelParallelStrategy)):
        raise InputError("trainer.strategy must be auto or ddp, or else shard with --config configs/fsdp.yaml.")
    if trainer.precision not in ("32-true", "bf16-mixed"):
        raise InputError(
            f"trainer.precision must be 32-true or bf16-mixed, not {trainer.precision}: plain 16-bit weights lose "
            "small updates. For bf16 weights, use low_memory."
        )


def clone_trainer(template: Trainer, epoch_count: int) -> Trainer:
    """A trainer for fine-tuning, with the devices, precision and termination handler of `template`."""
    device, callbacks = template.strategy.root_device, template.callbacks  # type: ignore[attr-defined]
    return Trainer(
        accelerator=device.type,
        devices=template.device_ids if device.type == "cuda" else template.num_devices,
        num_nodes=template.num_nodes,
        strategy=ModelParallelStrategy() if is_sharded(template) else "auto",
        plugins=[environment] if (environment := getattr(template.strategy, "cluster_environment", None)) else None,
        precision=template.precision,
        max_epochs=epoch_count,
        gradient_clip_val=1.0,
        callbacks=[callback for callback in callbacks if isinstance(callback, TerminationHandler)],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=template.progress_bar_callback is not None,
    )


def _get_default_precision() -> str:
    """bf16 arithmetic on float32 weights where the hardware has it. Emulated bf16 is slower than float32."""
    if torch.cuda.is_available():
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = not torch.mps.is_available() and cpu_has_bf16()
    return "bf16-mixed" if is_native else "32-true"
