"""Track the peak number of bytes allocated for tensors, both real and fake."""

import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.distributed._tools.common_utils import get_untyped_storages
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class TensorMemoryTracker(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.storage_bytes: dict[int, int] = {}
        self.allocated = self.peak = 0
        self.fake_mode = torch._guards.active_fake_mode()

    def record_storage(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self.storage_bytes:
            weakref.finalize(storage, self._release_storage, id(storage))
        self.allocated += storage.nbytes() - self.storage_bytes.get(id(storage), 0)
        self.storage_bytes[id(storage)] = storage.nbytes()
        self.peak = max(self.peak, self.allocated)

    def _release_storage(self, storage_id: int) -> None:
        self.allocated -= self.storage_bytes.pop(storage_id)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # DTensor dispatches the operation again on its local shards.
        result = func(*args, **(kwargs or {}))
        # DTensor infers shapes on unsharded fake tensors, which allocate no memory.
        if torch._guards.active_fake_mode() is self.fake_mode and not _is_inferring_shapes():
            for tensor in tree_leaves(result):
                if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                    for storage in get_untyped_storages(tensor):
                        self.record_storage(storage)
        return result


def _is_inferring_shapes() -> bool:
    frame = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_filename.endswith("_sharding_prop.py"):
            return True
    return False


@contextmanager
def track_tensor_memory() -> Iterator[TensorMemoryTracker]:
    original_resize = torch.UntypedStorage.resize_

    def resize_and_record(storage: torch.UntypedStorage, size: int) -> None:  # FSDP frees weights by resizing.
        original_resize(storage, size)
        tracker.record_storage(storage)

    with TensorMemoryTracker() as tracker, patch.object(torch.UntypedStorage, "resize_", resize_and_record):
        yield tracker
