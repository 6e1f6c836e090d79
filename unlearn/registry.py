"""Plug-ins by name, class path or entry point. Methods, attacks, metrics and data sets each have one registry."""

import importlib
import importlib.metadata
import logging
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any

from unlearn.errors import InputError, check_choice, summarize_error

logger = logging.getLogger(__name__)


class Registry[Item]:
    """Importing `builtin_modules` registers the built-in items. That is deferred until the first lookup.

    An entry point of `entry_point_group` names a module that registers items, or one item.
    `is_valid` tests an item against `requirement`, which error messages quote.
    """

    def __init__(
        self,
        kind: str,
        entry_point_group: str,
        requirement: str,
        is_valid: Callable[[Any], bool],
        builtin_modules: Iterable[str] = (),
    ) -> None:
        self.kind, self.entry_point_group = kind, entry_point_group
        self.requirement, self.is_valid = requirement, is_valid
        self._builtin_modules = tuple(builtin_modules)
        self._items: dict[str, Item] = {}
        self._class_paths: dict[str, str] = {}
        self._has_loaded_entry_points = False

    def add(self, name: str, item: Item, definition: Any = None) -> None:
        """`definition` is the class that `item` was derived from, if any. Defining it again replaces the entry."""
        definition = definition or item
        if not self.is_valid(item):
            raise InputError(f"Only {self.requirement} can be registered as the {self.kind} '{name}'.")
        if not name.isidentifier():
            raise InputError(f"'{name}' is not a valid {self.kind} name: use letters, digits and underscores.")
        if definition.__module__ not in self._builtin_modules:
            self._import_builtins()
        class_path = f"{definition.__module__}.{definition.__qualname__}"
        if self._class_paths.setdefault(name, class_path) != class_path:
            raise InputError(f"The name '{name}' is already registered, by {self._class_paths[name]}.")
        self._items[name] = item

    def get_all(self) -> dict[str, Item]:
        """The built-in items, those registered so far, and those of installed packages."""
        self._import_builtins()
        if not self._has_loaded_entry_points:
            self._has_loaded_entry_points = True
            for entry_point in importlib.metadata.entry_points(group=self.entry_point_group):
                self._load_entry_point(entry_point)
        return dict(self._items)

    def resolve(self, reference: str) -> tuple[str, Item]:
        """The name and item for a registered name or a class path. An unregistered class is named by its `__name__`."""
        items = self.get_all()
        if "." not in reference:
            check_choice(self.kind, reference, items)
            return reference, items[reference]
        try:
            item = pkgutil.resolve_name(reference)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(f"Cannot import the {self.kind} '{reference}': {summarize_error(error)}") from None
        if not self.is_valid(item):
            raise InputError(f"The {self.kind} '{reference}' must be {self.requirement}.")
        name = self._find_name(item) or item.__name__
        if self._items.get(name, item) is not item:
            raise InputError(f"The name '{name}' is already registered, by {self._class_paths[name]}.")
        return name, item

    def resolve_all(self, references: Iterable[str]) -> dict[str, Item]:
        """Class paths are imported first, since their modules may register the other names."""
        items: dict[str, Item] = {}
        for name, item in map(self.resolve, sorted(references, key=lambda reference: "." not in reference)):
            if items.setdefault(name, item) is not item:
                raise InputError(f"Two {self.kind} classes are named '{name}'. Register them under different names.")
        return items

    def _find_name(self, item: Any) -> str | None:
        return next((name for name, registered in self._items.items() if registered is item), None)

    def _import_builtins(self) -> None:
        for module in self._builtin_modules:
            importlib.import_module(module)

    def _load_entry_point(self, entry_point: importlib.metadata.EntryPoint) -> None:
        try:
            item = entry_point.load()
        except (ImportError, AttributeError) as error:
            logger.warning("The %s plug-in '%s' does not load: %s", self.kind, entry_point.name, error)
            return
        if self.is_valid(item) and entry_point.name not in self._items and not self._find_name(item):
            self.add(entry_point.name, item)
