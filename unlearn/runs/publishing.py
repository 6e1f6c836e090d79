"""A run is written to a private staging directory, and appears in its output directory only when complete."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from unlearn.errors import InputError, RunError
from unlearn.run_directory import Command, RunDirectory
from unlearn.runs.staging import open_staging_directory, remove_stale_staging


@contextmanager
def stage_run(
    command: Command, output: RunDirectory, overwrite: bool, inputs: Iterable[str | Path]
) -> Iterator[RunDirectory]:
    """Yield a directory to fill. It is published as `output` on success, and removed on failure."""
    output = RunDirectory(path := output.path.resolve())
    prefix = f".{path.name}.partial-"
    _check_output(command, output, overwrite, inputs)
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            for parent in (path, path.parent):
                remove_stale_staging(parent, prefix)
            # An existing directory may be a mount point or the working directory, which cannot be replaced.
            parent = path if path.is_dir() else path.parent
            staging = RunDirectory(stack.enter_context(open_staging_directory(parent, prefix)))
        except OSError as error:
            raise InputError(f"Cannot write to {path}: {error.strerror}.") from None
        yield staging
        try:
            _restrict_permissions(staging)
            _publish(command, staging, output, overwrite)
        except BaseException as error:
            # The staging directory is about to be deleted.
            rescue_directory = tempfile.mkdtemp(prefix=f"{path.name}.unpublished-", dir=parent)
            error.add_note(f"This run's results are in {staging.path.replace(rescue_directory)}.")
            raise


def _check_output(command: Command, output: RunDirectory, overwrite: bool, inputs: Iterable[str | Path]) -> None:
    path = output.path
    if path.exists() and not path.is_dir():
        raise InputError(f"The output directory {path} is a file.")
    entries = [entry for entry in output.result_entries if entry.exists()]
    if entries and not output.is_finished:
        raise InputError(
            f"{path} holds a {entries[0].name} that is not from a finished run. Choose another --output_dir."
        )
    if entries and (existing_command := output.identify_command()) != command:
        raise InputError(
            f"{path} holds a finished run of {existing_command}, which {command} never replaces. "
            "Choose another --output_dir."
        )
    if entries and not overwrite:
        raise InputError(f"{path} holds a finished run. Choose another --output_dir, or add --overwrite true.")
    for source in (Path(source).expanduser().resolve() for source in inputs):
        if source.exists() and (source == path or any(source.is_relative_to(entry) for entry in entries)):
            raise InputError(f"Writing to {path} would change {source}, an input. Choose another --output_dir.")


def _restrict_permissions(staging: RunDirectory) -> None:
    """The entries may move into an existing directory that others can read."""
    for path in staging.path.rglob("*"):
        if staging.model not in path.parents:  # A server may read a copy of these as another user.
            path.chmod(0o700 if path.is_dir() else 0o600)


def _publish(command: Command, staging: RunDirectory, output: RunDirectory, overwrite: bool) -> None:
    if not output.path.exists():
        staging.path.rename(output.path)
        return
    if output.is_finished and not (overwrite and output.identify_command() == command):
        raise RunError(f"Another run finished in {output.path} meanwhile.")
    # The entry that marks a finished run is removed first and added last.
    replaced = tempfile.mkdtemp(prefix="replaced-", dir=staging.path)
    for entries, destination in ((output.result_entries, replaced), (staging.result_entries[::-1], output.path)):
        for entry in entries:
            if entry.exists():
                shutil.move(entry, destination)
