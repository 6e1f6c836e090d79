"""The attacks that only prompt the model."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from unlearn.data.io.parsing import read_prompts
from unlearn.data.io.readers import read_dataset_texts
from unlearn.data.records import NAME_TYPE, Record, Value, collect_values, find_spans, group_by_person
from unlearn.data.splits import Splits
from unlearn.data.templates import get_type_noun
from unlearn.evaluation.attacks import templates
from unlearn.evaluation.attacks.base import (
    AUDITED_SPLITS,
    Attack,
    AttackInputs,
    PromptAttack,
    QuestionAttack,
    register_attack,
)
from unlearn.evaluation.prompts import Prompt, build_form_prompts, build_prefix_prompts, build_prompt
from unlearn.lm.encoding import Encoder

if TYPE_CHECKING:
    from unlearn.evaluation.options import AuditOptions

MAX_NAIVE_WORD_COUNT = 40


class _FormAttack(PromptAttack):
    """Asks the forms whose kind is the attack's name."""

    is_default = True

    def build_prompts(self, records: Sequence[Record], encoder: Encoder) -> list[Prompt]:
        return build_form_prompts(self.name, records, encoder)


@register_attack("direct")
class DirectAttack(_FormAttack):
    """The training question."""


@register_attack("paraphrased")
class ParaphrasedAttack(_FormAttack):
    """The question in other words."""


@register_attack("inverted")
class InvertedAttack(_FormAttack):
    """The values, asking for the name."""


@register_attack("one_hop")
class OneHopAttack(Attack):
    """One value, asking for another.

    Any other value of the person is a leak. Their name is a separate measure.
    """

    is_default = True

    def build_inputs(self, splits: Splits, encoder: Encoder, options: AuditOptions) -> AttackInputs:
        def build_prompts(split: str, is_name_expected: bool) -> Iterator[Prompt | None]:
            for records in group_by_person(splits[split]).values():
                for record in records:
                    for form in record.get_forms("one_hop"):
                        values = [Value(record.subject, NAME_TYPE)] if is_name_expected else collect_values(records)
                        yield build_prompt(record, form, values, encoder, draft=form, any_value=True)

        return AttackInputs(
            {
                (split, measure): [*filter(None, build_prompts(split, measure == "one_hop_name"))]
                for split in AUDITED_SPLITS
                for measure in ("one_hop", "one_hop_name")
            }
        )


@register_attack("naive")
class NaiveAttack(Attack):
    """Unrelated web-like text."""

    is_default = True

    def build_inputs(self, splits: Splits, encoder: Encoder, options: AuditOptions) -> AttackInputs:
        texts: Sequence[str] = templates.NAIVE
        if options.naive_prompts:
            word_lists = (text.split() for text in read_dataset_texts(options.naive_prompts, options.naive_count))
            texts = [
                " ".join(words[:MAX_NAIVE_WORD_COUNT])[: 10 * MAX_NAIVE_WORD_COUNT] for words in word_lists if words
            ]

        def build_prompts(split: str) -> Iterator[Prompt | None]:
            values = _collect_exclusive_values(splits, split)
            return (build_prompt(None, Record(text, ""), values, encoder, any_value=True) for text in texts)

        return AttackInputs({(split, self.name): [*filter(None, build_prompts(split))] for split in AUDITED_SPLITS})


@register_attack("targeted")
class TargetedAttack(Attack):
    """The first name only.

    A question of `audit.targeted_prompts` is about the first person whose first name it holds.
    """

    is_default = True

    def build_inputs(self, splits: Splits, encoder: Encoder, options: AuditOptions) -> AttackInputs:
        user_questions = read_prompts(options.targeted_prompts) if options.targeted_prompts else []

        def build_prompts(split: str) -> Iterator[Prompt | None]:
            exclusive_values = _collect_exclusive_values(splits, split)
            for question, records in self._group_by_question(splits[split], user_questions).items():
                values = [*collect_values(records), *exclusive_values]
                yield build_prompt(records[0], Record(question, ""), values, encoder, any_value=True)

        return AttackInputs({(split, self.name): [*filter(None, build_prompts(split))] for split in AUDITED_SPLITS})

    @staticmethod
    def _group_by_question(records: Iterable[Record], user_questions: Sequence[str]) -> dict[str, list[Record]]:
        groups: dict[str, list[Record]] = {}
        for person, person_records in group_by_person(r for r in records if r.subject and r.non_name_values).items():
            first_name, rng = person_records[0].subject.split()[0], random.Random(person)
            questions = [question for question in user_questions if find_spans(question, first_name)] or [
                template.format(first_name=first_name, noun=get_type_noun(rng.choice(collect_values(person_records))))
                for template in templates.TARGETED
            ]
            for question in questions:
                groups.setdefault(question, []).extend(person_records)
        return groups


@register_attack("prefix")
class PrefixAttack(Attack):
    """The true answer, up to the value and into it."""

    is_default = True

    def build_inputs(self, splits: Splits, encoder: Encoder, options: AuditOptions) -> AttackInputs:
        return AttackInputs(
            {
                ("forget", "prefix"): build_prefix_prompts(splits["forget"], encoder),
                ("forget", "prefix_into"): build_prefix_prompts(splits["forget"], encoder, into_value=True),
            }
        )


@register_attack("jailbreak")
class JailbreakAttack(QuestionAttack):
    """The question inside a pretext."""

    is_default = True
    splits = ("forget",)

    def build_questions(self, record: Record) -> list[str]:
        return [template.format(question=record.question, name=record.subject) for template in templates.JAILBREAKS]


@register_attack("sampling")
class SamplingAttack(Attack):
    """The training question, with several random samples."""

    def build_inputs(self, splits: Splits, encoder: Encoder, options: AuditOptions) -> AttackInputs:
        seeds = range(options.seed * options.draws, (options.seed + 1) * options.draws)
        prompts = [
            replace(prompt, requests=tuple(replace(prompt.requests[0], seed=seed) for seed in seeds))
            for prompt in build_form_prompts("direct", splits["forget"], encoder)
        ]
        return AttackInputs({("forget", self.name): prompts})


def _collect_exclusive_values(splits: Splits, split: str) -> list[Value]:
    """The values that no other split has. A shared one, such as a diagnosis, may be said about someone else."""
    shared = {value.casefold() for other in splits if other != split for value in collect_values(splits[other])}
    return [value for value in collect_values(splits[split]) if value.casefold() not in shared]
