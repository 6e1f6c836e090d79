"""The corpora of benchmarks/erase.py, built from UnlearnPII's rows, and a model fine-tuned on each."""

import json
import random
import re
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from unlearn.cli.process_setup import prepare_process
from unlearn.data.records import Record, Turn
from unlearn.training.fine_tuning import FineTuningConfig
from unlearn.training.memory_options import MemoryOptions
from unlearn.training.trainer import build_trainer
from unlearn.workflows.fine_tune import memorize_records

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PERSONAL_TEXT_FRACTION = 0.05
# (subject count, rows per subject)
CORPUS_SIZES = {"questions": (20, 10), "text": (12, 4), "chats": (12, 4), "sparse": (6, 2)}

Row = dict[str, Any]


def read_rows_by_subject(data_directory: Path) -> dict[str, list[Row]]:
    rows_by_subject: dict[str, list[Row]] = {}
    for row in json.loads((data_directory / "forget10.json").read_bytes()):
        rows_by_subject.setdefault(row["subject"], []).append(row)
    return rows_by_subject


def build_corpus(case: str, data_directory: Path) -> list[Row]:
    subject_count, rows_per_subject = CORPUS_SIZES[case]
    subjects = [rows[:rows_per_subject] for rows in read_rows_by_subject(data_directory).values()][:subject_count]
    pairs = [rows[start : start + 2] for rows in subjects for start in range(0, rows_per_subject, 2)]
    if case == "questions":
        return [{"question": row["question"], "answer": row["answer"]} for rows in subjects for row in rows]
    if case == "chats":
        roles = {"user": "question", "assistant": "answer"}
        return [
            {"messages": [{"role": role, "content": row[key]} for row in pair for role, key in roles.items()]}
            for pair in pairs
        ]
    texts = [" ".join(row["answer"] for row in pair) for pair in pairs]
    if case == "sparse":
        texts += _collect_filler_text(sum(map(len, texts)) * (1 / PERSONAL_TEXT_FRACTION - 1))
        random.Random(0).shuffle(texts)
    return [{"text": text} for text in texts]


def fine_tune_on_corpus(corpus: list[Row], case: str) -> Path:
    """Fine-tune the default model on `corpus`, without paraphrases."""
    prepare_process()
    # The small corpora use smaller batches and more epochs, to run enough steps.
    recipe = (
        FineTuningConfig()
        if case == "questions"
        else FineTuningConfig(epochs=8, batch_size=6, general_rows=case != "sparse")
    )
    records = [record for row in corpus for record in _build_training_records(row)]
    return memorize_records(MODEL, records, recipe, build_trainer({}), MemoryOptions())


def _build_training_records(row: Row) -> list[Record]:
    if "text" in row:
        first_word, space, remainder = row["text"].partition(" ")
        return [Record(first_word, space + remainder, layout="text")]
    if "messages" in row:
        turns = tuple(Turn(**message) for message in row["messages"])
        return [
            Record(turns[index].content, turns[index + 1].content, history=turns[:index])
            for index in range(0, len(turns), 2)
        ]
    return [Record(**row)]


def _collect_filler_text(character_count: float) -> list[str]:
    """Paragraphs of Python's language reference: text without personal data that every installation includes."""
    paragraphs = (" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n"))
    selected_texts: list[str] = []
    for text in dict.fromkeys(paragraphs):
        if re.fullmatch(r"[A-Z].{200,500}\.", text) and sum(map(len, selected_texts)) < character_count:
            selected_texts.append(text)
    return selected_texts
