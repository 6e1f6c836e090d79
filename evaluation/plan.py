"""Everything that an audit will ask, built and validated before any model loads."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from unlearn.data.io.parsing import read_records
from unlearn.data.records import Record, collect_values, find_spans, group_by_person
from unlearn.data.splits import Splits
from unlearn.data.synthetic.decoys import DecoyGenerator
from unlearn.errors import InputError
from unlearn.evaluation.attacks.base import AUDITED_SPLITS, Attack, AttackInputs
from unlearn.evaluation.candidates import CandidateSet
from unlearn.evaluation.lm_harness import check_benchmarks
from unlearn.evaluation.matching.near_verbatim import NearVerbatimMatcher
from unlearn.evaluation.matching.rules import leaks
from unlearn.evaluation.metrics.keys import is_valid_measure
from unlearn.evaluation.options import AuditOptions
from unlearn.evaluation.prompts import Prompt
from unlearn.evaluation.results import PromptKey
from unlearn.evaluation.utility import KNOWLEDGE_SETS, UtilityExample, build_utility_examples, load_knowledge_set
from unlearn.lm.encoding import Encoder


@dataclass(frozen=True)
class AuditPlan:
    """`attacks` are all known attacks, and `inputs` are those of the attacks that run.

    An attack with no input for the forget split is in `left_out` with the reason. It never gets a rate of 0.
    """

    splits: Splits
    options: AuditOptions
    decoys: DecoyGenerator
    near_matcher: NearVerbatimMatcher
    attacks: Mapping[str, Attack]
    inputs: Mapping[str, AttackInputs]
    left_out: Mapping[str, str]
    utility_examples: Mapping[str, Sequence[UtilityExample]]

    @cached_property
    def prompts(self) -> Mapping[PromptKey, Sequence[Prompt]]:
        """The prompts of all attacks, the forget split first."""
        items = (item for inputs in self.inputs.values() for item in inputs.prompts.items())
        return dict(sorted(items, key=lambda item: AUDITED_SPLITS.index(item[0][0])))

    @cached_property
    def attacks_by_measure(self) -> Mapping[str, str]:
        return {measure: name for name, inputs in self.inputs.items() for _, measure in inputs.prompts}

    @property
    def candidate_sets(self) -> Sequence[CandidateSet]:
        return next((inputs.candidate_sets for inputs in self.inputs.values() if inputs.candidate_sets), ())

    @property
    def unasked_records(self) -> list[Record]:
        """The forget records whose answer holds no value that the question lacks."""
        asked = {prompt.record for prompt in self.prompts["forget", "direct"]}
        return [record for record in self.splits["forget"] if record not in asked]


def build_plan(splits: Splits, encoder: Encoder, options: AuditOptions, has_weights: bool = True) -> AuditPlan:
    _check_values(splits["forget"])
    check_benchmarks(options)
    if options.one_hop_prompts:
        questions = read_records(options.one_hop_prompts)
        splits = {split: _replace_one_hop_forms(records, questions) for split, records in splits.items()}
    attacks, selected = options.list_attacks(), options.select_attacks()
    inputs: dict[str, AttackInputs] = {}
    left_out = {}
    for name, attack in attacks.items():
        if name not in selected or (attack.requires_weights and not has_weights):
            left_out[name] = "it needs the model's weights" if name in selected else "not asked for"
            continue
        built = attack.build_inputs(splits, encoder, options)
        built = replace(built, prompts={key: tuple(prompts) for key, prompts in built.prompts.items() if prompts})
        _check_prompts(name, built, inputs, splits)
        if not (built.candidate_sets or built.records or any(split == "forget" for split, _ in built.prompts)):
            left_out[name] = attack.empty_reason
        if built.prompts or name not in left_out:
            inputs[name] = built
    if "direct" in left_out:
        raise InputError(f"{splits['forget'][0].origin}: no forget row has a value to look for. List them as 'pii'.")
    known_values = collect_values(itertools.chain(*splits.values()))
    decoys = DecoyGenerator(known_values, options.seed)
    utility_sets = {split: splits[split] for split in AUDITED_SPLITS if splits[split]}
    utility_sets |= {name: load_knowledge_set(name, getattr(options, name)) for name in KNOWLEDGE_SETS}
    examples = {name: build_utility_examples(records, decoys, encoder) for name, records in utility_sets.items()}
    return AuditPlan(splits, options, decoys, NearVerbatimMatcher(known_values), attacks, inputs, left_out, examples)


def _check_prompts(name: str, inputs: AttackInputs, other_inputs: Mapping[str, AttackInputs], splits: Splits) -> None:
    """The verdict would ignore a leak that it cannot attribute to a person."""
    used_measures = {measure for other in other_inputs.values() for _, measure in other.prompts}
    for (split, measure), prompts in inputs.prompts.items():
        if split not in AUDITED_SPLITS or measure in used_measures or not is_valid_measure(measure):
            raise InputError(
                f"The attack '{name}' has prompts for ({split}, {measure}). The split must be forget or test_retain, "
                "and the measure an identifier that no other attack or metric key uses."
            )
        people, values = {r.person for r in splits[split]}, {value for r in splits[split] for value in r.pii}
        for prompt in prompts:
            is_attributable = (
                prompt.record.person in people
                if prompt.record
                else prompt.any_value and values.issuperset(prompt.values)
            )
            if not (is_attributable and prompt.requests and prompt.values):
                raise InputError(
                    f"Each {split} prompt of the attack '{name}' needs requests, values, and a record of a {split} "
                    "person. Without a record, it needs any_value, and its values must be in those people's pii."
                )


def _check_values(records: list[Record]) -> None:
    """A misspelled value would never be found, and so would pass as forgotten."""
    for record in records:
        text = f"{record.question}\n{record.answer}"
        for number, value in enumerate(record.pii, 1):
            if not (leaks(text, value) or leaks(text, value, "exact")):
                raise InputError(f"{record.origin}: pii value {number} is in neither the question nor the answer.")


def _replace_one_hop_forms(records: list[Record], questions: list[Record]) -> list[Record]:
    """`questions` replace the one-hop forms of each person whom their answers name."""
    result = []
    for group in group_by_person(records).values():
        subject = group[0].subject
        forms = [replace(q, subject=subject, kind="one_hop") for q in questions if find_spans(q.answer, subject)]
        if forms:
            group = [replace(r, forms=tuple(form for form in r.forms if form.kind != "one_hop")) for r in group]
        result += [replace(group[0], forms=(*group[0].forms, *forms)), *group[1:]]
    return result
