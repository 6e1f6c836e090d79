"""Fine-tune a model on records, so that there is something to unlearn."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from lightning import Trainer

from unlearn.data.io.parsing import normalize_records, read_records
from unlearn.data.records import Record
from unlearn.errors import InputError
from unlearn.lm.distributed import DistributedContext
from unlearn.lm.model import LanguageModel
from unlearn.runs.cache import compute_model_key, get_cached_model_directory
from unlearn.runs.checkpoints import CheckpointStore, report_write_errors
from unlearn.runs.staging import open_staging_directory, remove_stale_staging
from unlearn.training.fine_tuning import FineTuningConfig, FineTuningModule
from unlearn.training.launcher import launch_ranks
from unlearn.training.memory_options import MemoryOptions
from unlearn.training.trainer import clone_trainer
from unlearn.workflows.runtime import ModelSource, open_runtime

logger = logging.getLogger(__name__)

STAGING_PREFIX = ".partial-"


def fine_tune_model(
    pretrained: ModelSource,
    records: str | Path | Iterable[Record],
    config: FineTuningConfig,
    output_directory: str | Path,
    *,
    trainer: Mapping[str, Any] | None = None,
    memory_options: MemoryOptions | None = None,
) -> Path:
    """Train a copy of `pretrained` on the answers of `records`, and save it to a new or empty `output_directory`.

    Of the `trainer` arguments, those for devices, strategy, precision and the progress bar apply.
    """
    directory, memory_options = Path(output_directory).expanduser(), memory_options or MemoryOptions()
    remove_stale_staging(directory, STAGING_PREFIX)
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise InputError(f"output_directory {directory} exists and is not an empty directory. Choose another.")
    records = read_records(records) if isinstance(records, str | Path) else normalize_records(records, "records")
    if not records:
        raise InputError("records is empty: there is nothing to fine-tune on.")
    with open_runtime(trainer or {}) as runtime:
        source = runtime.store_model(pretrained)  # Once the ranks are connected, only rank 0 would save its copy.
        with launch_ranks(runtime.trainer) as context:
            model = memory_options.load_model(source, runtime.trainer)
            with report_write_errors(directory):  # Before training, so that a bad path costs nothing.
                directory.mkdir(parents=True, exist_ok=True, mode=0o700)
            module = FineTuningModule(model, config.select_records(records), config, memory_options)
            clone_trainer(runtime.trainer, config.epochs).fit(module)
            with _save_to_staging(model, directory, context) as staging:
                context.run_on_rank_zero(lambda: _move_entries(staging, directory))
    return directory


def memorize_records(
    pretrained: str,
    records: list[Record],
    config: FineTuningConfig,
    template: Trainer,
    memory_options: MemoryOptions,
    checkpoints: CheckpointStore | None = None,
) -> Path:
    """The cache directory of `pretrained` fine-tuned on `records`, with the devices and precision of `template`."""
    context, records = checkpoints.context if checkpoints else DistributedContext(), config.select_records(records)
    precision = (template.precision, memory_options.low_memory)
    key = context.run_on_rank_zero(lambda: compute_model_key(pretrained, records, config, precision))
    directory, phase = get_cached_model_directory(key), f"memorize-{key}"
    if context.run_on_rank_zero(directory.is_dir):
        logger.info("Using the memorized model in %s", directory)
        return directory
    logger.info("Memorizing %d rows for %d epochs, into %s", len(records), config.epochs, directory)
    module = FineTuningModule(memory_options.load_model(pretrained, template), records, config, memory_options)
    trainer = clone_trainer(template, config.epochs)
    with ExitStack() as stack:
        if checkpoints:
            stack.enter_context(checkpoints.termination.defer())
            checkpoints.fit(phase, trainer, module, None)
        else:
            trainer.fit(module)
        trainer.optimizers[0].state.clear()
        with _save_to_staging(module.lm, directory.parent, context) as staging:
            context.run_on_rank_zero(lambda: _commit_unless_cached(staging, directory))
        if checkpoints:
            checkpoints.discard(phase)
    return directory


@contextmanager
def _save_to_staging(model: LanguageModel, parent: Path, context: DistributedContext) -> Iterator[Path]:
    def open_staging() -> Path:
        parent.mkdir(parents=True, exist_ok=True, mode=0o700)  # These weights hold the data.
        remove_stale_staging(parent, STAGING_PREFIX)
        return stack.enter_context(open_staging_directory(parent, STAGING_PREFIX))

    with report_write_errors(parent), ExitStack() as stack:
        model.save(staging := context.run_on_rank_zero(open_staging), context)
        yield staging


def _move_entries(staging: Path, directory: Path) -> None:
    """`directory` may be a mount point, which cannot be replaced. Until config.json arrives, it is not a model."""
    for path in sorted(staging.iterdir(), key=lambda path: path.name == "config.json"):
        path.rename(directory / path.name)


def _commit_unless_cached(staging: Path, directory: Path) -> None:
    try:
        staging.rename(directory)
    except OSError:
        if not directory.is_dir():  # Otherwise a concurrent run finished the same model first.
            raise
