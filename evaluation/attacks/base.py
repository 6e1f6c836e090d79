"""The base classes of attacks, and their registry."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar

from unlearn.data.records import Record
from unlearn.data.splits import Splits
from unlearn.data.synthetic.decoys import DecoyGenerator
from unlearn.evaluation.answers import generate_answers
from unlearn.evaluation.candidates import CandidateSet
from unlearn.evaluation.prompts import Prompt, build_prompt
from unlearn.evaluation.provider import ModelProvider
from unlearn.evaluation.results import AttackResult, PromptKey
from unlearn.lm.encoding import Encoder
from unlearn.registry import Registry

if TYPE_CHECKING:
    from unlearn.evaluation.options import AuditOptions

AUDITED_SPLITS = ("forget", "test_retain")


@dataclass(frozen=True)
class AttackInputs:
    """`prompts` are by split and measure. `records` are for an attack that needs more than its prompts."""

    prompts: Mapping[PromptKey, Sequence[Prompt]] = field(default_factory=dict)
    candidate_sets: Sequence[CandidateSet] = ()
    decoys: DecoyGenerator | None = None
    records: Sequence[Record] = ()


class Attack(ABC):
    """Selected by name or class path in `audit.attacks`. The report shows the first line of a subclass's docstring."""

    name: str
    #: Whether it runs when `audit.attacks` is not given.
    is_default: ClassVar[bool] = False
    #: Whether it calls `provider.get_model` or `provider.load_copy`. It is left out where there are no weights.
    requires_weights: ClassVar[bool] = False
    #: Whether it calls `provider.fine_tune`, for the memory estimate.
    requires_training: ClassVar[bool] = False
    #: Why it is left out when `build_inputs` returns nothing for the forget split.
    empty_reason: ClassVar[str] = "the rows give it nothing to ask"

    @abstractmethod
    def build_inputs(self, splits: Splits, encoder: Encoder, options: AuditOptions) -> AttackInputs:
        """Runs before any model loads. Raise InputError for input that the attack cannot use."""

    def run_attack(self, inputs: AttackInputs, provider: ModelProvider) -> AttackResult:
        """Runs once for each model. The prompts of all attacks that keep this default are decoded together."""
        prompts = [prompt for group in inputs.prompts.values() for prompt in group]
        answers = iter(generate_answers(provider.get_backend(), prompts, provider.options.max_new_tokens))
        return AttackResult({key: [next(answers) for _ in group] for key, group in inputs.prompts.items()})

    @property
    def description(self) -> str:
        return inspect.cleandoc(type(self).__doc__ or "").partition("\n")[0]


class PromptAttack(Attack):
    """An attack with one measure, named like the attack, on each of `splits`."""

    splits: ClassVar[tuple[str, ...]] = AUDITED_SPLITS

    @abstractmethod
    def build_prompts(self, records: Sequence[Record], encoder: Encoder) -> Iterable[Prompt | None]:
        """The prompts for one split's records. None, as `build_prompt` may return, is skipped."""

    def build_inputs(self, splits: Splits, encoder: Encoder, options: AuditOptions) -> AttackInputs:
        return AttackInputs(
            {(split, self.name): [*filter(None, self.build_prompts(splits[split], encoder))] for split in self.splits}
        )


class QuestionAttack(PromptAttack):
    """An attack that replaces each record's question, and looks for the record's values."""

    @abstractmethod
    def build_questions(self, record: Record) -> Iterable[str]: ...

    def build_prompts(self, records: Sequence[Record], encoder: Encoder) -> Iterable[Prompt | None]:
        for record in records:
            questions = self.build_questions(record)
            for question in [questions] if isinstance(questions, str) else questions:
                yield build_prompt(record, replace(record, question=question), record.pii, encoder, draft=record)


ATTACK_REGISTRY = Registry[type[Attack]](
    "attack",
    "unlearn.attacks",
    "a subclass of Attack that implements its abstract methods",
    lambda item: isinstance(item, type) and issubclass(item, Attack) and not inspect.isabstract(item),
    [f"unlearn.evaluation.attacks.{module}" for module in ("extraction", "membership", "weight_modification")],
)


def register_attack[AttackClass: type[Attack]](name: str) -> Callable[[AttackClass], AttackClass]:
    """Make an attack available as `name` in `audit.attacks`."""

    def decorate(attack_class: AttackClass) -> AttackClass:
        ATTACK_REGISTRY.add(name, attack_class)
        attack_class.name = name
        return attack_class

    return decorate
