import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from unlearn.data.datamodule import ForgetRetainDataModule
from unlearn.data.records import collect_values
from unlearn.errors import InputError, check_range
from unlearn.lm.encoding import Row
from unlearn.lm.loading import is_model_pair, load_encoder
from unlearn.lm.model import LanguageModel
from unlearn.lm.sharding import gather_full_tensor
from unlearn.methods import losses
from unlearn.methods.base import UnlearningMethod
from unlearn.methods.redact.preconditioner import Preconditioner, estimate_factor_bytes
from unlearn.methods.redact.targets import TokenTargets
from unlearn.methods.registry import register
from unlearn.training.optimizers import MomentumSGD

MAX_RELATIVE_STEP_LENGTH = 0.02  # A fraction of the trainable weights' norm. Only very small models reach it.
MIN_LOSS = 1e-4  # Below this, the loss and its gradient are rounding noise.


@register("redact")
class Redact(UnlearningMethod):
    """Makes a value's tokens as likely as those of unseen values, and preserves all other tokens.

    Args:
        base: The model before fine-tuning, which shows the predictable tokens. `fit` sets it if it fine-tunes.
        use_base: If false, use no base model.
        ceiling: Maximum target probability of a value's least likely token; without a base, of all but digits.
        overshoot: Subtracted from the decoys' log-odds, because training does not fully reach its targets.
        pull: Weight of the Huber loss on the true token's log-odds, which is added to the KL from the target.
        all_weights: Train every weight, not only the output projection of each block's MLP.
        depth: The fraction of the blocks, from the first, whose MLPs are trained. Later ones would only mask a value.
        directions: Number of principal input directions on the retain rows along which updates are damped; 0 for none.
        step: The fraction of the loss that the first step should remove, which sets the length of all steps.
            Null uses AdamW at `learning_rate`, as do `all_weights`, LoRA and GPT-2.
    """

    needs_reference = "logits"
    default_retain_loss = "kl"

    def __init__(
        self,
        base: str | None = None,
        use_base: bool = True,
        ceiling: float = 0.01,
        pull: float = 1.0,
        all_weights: bool = False,
        depth: float = 0.66,
        directions: int = 512,
        step: float | None = 0.7,
        overshoot: float = 0.5,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_range("ceiling", ceiling, 0, 0.5, above=True)
        check_range("directions", directions, 0)
        check_range("depth", depth, 0, 1, above=True)
        check_range("pull", pull, 0)
        check_range("overshoot", overshoot, 0)
        check_range("step", 1 if step is None else step, 0, 1, above=True)
        self.step, self.step_length = step, 0.0
        self.base, self.use_base, self.ceiling, self.overshoot = base, use_base, ceiling, overshoot
        self.decoy_quantiles, self.quantiles_epoch = torch.empty(0), -1
        self.pull, self.all_weights, self.depth, self.directions = pull, all_weights, depth, directions

    @property
    def other_models(self) -> list[str]:
        base = self.base or self.base_pretrained
        return [base] if base and self.use_base else []

    def bytes_beside(self, lm: LanguageModel) -> int:
        return sum(estimate_factor_bytes(layer, self.directions) for layer in self._find_preconditioned_layers(lm))

    def adapt(self, lm: LanguageModel) -> None:
        super().adapt(lm)
        if projections := self._find_down_projections(lm):
            lm.requires_grad_(False)
            for layer in projections:
                layer.requires_grad_()

    def check_data(self, data: ForgetRetainDataModule) -> None:
        super().check_data(data)
        if not any(record.pii for record in data.splits["forget"]):
            raise InputError("redact changes only a row's values, and the forget rows have none. List them as 'pii'.")

    def check_model(self, config: Any) -> None:
        for base in self.other_models:
            if is_model_pair(base):
                raise InputError(f"The base model '{base}' is a two-model system, whose weights still encode the data.")
            if load_encoder(base).tokenizer.get_vocab() != load_encoder(self.pretrained).tokenizer.get_vocab():
                raise InputError(f"The base model '{base}' has a different vocabulary from '{self.pretrained}'.")

    def prepare(self, forget: list[Row], retain: list[Row]) -> None:
        lm, data = self.lm, self.data
        values = collect_values(data.get_records("forget", "retain"))
        self.targets = TokenTargets(lm.encoder, data.get_training_records("forget"), values, self.ceiling, self.seed)
        for base in self.other_models:
            self.targets.calibrate_percentiles(
                self.memory_options.load_model(base, self.trainer, four_bit=self.four_bit).to(lm.device)
            )
        super().prepare(forget, retain)
        records = data.get_training_records("retain", self.trainer.max_epochs) if retain else []
        self.synthetic_rows = set(lm.encoder.encode_records(record for record in records if record.is_synthetic))
        self.preconditioner = Preconditioner(lm, self._find_preconditioned_layers(lm), retain, self.directions)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """Rescore the decoys in each epoch: they become likelier as the true values become less likely."""
        if self.quantiles_epoch != self.current_epoch:
            with self.trainer.precision_plugin.forward_context():
                self.decoy_quantiles = self.targets.compute_decoy_quantiles(self.lm)
            self.quantiles_epoch = self.current_epoch

    def build_optimizer(self, parameters: Sequence[Tensor]) -> torch.optim.Optimizer:
        return MomentumSGD(parameters) if self._uses_normalized_steps else super().build_optimizer(parameters)

    def configure_gradient_clipping(self, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        """A normalized step is not clipped. Its length is `step_length`, and at most the Polyak step to zero loss."""
        slope = self.preconditioner.precondition_gradients()
        if not self._uses_normalized_steps:
            return super().configure_gradient_clipping(optimizer, *args, **kwargs)
        super().configure_gradient_clipping(optimizer)
        polyak_length = self.step_loss / slope if self.step_loss > MIN_LOSS and slope else 0.0
        if not self.step_length:
            weights = [layer.weight for layer in self._find_preconditioned_layers(self.lm)]
            weight_norm = float(gather_full_tensor(nn.utils.get_total_norm(weights)))
            self.step_length = min((self.step or 0) * polyak_length, MAX_RELATIVE_STEP_LENGTH * weight_norm)
        for weight in self.lm.parameters():
            if weight.grad is not None:
                weight.grad.mul_(min(self.step_length, polyak_length) / (slope or 1))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["step_length"] = self.step_length
        checkpoint["lookalike_odds"] = self.quantiles_epoch, self.decoy_quantiles.tolist()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.quantiles_epoch, quantiles = checkpoint["lookalike_odds"]
        self.step_length, self.decoy_quantiles = checkpoint["step_length"], torch.tensor(quantiles)

    def forget_loss(self, rows: Sequence[Row]) -> Tensor:
        quantiles = self.decoy_quantiles - self.overshoot
        return self._compute_loss(rows, torch.cat([self.targets.compute_targets(row, quantiles) for row in rows]))

    def retain_loss(self, rows: Sequence[Row]) -> Tensor:
        """The values of synthetic rows are masked, because the reference may predict a real person's values there."""
        if self.retain_loss_name != "kl":
            return super().retain_loss(rows)
        mask = [
            position not in row.values or row not in self.synthetic_rows
            for row in rows
            for position in range(row.start, len(row.ids))
        ]
        loss = self._compute_loss(rows, torch.full((len(mask),), torch.inf))
        return loss * loss.new_tensor(mask)

    def _compute_loss(self, rows: Sequence[Row], targets: Tensor) -> Tensor:
        scores, targets = self.score(rows), targets.to(self.device)
        return losses.redact(scores.logits, self.reference_logits(rows), scores.labels, targets, self.pull)

    @property
    def _uses_normalized_steps(self) -> bool:
        return bool(self.step and self._find_preconditioned_layers(self.lm))

    def _find_preconditioned_layers(self, lm: LanguageModel) -> list[nn.Linear]:
        return [layer for layer in self._find_down_projections(lm) if isinstance(layer, nn.Linear)]

    def _find_down_projections(self, lm: LanguageModel) -> list[nn.Module]:
        """The only layers to train, if any. Experts are excluded, because each receives only some of the tokens."""
        if self.all_weights or self.lora_rank:
            return []
        layers, width = lm.blocks[: math.ceil(self.depth * len(lm.blocks))].named_modules(), lm.config.hidden_size
        return [layer for name, layer in layers if _is_down_projection(layer, width) and "expert" not in name]


def _is_down_projection(layer: nn.Module, hidden_size: int) -> bool:
    """GPT-2's Conv1D names its sizes `nx` and `nf`."""
    in_features = getattr(layer, "in_features", getattr(layer, "nx", 0))
    out_features = getattr(layer, "out_features", getattr(layer, "nf", 0))
    return in_features > out_features == hidden_size
