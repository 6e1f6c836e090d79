"""An erasure request: its options, the people that it means, and `preview_erasure`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from unlearn.data.io.schema import Source
from unlearn.data.records import Value
from unlearn.erasure import request
from unlearn.erasure.preview import DataSubject, describe_subjects
from unlearn.erasure.retain_sampling import RetainSamplingOptions
from unlearn.erasure.search import Person, find_people
from unlearn.errors import InputError, check_field_types, check_range
from unlearn.evaluation.options import AuditOptions
from unlearn.run_directory import RunDirectory
from unlearn.runs.checkpoints import CheckpointOptions
from unlearn.workflows.runtime import ModelSource, describe_source
from unlearn.workflows.train import MethodSpec

DEFAULT_METHOD = "redact"
TRAINER_DEFAULTS = {"max_epochs": 12}
PERSONAL_OPTIONS = ("person", "people", "value", "forget")


@dataclass(frozen=True, kw_only=True)
class EraseConfig:
    """Remove people from a model, given its training file and their names.

    Args:
        pretrained: The model, or the run directory of an earlier erasure. It is not changed.
        corpus: What it was trained on: a file, a directory or hub:OWNER/NAME.
        columns: Unusual column names, as '{question: Frage, answer: Antwort}'.
        person: Full names.
        people: A file with one name a line.
        value: Values of theirs, in addition to those that are detected.
        forget: The edited file of a dry run, in place of names.
        output_dir: The run directory. Default: a new one under runs/.
        overwrite: Replace a finished run, or a forget file, in output_dir.
        earlier_corpus: Where the rows of people erased earlier are, if they have moved.
        allow_unaudited: Continue if the rows of people erased earlier are gone.
        ledger: The erasures.json of a model that is in memory, or was copied out of its run directory.
        allow_missing_ledger: Continue if the model's ledger or its key is lost.
        batch_size: Forget rows in a step. Each step draws as many retain rows.
        device_memory_gb: The memory that a run may use on each device. Default: all that the device has.
        model: The method. A built-in name takes its arguments from its shipped config.
        trainer: Arguments of lightning.Trainer.
    """

    pretrained: ModelSource | None = field(default=None, repr=False)
    corpus: str | Path = field(repr=False)
    columns: dict[str, str] | None = None
    person: str | Sequence[str] | None = field(default=None, repr=False)
    people: str | Path | None = field(default=None, repr=False)
    value: str | Sequence[str] | None = field(default=None, repr=False)
    forget: str | Path | None = field(default=None, repr=False)
    output_dir: str | Path | None = field(default=None, repr=False)
    overwrite: bool = False
    earlier_corpus: str | Path | None = field(default=None, repr=False)
    allow_unaudited: bool = False
    ledger: str | Path | None = field(default=None, repr=False)
    allow_missing_ledger: bool = False
    batch_size: int = 8
    device_memory_gb: float | None = None
    others: RetainSamplingOptions = field(default_factory=RetainSamplingOptions)
    model: MethodSpec = DEFAULT_METHOD
    audit: AuditOptions = field(default_factory=AuditOptions)
    checkpoints: CheckpointOptions = field(default_factory=CheckpointOptions)
    trainer: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_field_types(self)
        if bool(self.person or self.people) == bool(self.forget):
            raise InputError("Say who is to be erased: --person NAME, --people FILE, or else --forget FILE.")
        if self.forget and self.value:
            raise InputError("--forget is used as it is, so it goes with neither --value nor --dry_run.")
        check_range("batch_size", self.batch_size, 1)


def preview_erasure(config: EraseConfig) -> list[DataSubject]:
    """What `erase_people` would unlearn. With `config.output_dir`, it is also written there as forget.jsonl."""
    if config.forget:
        raise InputError("--forget is used as it is, so it goes with neither --value nor --dry_run.")
    if output := config.output_dir and RunDirectory(Path(config.output_dir).expanduser()):
        check_outside_inputs(output, config)
    corpus = Source(config.corpus, config.columns)
    people = find_requested_people(config, corpus)
    if output:
        request.write_forget_file(people, output.forget_file, config.overwrite)
    return describe_subjects(corpus, people)


def find_requested_people(config: EraseConfig, corpus: Source) -> list[Person]:
    if config.forget:
        return request.find_people_in_forget_file(corpus, Path(config.forget))
    names = [*_as_list(config.person), *(request.read_names(Path(config.people)) if config.people else ())]
    values = [Value(text.strip()) for text in _as_list(config.value)]
    people = find_people(corpus, names, values)
    request.check_listed_values(people, values)
    return people


def check_outside_inputs(output: RunDirectory, config: EraseConfig) -> None:
    for source in filter(None, (describe_source(config.pretrained), config.corpus)):
        if (path := Path(source).expanduser().resolve()).is_dir() and output.path.resolve().is_relative_to(path):
            raise InputError(f"Writing to {output.path} would change {path}, an input. Choose another --output_dir.")


def _as_list(texts: str | Sequence[str] | None) -> list[str]:
    return [texts] if isinstance(texts, str) else [str(text) for text in texts or ()]
