"""Remove personal data from a language model, and attack the result to see whether it is gone."""

from typing import TYPE_CHECKING

from unlearn.lazy_imports import build_lazy_getattr

if TYPE_CHECKING:
    from unlearn.comparison.experiment import Experiment as Experiment
    from unlearn.data.datamodule import ForgetRetainDataModule as ForgetRetainDataModule
    from unlearn.data.registry import register_dataset as register_dataset
    from unlearn.erasure.preview import DataSubject as DataSubject
    from unlearn.erasure.retain_sampling import RetainSamplingOptions as RetainSamplingOptions
    from unlearn.evaluation.attacks import register_attack as register_attack
    from unlearn.evaluation.metrics.registry import register_metric as register_metric
    from unlearn.evaluation.options import AuditOptions as AuditOptions
    from unlearn.lm.loading import load_model as load_model
    from unlearn.methods.base import UnlearningMethod as UnlearningMethod
    from unlearn.methods.registry import register as register
    from unlearn.runs.checkpoints import CheckpointOptions as CheckpointOptions
    from unlearn.training.fine_tuning import FineTuningConfig as FineTuningConfig
    from unlearn.training.memory_options import MemoryOptions as MemoryOptions
    from unlearn.workflows.audit import AuditConfig as AuditConfig
    from unlearn.workflows.audit import audit_model as audit_model
    from unlearn.workflows.compare import ComparisonResult as ComparisonResult
    from unlearn.workflows.compare import compare_methods as compare_methods
    from unlearn.workflows.erase import erase_people as erase_people
    from unlearn.workflows.erasure_request import EraseConfig as EraseConfig
    from unlearn.workflows.erasure_request import preview_erasure as preview_erasure
    from unlearn.workflows.fine_tune import fine_tune_model as fine_tune_model
    from unlearn.workflows.fit import FitConfig as FitConfig
    from unlearn.workflows.fit import unlearn_model as unlearn_model
    from unlearn.workflows.runtime import RunResult as RunResult

_NAMES_BY_MODULE = {
    "unlearn.comparison.experiment": ["Experiment"],
    "unlearn.data.datamodule": ["ForgetRetainDataModule"],
    "unlearn.data.registry": ["register_dataset"],
    "unlearn.erasure.preview": ["DataSubject"],
    "unlearn.erasure.retain_sampling": ["RetainSamplingOptions"],
    "unlearn.evaluation.attacks": ["register_attack"],
    "unlearn.evaluation.metrics.registry": ["register_metric"],
    "unlearn.evaluation.options": ["AuditOptions"],
    "unlearn.lm.loading": ["load_model"],
    "unlearn.methods.base": ["UnlearningMethod"],
    "unlearn.methods.registry": ["register"],
    "unlearn.runs.checkpoints": ["CheckpointOptions"],
    "unlearn.training.fine_tuning": ["FineTuningConfig"],
    "unlearn.training.memory_options": ["MemoryOptions"],
    "unlearn.workflows.audit": ["AuditConfig", "audit_model"],
    "unlearn.workflows.compare": ["ComparisonResult", "compare_methods"],
    "unlearn.workflows.erase": ["erase_people"],
    "unlearn.workflows.erasure_request": ["EraseConfig", "preview_erasure"],
    "unlearn.workflows.fine_tune": ["fine_tune_model"],
    "unlearn.workflows.fit": ["FitConfig", "unlearn_model"],
    "unlearn.workflows.runtime": ["RunResult"],
}

__all__ = sorted(name for names in _NAMES_BY_MODULE.values() for name in names)
__getattr__ = build_lazy_getattr(__name__, _NAMES_BY_MODULE)
