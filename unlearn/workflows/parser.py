"""From command-line arguments and config files to the workflows' config classes, with jsonargparse."""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ActionYesNo, ArgumentParser, Namespace
from lightning import Trainer

from unlearn.config_files import CONFIG_OPTIONS, get_shipped_config, read_config_file, resolve_config_arguments
from unlearn.data.datamodule import ForgetRetainDataModule
from unlearn.erasure.retain_sampling import RetainSamplingOptions
from unlearn.errors import InputError
from unlearn.evaluation.options import AuditOptions
from unlearn.methods.base import UnlearningMethod
from unlearn.methods.registry import get_method, get_methods
from unlearn.runs.checkpoints import CheckpointOptions
from unlearn.settings import report_input_errors
from unlearn.training.fine_tuning import FineTuningConfig
from unlearn.training.memory_options import MemoryOptions
from unlearn.training.trainer import get_trainer_defaults
from unlearn.workflows import erasure_request, fit
from unlearn.workflows.audit import AuditConfig
from unlearn.workflows.erasure_request import PERSONAL_OPTIONS, EraseConfig
from unlearn.workflows.fit import FitConfig
from unlearn.workflows.train import read_method_defaults


def parse_fit_arguments(arguments: Sequence[str]) -> FitConfig:
    arguments = _prepend_method_defaults(resolve_config_arguments(arguments))
    groups = {"data": ForgetRetainDataModule, "checkpoints": CheckpointOptions, "recipe": FineTuningConfig}
    parser = _build_parser("fit", FitConfig, {"model": UnlearningMethod, **groups}, {"pretrained"})
    parser.set_defaults({"audit.attacks": list(fit.DEFAULT_ATTACKS)})
    with report_input_errors():
        return _build_config(FitConfig, parser, parser.parse_args(arguments))


def parse_audit_arguments(arguments: Sequence[str]) -> AuditConfig:
    groups = {"model": MemoryOptions, "data": ForgetRetainDataModule}
    parser = _build_parser("audit", AuditConfig, groups, {"pretrained", "before", "retain_model"})
    parser.add_argument("--pretrained", type=str, required=True, help="The model, or a run directory of fit.")
    parser.add_argument("--before", type=str | None, help="The model before unlearning.")
    parser.add_argument("--retain_model", type=str | None, help="A model trained without the forget people.")
    with report_input_errors():
        return _build_config(AuditConfig, parser, parser.parse_args(resolve_config_arguments(arguments)))


def parse_erase_arguments(arguments: Sequence[str]) -> tuple[EraseConfig, bool]:
    """The config, and whether this is a dry run."""
    arguments = resolve_config_arguments(arguments)
    _check_single_request(arguments)
    for option, word in itertools.pairwise(arguments):
        if option == "--model":
            _check_method_name(word)
    groups = {"model": UnlearningMethod, "others": RetainSamplingOptions, "checkpoints": CheckpointOptions}
    parser = _build_parser("erase", EraseConfig, groups, {"pretrained", "person", "value"})
    add = parser.add_argument
    add("--pretrained", type=str | None, help="The model, or the run directory of an earlier erasure.")
    add("--person", action="extend", nargs="+", metavar="NAME", help="A full name, in quotation marks.")
    add("--value", action="extend", nargs="+", metavar="TEXT", help="Values of theirs, beside those that are detected.")
    add("--dry_run", action=ActionYesNo, nargs="?", default=False, help="Show what is found, and write a forget file.")
    parser.set_defaults({f"trainer.{name}": value for name, value in erasure_request.TRAINER_DEFAULTS.items()})
    with report_input_errors():
        class_path = parser.parse_args(["--model", erasure_request.DEFAULT_METHOD, *arguments]).model.class_path
        defaults = read_method_defaults(class_path).get("model", {"class_path": class_path})
        options = parser.parse_args(["--model", json.dumps(defaults), *arguments])
        return _build_config(EraseConfig, parser, options), options.dry_run


def _build_parser(command: str, config_class: type, groups: Mapping[str, type], skip: set[str]) -> ArgumentParser:
    """An option for each plain field of `config_class` but `skip`, and an option group for each of `groups`."""
    description = (config_class.__doc__ or "").partition("\n")[0]
    parser = ArgumentParser(prog=f"unlearn {command}", description=description, exit_on_error=False)
    parser.add_argument(*CONFIG_OPTIONS, action="config", help="A YAML file with any of these options.")
    groups = {**groups, "audit": AuditOptions, "trainer": Trainer}
    parser.add_class_arguments(config_class, skip={*skip, *groups}, as_group=False, instantiate=False)
    for name, component in groups.items():
        # The workflow builds the method and the trainer, as training consumes them.
        if component is UnlearningMethod:
            get_methods()  # jsonargparse finds an imported subclass by its name.
            parser.add_subclass_arguments(component, name, instantiate=False, fail_untyped=False)
        else:
            parser.add_class_arguments(component, name, sub_configs=True, instantiate=component is not Trainer)
    defaults = get_trainer_defaults() | {"enable_progress_bar": None}
    parser.set_defaults({f"trainer.{name}": value for name, value in defaults.items()})
    return parser


def _build_config[Config](config_class: type[Config], parser: ArgumentParser, options: Namespace) -> Config:
    plain, objects = yaml.safe_load(parser.dump(options, skip_unset=False)), parser.instantiate(options)
    names = [field.name for field in fields(config_class) if field.name in objects]  # type: ignore[arg-type]
    return config_class(
        **{name: plain[name] if isinstance(objects[name], Namespace) else objects[name] for name in names}
    )


def _prepend_method_defaults(arguments: list[str]) -> list[str]:
    """Start from the method's shipped config, unless a config file names a method."""
    method, is_configured = fit.DEFAULT_METHOD, False
    for option, word in itertools.pairwise(arguments):
        if name := word if option == "--model" else _read_method_name(Path(word)) if option in CONFIG_OPTIONS else None:
            _check_method_name(name)
            method, is_configured = name, is_configured or option != "--model"
    if is_configured:
        return arguments
    shipped = get_shipped_config(method) if method in get_methods() else None
    return ["--config", str(shipped), *arguments] if shipped else ["--model", method, *arguments]


def _check_method_name(name: str) -> None:
    """jsonargparse would not suggest the nearest names."""
    if name.replace("-", "_").isidentifier():
        get_method(name)


def _read_method_name(path: Path) -> Any:
    model = read_config_file(path).get("model") if path.is_file() else None
    name = model.get("class_path") if isinstance(model, dict) else model
    return name if isinstance(name, str) else None


def _check_single_request(arguments: list[str]) -> None:
    """A later file or config replaces the earlier value of an option, which would silently drop those people."""
    seen: set[str] = set()
    for word, next_word in itertools.pairwise([*arguments, ""]):
        option = word.partition("=")[0]
        given = [option[2:]] if option.startswith("--") and option[2:] in PERSONAL_OPTIONS else []
        replacing = {"people", "forget"}.intersection(given)  # --person and --value append.
        if word in CONFIG_OPTIONS and Path(next_word).is_file():
            settings = read_config_file(Path(next_word))
            replacing = set(PERSONAL_OPTIONS).intersection(settings)
            given = [name for name in replacing if settings[name]]
        if repeated := sorted(seen & replacing):
            raise InputError(f"{repeated[0]} is given twice, and the second would replace the first. Give it once.")
        seen.update(given)
