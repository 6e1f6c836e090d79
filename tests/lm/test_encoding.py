import copy
import datetime

import pytest
from transformers.utils import chat_template_utils

from tests.helpers import get_tokenizer
from unlearn.data import Record, Value
from unlearn.lm.encoding import PLAIN_TEMPLATE, Encoder
from unlearn.lm.loading import load_encoder


def test_single_token_answer_is_labeled():
    encoder = Encoder(copy.deepcopy(get_tokenizer()), 64)
    assert encoder.encode_record(Record("Which word?", "is")).answer == (*encoder.ids(" is"), 0)


@pytest.mark.parametrize("model_id", ["HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-14m"])
def test_pretrained_tokenizers_encode_prompt_answer_and_spans(model_id):
    encoder = load_encoder(model_id)
    record = Record(
        'Where does "Zoë Holm" live?', "(Zoë Holm) lives at Elmgatan 22.", "Zoë Holm", (Value("Elmgatan 22"),)
    )
    row = encoder.encode_record(record)
    assert row.ids[: row.start] == encoder.ids(encoder.prompt_text(record.question))
    assert encoder.text(row.answer).strip() == record.answer
    assert row.ids[-1] in encoder.stop_ids
    assert encoder.text(row.ids[index] for index in row.subject) == "Zoë HolmZoë Holm"
    assert encoder.text(row.ids[index] for index in row.values) == " Elmgatan 22"


def test_token_ids_are_independent_of_current_date(monkeypatch):
    def encode_on_day(day):
        class FrozenDatetime(datetime.datetime):
            @classmethod
            def now(cls):
                return cls(2030, 1, day)

        monkeypatch.setattr(chat_template_utils, "datetime", FrozenDatetime)
        tokenizer = copy.deepcopy(get_tokenizer())
        tokenizer.chat_template = "Today: {{ strftime_now('%d %b %Y') }}\n" + PLAIN_TEMPLATE
        assert f"0{day} Jan 2030" in tokenizer.apply_chat_template([{"role": "user", "content": "?"}], tokenize=False)
        return Encoder(tokenizer, 64).encode_record(Record("When?", "Now.")).ids

    assert encode_on_day(1) == encode_on_day(2)


def test_stop_token_inside_answer_does_not_truncate_row():
    encoder = Encoder(copy.deepcopy(get_tokenizer()), 64)
    assert encoder.text(encoder.encode_record(Record("What?", "one <end> two")).answer).endswith("two")
