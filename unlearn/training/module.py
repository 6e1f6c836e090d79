"""The LightningModule that unlearning and fine-tuning share."""

import math
import random
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, get_args

import torch
from lightning import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor

from unlearn.data.sampler import Batch
from unlearn.errors import RunError, check_choice, check_range
from unlearn.lm.cpu_kernels import use_fast_matmul
from unlearn.lm.model import LanguageModel
from unlearn.lm.training_optimizations import enable_activation_checkpointing
from unlearn.training import checkpoint_state
from unlearn.training.gradients import check_finite, clip_gradients
from unlearn.training.loss_terms import LossTerm, plan_packs
from unlearn.training.memory_options import MemoryOptions
from unlearn.training.model_setup import disable_dropout, use_training_optimizations
from unlearn.training.optimizers import Schedule, build_adamw, build_scheduler


class PackedTrainingModule(LightningModule):
    """Minimizes the sum of its loss terms. Each pack has its own backward pass, which bounds the activation memory."""

    lm: LanguageModel
    #: For the memory estimate: the peak number of float32 tensors in the loss that have the size of a pack's logits.
    logit_copies: float = 3

    def __init__(
        self,
        learning_rate: float,
        schedule: Schedule,
        weight_decay: float,
        warmup_epochs: float,
        memory_options: MemoryOptions,
        seed: int,
    ) -> None:
        super().__init__()
        check_range("learning_rate", learning_rate, 0, 1, above=True)
        check_range("weight_decay", weight_decay, 0, 1)
        check_range("warmup_epochs", warmup_epochs, 0)
        check_choice("schedule", schedule, get_args(Schedule))
        self.learning_rate, self.weight_decay, self.warmup_epochs = learning_rate, weight_decay, warmup_epochs
        self.schedule, self.memory_options, self.seed = schedule, memory_options, seed
        self.strict_loading = False  # A checkpoint omits frozen weights.
        self.step_loss = 0.0  # The objective of the current step, accumulated over micro-batches and ranks.
        self._deferred_weights: dict[str, Tensor] = {}
        self._optimizations = ExitStack()

    def get_loss_terms(self) -> list[LossTerm]:
        raise NotImplementedError

    def precompute_reference(self) -> None:
        """Runs before the first step, and before a checkpoint's weights are restored."""

    def build_optimizer(self, parameters: Sequence[Tensor]) -> torch.optim.Optimizer:
        return build_adamw(parameters, self.learning_rate, self.weight_decay, self.memory_options.low_memory)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = self.build_optimizer([parameter for parameter in self.lm.parameters() if parameter.requires_grad])
        step_count = self.trainer.estimated_stepping_batches
        steps_per_epoch = math.ceil(self.trainer.num_training_batches / self.trainer.accumulate_grad_batches)
        scheduler = build_scheduler(optimizer, self.schedule, self.warmup_epochs * steps_per_epoch, step_count)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_fit_start(self) -> None:
        disable_dropout(self.lm.train())
        self.precompute_reference()
        self.load_state_dict(self._deferred_weights, strict=False)
        self._deferred_weights = {}
        if self.memory_options.activation_checkpointing:
            enable_activation_checkpointing(self.lm)

    def on_train_start(self) -> None:
        # Lightning restores a loader's state only as it creates the loader, and `estimated_stepping_batches` makes it
        # create the loader before the checkpoint's loop state is read.
        self.trainer.fit_loop._load_combined_loader_states()
        self._optimizations.enter_context(use_training_optimizations(self.lm, self.trainer))

    def on_train_end(self) -> None:
        self._optimizations.close()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        _seed_step(self.seed, self.global_step, batch.index)
        terms, trainer = self.get_loss_terms(), self.trainer
        packs = plan_packs(self.lm, terms, batch)
        local_means = {term.split: torch.zeros((), device=self.device) for term in terms}
        for number, pack in enumerate(packs, 1):
            pack_loss = pack.compute_loss(type(self).__name__)
            local_means[pack.term.split] += pack_loss.detach()
            loss = pack.term.weight * pack_loss
            if number < len(packs):  # Lightning runs the last backward pass, and synchronizes the gradients in it.
                with torch.autocast(self.device.type, enabled=False):
                    trainer.strategy.backward(loss / trainer.accumulate_grad_batches, trainer.optimizers[0])
        for term in terms:
            mean = trainer.strategy.reduce(local_means[term.split])  # Before the check, so that all ranks raise.
            self.step_loss += term.weight * float(mean) / trainer.accumulate_grad_batches
            check_finite(mean, f"{term.split} loss", self.global_step + 1)
            self.log(f"train/{term.split}_loss", mean, prog_bar=True, logger=bool(self.loggers), batch_size=1)
        return loss

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        with use_fast_matmul(self.lm.device, self.lm.dtype):
            super().backward(loss, *args, **kwargs)

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Lightning's default does not clip for a fused optimizer, and continues after a non-finite gradient."""
        if getattr(self.trainer.precision_plugin, "scaler", None):
            raise RunError("float16 is not supported. Use --trainer.precision bf16-mixed or 32-true.")
        clip_gradients(self.lm, gradient_clip_val, gradient_clip_algorithm, self.global_step + 1)
        _seed_step(self.seed, self.global_step, "rounding")  # Equal on all ranks, or their replicas would diverge.

    def optimizer_zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Lightning calls this after `training_step`, where it would discard the gradients of the earlier packs."""

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        self.lm.zero_grad()
        self.step_loss = 0.0

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state_dict = super().state_dict(*args, **kwargs)
        return checkpoint_state.remove_frozen_weights(state_dict, self, kwargs.get("prefix", ""))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint_state.migrate_loader_state(checkpoint)
        checkpoint_state.align_loader_state(checkpoint)
        # The weights must load after `precompute_reference`. For a sharded model, Lightning already does that.
        if not self.trainer.strategy.restore_checkpoint_after_setup:
            self._deferred_weights = checkpoint_state.extract_weights(checkpoint, self.state_dict())


def _seed_step(seed: int, step: int, stream: int | str) -> None:
    """Make torch's generator independent of earlier steps, so that a resumed run samples the same values."""
    torch.manual_seed(random.Random(f"{seed}/{step}/{stream}").getrandbits(63))
