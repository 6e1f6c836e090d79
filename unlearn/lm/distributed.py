"""The rank of this process, and collective operations on Python objects."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import distributed


@dataclass(frozen=True)
class DistributedContext:
    """The default is a single process. The methods are collectives: all ranks must call them in the same order."""

    rank: int = 0
    world_size: int = 1

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def all_gather[Item](self, item: Item) -> list[Item]:
        items: list[Any] = [item] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(items, item)
        return items

    def any(self, condition: bool) -> bool:
        return any(self.all_gather(condition))

    def run_on_rank_zero[Item](self, function: Callable[[], Item]) -> Item:
        """Call `function` on rank zero and broadcast its result. The other ranks block until it returns."""
        result: Any = function() if self.is_rank_zero else None
        return self.all_gather(result)[0]


def get_distributed_context() -> DistributedContext:
    """The process group that Lightning has started, or a single process."""
    if not distributed.is_initialized():
        return DistributedContext()
    return DistributedContext(distributed.get_rank(), distributed.get_world_size())
