"""The layout of a run directory. `unlearn.runs.publishing` creates one atomically."""

import itertools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import yaml

from unlearn.errors import InputError
from unlearn.formats import FORMAT_VERSIONS, read_versioned_json

Command = Literal["fit", "audit", "erase"]


class _Entry:
    """A path under the run directory."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, run: "RunDirectory", _owner: type) -> Path:
        return run.path / self.name


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    metrics = _Entry("metrics.json")
    report = _Entry("report.html")
    config = _Entry("config.yaml")
    model = _Entry("model")
    ledger = _Entry("erasures.json")
    cleaned_corpus = _Entry("cleaned_corpus")
    earlier_audit = _Entry("earlier_erasures")
    forget_file = _Entry("forget.jsonl")
    checkpoints = _Entry("unlearn-checkpoints")

    @classmethod
    def from_output_dir(cls, output_dir: str | Path | None, default_name: str) -> Self:
        """Without `output_dir`, the first of runs/NAME, runs/NAME-2 and so on that does not exist."""
        if output_dir:
            return cls(Path(output_dir).expanduser())
        names = (default_name if number == 1 else f"{default_name}-{number}" for number in itertools.count(1))
        return cls(next(path for name in names if not (path := Path("runs", name)).exists()))

    @classmethod
    def from_model_source(cls, source: str | Path) -> Self:
        """`source` is a run directory or the model directory inside one."""
        path = Path(source).expanduser().resolve()
        return cls(path.parent if cls(path.parent).model == path else path)

    @property
    def result_entries(self) -> tuple[Path, ...]:
        """What a finished run publishes. The first entry marks it as finished."""
        return self.metrics, self.report, self.config, self.model, self.ledger, self.cleaned_corpus, self.earlier_audit

    @property
    def is_finished(self) -> bool:
        """A run of a newer release raises InputError."""
        try:
            has_version = "format_version" in json.loads(self.metrics.read_bytes())
        except (OSError, ValueError, TypeError):
            return False
        return has_version and bool(self.read_metrics())

    def identify_command(self) -> Command:
        """The command that wrote this finished run, some of whose entries the user may have moved."""
        metrics = self.read_metrics()
        has_erase_entry = self.ledger.exists() or self.cleaned_corpus.exists()
        if has_erase_entry or "rows/forget" in metrics or metrics.get("verdict") == "never_known":
            return "erase"
        return "fit" if "method" in metrics or self.model.exists() else "audit"

    def read_metrics(self) -> dict[str, Any]:
        return read_versioned_json(self.metrics)

    def write_metrics(self, metrics: Mapping[str, Any]) -> None:
        document = {"format_version": FORMAT_VERSIONS[self.metrics.name], **metrics}
        text = json.dumps(document, indent=2, allow_nan=False, ensure_ascii=False)
        self.metrics.write_text(text + "\n", encoding="utf-8")

    def read_config(self) -> dict[str, Any]:
        try:
            config = yaml.safe_load(self.config.read_bytes())
        except (OSError, yaml.YAMLError):
            config = None
        if not isinstance(config, dict):
            raise InputError(f"{self.config}: the file is missing or damaged. Restore it from a copy.")
        return config

    def write_config(self, config: Mapping[str, Any]) -> None:
        self.config.write_text(yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True), encoding="utf-8")

    def read_input_model_source(self) -> str | None:
        """None for a model that was passed in memory, or whose path holds a name."""
        return self.read_config().get("model", {}).get("init_args", {}).get("pretrained")

    def read_unchanged_model_source(self) -> str:
        """A run with the verdict never_known wrote no model, and stands for its input."""
        if (verdict := self.read_metrics().get("verdict")) != "never_known":
            raise InputError(f"'{self.path}' is a run without a model (verdict: {verdict}). Give the model itself.")
        if not (source := self.read_input_model_source()):
            raise InputError(
                f"'{self.path}' changed no model, and does not record its input, which was in memory or whose path "
                f"holds a name. Give that model as --pretrained, with --ledger {self.ledger}."
            )
        return source
