"""Inputs of the speed cases, cached in runs/bench-inputs/: python -m benchmarks.inputs GENERATOR [ARGUMENT]"""

import csv
import json
import random
import sys
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.shapes import save_config
from unlearn.data.io.writers import write_json
from unlearn.data.records import group_by_person
from unlearn.data.synthetic.dataset import generate_records
from unlearn.evaluation.options import AuditOptions
from unlearn.hub import limit_hub_timeout
from unlearn.runs.cache import get_cached_model_directory

INPUT_DIRECTORY = Path("runs/bench-inputs")


def write_long_rows() -> str:
    """Write rows of about 300 tokens, two permutations of each subject's eight answers, and return the CLI options."""
    INPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    rng, people = random.Random(0), list(group_by_person(generate_records(36, 8)).values())
    for split, split_people in {"forget": people[:4], "retain": people[4:]}.items():
        permutations = (rng.sample(rows, len(rows)) for rows in split_people for _ in range(2))
        joined_records = (
            replace(rows[0], answer=" ".join(row.answer for row in rows), forms=()) for rows in permutations
        )
        write_json((row.to_json() for row in joined_records), INPUT_DIRECTORY / f"long_{split}.jsonl")
    return " ".join(f"--data.{split} {INPUT_DIRECTORY}/long_{split}.jsonl" for split in ("forget", "retain"))


def write_rows_file(row_count: int, suffix: str) -> Path:
    INPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    path = INPUT_DIRECTORY / f"{row_count}{suffix}"
    if not path.exists():
        records = random.Random(0).choices(generate_records(100, 10), k=row_count)
        rows = [
            {"question": record.question, "answer": record.answer, "subject": record.subject, "pii": record.pii}
            for record in records
        ]
        if suffix == ".jsonl":
            write_json(rows, path)
        else:
            with path.open("w", newline="", encoding="utf-8") as file:
                cells = ([*list(row.values())[:-1], json.dumps(row["pii"], ensure_ascii=False)] for row in rows)
                csv.writer(file).writerows([list(rows[0]), *cells])
    return path


def random_model(shape: str, device: str = "cuda") -> Path:
    """Step time does not depend on the weight values, so random weights replace a download."""
    model_directory = INPUT_DIRECTORY / shape
    if not (model_directory / "tokenizer.json").exists():
        config = AutoConfig.from_pretrained(save_config(shape, model_directory))
        with torch.device(device):
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(model_directory)
        with limit_hub_timeout():
            AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(model_directory)
    return model_directory


if __name__ == "__main__":
    generators = {
        "long_rows": write_long_rows,
        "random_model": random_model,
        "get_cached_model_directory": get_cached_model_directory,
    }
    generators |= {"has_gpu": torch.cuda.is_available, "attacks": lambda: " ".join(AuditOptions().list_attacks())}
    print(generators[sys.argv[1]](*sys.argv[2:]))
