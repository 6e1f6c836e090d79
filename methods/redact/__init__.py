"""The `redact` method, its targets and its preconditioner."""

from unlearn.methods.redact.method import Redact

__all__ = ["Redact"]
