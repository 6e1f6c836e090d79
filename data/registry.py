"""Data sets as plug-ins: by name, class path or entry point."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from unlearn.data.io.parsing import normalize_records
from unlearn.data.records import Record
from unlearn.data.splits import SPLIT_NAMES, Splits
from unlearn.errors import InputError
from unlearn.registry import Registry

DatasetLoader = Callable[[int], Iterable[Record] | Mapping[str, Iterable[Record]]]


def _is_loader(item: Any) -> bool:
    try:
        inspect.signature(item).bind(0)
    except (TypeError, ValueError):
        return False
    return hasattr(item, "__qualname__")  # The registry identifies an item by its qualified name.


DATASET_REGISTRY = Registry[DatasetLoader](
    "data set", "unlearn.datasets", "a function that takes a seed", _is_loader, ["unlearn.data.synthetic.dataset"]
)


def register_dataset[Loader: DatasetLoader](name: str) -> Callable[[Loader], Loader]:
    """Make a function `(seed) -> records` available as `--data.dataset NAME`.

    An iterable of records is a pool, which is split by person like `data.pool`. A mapping gives the splits:
    `forget`, and optionally `retain` and `test_retain`. Every rank calls the function, so the same seed must
    give the same records.
    """

    def register_loader(loader: Loader) -> Loader:
        DATASET_REGISTRY.add(name, loader)
        return loader

    return register_loader


def load_dataset(reference: str, seed: int) -> list[Record] | Splits:
    """The normalized pool or splits of a data set. `reference` is a registered name or a class path."""
    name, loader = DATASET_REGISTRY.resolve(reference)
    data, source_name = loader(seed), f"data set {name}"
    if not isinstance(data, Mapping):
        if not (records := normalize_records(data, source_name)):
            raise InputError(f"{source_name}: the function returned 0 records.")
        return records
    if unknown_keys := data.keys() - SPLIT_NAMES:  # They are not quoted, as they may be people's names.
        raise InputError(
            f"{source_name}: the mapping's keys must be among {', '.join(SPLIT_NAMES)}, "
            f"but it has {len(unknown_keys)} more."
        )
    splits = {split: normalize_records(data.get(split, ()), f"{source_name}, split {split}") for split in SPLIT_NAMES}
    if not splits["forget"]:
        raise InputError(f"{source_name}: the split forget has 0 records; at least 1 is required.")
    return splits
