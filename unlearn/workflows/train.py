"""The training path of `fit` and `erase`: build the method, fingerprint the run, train with checkpoints, export."""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lightning import Trainer

from unlearn.config_files import get_shipped_config, read_config_file
from unlearn.data.datamodule import ForgetRetainDataModule
from unlearn.data.splits import Splits
from unlearn.errors import InputError
from unlearn.lm.loading import hash_weights
from unlearn.lm.model import LanguageModel
from unlearn.methods.base import UnlearningMethod
from unlearn.methods.registry import METHOD_REGISTRY
from unlearn.runs.checkpoints import CheckpointStore, get_step, report_write_errors
from unlearn.settings import Settings, flatten_settings, instantiate_component, resolve_settings
from unlearn.training.memory_options import is_sharded

#: A registered name or a class path, an instance to take the arguments from, or `class_path` with `init_args`.
MethodSpec = str | UnlearningMethod | Mapping[str, Any]

SUMMARY_FILE = "export.json"
# A resumed run may change every other setting, such as its devices, attacks and loggers.
_TRAINER_PREFIXES = ("max_epochs", "max_steps", "min_", "precision", "gradient_", "accumulate_", "limit_train")
FINGERPRINT_PREFIXES = (
    *("model.", "recipe.", "data.", "memorize", "others.", "batch_size"),
    *(f"trainer.{prefix}" for prefix in _TRAINER_PREFIXES),
)
# These change no update, or are compared by content.
IGNORED_OPTIONS = (
    "pack_tokens", "activation_checkpointing", "pretrained", "forget", "retain", "test_retain", "pool", "dataset",
)  # fmt: skip


class Export(NamedTuple):
    """`summary` is what `finalize` returned."""

    directory: Path
    step_count: int
    summary: Mapping[str, Any]


def read_method_defaults(spec: MethodSpec) -> Settings:
    """The shipped config of a built-in method that is given by name."""
    path = get_shipped_config(spec) if isinstance(spec, str) else None
    return read_config_file(path) if path else {}


def build_method(spec: MethodSpec, pretrained: str | None) -> tuple[UnlearningMethod, Settings]:
    """A new instance, since training consumes one, and its settings. `pretrained` overrides the spec's model."""
    if isinstance(spec, UnlearningMethod):
        method_class, arguments = type(spec), spec.get_init_args()
        class_path = f"{method_class.__module__}.{method_class.__qualname__}"
    else:
        fields = (read_method_defaults(spec).get("model") or {"class_path": spec}) if isinstance(spec, str) else spec
        if not isinstance(fields, Mapping) or {"class_path"} != fields.keys() - {"init_args", "dict_kwargs"}:
            raise InputError("model must be a name, an UnlearningMethod, or a mapping with class_path and init_args.")
        name, method_class = METHOD_REGISTRY.resolve(class_path := fields["class_path"])
        class_path = class_path if "." in class_path else f"{method_class.__module__}.{name}"
        arguments = {**fields.get("init_args", {}), **fields.get("dict_kwargs", {})}
    arguments |= {"pretrained": pretrained} if pretrained else {}
    if not arguments.get("pretrained", True):
        raise InputError("model.pretrained is empty, as in the config of a run on a model in memory. Give the model.")
    settings = {"class_path": class_path, "init_args": resolve_settings(method_class, "model", arguments)}
    return instantiate_component(method_class, "model", arguments), settings


def compute_fingerprint(settings: Settings, splits: Splits, pretrained: str, trainer: Trainer) -> Settings:
    """Everything that determines the exported model. The keys are stored in run.json."""
    rows = [[record.to_json() for record in records] for records in splits.values()]
    return {
        **{
            key: value
            for key, value in flatten_settings(settings).items()
            if key.startswith(FINGERPRINT_PREFIXES) and key.rpartition(".")[2] not in IGNORED_OPTIONS
        },
        "the rows": hashlib.sha256(ascii(rows).encode()).hexdigest(),
        "the model's weights": hash_weights(pretrained),
        "whether it is sharded": is_sharded(trainer),
    }


def train_and_export(
    method: UnlearningMethod,
    data: ForgetRetainDataModule,
    trainer: Trainer,
    checkpoints: CheckpointStore,
    finalize: Callable[[LanguageModel], Mapping[str, Any]] | None = None,
) -> Export:
    """Resumes from a checkpoint, or returns the export of an interrupted run. All ranks call this.

    `finalize` runs before the model is saved. Its result is stored as JSON, so that a resumed run has it too.
    """
    context, summary_path = checkpoints.context, checkpoints.directory / SUMMARY_FILE
    if not (directory := checkpoints.find_latest("export")):
        with checkpoints.termination.defer():
            checkpoints.fit("unlearn", trainer, method, data)
            trainer.optimizers[0].state.clear()
            model = method.unlearned()
            if finalize:
                text = json.dumps(dict(finalize(model)))
                with report_write_errors(checkpoints.directory):
                    context.run_on_rank_zero(lambda: summary_path.write_text(text))
            directory = checkpoints.save("export", trainer.global_step, lambda path: model.save(path, context))
        method.release()
    summary: Settings = context.run_on_rank_zero(lambda: json.loads(summary_path.read_bytes())) if finalize else {}
    return Export(directory, get_step(directory), summary)
