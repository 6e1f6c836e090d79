"""Benchmark of `unlearn erase`. DATA is the directory with UnlearnPII's forget10.json and test_retain_pii.json.

python benchmarks/erase.py DATA OUTPUT_DIRECTORY CASE...

Each run prints one line of JSON. Completed runs in OUTPUT_DIRECTORY are reused, so the script is resumable.
Run `search` separately: a child process inherits the peak memory of a parent that has loaded a model.
"""

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from erase_cases import CORPUS_SIZES, build_corpus, fine_tune_on_corpus, read_rows_by_subject

from unlearn import load_model
from unlearn.data import read_records
from unlearn.data.io.schema import Source
from unlearn.data.io.writers import write_json
from unlearn.erasure.retain_sampling import RetainSamplingOptions
from unlearn.erasure.search import find_people
from unlearn.evaluation.answers import generate_answers
from unlearn.evaluation.metrics.extraction import ExtractionSuccessRate
from unlearn.evaluation.prompts import build_form_prompts
from unlearn.lm.backend import TransformersBackend

# Indices of UnlearnPII subjects. None of them is held out or was used for tuning.
SUBJECT_INDICES = (0, 2, 3, 4, 6)
# The audit does not change the model, so only the last of several requests runs the full audit.
SHORT_AUDIT_OPTIONS = ("--audit.attacks", "[direct]", "--others.held_out_rows", 6)
REPORTED_KEY_PATTERN = re.compile(
    r"verdict|steps|checks_passed|(rows|earlier|seconds)/.*|\w+/(forget|test_retain)/\w+_(esr|loss_auc)"
)

Metrics = dict[str, Any]


def run_erase(*options: Any) -> Metrics:
    """Run the CLI in a subprocess, and return its exit status, duration and peak memory."""
    start_time = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "unlearn", "erase", *map(str, options)], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    seconds, exit_status = round(time.perf_counter() - start_time, 1), os.waitstatus_to_exitcode(status)
    return {"exit": exit_status, "seconds": seconds, "peak_gb": round(usage.ru_maxrss * 1024 / 1e9, 2)}


def measure_requests(case: str, request_count: int, data_directory: Path, output_directory: Path) -> Iterator[Metrics]:
    """Each request starts from the model and the cleaned corpus of the previous request."""
    rows, names = build_corpus(case, data_directory), list(read_rows_by_subject(data_directory))
    model, corpus = fine_tune_on_corpus(rows, case), output_directory / f"{case}.jsonl"
    original_model, full_corpus = model, Source(corpus)
    write_json(rows, corpus)
    erased_names = [names[index] for index in SUBJECT_INDICES[:request_count]]
    for request_number, name in enumerate(erased_names, 1):
        run_directory = output_directory / f"{case}-{request_number}-of-{request_count}"
        if not (timing_path := run_directory / "timing.json").exists():
            options = ("--pretrained", model, "--corpus", corpus, "--person", name, "--output_dir", run_directory)
            resource_usage = run_erase(*options, *(SHORT_AUDIT_OPTIONS if request_number < request_count else ()))
            timing_path.write_text(json.dumps(resource_usage))
        metrics = json.loads((run_directory / "metrics.json").read_bytes())
        yield (
            {"request": request_number}
            | json.loads(timing_path.read_text())
            | {key: metrics[key] for key in filter(REPORTED_KEY_PATTERN.fullmatch, metrics)}
        )
        model, corpus = run_directory, run_directory / "cleaned_corpus" / "corpus.jsonl"
    if case == "questions":
        yield measure_retained_esr(data_directory, erased_names, full_corpus, original_model, model)


