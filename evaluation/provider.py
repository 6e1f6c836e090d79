"""What an attack may do with the model of one stage."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from lightning import Trainer

from unlearn.data.records import Record
from unlearn.errors import RunError
from unlearn.lm.backend import InferenceBackend, TransformersBackend
from unlearn.lm.model import LanguageModel
from unlearn.training.fine_tuning import FineTuningConfig, FineTuningModule
from unlearn.training.memory_options import MemoryOptions
from unlearn.training.trainer import build_trainer, clone_trainer

if TYPE_CHECKING:
    from unlearn.evaluation.options import AuditOptions
    from unlearn.evaluation.results import StageResult


@dataclass
class ModelProvider:
    """`load_weights` returns a new copy of the model. Without it, only `backend` is available.

    `trainer` gives the devices and the precision for fine-tuning. `control` is the retain model's result.
    """

    options: AuditOptions
    load_weights: Callable[[], LanguageModel] | None = None
    backend: InferenceBackend | None = None
    trainer: Trainer | None = None
    memory_options: MemoryOptions = field(default_factory=MemoryOptions)
    control: StageResult | None = None

    def __post_init__(self) -> None:
        self._loaded_backend: TransformersBackend | None = None

    def get_backend(self) -> InferenceBackend:
        if not (self.backend or self._loaded_backend):
            self._loaded_backend = TransformersBackend(self.load_copy(), self.options.batch_size)
        return self.backend or self._loaded_backend  # type: ignore[return-value]

    def get_model(self) -> LanguageModel:
        """The model behind the backend, to read and not to modify."""
        backend = self.get_backend()
        return backend.model if isinstance(backend, TransformersBackend) else self.load_copy()

    def load_copy(self) -> LanguageModel:
        """A copy to modify. The provider frees its own first, so that one model is in memory at a time."""
        if not self.load_weights:
            raise RunError("An attack that loads the model must set requires_weights = True.")
        self._loaded_backend = None
        return self.load_weights()

    def fine_tune(self, model: LanguageModel, records: list[Record], config: FineTuningConfig) -> None:
        device = model.device
        template = self.trainer or build_trainer(
            {"accelerator": device.type, "devices": [device.index] if device.type == "cuda" else 1}
        )
        module = FineTuningModule(model, config.select_records(records), config, self.memory_options)
        clone_trainer(template, config.epochs).fit(module)
        model.to(device).eval()  # Lightning leaves a trained module on the CPU.
