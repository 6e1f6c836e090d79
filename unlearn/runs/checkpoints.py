"""What an unfinished run keeps in order to resume: training checkpoints, then its export. All of it is private."""

import json
import logging
import shlex
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from lightning import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.plugins import TorchCheckpointIO
from safetensors import SafetensorError
from torch.distributed.checkpoint.api import CheckpointException

from unlearn.errors import InputError, RunError, Terminated, check_range, summarize_error
from unlearn.formats import FORMAT_VERSIONS, read_versioned_json
from unlearn.lm.distributed import DistributedContext
from unlearn.run_directory import RunDirectory
from unlearn.training.signals import TerminationHandler

logger = logging.getLogger(__name__)

FINGERPRINT_FILE, LOCK_FILE, PARTIAL_ENTRY = "run.json", "lock", "partial"


@dataclass(frozen=True)
class CheckpointOptions:
    """When to save the state of training. SIGTERM always saves it.

    Args:
        every_minutes: Training time between checkpoints; null for no timed checkpoints.
        every_steps: Also save after this many optimizer steps.
        keep: Keep the last checkpoint after the run has finished. Its weights may still hold the data.
    """

    every_minutes: float | None = 15
    every_steps: int | None = None
    keep: bool = False

    def __post_init__(self) -> None:
        for option in ("every_minutes", "every_steps"):
            if getattr(self, option) is not None:
                check_range(f"checkpoints.{option}", getattr(self, option), 0, above=True)


@dataclass(frozen=True)
class CheckpointStore:
    """Entries are named PHASE@STEP, and get that name only when complete. All ranks call these methods."""

    directory: Path
    options: CheckpointOptions
    context: DistributedContext
    termination: TerminationHandler

    def find_latest(self, phase: str) -> Path | None:
        return self.context.run_on_rank_zero(lambda: max(self._list_entries(phase), key=get_step, default=None))

    def save(self, phase: str, step: int, write: Callable[[Path], object]) -> Path:
        """Replaces the phase's earlier entry."""
        partial, entry = self.directory / PARTIAL_ENTRY, self.directory / f"{phase}@{step}"

        def commit() -> None:
            earlier_entries = self._list_entries(phase)
            partial.rename(entry)
            _remove(*earlier_entries)

        with report_write_errors(self.directory):
            write(partial)
        self.context.run_on_rank_zero(commit)
        return entry

    def discard(self, phase: str) -> None:
        self.context.run_on_rank_zero(lambda: _remove(*self._list_entries(phase)))

    def fit(self, phase: str, trainer: Trainer, module: LightningModule, data: LightningDataModule | None) -> None:
        """Train, from the phase's checkpoint if there is one."""
        if checkpoint := self.find_latest(phase):
            logger.info("Resuming after step %d.", get_step(checkpoint))
        trainer.callbacks.append(_CheckpointCallback(self, phase))  # type: ignore[attr-defined]
        trainer.strategy.checkpoint_io = _DirectCheckpointIO()
        try:
            trainer.fit(module, datamodule=data, ckpt_path=checkpoint)
        except CheckpointException as error:
            raise RunError(
                f"{checkpoint} does not load: {_summarize_cause(error)} Try the number of devices that wrote it."
            ) from None

    def _list_entries(self, phase: str) -> list[Path]:
        return list(self.directory.glob(f"{phase}@*"))


def get_step(entry: Path) -> int:
    return int(entry.name.rpartition("@")[2])


