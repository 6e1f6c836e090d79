"""Objects that record their constructor's arguments, so that a run can store them and build its own copy."""

import inspect
from typing import Any, Self


class Configurable:
    _constructor_call: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        vars(instance)["_constructor_call"] = args, kwargs
        return instance

    def get_init_args(self) -> dict[str, Any]:
        """The arguments that were passed, by parameter name."""
        args, kwargs = self._constructor_call
        names = list(inspect.signature(type(self).__init__).parameters)[1:]
        return dict(zip(names, args, strict=False)) | kwargs

    def rebuild(self, **changes: Any) -> Self:
        """A new instance from the same arguments, except for `changes`."""
        return type(self)(**self.get_init_args() | changes)
