"""The base class of methods that train an assistant and leave the original model unchanged."""

from typing import Any, ClassVar

from unlearn.lm.model import LanguageModel
from unlearn.methods.base import UnlearningMethod


class TwoModelMethod(UnlearningMethod):
    """Trains an assistant, which `get_inference_model` combines with the result of `load_reference_model`."""

    is_two_model_system: ClassVar[bool] = True

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._reference_models: list[LanguageModel] = []  # A list, so that torch does not register it as a submodule.

    def load_reference_model(self) -> LanguageModel:
        """A frozen copy of the model before unlearning, loaded on first use."""
        if not self._reference_models:
            model = self.memory_options.load_model(self.pretrained, self.trainer)
            self._reference_models.append(model.requires_grad_(False))
        return self._reference_models[0].to(self.lm.device)

    def release(self) -> None:
        self._reference_models.clear()
        super().release()
