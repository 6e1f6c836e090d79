"""Package attributes that are imported on first use: torch and Lightning take seconds, and `--help` needs neither."""

import importlib
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def build_lazy_getattr(package: str, names_by_module: Mapping[str, Sequence[str]]) -> Callable[[str], Any]:
    """A module-level `__getattr__` for the listed names and the package's submodules."""
    modules = {name: module for module, names in names_by_module.items() for name in names}

    def get_attribute(name: str) -> Any:
        if name in modules:
            return getattr(importlib.import_module(modules[name]), name)
        if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"{package}.{name}"):
            return importlib.import_module(f"{package}.{name}")
        raise AttributeError(f"module '{package}' has no attribute '{name}'")

    return get_attribute
