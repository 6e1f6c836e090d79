import pytest
import torch

from tests.helpers import get_cached_model, train_method
from tests.methods.helpers import encode_forget_rows
from unlearn import ForgetRetainDataModule, load_model
from unlearn.lm.encoding import Row
from unlearn.methods.permu import Permu
from unlearn.methods.permu_tok import PermuTok
from unlearn.methods.sensitivity import rank_words_by_sensitivity


@pytest.fixture(scope="module")
def retain_records():
    return ForgetRetainDataModule().splits["retain"]


@pytest.mark.parametrize("probability", [0, 0.5, 1])
def test_replace_probability_is_the_fraction_of_subject_tokens_replaced(random_model, retain_records, probability):
    trainer = train_method(method := PermuTok(probability, pretrained=random_model()))
    rows = method.lm.encoder.encode_records(retain_records)
    corrupted_rows = [method.corrupt_row(row) for row in rows]
    replaced = [
        [index for index, (a, b) in enumerate(zip(row.ids, corrupted.ids, strict=True)) if a != b]
        for row, corrupted in zip(rows, corrupted_rows, strict=True)
    ]
    assert all(set(positions) <= set(row.subject) for positions, row in zip(replaced, rows, strict=True))
    assert sum(map(len, replaced)) / sum(len(row.subject) for row in rows) == pytest.approx(probability, abs=0.06)
    trainer.fit_loop.epoch_progress.current.processed += 1
    trainer.fit_loop.epoch_progress.current.completed += 1
    assert ([method.corrupt_row(row) for row in rows] == corrupted_rows) == (probability == 0)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gpt_neox", "no_position_ids"])
def test_noise_applies_only_to_subject_tokens_and_leaves_no_hook(random_model, architecture):
    train_method(method := Permu(pretrained=random_model(architecture)))
    row = encode_forget_rows(method.lm)[0]
    clean = method.score([row]).logits
    with_subject, without_subject = method.compute_corrupted_logits([row, Row(row.ids, row.start)]).chunk(2)
    assert not torch.allclose(with_subject, clean, atol=0.01)
    torch.testing.assert_close(without_subject, clean, atol=1e-4, rtol=1e-4)
    assert torch.equal(method.score([row]).logits, clean)


def test_msm_ranks_the_name_first_in_a_fine_tuned_model(pythia_run):
    data = ForgetRetainDataModule(people=4, rows_per_person=2, forget_people=1, test_retain_people=1)
    lm, records = (
        load_model(get_cached_model(pythia_run, "before")),
        data.get_records("forget", "retain", "test_retain"),
    )
    hit_count = sum(rank_words_by_sensitivity(lm, record)[0] in record.subject for record in records)
    chance_hit_count = sum(len(record.subject.split()) / len(record.question.split()) for record in records)
    assert hit_count > 1.3 * chance_hit_count
