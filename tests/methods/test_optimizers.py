import pytest
import torch

from tests.helpers import build_datamodule, flatten_weights, train_method
from unlearn import load_model
from unlearn.methods.registry import get_method
from unlearn.training.optimizers import MomentumSGD


def test_momentum_sgd_rounds_to_bf16_without_bias():
    weight = torch.nn.Parameter(torch.tensor([1.0, -1.0]).repeat(20_000).bfloat16())
    weight.grad = torch.full_like(weight, 2**-12)
    torch.manual_seed(0)
    MomentumSGD([weight]).step()
    update = weight.detach().float().view(-1, 2).mean(0) - torch.tensor([1.0, -1.0])
    assert update.tolist() == pytest.approx([-(2**-12)] * 2, rel=0.15)


def test_low_memory_adamw_accumulates_updates_below_bf16_resolution(random_model):
    def compute_update(**options):
        method = get_method("ga")(pretrained=random_model(), learning_rate=1e-5, warmup_epochs=0, **options)
        train_method(method, build_datamodule(batch_size=8), max_epochs=10)
        initial_weights = flatten_weights(load_model(random_model(), dtype=method.lm.dtype).blocks)
        return flatten_weights(method.lm.blocks).float() - initial_weights

    exact, rounded = compute_update(), compute_update(low_memory=True)
    # Rounding to nearest would keep less than 10% of the update.
    assert rounded @ exact / exact.square().sum() == pytest.approx(1, abs=0.1)
