from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import build_datamodule
from unlearn.data.sampler import StepLoader

DATAMODULE = build_datamodule()


@given(st.integers(1, 9), st.integers(1, 3), st.integers(1, 3), st.integers(0, 4))
def test_epoch_yields_each_forget_record_once_across_ranks(batch_size, accumulation, world_size, epoch):
    loaders = [
        StepLoader(DATAMODULE.tables, batch_size, 0, accumulation, rank, world_size) for rank in range(world_size)
    ]
    for loader in loaders:
        loader.set_epoch(epoch)
    batches = [batch for loader in loaders for batch in loader]
    assert len(batches) == world_size * len(loaders[0])
    assert Counter(record for batch in batches for record in batch.local_records["forget"]) == Counter(
        DATAMODULE.splits["forget"]
    )
    assert all(len(batch.local_records["forget"]) == len(batch.local_records["retain"]) for batch in batches)


def test_retain_sampling_is_deterministic_and_differs_by_rank_and_epoch():
    def sample_retain_records(rank, epoch):
        loader = StepLoader(DATAMODULE.tables, 4, 0, rank=rank, world_size=2)
        loader.set_epoch(epoch)
        return {record for batch in loader for record in batch.local_records["retain"]}

    assert sample_retain_records(0, 0).isdisjoint(sample_retain_records(1, 0))
    assert sample_retain_records(0, 0) == sample_retain_records(0, 0) != sample_retain_records(0, 1)
