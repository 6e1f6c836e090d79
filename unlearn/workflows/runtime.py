"""What every workflow needs around it: a trainer, signal handling, models on disk, and a published result."""

import copy
import logging
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from unlearn.data.datamodule import ForgetRetainDataModule
from unlearn.errors import InputError, Terminated, summarize_error
from unlearn.evaluation.audit import AuditResult
from unlearn.evaluation.metrics.keys import Metrics
from unlearn.evaluation.verdict.types import Verdict
from unlearn.frozen import FrozenMapping
from unlearn.lm.model import LanguageModel
from unlearn.run_directory import RunDirectory
from unlearn.runs.cache import get_cache_directory
from unlearn.runs.checkpoints import report_write_errors
from unlearn.runs.staging import open_staging_directory, remove_stale_staging
from unlearn.settings import UNSERIALIZABLE, Settings, resolve_settings
from unlearn.tracking import close_loggers, log_results
from unlearn.training.process import preserve_random_state
from unlearn.training.signals import TerminationHandler
from unlearn.training.trainer import build_trainer, get_trainer_defaults

#: A hub name, a directory, the result of `load_model`, or a Transformers model with its tokenizer.
ModelSource = str | Path | LanguageModel | tuple[PreTrainedModel, PreTrainedTokenizerBase]

logger = logging.getLogger(__name__)

SNAPSHOT_PREFIX = ".snapshot.partial-"
# As `data.dataset` in config.yaml. No data set can have this name, so that file never replays on other data.
IN_MEMORY_DATASET = "records in memory"


@dataclass(frozen=True)
class RunResult:
    """`model_directory` is None if the run wrote no model. Only rank 0 writes files."""

    audit: AuditResult
    output_directory: Path
    model_directory: Path | None = None
    step_count: int = 0
    is_rank_zero: bool = True

    @property
    def verdict(self) -> Verdict:
        return self.audit.verdict

    @property
    def metrics(self) -> Metrics:
        return self.audit.metrics


@dataclass(frozen=True)
class Runtime:
    """`stack` closes when the workflow ends."""

    trainer: Trainer
    trainer_settings: Settings
    termination: TerminationHandler
    stack: ExitStack

    def store_model(self, source: ModelSource) -> str:
        """A hub name or directory for `source`. A model in memory is copied to a private, temporary directory.

        So the caller's model never changes, and the audit, resuming and sharding work as they do for a directory.
        """
        if isinstance(source, str | Path):
            return str(source)
        if not (isinstance(source, LanguageModel) or (isinstance(source, tuple) and len(source) == 2)):
            raise InputError(
                f"A model must be a name, a path, a LanguageModel or (model, tokenizer), not a {type(source).__name__}."
            )
        network = source.network if isinstance(source, LanguageModel) else source[0]
        if not (isinstance(network, torch.nn.Module) and hasattr(network, "generation_config")):
            raise InputError(
                f"(model, tokenizer) must begin with a causal language model, not a {type(network).__name__}."
            )
        # Only the adapter would be saved, and the base on disk may differ from the one in memory.
        if any(isinstance(layer, BaseTunerLayer) for layer in network.modules()) or isinstance(network, PeftModel):
            raise InputError("A model in memory has an adapter. Pass model.merge_and_unload(), or its directory.")
        with report_write_errors(parent := get_cache_directory()):
            parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            remove_stale_staging(parent, SNAPSHOT_PREFIX)
            directory = self.stack.enter_context(open_staging_directory(parent, SNAPSHOT_PREFIX))
            configs = network.config, network.generation_config  # Saving edits them.
            network.config, network.generation_config = copy.deepcopy(configs)
            try:
                if isinstance(source, LanguageModel):
                    source.save(directory)
                else:
                    for part in source:
                        part.save_pretrained(directory)
            finally:
                network.config, network.generation_config = configs
        return str(directory)

    @contextmanager
    def enter_on_rank_zero[Item](self, manager: AbstractContextManager[Item]) -> Iterator[Item | None]:
        with ExitStack() as stack:
            yield stack.enter_context(manager) if self.trainer.is_global_zero else None

    def finish_run(self, audit: AuditResult, output: RunDirectory, step_count: int | None = None) -> RunResult:
        """Called after publishing, so that a logger's failure loses nothing. `step_count` is None without a model."""
        if self.trainer.is_global_zero:
            try:
                log_results(self.trainer.loggers, audit.metrics, self.trainer.global_step)
            except Terminated:
                raise Terminated(f"the run was terminated after it had written {output.path}.") from None
            except Exception as error:  # Each logger has its own exception classes.
                logger.warning("The results were saved, but not logged: %s", summarize_error(error))
        model_directory = None if step_count is None else output.model
        return RunResult(audit, output.path, model_directory, step_count or 0, self.trainer.is_global_zero)


@contextmanager
def open_runtime(
    trainer_arguments: Mapping[str, Any], defaults: Mapping[str, Any] = FrozenMapping()
) -> Iterator[Runtime]:
    """On exit, the random number generators and the signal handlers are as they were."""
    if not isinstance(trainer_arguments, Mapping):
        raise InputError(f"trainer must be a mapping of Trainer arguments, not a {type(trainer_arguments).__name__}.")
    trainer_arguments = {**get_trainer_defaults(), **defaults, **trainer_arguments}
    trainer, termination = build_trainer(trainer_arguments), TerminationHandler()
    trainer.callbacks.append(termination)  # type: ignore[attr-defined]
    settings = resolve_settings(Trainer, "trainer", trainer_arguments)
    settings = {name: value for name, value in settings.items() if UNSERIALIZABLE not in str(value)}
    with preserve_random_state(), termination.install(), ExitStack() as stack:
        stack.callback(close_loggers, trainer.loggers)
        if not trainer.is_global_zero:
            package_logger = logging.getLogger("unlearn")
            stack.callback(package_logger.setLevel, package_logger.level)
            package_logger.setLevel(logging.ERROR)
        yield Runtime(trainer, settings, termination, stack)


def serialize_data(data: ForgetRetainDataModule) -> Settings:
    settings = resolve_settings(type(data), "data", data.get_init_args())
    return settings | ({"dataset": IN_MEMORY_DATASET} if data.is_in_memory else {})


def describe_source(source: ModelSource | None) -> str | None:
    """For config.yaml, where a model in memory is null."""
    return str(source) if isinstance(source, str | Path) else None
