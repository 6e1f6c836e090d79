import importlib.metadata
import subprocess
import sys

import pytest

import unlearn
from tests.helpers import METHOD_NAMES, ROOT
from tests.methods.helpers import FAMILIES
from unlearn import UnlearningMethod, register
from unlearn.errors import InputError
from unlearn.methods import registry
from unlearn.methods.registry import describe_methods, get_method, get_methods


class PluginMethod(UnlearningMethod):
    """The summary.

    The details.
    """


@pytest.fixture
def installed_plugin(monkeypatch):
    """An entry point for an undecorated class, and a registry whose changes are reverted."""
    get_methods()
    entry_point = importlib.metadata.EntryPoint("plugin", f"{__name__}:PluginMethod", registry.ENTRY_POINT_GROUP)
    find_entry_points = importlib.metadata.entry_points
    monkeypatch.setattr(
        importlib.metadata,
        "entry_points",
        lambda **query: [entry_point] if query == {"group": entry_point.group} else find_entry_points(**query),
    )
    for attribute in ("_items", "_class_paths"):
        monkeypatch.setattr(registry.METHOD_REGISTRY, attribute, dict(getattr(registry.METHOD_REGISTRY, attribute)))
    monkeypatch.setattr(registry.METHOD_REGISTRY, "_has_loaded_entry_points", False)


def test_registry_lists_builtin_methods():
    expected = {f"{name}{suffix}" for name in ("ga", "dpo", "npo") for suffix in ("", "_gd", "_kl")} | set(FAMILIES)
    assert set(METHOD_NAMES) >= expected
    assert len(expected) == 17
    assert expected <= set(get_methods())
    assert [get_method(f"npo{suffix}")().retain_loss_name for suffix in ("", "_gd", "_kl")] == ["none", "gd", "kl"]
    assert registry.npo_kl is get_method("npo_kl")


def test_static_descriptions_match_the_registered_classes(request):
    static = describe_methods()
    assert list(static) == METHOD_NAMES
    assert static["ga_kl"] == "Gradient ascent on the forget answers (Jang et al., 2022). Retain loss: kl."
    request.getfixturevalue("installed_plugin")
    assert describe_methods().items() >= (static | {"plugin": "The summary."}).items()


def test_entry_point_class_is_importable_under_its_name(installed_plugin):
    assert issubclass(registry.plugin, PluginMethod)
    assert (registry.plugin.__name__, registry.plugin.name) == ("plugin", "plugin")


def test_submodules_are_attributes_of_the_package():
    assert unlearn.methods.__getattr__("npo").NPO.name == "npo"
    assert not hasattr(unlearn.methods, "absent")


@pytest.mark.parametrize(
    ("name", "item", "message"),
    [("mine", len, "Only a subclass of UnlearningMethod"), ("my-method", PluginMethod, "not a valid method name")],
)
def test_invalid_registration_is_rejected(name, item, message):
    with pytest.raises(InputError, match=message):
        register(name)(item)
    assert name not in get_methods()


def test_new_process_lists_methods_without_torch_and_reserves_builtin_names():
    script = """
import sys
import unlearn
assert len(unlearn.methods.registry.describe_methods()) == 17
assert "torch" not in sys.modules
method = type("Mine", (unlearn.UnlearningMethod,), {})
assert "unlearn.methods.npo" not in sys.modules
unlearn.register("npo")(method)
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert "'npo' is already registered, by unlearn.methods.npo.NPO" in result.stderr
