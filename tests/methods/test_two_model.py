import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.helpers import train_method
from tests.methods.helpers import encode_forget_rows
from unlearn import load_model
from unlearn.lm.encoding import Row
from unlearn.lm.generation import Request, generate
from unlearn.methods.registry import get_method


@pytest.mark.parametrize(("name", "coefficient"), [("whp", "alpha"), ("uld", "weight")])
def test_exported_pair_generates_its_argmax_and_is_not_a_transformers_model(random_model, tmp_path, name, coefficient):
    train_method(method := get_method(name)(pretrained=random_model(), learning_rate=0.01, **{coefficient: 5}))
    method.unlearned().save(tmp_path)
    with pytest.raises((OSError, ValueError)):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    pair, base = load_model(tmp_path), load_model(random_model())
    rows = encode_forget_rows(pair)
    requests = [Request(row.ids[: row.start]) for row in rows]
    [tokens] = generate(pair, requests[:1], 12)
    assert pair.score([Row((*requests[0].prompt, *tokens), rows[0].start)]).logits.argmax(-1).tolist() == tokens
    assert generate(pair, requests, 12) != generate(base, requests, 12)
    pair.options[coefficient] = 0
    assert torch.equal(pair.score(rows[:1]).logits, base.score(rows[:1]).logits)
