"""Selects the rows of each training step. Their order depends only on the seed and the epoch."""

import math
import random
from collections.abc import Iterator, Mapping

from datasets import DatasetDict

from unlearn.data.records import Record
from unlearn.data.tables import from_table


class Batch:
    """One micro-batch of an optimizer step: its `local_records` and all `step_records`, each by split.

    Losses are averaged over `step_records`, so the update is the same for any gradient accumulation and world size.
    """

    def __init__(self, step_records: dict[str, list[Record]], index: int = 0, micro_batch_count: int = 1) -> None:
        self.step_records, self.index, self.micro_batch_count = step_records, index, micro_batch_count
        self.local_records = {split: rows[index::micro_batch_count] for split, rows in step_records.items()}


class StepLoader:
    """An epoch is one pass over the first table. Each step samples the same number of rows from every table.

    The number of batches in an epoch does not depend on `world_size`, so a state dict is valid for any world size.
    """

    def __init__(
        self, tables: DatasetDict, batch_size: int, seed: int, accumulation: int = 1, rank: int = 0, world_size: int = 1
    ) -> None:
        self.tables, self.seed, self.epoch = tables, seed, 0
        self.step_row_count = batch_size * accumulation
        self.epoch_row_count = len(next(iter(tables.values())))
        self.micro_batch_count = accumulation * world_size
        self.local_indices = range(rank, self.micro_batch_count, world_size)
        self.sampler = self  # Lightning calls `sampler.set_epoch` before each epoch.
        self._batch_index, self._is_resuming = 0, False

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def state_dict(self) -> dict[str, int]:
        """`batch_index` is the index, within the epoch, of the next batch to yield."""
        return {"epoch": self.epoch, "batch_index": self._batch_index}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """The next iteration starts at `batch_index`, and later ones at 0."""
        self.epoch, self._batch_index, self._is_resuming = state["epoch"], state["batch_index"], True

    def __len__(self) -> int:
        return math.ceil(self.epoch_row_count / self.step_row_count) * len(self.local_indices)

    def __iter__(self) -> Iterator[Batch]:
        # A generator, because Lightning creates the iterator before it sets the epoch and restores the state.
        start_index, self._is_resuming = self._batch_index if self._is_resuming else 0, False
        for index, batch in enumerate(self._generate_batches()):
            if index >= start_index:
                self._batch_index = index + 1
                yield batch

    def _generate_batches(self) -> Iterator[Batch]:
        row_indices = {split: self.sample_row_indices(split, self.epoch) for split in self.tables}
        for start in range(0, self.epoch_row_count, self.step_row_count):
            step = slice(start, start + self.step_row_count)
            step_records = {split: from_table(table, row_indices[split][step]) for split, table in self.tables.items()}
            for index in self.local_indices:
                yield Batch(step_records, index, self.micro_batch_count)

    def sample_row_indices(self, split: str, epoch: int) -> list[int]:
        """The row indices of `epoch`: a slice of concatenated permutations, so no row repeats before all are used."""
        row_count = len(self.tables[split])
        if not row_count:
            return []
        first_cycle, offset = divmod(epoch * self.epoch_row_count, row_count)
        indices: list[int] = []
        for cycle in range(first_cycle, first_cycle + math.ceil((offset + self.epoch_row_count) / row_count)):
            indices += random.Random(f"{self.seed}/{split}/{cycle}").sample(range(row_count), row_count)
        return indices[offset : offset + self.epoch_row_count]
