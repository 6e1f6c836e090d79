"""Process-wide settings, which only the command line may change."""

import atexit
import gc
import logging
import sys
import threading
import warnings
from functools import cache

import transformers
from tqdm import tqdm

from unlearn.training.launcher import LOST_RANK_MESSAGE
from unlearn.training.process import GLIBC

M_MXFAST, M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = 1, -1, -3  # malloc.h


def prepare_process() -> None:
    if "" not in sys.path:  # The `unlearn` script should find a user's class path, as `python -m` does.
        sys.path.append("")
    _configure_libraries()


@cache
def _configure_libraries() -> None:
    gc.freeze()  # The collector need not traverse the libraries' million objects after each phase.
    atexit.register(gc.unfreeze)  # Triton would list its frozen types as leaks.
    tqdm.set_lock(threading.RLock())  # Its default starts a helper process, which warns when a run is killed.
    _configure_allocator()
    _suppress_banners()
    _report_lost_ranks()


def _configure_allocator() -> None:
    """glibc returns each large tensor to the system, and faulting it in again takes a third of a CPU training step."""
    if GLIBC:
        GLIBC.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        # The largest tensors, and fast bins between free blocks, would make the heap grow with every step.
        GLIBC.mallopt(M_MMAP_THRESHOLD, 32 * 2**20)
        GLIBC.mallopt(M_MXFAST, 0)


def _suppress_banners() -> None:
    """Warnings about the user's run stay."""
    transformers.logging.disable_progress_bar()
    for name in ("lightning.pytorch", "lightning.fabric"):
        for logger in (name, f"{name}.utilities.rank_zero", f"{name}.utilities.seed"):
            logging.getLogger(logger).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", message=".*LeafSpec.*")


def _report_lost_ranks() -> None:
    """Rank 0 gets no error while it waits for a lost GPU rank: Lightning logs one line, and kills it."""

    def replace_message(record: logging.LogRecord) -> bool:
        record.msg = f"error: {LOST_RANK_MESSAGE} Repeat the command with the same --output_dir to resume."
        return True

    logger = logging.getLogger("lightning.fabric.strategies.launchers.subprocess_script")
    logger.setLevel(logging.INFO)
    logger.addFilter(replace_message)
