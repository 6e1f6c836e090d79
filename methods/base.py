"""The base class of every unlearning method."""

import random
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, get_args

import torch
from lightning import Callback, Trainer
from torch import Tensor

from unlearn.configurable import Configurable
from unlearn.data.datamodule import ForgetRetainDataModule
from unlearn.errors import InputError, check_choice, check_range
from unlearn.lm.adapters import add_lora, merge_lora
from unlearn.lm.encoding import Row
from unlearn.lm.loading import is_model_pair, load_config
from unlearn.lm.model import LanguageModel, Scores
from unlearn.lm.quantization import require_bitsandbytes
from unlearn.methods import losses
from unlearn.methods.early_stopping import StopWhenForgotten
from unlearn.methods.reference import RowFunction, build_reference_logits, build_reference_nll
from unlearn.training.loss_terms import LossTerm
from unlearn.training.memory_options import MemoryOptions, is_sharded
from unlearn.training.module import PackedTrainingModule
from unlearn.training.optimizers import Schedule

RetainLoss = Literal["none", "gd", "kl"]


class UnlearningMethod(Configurable, PackedTrainingModule):
    """Minimizes forget_weight × forget loss + retain_weight × retain loss. A method defines `forget_loss`.

    Args:
        pretrained: Hub name or directory of a causal language model, or of a LoRA adapter for one.
        learning_rate: AdamW's learning rate after the warm-up.
        schedule: A constant learning rate, as in the paper, or a linear decay to zero.
        weight_decay: AdamW's weight decay.
        warmup_epochs: Length of the linear warm-up.
        retain_loss: Cross-entropy (gd), KL from the model before unlearning (kl), or none. Default: the method's own.
        forget_weight: Weight of the forget loss.
        retain_weight: Weight of the retain loss.
        lora_rank: Train a LoRA adapter of this rank instead of all weights. It is merged on export.
        lora_alpha: LoRA's scale. Default: twice the rank.
        four_bit: Quantize the base weights to 4 bits. Requires lora_rank.
        stop_at_forget_esr: Stop after the first epoch in which the forget rows' ESR is at most this.
        stop_below_retain_esr: Stop after the first epoch in which the retain rows' ESR is below this.
        pack_tokens: Tokens in one forward pass. Lower it to save memory; the update stays the same.
        low_memory: bf16 weights with stochastic rounding, and 8-bit AdamW states: 6 bytes a parameter, not 16.
        activation_checkpointing: Recompute each block's activations in the backward pass, to save memory.
        seed: Seed for the method's random number generators.
    """

    name: ClassVar[str] = "unlearn"
    #: Whether `forget_loss` returns a value for each answer token, or for each row.
    per_token: ClassVar[bool] = True
    #: The output of the model before unlearning that `forget_loss` uses: `reference_nll`, `reference_logits` or none.
    needs_reference: ClassVar[Literal["nll", "logits"] | None] = None
    default_retain_loss: ClassVar[RetainLoss] = "gd"
    #: Whether `get_inference_model` pairs the trained model with the model before unlearning.
    is_two_model_system: ClassVar[bool] = False

    reference_nll: RowFunction
    reference_logits: RowFunction

    def __init__(
        self,
        pretrained: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
        learning_rate: float = 1e-5,
        schedule: Schedule = "constant",
        weight_decay: float = 0.01,
        warmup_epochs: float = 1.0,
        retain_loss: RetainLoss | None = None,
        forget_weight: float = 1.0,
        retain_weight: float = 1.0,
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        four_bit: bool = False,
        stop_at_forget_esr: float | None = None,
        stop_below_retain_esr: float | None = None,
        pack_tokens: int | None = None,
        seed: int = 0,
        low_memory: bool = False,
        activation_checkpointing: bool = False,
    ) -> None:
        memory_options = MemoryOptions(pack_tokens, low_memory, activation_checkpointing)
        super().__init__(learning_rate, schedule, weight_decay, warmup_epochs, memory_options, seed)
        self.retain_loss_name = retain_loss or self.default_retain_loss
        check_choice("retain_loss", self.retain_loss_name, get_args(RetainLoss))
        check_range("forget_weight", forget_weight, 0, above=True)
        check_range("retain_weight", retain_weight, 0)
        for option, value in {"lora_rank": lora_rank, "lora_alpha": lora_alpha}.items():
            check_range(option, 1 if value is None else value, 0, above=True)
        check_range("stop_at_forget_esr", stop_at_forget_esr or 0, 0, 1)
        check_range("stop_below_retain_esr", stop_below_retain_esr or 0, 0, 1)
        if four_bit and not lora_rank:
            raise InputError("four_bit needs lora_rank: 4-bit weights are not trainable.")
        if four_bit and low_memory:
            raise InputError("four_bit and low_memory are mutually exclusive: each sets the format of the weights.")
        if four_bit:
            require_bitsandbytes()
        if is_model_pair(pretrained):
            raise InputError(f"'{pretrained}' is a two-model system, which cannot be trained further. Use its base/.")
        self.pretrained = pretrained
        #: If `fit` fine-tunes first, the model that it starts from. `pretrained` is then the fine-tuned model.
        self.base_pretrained: str | None = None
        if self.uses_distillation:
            self.logit_copies = max(self.logit_copies, losses.KL_COPIES)
        self.forget_weight, self.retain_weight = forget_weight, retain_weight
        self.lora_rank, self.lora_alpha, self.four_bit = lora_rank, lora_alpha, four_bit
        self.stop_at_forget_esr, self.stop_below_retain_esr = stop_at_forget_esr, stop_below_retain_esr

    def forget_loss(self, rows: Sequence[Row]) -> Tensor:
        """The unreduced loss on a pack of forget rows: see `per_token`."""
        raise NotImplementedError

    def retain_loss(self, rows: Sequence[Row]) -> Tensor:
        """The loss on a pack of retain rows, one value for each answer token."""
        if self.retain_loss_name == "kl":
            return losses.kl_divergence(self.reference_logits(rows), self.score(rows).logits)
        return self.score(rows).token_nll

    def score(self, rows: Sequence[Row]) -> Scores:
        return self.lm.score(rows)

    def rng(self, row: Row) -> random.Random:
        """A random number generator that depends on `row` and the epoch, and not on batching."""
        return random.Random(f"{self.seed}/{self.current_epoch}/{row.ids}")

    def prepare(self, forget: list[Row], retain: list[Row]) -> None:
        """Runs once before training, on the model before unlearning, with the rows that training will sample."""
        if self.needs_reference == "nll":
            self.reference_nll = build_reference_nll(self.lm, forget)
        distillation_rows = forget * (self.needs_reference == "logits") + retain * (self.retain_loss_name == "kl")
        if distillation_rows:
            self.reference_logits = build_reference_logits(self.lm, distillation_rows)

    def adapt(self, lm: LanguageModel) -> None:
        """Change the model's structure, or freeze parts of it. Its weights may not be loaded yet."""
        if self.lora_rank:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(self.seed)
                lm.network = add_lora(lm.network, self.lora_rank, self.lora_alpha)

    def get_inference_model(self) -> LanguageModel:
        """The model to generate and score with, at the current training step."""
        return self.lm

    def release(self) -> None:
        """Free the memory of the models."""
        vars(self).pop("reference_logits", None)
        self.to("meta")

    def unlearned(self) -> LanguageModel:
        """The result, with adapters merged. Write it with `.save(directory)`."""
        self.lm.network = merge_lora(self.lm.network)
        return self.get_inference_model().eval()

    @property
    def other_models(self) -> list[str]:
        """Models of the same size that `prepare` loads, one at a time."""
        return []

    def bytes_beside(self, lm: LanguageModel) -> int:
        """For the memory estimate: bytes on each device in addition to weights, gradients and optimizer state."""
        return 0

    @property
    def uses_retain_rows(self) -> bool:
        return self.retain_loss_name != "none" and self.retain_weight > 0

    @property
    def uses_distillation(self) -> bool:
        return self.needs_reference == "logits" or self.retain_loss_name == "kl"

    def check_data(self, data: ForgetRetainDataModule) -> None:
        """Raise `InputError` for data that this method does not support. Runs before the model loads."""
        if not data.splits["retain"] and (self.uses_retain_rows or self.stop_below_retain_esr):
            raise InputError(f"{self.name} needs rows to retain. Give --data.retain, or --model.retain_loss none.")

    def check_model(self, config: Any) -> None:
        """Raise `InputError` for options that do not fit this Hugging Face config. Runs before the model loads."""

    def check_strategy(self, trainer: Trainer) -> None:
        if is_sharded(trainer) and self.four_bit:
            raise InputError("4-bit weights cannot be sharded. Use low_memory with lora_rank instead of four_bit.")

    def evaluates_during_training(self, trainer: Trainer) -> bool:
        return self.stop_at_forget_esr is not None or self.stop_below_retain_esr is not None or bool(trainer.loggers)

    @property
    def data(self) -> ForgetRetainDataModule:
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, ForgetRetainDataModule):
            raise InputError("Pass a ForgetRetainDataModule: trainer.fit(method, datamodule=data).")
        return data

    def get_loss_terms(self) -> list[LossTerm]:
        forget = LossTerm("forget", self.forget_loss, self.forget_weight, self.per_token)
        return [forget, LossTerm("retain", self.retain_loss, self.retain_weight)] if self.uses_retain_rows else [forget]

    def setup(self, stage: str) -> None:
        self.check_data(self.data)
        self.check_model(load_config(self.pretrained))
        self.check_strategy(self.trainer)

    def configure_model(self) -> None:
        if not hasattr(self, "lm"):
            self.lm = self.memory_options.load_model(
                self.pretrained, self.trainer, four_bit=self.four_bit, adapt=self.adapt
            )

    def configure_callbacks(self) -> list[Callback]:
        if not self.evaluates_during_training(self.trainer):
            return []
        return [
            StopWhenForgotten(self.get_inference_model, self.data, self.stop_at_forget_esr, self.stop_below_retain_esr)
        ]

    def precompute_reference(self) -> None:
        epochs = self.trainer.max_epochs
        forget, retain = (
            self.lm.encoder.encode_records(self.data.get_training_records(s, epochs)) for s in ("forget", "retain")
        )
        with self.trainer.precision_plugin.forward_context():
            self.prepare(forget, retain if self.uses_retain_rows else [])
