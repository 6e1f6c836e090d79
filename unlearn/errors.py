"""The library's errors, which the CLI reports as one message. No message holds a person's name or value."""

import difflib
import math
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from types import UnionType
from typing import Any, Union, get_args, get_origin


class InputError(ValueError):
    """A file, option or model that cannot be used. Exit status 2."""


class RunError(RuntimeError):
    """A run that started and could not finish. Exit status 1."""


class Terminated(BaseException):
    """SIGTERM has ended a run. Exit status 143. Like KeyboardInterrupt, it passes handlers meant for errors."""

    def __str__(self) -> str:
        return super().__str__() or "the run was terminated, and nothing was exported."


def summarize_error(error: BaseException) -> str:
    """A library's message up to its first line that does not end in a colon, or else the error's type."""
    lines = [line.strip() for line in str(error).strip().splitlines()]
    count = next((number for number, line in enumerate(lines, 1) if not line.endswith(":")), len(lines))
    summary = " ".join(lines[:count])
    return summary if " " in summary else f"{type(error).__name__} {summary}".strip()


def check_range(option: str, value: float, low: float, high: float = math.inf, *, above: bool = False) -> None:
    """Refuse a value outside [low, high], or outside (low, high] with `above`."""
    if not math.isfinite(value) or not low <= value <= high or (above and value == low):
        lower = f"above {low:g}" if above else f"at least {low:g}"
        upper = "" if high == math.inf else f" and at most {high:g}"
        raise InputError(f"{option} must be {lower}{upper}, not {value:g}.")


def check_field_types(config: Any) -> None:
    """Validate the dataclass fields that are a class or a union of classes. The string "false" would count as true."""
    for field in fields(config):
        classes = get_args(field.type) if get_origin(field.type) in (Union, UnionType) else (field.type,)
        if all(isinstance(each, type) for each in classes):
            aliases = [alias for each, alias in ((float, int), (Path, str)) if each in classes]
            if not isinstance(value := getattr(config, field.name), (*classes, *aliases)):
                expected = " or ".join(each.__name__ for each in classes)
                raise InputError(f"{field.name} must be of type {expected}, not {type(value).__name__}.")


def check_choice(kind: str, name: str, known: Iterable[str]) -> None:
    """Raise InputError for an unknown name, with the nearest known names."""
    choices = sorted(known)
    if name not in choices:
        nearest = difflib.get_close_matches(name.lower(), choices, n=3)
        hint = f" Nearest: {', '.join(nearest)}." if nearest else ""
        raise InputError(f"Unknown {kind} '{name}'.{hint} Known: {', '.join(choices)}.")
