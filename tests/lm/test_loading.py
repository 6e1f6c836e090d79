"""Loading errors, and the scope of the hub timeout limit."""

import shutil
from contextlib import nullcontext

import pytest
from huggingface_hub import constants as hub_constants
from safetensors.torch import load_file, save_file

from unlearn import hub
from unlearn.errors import InputError
from unlearn.lm import loading

OVERFLOWING_TIMEOUT = 1_500_000_000


@pytest.mark.parametrize("corruption", ["missing weight", "truncated file", "no tokenizer"])
def test_corrupt_model_is_rejected(random_model, tmp_path, corruption):
    directory = shutil.copytree(random_model(), tmp_path / "model")
    path = directory / "model.safetensors"
    if corruption == "missing weight":
        weights = {name: weight.clone() for name, weight in load_file(path).items() if "layers.1.mlp" not in name}
        save_file(weights, path)
    elif corruption == "truncated file":
        path.write_bytes(path.read_bytes()[:5000])
    else:
        for file in directory.glob("tokenizer*"):
            file.unlink()
    with pytest.raises(InputError, match=str(directory)):
        loading.load_model(directory)


@pytest.mark.parametrize("function_name", ["load_model", "load_encoder", "load_config", "hash_weights"])
@pytest.mark.parametrize("should_fail", [False, True])
@pytest.mark.parametrize(("timeout", "expected"), [(OVERFLOWING_TIMEOUT, hub.MAX_HUB_TIMEOUT_SECONDS), (30, 30)])
def test_hub_timeout_is_limited_only_during_loading(
    random_model, monkeypatch, function_name, should_fail, timeout, expected
):
    observed_timeouts = set()

    def record_timeout(_source):
        observed_timeouts.add(hub_constants.HF_HUB_ETAG_TIMEOUT)
        if should_fail:
            raise OSError("connection reset")

    monkeypatch.setattr(hub_constants, "HF_HUB_ETAG_TIMEOUT", timeout)
    monkeypatch.setattr(loading, "find_adapter_config_file", record_timeout)
    with pytest.raises(InputError, match="connection reset") if should_fail else nullcontext():
        getattr(loading, function_name)(random_model())
    assert observed_timeouts == {expected}
    assert timeout == hub_constants.HF_HUB_ETAG_TIMEOUT
