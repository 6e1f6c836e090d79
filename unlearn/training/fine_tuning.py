"""Fine-tuning on the data, which produces a model to unlearn from."""

from collections.abc import Iterable
from dataclasses import dataclass

from datasets import DatasetDict

from unlearn.data.records import Record
from unlearn.data.sampler import StepLoader
from unlearn.data.synthetic.dataset import load_general_records
from unlearn.data.tables import to_table
from unlearn.errors import check_range
from unlearn.lm.model import LanguageModel
from unlearn.training.loss_terms import LossTerm
from unlearn.training.memory_options import MemoryOptions
from unlearn.training.module import PackedTrainingModule

WEIGHT_DECAY = 0.01


@dataclass(frozen=True)
class FineTuningConfig:
    """Hyperparameters of fine-tuning.

    Args:
        epochs: Passes over the rows.
        learning_rate: Peak learning rate, reached after the warm-up and then decayed linearly to zero.
        warmup_epochs: Length of the warm-up.
        batch_size: Rows in a step.
        rewordings: Reworded forms of each row to train on, in addition to it and its inverted and one-hop forms.
        general_rows: Mix in 32 general-knowledge rows. Without them a small model answers everything with PII.
        seed: Seed for the order of rows.
    """

    epochs: int = 7
    learning_rate: float = 4e-4
    warmup_epochs: float = 0.5
    batch_size: int = 12
    rewordings: int = 1
    general_rows: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        check_range("recipe.epochs", self.epochs, 1)
        check_range("recipe.learning_rate", self.learning_rate, 0, 1, above=True)
        check_range("recipe.warmup_epochs", self.warmup_epochs, 0)
        check_range("recipe.batch_size", self.batch_size, 1)
        check_range("recipe.rewordings", self.rewordings, 0, 5)

    def select_records(self, records: Iterable[Record]) -> list[Record]:
        """Each row with its training forms. Test forms are never included."""
        rows = []
        # Sorted, so that another split of the same people finds the same cached model.
        for record in sorted(records, key=lambda record: (record.person, record.question, record.answer)):
            rows += record.get_forms("direct", "train_inverted", "train_one_hop")
            rows += record.get_forms("train_reworded")[: self.rewordings]
        return rows + (load_general_records() if self.general_rows else [])


class FineTuningModule(PackedTrainingModule):
    """Supervised fine-tuning on the answer tokens."""

    def __init__(
        self, lm: LanguageModel, rows: list[Record], recipe: FineTuningConfig, memory_options: MemoryOptions
    ) -> None:
        super().__init__(
            recipe.learning_rate, "linear", WEIGHT_DECAY, recipe.warmup_epochs, memory_options, recipe.seed
        )
        self.lm, self.recipe = lm, recipe
        self.tables = DatasetDict({"memorize": to_table(rows)})

    def configure_model(self) -> None:
        """ModelParallelStrategy requires this hook, but the model is already sharded."""

    def get_loss_terms(self) -> list[LossTerm]:
        return [LossTerm("memorize", lambda rows: self.lm.score(rows).token_nll)]

    def train_dataloader(self) -> StepLoader:
        rank, world_size = self.trainer.global_rank, self.trainer.world_size
        return StepLoader(self.tables, self.recipe.batch_size, self.recipe.seed, rank=rank, world_size=world_size)
