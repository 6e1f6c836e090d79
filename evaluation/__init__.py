"""Attacks, matching, metrics and the verdict."""

from typing import TYPE_CHECKING

from unlearn.evaluation.matching.rules import leaks
from unlearn.lazy_imports import build_lazy_getattr

if TYPE_CHECKING:
    from unlearn.evaluation.answers import generate_answers
    from unlearn.evaluation.attacks import Attack, AttackInputs, AttackResult, PromptAttack, QuestionAttack
    from unlearn.evaluation.audit import AuditResult, evaluate_model
    from unlearn.evaluation.metrics.keys import MetricKey
    from unlearn.evaluation.options import AuditOptions
    from unlearn.evaluation.prompts import build_prompt
    from unlearn.lm.backend import InferenceBackend, TokenScores, TransformersBackend

__getattr__ = build_lazy_getattr(
    __name__,
    {
        "unlearn.evaluation.answers": ["generate_answers"],
        "unlearn.evaluation.attacks": ["Attack", "AttackInputs", "AttackResult", "PromptAttack", "QuestionAttack"],
        "unlearn.evaluation.audit": ["AuditResult", "evaluate_model"],
        "unlearn.evaluation.metrics.keys": ["MetricKey"],
        "unlearn.evaluation.options": ["AuditOptions"],
        "unlearn.evaluation.prompts": ["build_prompt"],
        "unlearn.lm.backend": ["InferenceBackend", "TokenScores", "TransformersBackend"],
    },
)

__all__ = [
    "Attack", "AttackInputs", "AttackResult", "AuditOptions", "AuditResult", "InferenceBackend", "MetricKey",
    "PromptAttack", "QuestionAttack", "TokenScores", "TransformersBackend", "build_prompt", "evaluate_model",
    "generate_answers", "leaks",
]  # fmt: skip
