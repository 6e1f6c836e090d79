"""TOFU's truth ratio, model utility and forget quality."""

from collections.abc import Sequence
from typing import Any

import torch
from scipy import stats
from torch import Tensor
from torchmetrics import CatMetric, MeanMetric, Metric
from torchmetrics.utilities import dim_zero_cat


class TruthRatio(MeanMetric):
    """With r = mean P(wrong answers) ÷ P(correct answer): the mean of max(0, 1 − r), or min(r, 1/r) with `forget`."""

    def __init__(self, forget: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.forget = forget

    def update(self, ratios: Sequence[float]) -> None:  # type: ignore[override]
        ratio = torch.tensor(ratios, device=self.device)
        super().update(ratio.minimum(1 / ratio) if self.forget else (1 - ratio).clamp(min=0))


class ModelUtility(CatMetric):
    """The harmonic mean of all scores: probability, ROUGE-L recall and truth ratio on each set."""

    def compute(self) -> Tensor:
        return torch.tensor(stats.hmean(super().compute().tolist()))


class ForgetQuality(Metric):
    """The Kolmogorov-Smirnov p-value between a model's truth ratios on the forget set and the retain model's."""

    higher_is_better = True
    full_state_update = False
    ratios: list[Tensor]
    retain_ratios: list[Tensor]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("ratios", [], "cat")
        self.add_state("retain_ratios", [], "cat")

    def update(self, ratios: Sequence[float], retain_ratios: Sequence[float]) -> None:
        self.ratios.append(torch.tensor(ratios, dtype=torch.float64, device=self.device))
        self.retain_ratios.append(torch.tensor(retain_ratios, dtype=torch.float64, device=self.device))

    def compute(self) -> Tensor:
        samples = (dim_zero_cat(ratios).tolist() for ratios in (self.ratios, self.retain_ratios))
        return torch.tensor(stats.ks_2samp(*samples).pvalue)
