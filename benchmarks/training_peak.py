"""Estimated and measured peak memory of three steps: python -m benchmarks.training_peak [fit options]"""

import resource
import sys

import torch

from benchmarks.jobs import build_job
from unlearn.cli.process_setup import prepare_process
from unlearn.lm.loading import load_encoder
from unlearn.training.launcher import launch_ranks
from unlearn.workflows.memory_budget import GB, OVERHEAD_BYTES, MemoryBudget, build_memory_setup

prepare_process()
TRAINER_OPTIONS = ["--trainer.max_steps", "3", "--trainer.max_epochs", "1", "--trainer.enable_progress_bar", "false"]
job = build_job(*sys.argv[1:], *TRAINER_OPTIONS)
method, trainer = job.method, job.trainer
budget = MemoryBudget.for_unlearning(method, trainer, load_encoder(method.pretrained), job.config.audit, memorize=False)
estimate = OVERHEAD_BYTES + budget.phases["unlearning"](build_memory_setup(method.memory_options, trainer))
with launch_ranks(trainer) as context:
    trainer.fit(method, datamodule=job.data)
    is_gpu = trainer.strategy.root_device.type == "cuda"
    local_peak = (
        torch.cuda.max_memory_reserved() if is_gpu else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    )
    peak = max(context.all_gather(local_peak))
    print(f"{estimate / GB:.2f} | {peak / GB:.2f} | {estimate / peak - 1:+.0%}")
