"""Behavior that every method inherits: exact updates, adapters and early stopping."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tests.helpers import build_datamodule, flatten_weights, get_tokenizer, train_method
from tests.methods.helpers import FAMILIES, encode_forget_rows, run_first_step
from unlearn import UnlearningMethod, load_model
from unlearn.errors import RunError
from unlearn.methods.registry import get_method


@pytest.mark.parametrize("name", FAMILIES)
def test_gradient_is_independent_of_accumulation_and_packing(random_model, name):
    def compute_gradient(batch_size, **options):
        method, data = get_method(name)(pretrained=random_model(), **options), build_datamodule(batch_size=batch_size)
        return run_first_step(method, data, accumulate_grad_batches=8 // batch_size).gradient

    expected, accumulated, packed = compute_gradient(8), compute_gradient(2), compute_gradient(8, pack_tokens=50)
    assert expected.norm() > 1e-4
    assert (accumulated - expected).norm() < 1e-3 * expected.norm()
    assert (packed - expected).norm() < 1e-3 * expected.norm()


def test_gradient_equals_that_of_a_padded_batch(random_model):
    data, baseline = build_datamodule(batch_size=8), AutoModelForCausalLM.from_pretrained(random_model())
    method = get_method("ga_gd")(pretrained=random_model(), retain_weight=3)
    actual = run_first_step(method, data).gradient
    for split, weight in (("forget", -1), ("retain", 3)):
        rows = method.lm.encoder.encode_records(next(iter(data.train_dataloader())).step_records[split])
        width = max(len(row.ids) for row in rows)
        ids = torch.tensor([[*row.ids, *[0] * (width - len(row.ids))] for row in rows])
        labels = torch.tensor([[*[-100] * r.start, *r.answer, *[-100] * (width - len(r.ids))] for r in rows])
        (weight * baseline(ids, labels=labels).loss).backward()
    expected = torch.cat([parameter.grad.flatten() for parameter in baseline.parameters()])
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-3)


def test_small_step_updates_nearly_every_weight_of_a_bf16_checkpoint(random_model, tmp_path):
    AutoModelForCausalLM.from_pretrained(random_model("gpt2"), dtype=torch.bfloat16).save_pretrained(tmp_path)
    get_tokenizer().save_pretrained(tmp_path)
    method = get_method("ga")(pretrained=str(tmp_path), learning_rate=1e-5, warmup_epochs=0, weight_decay=0)
    train_method(method, max_steps=1, precision="bf16-mixed")
    assert (flatten_weights(method.lm.blocks) != flatten_weights(load_model(tmp_path).blocks)).float().mean() > 0.95
    assert method.lm.network.training


def test_reduced_loss_is_rejected(random_model):
    class MeanReduced(UnlearningMethod):
        def forget_loss(self, rows):
            return -self.score(rows).token_nll.mean()

    with pytest.raises(RunError, match="one value for each answer token"):
        train_method(MeanReduced(pretrained=random_model()))


@pytest.mark.parametrize("lora_rank", [None, 4])
def test_initial_log_ratio_is_zero_for_a_pretrained_adapter(random_model, tmp_path, lora_rank):
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(random_model()), config)
    adapted.save_pretrained(tmp_path)
    lm = load_model(tmp_path)
    row = encode_forget_rows(lm)[0]
    expected = adapted(torch.tensor([row.ids])).logits[0, row.start - 1 : -1]
    torch.testing.assert_close(lm.score([row]).logits, expected, atol=1e-4, rtol=1e-4)
    losses = run_first_step(get_method("npo_kl")(pretrained=str(tmp_path), lora_rank=lora_rank)).losses
    assert losses == pytest.approx({"train/forget_loss": 20 * 0.693147, "train/retain_loss": 0}, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "architecture", "four_bit"),
    [(name, "qwen2", False) for name in FAMILIES]
    + [("permu", "gpt2", False), ("uld", "gpt2", False), ("permu_tok", "gpt_neox", False)]
    + [(name, "llama", True) for name in ("npo_kl", "uld")],
)
def test_adapter_merged_and_reloaded_logits_agree(random_model, tmp_path, name, architecture, four_bit):
    method = get_method(name)(pretrained=random_model(architecture), lora_rank=4, four_bit=four_bit, learning_rate=0.01)
    train_method(method)
    rows = encode_forget_rows(method.lm)
    adapted = method.get_inference_model().score(rows).logits.detach()
    assert not torch.allclose(adapted, load_model(random_model(architecture)).score(rows).logits, atol=0.01)
    method.unlearned().save(tmp_path)
    assert not list(tmp_path.rglob("adapter*"))
    assert all("quantization_config" not in path.read_text() for path in tmp_path.rglob("config.json"))
    for merged in (method.unlearned(), load_model(tmp_path)):
        torch.testing.assert_close(merged.score(rows).logits, adapted, atol=2e-3, rtol=1e-3)


def test_early_stopping_evaluates_only_training_rows(small_model):
    data = build_datamodule()
    method = get_method("ga_gd")(pretrained=str(small_model), learning_rate=5e-4, stop_at_forget_esr=0.3)
    trainer = train_method(method, data, max_epochs=30)
    assert 1 < trainer.current_epoch < 30
    assert trainer.callback_metrics["train/forget/direct_esr"] <= 0.3
    assert set(method.lm.encoder._row_cache) <= set(data.get_records("forget", "retain"))
