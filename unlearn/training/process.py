"""This process's memory, random number generators and lifetime."""

import ctypes
import gc
import platform
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from lightning.pytorch.utilities.seed import isolate_rng

GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_PR_SET_PDEATHSIG = 1


def release_memory() -> None:
    """A trainer and its module refer to each other, so only the garbage collector frees their memory."""
    gc.collect()
    if GLIBC:
        GLIBC.malloc_trim(0)


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """`isolate_rng` alone does not restore the generators after an exception."""
    (isolation := isolate_rng()).__enter__()
    try:
        yield
    finally:
        isolation.__exit__(None, None, None)


def exit_with_parent() -> None:
    """A rank that waits on a GPU for a killed rank 0 would hold that GPU until the timeout."""
    if GLIBC:
        GLIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
