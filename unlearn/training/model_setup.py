"""Changes to a model before its first training step."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from lightning import Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn

from unlearn.lm import training_optimizations
from unlearn.lm.model import LanguageModel


def disable_dropout(model: nn.Module) -> None:
    """Dropout would add noise to targets and log-ratios that compare a model with itself."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name in ("attention_dropout", "dropout"):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)


@contextmanager
def use_training_optimizations(lm: LanguageModel, trainer: Trainer) -> Iterator[None]:
    """Sparse embedding gradients on a CPU, and compilation for a long run on a GPU."""
    with ExitStack() as stack:
        # Distributed strategies reduce dense gradients only.
        if lm.device.type == "cpu" and isinstance(trainer.strategy, SingleDeviceStrategy):
            stack.enter_context(training_optimizations.use_sparse_embedding_gradient(lm))
        work = trainer.estimated_stepping_batches * sum(parameter.numel() for parameter in lm.parameters())
        if lm.device.type == "cuda" and work >= training_optimizations.MIN_COMPILE_WORK:
            stack.enter_context(training_optimizations.compile_submodules(lm))
        yield