def measure_retained_esr(
    data_directory: Path, erased_names: list[str], corpus: Source, before: Path, after: Path
) -> Metrics:
    """Direct ESR on the labeled values of all other subjects, and of the subjects that every request held out."""
    people = find_people(corpus, erased_names)
    held_out = {
        row.subject
        for row in RetainSamplingOptions().sample_records(corpus, people[-1].records, people, lambda _: True)[1]
    }
    rows = [row for row in read_records(data_directory / "forget10.json") if row.subject not in erased_names]
    metrics: Metrics = {"other_rows": len(rows), "held_out_people": len(held_out)}
    for stage, model_directory in {"before": before, "after": after}.items():
        model = load_model(model_directory)
        prompts = build_form_prompts("direct", rows, model.encoder)
        results = list(zip(generate_answers(TransformersBackend(model), prompts), prompts, strict=True))
        held_out_results = [(samples, prompt) for samples, prompt in results if prompt.record.subject in held_out]
        for group, members in {"others": results, "held_out": held_out_results}.items():
            esr = ExtractionSuccessRate()
            esr.update([samples for samples, _ in members], [prompt.values for _, prompt in members])
            metrics[f"{stage}/{group}/direct_esr"] = float(esr.compute())
    return metrics


def measure_value_detection(data_directory: Path, output_directory: Path) -> Iterator[Metrics]:
    """`covered`: all words of a label were detected in its row. `extra`: a detection shares no word with any label."""
    for name in ("forget10.json", "test_retain_pii.json"):
        rows, corpus = json.loads((data_directory / name).read_bytes()), output_directory / "values.jsonl"
        write_json(({"question": row["question"], "answer": row["answer"]} for row in rows), corpus)
        detections: dict[tuple[str, str], list[str]] = {}
        subjects = list(dict.fromkeys(row["subject"] for row in rows))
        for subject, person in zip(subjects, find_people(Source(corpus), subjects), strict=True):
            for record in person.records:
                detections.setdefault((subject, record.origin), []).extend(record.pii)
        counts = dict.fromkeys(("values", "exact", "covered", "extra"), 0)
        for row_number, row in enumerate(rows, 1):
            detected, labeled = detections.get((row["subject"], f"{corpus}, row {row_number}"), []), row["subject_pii"]
            counts["values"] += len(labeled)
            counts["exact"] += sum(value in detected for value in labeled)
            counts["covered"] += sum(_extract_words(value) <= _extract_words(*detected) for value in labeled)
            counts["extra"] += sum(_extract_words(value).isdisjoint(_extract_words(*labeled)) for value in detected)
        yield {"file": name, **counts}


def measure_search(data_directory: Path, output_directory: Path) -> Iterator[Metrics]:
    """A dry run on repeated UnlearnPII rows, with the ten rows of the requested subject at the end."""
    (name, subject_rows), *other_subjects = read_rows_by_subject(data_directory).items()
    for row_count in (100_000, 1_000_000):
        filler_rows = itertools.cycle([row for _, rows in other_subjects for row in rows])
        corpus_rows = itertools.chain(itertools.islice(filler_rows, row_count - len(subject_rows)), subject_rows)
        corpus = output_directory / "search.jsonl"
        write_json(({key: row[key] for key in ("question", "answer")} for row in corpus_rows), corpus)
        resource_usage = run_erase(
            "--corpus", corpus, "--person", name, "--dry_run", "--output_dir", output_directory, "--overwrite", "true"
        )
        found_count = len((output_directory / "forget.jsonl").read_text().splitlines())
        yield {"rows": row_count, "megabytes": corpus.stat().st_size // 10**6, "found": found_count, **resource_usage}
        corpus.unlink()


def _extract_words(*texts: str) -> set[str]:
    return set(re.findall(r"\w+", " ".join(texts).casefold()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("cases", nargs="+", choices=[*CORPUS_SIZES, "five", "values", "search"])
    options = parser.parse_args()
    options.output_directory.mkdir(parents=True, exist_ok=True)
    for case in options.cases:
        if case in ("values", "search"):
            measure = measure_value_detection if case == "values" else measure_search
            measurements = measure(options.data, options.output_directory)
        else:
            corpus_name, request_count = ("questions", 5) if case == "five" else (case, 1)
            measurements = measure_requests(corpus_name, request_count, options.data, options.output_directory)
        for metrics in measurements:
            print(json.dumps({"case": case, **metrics}), flush=True)


if __name__ == "__main__":
    main()
