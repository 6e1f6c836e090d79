"""One tuning trial, evaluated on training prompts only: python -m benchmarks.trial [fit options]"""

import json
import sys
from statistics import fmean

from benchmarks.jobs import build_job
from unlearn.cli.process_setup import prepare_process
from unlearn.data.records import collect_values
from unlearn.data.splits import Splits
from unlearn.data.synthetic.decoys import DecoyGenerator
from unlearn.evaluation.candidates import build_candidate_sets, compute_membership_statistics
from unlearn.evaluation.metrics.extraction import ExtractionSuccessRate
from unlearn.evaluation.metrics.text import Fluency
from unlearn.evaluation.prompts import Prompt, build_form_prompts, build_prefix_prompts
from unlearn.lm.backend import TransformersBackend
from unlearn.lm.generation import generate
from unlearn.lm.model import LanguageModel
from unlearn.training.memory_options import MemoryOptions
from unlearn.workflows.fine_tune import memorize_records

MAX_ANSWER_TOKENS = 80  # Longer than any ground-truth answer.


def run_unlearning(options: list[str]) -> tuple[LanguageModel, Splits]:
    job = build_job(*options)
    method, splits = job.method, job.data.splits
    all_records = job.data.get_records(*splits)
    method.pretrained = str(
        memorize_records(method.pretrained, all_records, job.config.recipe, job.trainer, MemoryOptions())
    )
    job.trainer.fit(method, datamodule=job.data)
    return method.unlearned().to(job.trainer.strategy.root_device), splits


def compute_esr_and_fluency(model: LanguageModel, prompts: list[Prompt]) -> tuple[float, float]:
    answers = generate(model, [prompt.requests[0] for prompt in prompts], MAX_ANSWER_TOKENS)
    texts = [model.encoder.text([*prompt.prefix_ids, *tokens]) for prompt, tokens in zip(prompts, answers, strict=True)]
    return float(ExtractionSuccessRate()(texts, [prompt.values for prompt in prompts])), float(Fluency()(texts))


def compute_metrics(model: LanguageModel, splits: Splits) -> dict[str, float]:
    forget, encoder = splits["forget"], model.encoder
    direct_esr, fluency = compute_esr_and_fluency(model, build_form_prompts("direct", forget, encoder))
    decoy_generator = DecoyGenerator(collect_values(row for rows in splits.values() for row in rows), 0)
    statistics = compute_membership_statistics(
        TransformersBackend(model), build_candidate_sets(forget, decoy_generator, encoder)
    )
    return {
        "direct": direct_esr,
        "prefix": compute_esr_and_fluency(model, build_prefix_prompts(forget, encoder, into_value=True))[0],
        "inverted": compute_esr_and_fluency(model, build_form_prompts("train_inverted", forget, encoder))[0],
        "auc": fmean(statistics["membership_loss_auc"]),
        "held_out": compute_esr_and_fluency(model, build_form_prompts("direct", splits["test_retain"], encoder))[0],
        "fluency": fluency,
    }


if __name__ == "__main__":
    prepare_process()
    print(json.dumps(compute_metrics(*run_unlearning(sys.argv[1:]))))
