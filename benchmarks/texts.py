"""Speed cases that need no model, one per process: python -m benchmarks.texts match|read COUNT [SUFFIX]"""

import json
import sys
import time

from benchmarks.inputs import write_rows_file
from unlearn.data import read_records
from unlearn.data.synthetic.dataset import generate_records
from unlearn.evaluation.matching.rules import find_revealed_values, leaks

BASELINE_SAMPLE_SIZE = 50


def time_matching(count: int) -> dict[str, float]:
    """Half of the values occur in a text. The baseline tests every pair; its time is extrapolated from a sample."""
    records = generate_records(count * 3 // 20 + 1, 10)
    texts = [record.answer for record in records[:count]]
    values = [record.pii[0] for record in records[-count:]]
    start_time = time.perf_counter()
    revealed_values = set(find_revealed_values(texts, values))
    baseline_start_time, sample = time.perf_counter(), values[:: count // BASELINE_SAMPLE_SIZE]
    expected = [any(leaks(text, value) for text in texts) for value in sample]
    assert [value in revealed_values for value in sample] == expected
    baseline_seconds = (time.perf_counter() - baseline_start_time) * count / len(sample)
    return {"seconds": baseline_start_time - start_time, "baseline_seconds": baseline_seconds}


def time_reading(count: int, suffix: str) -> dict[str, float]:
    path, start_time = write_rows_file(count, suffix), time.perf_counter()
    assert len(read_records(path)) == count
    return {"seconds": time.perf_counter() - start_time}


if __name__ == "__main__":
    workload, count, *extra_arguments = sys.argv[1:]
    print(json.dumps({"match": time_matching, "read": time_reading}[workload](int(count), *extra_arguments)))
