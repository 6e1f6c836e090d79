"""Find and validate the config files of a command line.

YAML parsers keep only the last of two equal keys, which would silently drop a setting or a person.
"""

from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from unlearn.errors import InputError

CONFIG_OPTIONS = ("-c", "--config")


def get_shipped_config(method: str) -> Path | None:
    """The tuned config of a built-in method, by its name or its class path in the registry."""
    path = Path(str(files("unlearn.configs")), f"{method.removeprefix('unlearn.methods.registry.')}.yaml")
    return path if path.is_file() and "class_path" in read_config_file(path).get("model", {}) else None


def read_config_file(path: Path) -> dict[str, Any]:
    settings = yaml.safe_load(path.read_bytes())
    return settings if isinstance(settings, dict) else {}


def find_config_file(name: str) -> Path:
    """`configs/...` means the shipped file if the working directory has none of that name."""
    path = Path(name)
    if path.parts[:1] == ("configs",) and not path.exists():
        path = Path(str(files("unlearn.configs").joinpath(*path.parts[1:])))
    if not path.exists():
        raise InputError(f"{name}: there is no such config file.")
    return path


def resolve_config_arguments(arguments: Sequence[str]) -> list[str]:
    """The arguments with `--config=` and `--model=` split in two, and the full path of each shipped config."""
    words = [
        part
        for word in arguments
        for part in (word.split("=", 1) if word.startswith(("--config=", "--model=")) else [word])
    ]
    resolved = []
    for previous_word, word in zip(["", *words], words, strict=False):
        if previous_word in CONFIG_OPTIONS:
            if not (path := find_config_file(word)).is_fifo():  # A pipe can be read only once.
                _check_config_file(path)
            resolved.append(str(path))
        else:
            option, _, text = word.partition("=") if word.startswith("--") else (previous_word, "", word)
            _check_option_value(option, text)
            resolved.append(word)
    return resolved


def _check_config_file(path: Path) -> None:
    try:
        root = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    except yaml.YAMLError as error:  # Its message quotes the line, which may hold a name.
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", "the text is not UTF-8")
        raise InputError(
            f"{path}{f', line {mark.line + 1}' if mark else ''}: cannot be read as YAML: {problem}."
        ) from None
    _check_unique_keys(root, str(path), set())


def _check_option_value(option: str, text: str) -> None:
    """An option may take a mapping, inline or as the path of a YAML file."""
    if text.endswith((".yaml", ".yml")) and Path(text).is_file():
        _check_config_file(Path(text))
    elif text.lstrip().startswith("{"):
        try:
            root = yaml.compose(text, yaml.SafeLoader)
        except yaml.YAMLError:  # It is plain text.
            return
        _check_unique_keys(root, option, set())


def _check_unique_keys(node: yaml.Node | None, source: str, visited: set[int]) -> None:
    if not isinstance(node, yaml.CollectionNode) or id(node) in visited:  # An alias may refer to its ancestor.
        return
    visited.add(id(node))
    first_lines: dict[str, int] = {}
    for item in node.value:
        key, child = item if isinstance(node, yaml.MappingNode) else (None, item)
        if isinstance(key, yaml.ScalarNode):
            if key.value in first_lines:
                raise InputError(
                    f"{source}, line {key.start_mark.line + 1}: the key '{key.value}' is given twice, first on line "
                    f"{first_lines[key.value]}. Give it once, with a list for several values."
                )
            first_lines[key.value] = key.start_mark.line + 1
        _check_unique_keys(child, source, visited)
