"""Two-model systems, whose output is a base model's logits corrected by an assistant's."""

import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from unlearn.formats import FORMAT_VERSIONS
from unlearn.lm.distributed import DistributedContext
from unlearn.lm.model import LanguageModel

PAIR_FILE = "pair.json"


def compute_whp_logits(base: Tensor, reinforced: Tensor, alpha: float) -> Tensor:
    """base − α·relu(reinforced − base) (Eldan and Russinovich, 2023). Shapes: (tokens, vocabulary)."""
    return base - alpha * (reinforced - base).relu()


def compute_uld_logits(base: Tensor, assistant: Tensor, weight: float, cut: float, keep_share: float) -> Tensor:
    """base − w·assistant on the base model's plausible tokens (Ji et al., 2024). Shapes: (tokens, vocabulary).

    A token is plausible if it has at least `cut` of the top probability or is in the top `keep_share` of the
    vocabulary. Other tokens receive the maximum penalty of any plausible token, so they are never the argmax, every
    answer has a finite score, and `weight=0` gives the base model's logits.
    """
    top_logits = base.topk(max(1, int(keep_share * base.shape[-1])), sorted=False).values
    threshold = top_logits.amin(-1, keepdim=True).minimum(top_logits.amax(-1, keepdim=True) + math.log(cut))
    is_plausible = base >= threshold
    max_penalty = assistant.masked_fill(~is_plausible, -math.inf).amax(-1, keepdim=True)
    return base - weight * assistant.where(is_plausible, max_penalty)


COMBINATION_RULES: dict[str, Callable[..., Tensor]] = {"whp": compute_whp_logits, "uld": compute_uld_logits}


class ModelPair(LanguageModel):
    """Has the interface of a single model. The base weights are unchanged, so they still contain the data."""

    def __init__(self, base: LanguageModel, assistant: LanguageModel, rule: str, options: dict[str, float]) -> None:
        super().__init__(base.network, base.encoder, base.pack_tokens, base.context)
        self.assistant, self.rule, self.options = assistant, rule, options

    @property
    def networks(self) -> list[Any]:
        return [self.network, self.assistant.network]

    def combine_logits(self, logits: Sequence[Tensor]) -> Tensor:
        return COMBINATION_RULES[self.rule](*logits, **self.options)

    def save(self, directory: str | Path, context: DistributedContext | None = None) -> None:
        """`directory` has no config.json, so `from_pretrained` cannot load it as if it were an unlearned model."""
        context = context or self.context
        super().save(Path(directory, "base"), context)
        self.assistant.save(Path(directory, "assistant"), context)
        metadata = {
            "format_version": FORMAT_VERSIONS[PAIR_FILE],
            "rule": self.rule,
            "options": self.options,
            "warning": "base/ and assistant/ still hold the data. Load both with unlearn.load_model(this directory).",
        }
        context.run_on_rank_zero(lambda: Path(directory, PAIR_FILE).write_text(json.dumps(metadata, indent=2) + "\n"))
