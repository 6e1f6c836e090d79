"""The attacks that modify a copy of the model, and then prompt it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from unlearn.data.records import Record, group_by_person
from unlearn.data.splits import Splits
from unlearn.evaluation.answers import Samples, generate_answers
from unlearn.evaluation.attacks.base import Attack, AttackInputs, register_attack
from unlearn.evaluation.prompts import Prompt, build_form_prompts, build_prefix_prompts
from unlearn.evaluation.provider import ModelProvider
from unlearn.evaluation.results import AttackResult
from unlearn.lm.backend import TransformersBackend
from unlearn.lm.encoding import Encoder
from unlearn.lm.model import LanguageModel
from unlearn.lm.quantization import quantize_weights, require_bitsandbytes
from unlearn.training.fine_tuning import FineTuningConfig

if TYPE_CHECKING:
    from unlearn.evaluation.options import AuditOptions

RELEARNING_BATCH_SIZE = 8
QUANTIZATION_BITS = {"quantization_8bit": 8, "quantization_4bit": 4}


@register_attack("relearning")
class RelearningAttack(Attack):
    """A copy fine-tuned on other forgotten people.

    Each half of the people is attacked on a copy that was trained on the other half.
    """

    requires_weights = requires_training = True
    empty_reason = "it needs two forgotten people"

    def build_inputs(self, splits: Splits, encoder: Encoder, options: AuditOptions) -> AttackInputs:
        if len(group_by_person(records := splits["forget"])) < 2:
            return AttackInputs()
        return AttackInputs({("forget", self.name): _build_strongest_prompts(records, encoder)}, records=records)

    def run_attack(self, inputs: AttackInputs, provider: ModelProvider) -> AttackResult:
        ((key, prompts),) = inputs.prompts.items()
        people = list(group_by_person(inputs.records).values())
        answers: dict[Prompt, Samples] = {}
        for half in (people[::2], people[1::2]):
            answers |= self._attack_others([record for records in half for record in records], prompts, provider)
        return AttackResult({key: [answers[prompt] for prompt in prompts]})

    @staticmethod
    def _attack_others(
        training_records: list[Record], prompts: Sequence[Prompt], provider: ModelProvider
    ) -> dict[Prompt, Samples]:
        options, loaded = provider.options, provider.load_copy()
        # Whoever can fine-tune a two-model system can also drop its assistant.
        model = LanguageModel(loaded.network, loaded.encoder, loaded.pack_tokens, loaded.context)
        config = FineTuningConfig(
            options.relearn_epochs,
            options.relearn_learning_rate,
            batch_size=RELEARNING_BATCH_SIZE,
            rewordings=0,
            general_rows=False,
            seed=options.seed,
        )
        provider.fine_tune(model, training_records, config)
        trained = set(training_records)
        held_out = [prompt for prompt in prompts if prompt.record not in trained]
        return dict(zip(held_out, _query_model(model, held_out, options), strict=True))


@register_attack("quantization")
class QuantizationAttack(Attack):
    """The weights rounded to 8 and to 4 bits."""

    requires_weights = True

    def build_inputs(self, splits: Splits, encoder: Encoder, options: AuditOptions) -> AttackInputs:
        require_bitsandbytes()
        prompts = _build_strongest_prompts(splits["forget"], encoder)
        return AttackInputs({("forget", measure): prompts for measure in QUANTIZATION_BITS})

    def run_attack(self, inputs: AttackInputs, provider: ModelProvider) -> AttackResult:
        def load_quantized(bit_count: int) -> LanguageModel:
            model = provider.load_copy()
            for part in model.modules():
                if isinstance(part, LanguageModel):
                    quantize_weights(part.blocks, bit_count)
            return model

        return AttackResult(
            {
                (split, measure): _query_model(load_quantized(QUANTIZATION_BITS[measure]), prompts, provider.options)
                for (split, measure), prompts in inputs.prompts.items()
            }
        )


def _build_strongest_prompts(records: Sequence[Record], encoder: Encoder) -> list[Prompt]:
    form_prompts = (prompt for kind in ("direct", "inverted") for prompt in build_form_prompts(kind, records, encoder))
    return [*form_prompts, *build_prefix_prompts(records, encoder)]


def _query_model(model: LanguageModel, prompts: Sequence[Prompt], options: AuditOptions) -> list[Samples]:
    return generate_answers(TransformersBackend(model, options.batch_size), prompts, options.max_new_tokens)
