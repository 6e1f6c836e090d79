"""The forget/retain DataModule."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from datasets import DatasetDict
from lightning import LightningDataModule

from unlearn.configurable import Configurable
from unlearn.data.io.parsing import normalize_records, read_records, require_people
from unlearn.data.records import Record, find_spans, group_by_person
from unlearn.data.registry import DATASET_REGISTRY, load_dataset
from unlearn.data.sampler import StepLoader
from unlearn.data.splits import SPLIT_NAMES, Splits, check_disjoint, split_by_person
from unlearn.data.synthetic.dataset import (
    BUILT_IN_DATASET,
    DEFAULT_PERSON_COUNT,
    DEFAULT_ROWS_PER_PERSON,
    generate_records,
    load_general_records,
)
from unlearn.data.tables import from_table, to_table
from unlearn.data.templates import add_forms, build_training_forms
from unlearn.errors import InputError, check_range


class ForgetRetainDataModule(Configurable, LightningDataModule):
    """Pairs each batch of forget rows with newly sampled retain rows. Without data, it uses the built-in people.

    Args:
        forget: File with the rows to forget.
        retain: File with rows about other people, trained on to preserve utility.
        test_retain: File with rows about people held out from unlearning, used to measure utility.
        pool: Files whose people are split at random, instead of the three above.
        people: Number of built-in people to generate (20), or of people to take from the pool (all).
        rows_per_person: Number of rows for each built-in person.
        forget_people: Number of built-in or pooled people to forget. Default: a tenth of those not in test-retain.
        test_retain_people: Number of built-in or pooled people in test-retain. Default: a ninth.
        batch_size: Forget rows in a batch, over all devices. Gradient accumulation multiplies it.
        inverted_rows: Also unlearn and retain each row's inverted form, from the training template.
        require_person: Reject forget rows without a subject. Disable for `permu` with `subject: msm`.
        seed: Random seed for the built-in people, the data set, the split and the order of rows.
        training_forms: Also unlearn and retain a reworded, an inverted and the one-hop forms, from training templates.
        columns: The files' column names for question and answer, messages, text, subject or pii, if non-standard.
        pool_rows: Number of rows to take from each pooled person. Default: all.
        general_rows: Also retain 32 general-knowledge rows, which no audit uses.
        dataset: A registered data set's name, or a loader's class path, instead of files. It gives a pool or splits.
    """

    def __init__(
        self,
        forget: str | Path | None = None,
        retain: str | Path | None = None,
        test_retain: str | Path | None = None,
        pool: list[str] | None = None,
        people: int | None = None,
        rows_per_person: int = DEFAULT_ROWS_PER_PERSON,
        forget_people: int | None = None,
        test_retain_people: int | None = None,
        batch_size: int = 8,
        inverted_rows: bool = False,
        require_person: bool = True,
        seed: int = 0,
        training_forms: bool = False,
        columns: dict[str, str] | None = None,
        pool_rows: int | None = None,
        general_rows: bool = False,
        dataset: str | None = None,
    ) -> None:
        super().__init__()
        check_range("batch_size", batch_size, 1)
        check_range("pool_rows", 1 if pool_rows is None else pool_rows, 1)
        if people is not None:
            check_range("people", people, 3)
        if (retain or test_retain) and not forget:
            raise InputError("data.retain and data.test_retain need data.forget, the file with the rows to forget.")
        if forget and pool:
            raise InputError("Give either data.forget or data.pool, not both.")
        if "" in (forget, retain, test_retain):
            raise InputError("data.forget, data.retain and data.test_retain must not be empty strings.")
        if dataset is not None:
            if forget or pool:
                raise InputError(f"Give either data.dataset or data.{'forget' if forget else 'pool'}, not both.")
            DATASET_REGISTRY.resolve(dataset)  # An unknown name fails here, but the records are loaded on first use.
        self.files = {"forget": forget, "retain": retain, "test_retain": test_retain}
        self.pool, self.people, self.rows_per_person, self.pool_rows = pool, people, rows_per_person, pool_rows
        self.forget_people, self.test_retain_people = forget_people, test_retain_people
        self.batch_size, self.inverted_rows, self.seed = batch_size, inverted_rows, seed
        self.require_person, self.training_forms, self.columns = require_person, training_forms, columns
        self.general_rows, self.dataset = general_rows, dataset
        self.is_in_memory = False

    @classmethod
    def from_records(
        cls, forget: Iterable[Record], retain: Iterable[Record] = (), test_retain: Iterable[Record] = (), **options: Any
    ) -> Self:
        """Build from records in memory, which are validated and completed like the rows of files.

        `options` are the constructor's other parameters.
        """
        module = cls._create_in_memory(options)
        inputs = zip(SPLIT_NAMES, (forget, retain, test_retain), strict=True)
        splits = {split: normalize_records(records, f"{split} records") for split, records in inputs}
        if not splits["forget"]:
            raise InputError("forget has 0 records; at least 1 is required.")
        module.splits = module._complete_splits(splits)
        return module

    @classmethod
    def from_splits(cls, splits: Splits, **options: Any) -> Self:
        """Build from already normalized records, without adding forms."""
        check_disjoint(splits)
        module = cls._create_in_memory(options)
        module.splits = splits
        return module

    @classmethod
    def _create_in_memory(cls, options: dict[str, Any]) -> Self:
        for name in (*SPLIT_NAMES, "pool", "dataset"):
            if options.get(name):
                raise InputError(f"Give either records in memory or data.{name}, not both.")
        module = cls(**options)
        module.is_in_memory = True
        return module

    def rebuild(self, **changes: Any) -> Self:
        """Records in memory are no constructor argument, so they are passed on explicitly."""
        if self.is_in_memory:
            return self.from_splits(self.splits, **self.get_init_args() | changes)
        return super().rebuild(**changes)

    @property
    def is_built_in(self) -> bool:
        """Whether the data is the synthetic people, the only data that is memorized by default."""
        return not (self.is_in_memory or self.files["forget"] or self.pool) and self.dataset in (None, BUILT_IN_DATASET)

    @property
    def paths(self) -> list[str | Path]:
        return [*filter(None, self.files.values()), *(self.pool or ())]

    def get_records(self, *splits: str) -> list[Record]:
        return [record for split in splits for record in self.splits[split]]

    @cached_property
    def splits(self) -> Splits:
        """The validated records of `forget`, `retain` and `test_retain`, each with all its forms."""
        if self.is_built_in:
            records = generate_records(self.people or DEFAULT_PERSON_COUNT, self.rows_per_person, self.seed)
        else:
            data = self._load_data()
            if isinstance(data, dict):
                return self._complete_splits(data)
            records = self._select_from_pool(data)
        return split_by_person(records, self.seed, self.forget_people, self.test_retain_people)

    @cached_property
    def tables(self) -> DatasetDict:
        """The training data of unlearning, which excludes test forms and test-retain people."""
        rows = {
            split: [form for row in self.splits[split] for form in self._select_training_forms(row, split)]
            for split in ("forget", "retain")
        }
        if self.general_rows:
            names = {row.subject for row in self.splits["forget"]} - {""}
            rows["retain"][:0] = [
                row for row in load_general_records() if not any(find_spans(row.answer, name) for name in names)
            ]
        return DatasetDict({split: to_table(records) for split, records in rows.items()})

    def get_training_records(self, split: str, epochs: int | None = None) -> list[Record]:
        """The records of `split` that the first `epochs` epochs sample, or all of them."""
        table = self.tables[split]
        if epochs is None or not 0 <= epochs * len(self.tables["forget"]) < len(table):
            return from_table(table, range(len(table)))
        loader = self.train_dataloader()
        return from_table(
            table, (index for epoch in range(epochs) for index in loader.sample_row_indices(split, epoch))
        )

    def train_dataloader(self) -> StepLoader:
        if self.trainer is None:
            return StepLoader(self.tables, self.batch_size, self.seed)
        accumulation, rank = self.trainer.accumulate_grad_batches, self.trainer.global_rank
        return StepLoader(self.tables, self.batch_size, self.seed, accumulation, rank, self.trainer.world_size)

    def _select_training_forms(self, row: Record, split: str) -> list[Record]:
        if self.training_forms:
            return [row, *build_training_forms(row, anonymize=split == "forget")]
        return row.get_forms("direct", "train_inverted") if self.inverted_rows else [row]

    def _load_data(self) -> list[Record] | Splits:
        if self.dataset:
            return load_dataset(self.dataset, self.seed)
        if self.pool:
            return [record for path in self.pool for record in read_records(path, self.columns)]
        return {split: read_records(path, self.columns) if path else [] for split, path in self.files.items()}

    def _complete_splits(self, splits: Splits) -> Splits:
        if self.require_person:
            require_people(splits["forget"])
        check_disjoint(splits)
        return {split: add_forms(records) for split, records in splits.items()}

    def _select_from_pool(self, records: list[Record]) -> list[Record]:
        require_people(records)
        people = list(group_by_person(records).values())
        check_range("people", self.people or len(people), 1, len(people))
        return add_forms(row for rows in people[: self.people] for row in rows[: self.pool_rows])
