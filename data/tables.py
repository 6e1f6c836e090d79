"""Conversion between records and `datasets` tables."""

from collections.abc import Iterable, Sequence

from datasets import Dataset, Features, List
from datasets import Value as Column

from unlearn.data.records import Record, Turn, Value

_STRING = Column("string")
_FEATURES = Features(
    **dict.fromkeys(("question", "answer", "subject", "kind", "origin", "layout"), _STRING),
    pii=List(_STRING),
    types=List(_STRING),
    history=List(List(_STRING)),
)


def to_table(records: Sequence[Record]) -> Dataset:
    """An in-memory table: personal data is never written to the `datasets` cache."""
    columns = {name: [getattr(record, name) for record in records] for name in _FEATURES if name != "types"}
    columns["types"] = [[value.type for value in record.pii] for record in records]
    columns["history"] = [[list(turn) for turn in record.history] for record in records]
    return Dataset.from_dict(columns, features=_FEATURES)


def from_table(table: Dataset, indices: Iterable[int]) -> list[Record]:
    records = []
    for row in (table[index] for index in indices):
        pii = tuple(map(Value, row.pop("pii"), row.pop("types")))
        history = tuple(Turn(*turn) for turn in row.pop("history"))
        records.append(Record(**row, pii=pii, history=history))
    return records
