"""Records, their readers, data set plug-ins, the synthetic benchmark and the forget/retain DataModule."""

from unlearn.data.io.parsing import read_records
from unlearn.data.records import Record, Value
from unlearn.data.registry import register_dataset

__all__ = ["Record", "Value", "read_records", "register_dataset"]
