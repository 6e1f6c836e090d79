"""Unlearning methods. Submodules are imported on first access, so that listing the methods does not import torch."""

from unlearn.lazy_imports import build_lazy_getattr

__getattr__ = build_lazy_getattr(__name__, {})
