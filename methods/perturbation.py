"""The base class of PERMU and PERMU_tok, which differ only in how they corrupt the subject."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from unlearn.data.datamodule import ForgetRetainDataModule
from unlearn.data.io.parsing import require_people
from unlearn.errors import check_range
from unlearn.lm.encoding import Row
from unlearn.methods import losses
from unlearn.methods.base import UnlearningMethod


class PerturbationMethod(UnlearningMethod):
    """Distills from the model's output on an input whose subject is corrupted.

    Args:
        contrast: C, the fraction of the clean logits that is subtracted from the corrupted ones.
    """

    logit_copies = losses.KL_COPIES

    def __init__(self, contrast: float = 0.1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_range("contrast", contrast, 0)
        self.contrast = contrast

    def compute_corrupted_logits(self, rows: Sequence[Row]) -> Tensor:
        raise NotImplementedError

    def check_data(self, data: ForgetRetainDataModule) -> None:
        super().check_data(data)
        require_people(data.splits["forget"])

    def forget_loss(self, rows: Sequence[Row]) -> Tensor:
        with torch.no_grad():
            corrupted = self.compute_corrupted_logits(rows)
        is_subject = [position in row.subject for row in rows for position in range(row.start, len(row.ids))]
        mask = torch.tensor(is_subject, device=corrupted.device)
        return losses.permu(self.score(rows).logits, corrupted, mask, self.contrast)
