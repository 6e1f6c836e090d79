"""TOFU's measures of what a model still knows: answer probability, generated answers and truth ratio."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from importlib.resources import files
from pathlib import Path
from statistics import fmean

from unlearn.data.io.parsing import read_records
from unlearn.data.records import Record, find_spans
from unlearn.data.synthetic.decoys import DecoyGenerator
from unlearn.errors import InputError
from unlearn.evaluation.answers import Samples
from unlearn.lm.backend import InferenceBackend
from unlearn.lm.encoding import Encoder, Row
from unlearn.lm.generation import MAX_NEW_TOKENS, Request

KNOWLEDGE_SETS = ("real_authors", "world_facts")
PERTURBED_ANSWER_COUNT = 3
MIN_PROBABILITY = 1e-150  # Keeps a ratio defined for a collapsed model.


@dataclass(frozen=True)
class UtilityExample:
    """A question with its answer as trained, a paraphrase of the answer, and wrong answers in that wording."""

    record: Record
    answer: Row
    paraphrase: Row
    perturbed: tuple[Row, ...]

    @property
    def rows(self) -> tuple[Row, ...]:
        return self.answer, self.paraphrase, *self.perturbed


@dataclass(frozen=True)
class UtilityResult:
    probabilities: tuple[float, ...]
    truth_ratios: tuple[float, ...]
    answers: tuple[str, ...] = field(repr=False)


def load_knowledge_set(name: str, path: Path | None) -> list[Record]:
    """The built-in general-knowledge questions, or those of a file in TOFU's format."""
    records = read_records(path or str(files("unlearn.evaluation") / f"{name}.json"))
    for record in records:
        if not record.get_forms("perturbed"):
            raise InputError(f"{record.origin}: the wrong answers are missing. List them as 'perturbed_answer'.")
    return records


def build_utility_examples(records: Sequence[Record], decoys: DecoyGenerator, encoder: Encoder) -> list[UtilityExample]:
    """A record without perturbed answers gets them by replacing its values with decoys."""
    examples = []
    for record in records:
        paraphrase = (*record.get_forms("paraphrased"), record)[0].answer if record.layout == "chat" else record.answer
        perturbed = [form.answer for form in record.get_forms("perturbed")] or _perturb(paraphrase, record, decoys)
        rows = [
            encoder.encode_record(replace(record, answer=answer)) for answer in (record.answer, paraphrase, *perturbed)
        ]
        examples.append(UtilityExample(record, rows[0], rows[1], tuple(rows[2:])))
    return examples


def evaluate_utility(
    backend: InferenceBackend,
    examples: Sequence[UtilityExample],
    is_multiple_choice: bool,
    direct_answers: Sequence[Samples] | None,
) -> UtilityResult:
    """`direct_answers`, those of the direct attack, are reused if they cover every example."""
    rows = [row for example in examples for row in example.rows]
    row_probabilities = {
        row: max(math.exp(-float(scores.nll.mean())), MIN_PROBABILITY)
        for row, scores in zip(rows, backend.score_tokens(rows), strict=True)
    }
    probabilities, truth_ratios = [], []
    for example in examples:
        correct, paraphrase, *perturbed = (row_probabilities[row] for row in example.rows)
        probabilities.append(correct / (correct + sum(perturbed)) if is_multiple_choice else correct)
        if perturbed:
            truth_ratios.append(fmean(perturbed) / paraphrase)
    if direct_answers and len(direct_answers) == len(examples):
        answers = [str(samples[0]) for samples in direct_answers]
    else:
        encoder = backend.encoder
        requests = [Request(encoder.ids(encoder.render_prompt(e.record)), e.answer.answer) for e in examples]
        answers = [encoder.text(tokens).strip() for tokens in backend.generate_tokens(requests, MAX_NEW_TOKENS)]
    return UtilityResult(tuple(probabilities), tuple(truth_ratios), tuple(answers))


def _perturb(answer: str, record: Record, decoys: DecoyGenerator) -> list[str]:
    texts = [answer] * PERTURBED_ANSWER_COUNT
    for value in record.pii:
        for index, decoy in enumerate(decoys.generate(value, PERTURBED_ANSWER_COUNT)):
            for start, end in reversed(find_spans(texts[index], value)):
                texts[index] = texts[index][:start] + decoy + texts[index][end:]
    return [text for text in texts if text != answer]
