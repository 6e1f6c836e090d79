"""Unlearning methods by name. Importing this module does not import torch."""

import importlib.metadata
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from unlearn.errors import check_choice
from unlearn.registry import Registry

if TYPE_CHECKING:
    from unlearn.methods.base import RetainLoss, UnlearningMethod

ENTRY_POINT_GROUP = "unlearn.methods"

# The first docstring line of each built-in method, by module. A test compares it with the registered classes.
_BUILTIN_SUMMARIES = {
    "dpo": "Direct preference optimization: prefers a refusal to the true answer (Rafailov et al., 2023).",
    "ga": "Gradient ascent on the forget answers (Jang et al., 2022).",
    "npo": "Negative preference optimization: ascent that slows as the likelihood falls (Zhang et al., 2024).",
    "permu": "Perturbation-based unlearning: noise on the subject's hidden states (Wang et al., 2025).",
    "permu_tok": "PERMU with the name's tokens replaced by similar ones (Parii, van Osch and Sun).",
    "redact.method": "Makes a value's tokens as likely as those of unseen values, and preserves all other tokens.",
    "rmu": "Maps a layer's activations on forget rows to a random vector, and preserves the rest (Li et al., 2024).",
    "simnpo": "NPO on the mean token loss, without a reference (Fan et al., 2024).",
    "uld": "Logit difference: subtracts a small assistant trained on the forget rows (Ji et al., 2024).",
    "undial": "Distills toward the model's own logits with the true token's lowered (Dong et al., 2024).",
    "whp": "Who's Harry Potter: subtracts the logit gains of a fine-tuned copy (Eldan and Russinovich, 2023).",
}
# These methods have one name for each retain loss.
_RETAIN_LOSS_SUFFIXES = dict.fromkeys(("dpo", "ga", "npo"), (("", "none"), ("_gd", "gd"), ("_kl", "kl")))


def _is_method_class(item: Any) -> bool:
    from unlearn.methods.base import UnlearningMethod

    return isinstance(item, type) and issubclass(item, UnlearningMethod)


class _MethodRegistry(Registry["type[UnlearningMethod]"]):
    """The CLI finds a method by its class name, so each name gets its own subclass, importable from this module."""

    def add(self, name: str, item: Any, definition: Any = None, retain_loss: str | None = None) -> None:
        super().add(name, item)  # Validates first: the CLI would also find the subclass of a rejected method.
        defaults = {"name": name} | ({"default_retain_loss": retain_loss} if retain_loss else {})
        super().add(name, type(name, (item,), {"__module__": __name__, "__doc__": item.__doc__, **defaults}), item)
        if "name" not in vars(item):  # Selected by class path, a method has the defaults of its first name.
            for attribute, default in defaults.items():
                setattr(item, attribute, default)


METHOD_REGISTRY = _MethodRegistry(
    "method",
    ENTRY_POINT_GROUP,
    "a subclass of UnlearningMethod",
    _is_method_class,
    builtin_modules=[f"unlearn.methods.{module}" for module in _BUILTIN_SUMMARIES],
)


def register[Method: type[UnlearningMethod]](
    name: str, retain_loss: "RetainLoss | None" = None
) -> Callable[[Method], Method]:
    """Make a method available as `--model NAME`. `retain_loss` sets that option's default under this name."""

    def add_method(method: Method) -> Method:
        METHOD_REGISTRY.add(name, method, retain_loss=retain_loss)
        return method

    return add_method


def get_methods() -> "dict[str, type[UnlearningMethod]]":
    """The built-in methods, those registered so far, and those of installed packages, sorted by name."""
    return dict(sorted(METHOD_REGISTRY.get_all().items()))


def get_method(name: str) -> "type[UnlearningMethod]":
    methods = get_methods()
    check_choice("method", name, methods)
    return methods[name]


def describe_methods() -> dict[str, str]:
    """A one-line description of each built-in or installed method, sorted by name. Only plug-ins need torch."""
    if importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        return {name: _describe_class(method) for name, method in get_methods().items()}
    descriptions = {}
    for module, summary in _BUILTIN_SUMMARIES.items():
        for suffix, retain_loss in _RETAIN_LOSS_SUFFIXES.get(module, [("", None)]):
            descriptions[module.partition(".")[0] + suffix] = _format_description(summary, retain_loss)
    return dict(sorted(descriptions.items()))


def _describe_class(method: type) -> str:
    summary = inspect.cleandoc(method.__doc__ or "").partition("\n")[0]
    return _format_description(summary, vars(method).get("default_retain_loss"))


def _format_description(summary: str, retain_loss: str | None) -> str:
    return f"{summary} Retain loss: {retain_loss}." if retain_loss else summary


def __getattr__(name: str) -> "type[UnlearningMethod]":
    if not name.startswith("_") and (method := get_methods().get(name)):
        return method
    raise AttributeError(f"No method is registered as '{name}'.")
