"""Start the trainer's ranks before any model loads, so that fine-tuning and the audit run on all of them too."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from lightning import LightningModule, Trainer
from lightning.pytorch.strategies import ParallelStrategy
from torch import distributed

from unlearn.errors import RunError
from unlearn.lm.distributed import DistributedContext, get_distributed_context
from unlearn.training.process import exit_with_parent

RANK_ZERO_PID_VARIABLE = "UNLEARN_RANK_ZERO_PID"
LOST_RANK_MESSAGE = "another rank has stopped, so nothing was exported."
# Lightning kills rank 0 soon after another rank fails. The delay lets rank 0 report an error that all ranks share.
FAILURE_DELAY_SECONDS = 10


@contextmanager
def launch_ranks(trainer: Trainer) -> Iterator[DistributedContext]:
    """For each further rank, Lightning runs this process's command line again."""
    strategy = trainer.strategy
    if not isinstance(strategy, ParallelStrategy):
        yield DistributedContext()
        return
    if os.environ.get(RANK_ZERO_PID_VARIABLE) == str(os.getppid()):
        exit_with_parent()
    os.environ[RANK_ZERO_PID_VARIABLE] = str(os.getpid())
    strategy.connect(LightningModule())
    try:
        if strategy.launcher:
            strategy.launcher.launch(lambda: None, trainer=trainer)
        strategy.setup_environment()
        yield get_distributed_context()
        strategy.barrier()
    except BaseException as error:
        if not trainer.is_global_zero:
            time.sleep(FAILURE_DELAY_SECONDS)
        if strategy.launcher:
            strategy.launcher.kill(signal.SIGKILL)
        if isinstance(error, distributed.DistError) or (type(error) is RuntimeError and "gloo" in str(error)):
            raise RunError(LOST_RANK_MESSAGE) from None
        raise
    finally:
        del os.environ[RANK_ZERO_PID_VARIABLE]
    distributed.destroy_process_group()
