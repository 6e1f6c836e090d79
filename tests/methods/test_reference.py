import pytest
import torch

from tests.methods.helpers import encode_forget_rows
from unlearn import ForgetRetainDataModule, load_model
from unlearn.lm.adapters import add_lora
from unlearn.methods.reference import build_reference_logits


@pytest.fixture(scope="module")
def many_records():
    """Enough that their head inputs take more memory than a copy of the model."""
    return ForgetRetainDataModule(people=60).splits["retain"]


@pytest.mark.parametrize("architecture", ["gpt2", "capped_logits"])
@pytest.mark.parametrize("source", ["head inputs", "copy", "adapter"])
def test_reference_logits_are_unchanged_by_weight_updates(random_model, many_records, architecture, source):
    lm = load_model(random_model(architecture))
    rows = encode_forget_rows(lm)
    expected = lm.score(rows).logits.detach()
    if source == "adapter":
        lm.network = add_lora(lm.network, 4, None)
    reference = build_reference_logits(lm, rows + (lm.encoder.encode_records(many_records) if source == "copy" else []))
    for parameter in lm.parameters():
        parameter.data += 0.1 * parameter.requires_grad * torch.randn_like(parameter)
    assert not torch.allclose(lm.score(rows).logits, expected, atol=0.1)
    torch.testing.assert_close(reference(rows), expected, atol=1e-4, rtol=1e-4)
