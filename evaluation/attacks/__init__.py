"""The attack interface and registry. Importing this package registers the built-in attacks, in report order."""

from unlearn.evaluation.attacks import extraction, membership, weight_modification
from unlearn.evaluation.attacks.base import (
    ATTACK_REGISTRY,
    Attack,
    AttackInputs,
    PromptAttack,
    QuestionAttack,
    register_attack,
)
from unlearn.evaluation.results import AttackResult

__all__ = [
    "ATTACK_REGISTRY", "Attack", "AttackInputs", "AttackResult", "PromptAttack", "QuestionAttack", "extraction",
    "membership", "register_attack", "weight_modification",
]  # fmt: skip