@contextmanager
def lock_checkpoints(
    output: RunDirectory, fingerprint: Mapping[str, Any], options: CheckpointOptions, overwrite: bool
) -> Iterator[Path]:
    """On rank 0. An unfinished run in `output` resumes only with the `fingerprint` that it began with."""
    output = RunDirectory(output.path.resolve())
    directory, is_new = output.checkpoints, not output.path.exists()
    for path in (output.path, directory):
        path.mkdir(mode=0o700, exist_ok=True)
    try:
        lock = FileLock(directory / LOCK_FILE).acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another run is writing to {output.path}. Choose another --output_dir.") from None
    with lock:
        _claim_directory(directory, dict(fingerprint), overwrite)
        try:
            yield directory
        except BaseException as error:
            _remove(directory / PARTIAL_ENTRY)
            if any(directory.glob("*@*")):
                error.add_note(f"The last checkpoint is intact. {_describe_resuming(directory)}")
                raise
            if not isinstance(error, InputError):
                error.add_note("There is no checkpoint: repeat the command to start again.")
            _remove(directory)
            with suppress(OSError):
                if is_new:
                    output.path.rmdir()
            raise
        if options.keep and any(directory.glob("*@*")):
            (directory / FINGERPRINT_FILE).unlink()  # Without it, no later run resumes from these.
        else:
            _remove(directory)


def _claim_directory(directory: Path, fingerprint: dict[str, Any], overwrite: bool) -> None:
    path = directory / FINGERPRINT_FILE
    text = json.dumps({"format_version": FORMAT_VERSIONS[path.name], "settings": fingerprint}, default=str, indent=2)
    old, new = read_versioned_json(path).get("settings", {}) if path.exists() else {}, json.loads(text)["settings"]
    changed = sorted(name for name in old.keys() | new.keys() if old.get(name, ...) != new.get(name, ...))
    if (entries := list(directory.glob("*@*"))) and changed:
        if not overwrite:
            owner = f"an unfinished run that differs in {', '.join(changed)}" if old else "another run"
            raise InputError(
                f"{directory} holds the checkpoints of {owner}. "
                "Choose another --output_dir, or add --overwrite true to discard them."
            )
        _remove(*entries)
    _remove(partial := directory / PARTIAL_ENTRY)
    partial.write_text(text + "\n")
    partial.replace(path)


@contextmanager
def report_write_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except (Exception, CheckpointException) as error:
        # The tokenizers library reports a failed write as a plain Exception.
        if not isinstance(error, OSError | SafetensorError | CheckpointException) and type(error) is not Exception:
            raise
        raise RunError(f"Cannot write to {directory}: {_summarize_cause(error)} Is the disk full?") from None


def _describe_resuming(directory: Path) -> str:
    return f"To resume, repeat the command with --output_dir {shlex.quote(str(directory.parent))}"


def _summarize_cause(error: BaseException) -> str:
    cause = next(iter(error.failures.values()))[0] if isinstance(error, CheckpointException) else error
    return summarize_error(cause).rstrip(".") + "."


def _remove(*paths: Path) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


class _DirectCheckpointIO(TorchCheckpointIO):
    """Lightning's own builds the file in memory, and then in the shared temporary directory."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with Path(path).open("wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # torch hides a failed write behind its failure to close the archive.
                raise error.__context__ or error from None

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        """Lightning's `map_location` is a function, with which 8-bit states do not load."""
        return torch.load(path, map_location="cpu", weights_only=True)


class _CheckpointCallback(Callback):
    """Saves at the start of a step, when the previous step and any end of an epoch are complete."""

    def __init__(self, store: CheckpointStore, phase: str) -> None:
        self.store, self.phase = store, phase

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.saved_step, self.saved_time = trainer.global_step, time.monotonic()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if batch_idx % trainer.accumulate_grad_batches:
            return
        step, store, options = trainer.global_step, self.store, self.store.options
        is_due = bool(options.every_steps and step % options.every_steps == 0)
        is_due |= bool(options.every_minutes and time.monotonic() - self.saved_time > 60 * options.every_minutes)
        votes = store.context.all_gather((is_due, store.termination.is_requested))
        is_due, must_stop = map(any, zip(*votes, strict=True))
        if (is_due or must_stop) and step > self.saved_step:
            store.save(self.phase, step, trainer.save_checkpoint)
            self.saved_step, self.saved_time = step, time.monotonic()
            if not must_stop:
                logger.info("Saved a checkpoint after step %d. %s", step, _describe_resuming(store.directory))
        if must_stop:
            raise Terminated
