"""Validate a class's arguments with jsonargparse, and record them as the plain data of config.yaml."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

import yaml
from jsonargparse import ArgumentError, ArgumentParser

from unlearn.errors import InputError

Settings = dict[str, Any]

UNSERIALIZABLE = "Unable to serialize instance"  # What jsonargparse writes in place of an object.


def resolve_settings(component: type, name: str, arguments: Mapping[str, Any]) -> Settings:
    """All the arguments of `component`, with defaults filled in. Errors call them NAME.ARGUMENT."""
    parser = _build_parser(component, name)
    with report_input_errors(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", f".*{UNSERIALIZABLE}")
        return yaml.safe_load(parser.dump(parser.parse_object({name: dict(arguments)}), skip_unset=False))[name]


def instantiate_component[Component](component: type[Component], name: str, arguments: Mapping[str, Any]) -> Component:
    """An argument may be an object, or a mapping with `class_path` and `init_args`."""
    parser = _build_parser(cast(type, component), name)
    with report_input_errors():
        return parser.instantiate(parser.parse_object({name: dict(arguments)}))[name]


def serialize_fields(config: Any, **replacements: Any) -> Settings:
    """The fields of a config dataclass. `replacements` stand for those that are neither plain data nor dataclasses."""

    def serialize(value: Any) -> Any:
        value = asdict(value) if hasattr(value, "__dataclass_fields__") else value
        if isinstance(value, Mapping):
            return {key: serialize(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [serialize(item) for item in value]
        return str(value) if isinstance(value, Path) else value

    return serialize(vars(config) | replacements)


def flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> Settings:
    """Dotted keys, as on the command line. The value of one option, such as `data.columns`, stays nested."""
    flat: Settings = {}
    for key, value in settings.items():
        is_group = isinstance(value, Mapping) and (not prefix or key == "init_args")
        flat |= flatten_settings(value, f"{prefix}{key}.") if is_group else {prefix + key: value}
    return flat


@contextmanager
def report_input_errors() -> Iterator[None]:
    """jsonargparse wraps what a constructor raises, and the user needs only the cause."""
    try:
        yield
    except (ArgumentError, ValueError) as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, InputError):
            cause = cause.__cause__ or cause.__context__
        raise InputError(str(cause or error)) from None


@lru_cache(maxsize=64)
def _build_parser(component: type, name: str) -> ArgumentParser:
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(component, name, fail_untyped=False)
    return parser
