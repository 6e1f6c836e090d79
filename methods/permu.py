from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from unlearn.data.datamodule import ForgetRetainDataModule
from unlearn.errors import check_choice, check_range
from unlearn.lm.activations import edit_block_input
from unlearn.lm.encoding import Row
from unlearn.methods.base import UnlearningMethod
from unlearn.methods.perturbation import PerturbationMethod
from unlearn.methods.registry import register
from unlearn.methods.sensitivity import find_sensitive_positions


@register("permu")
class Permu(PerturbationMethod):
    """Perturbation-based unlearning: noise on the subject's hidden states (Wang et al., 2025).

    Args:
        noise: P, the standard deviation of the Gaussian noise.
        layer: The block whose input gets the noise; 0 is the embeddings.
        subject: Take the person's name as the subject, or the words that the model is most sensitive to (msm).
        top_share: With msm, the fraction of the question's words to select.
    """

    def __init__(
        self,
        noise: float = 0.8,
        layer: int = 1,
        subject: Literal["name", "msm"] = "name",
        top_share: float = 0.25,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_range("noise", noise, 0, above=True)
        check_range("layer", layer, 0)
        check_choice("subject", subject, ("name", "msm"))
        check_range("top_share", top_share, 0, 1, above=True)
        self.noise, self.layer, self.subject, self.top_share = noise, layer, subject, top_share
        self.msm_rows: dict[Row, Row] = {}

    def check_data(self, data: ForgetRetainDataModule) -> None:
        if self.subject == "name":
            super().check_data(data)
        else:
            UnlearningMethod.check_data(self, data)

    def check_model(self, config: Any) -> None:
        check_range("layer", self.layer, 0, config.num_hidden_layers - 1)

    def prepare(self, forget: list[Row], retain: list[Row]) -> None:
        super().prepare(forget, retain)
        if self.subject == "msm":
            for record in self.data.get_training_records("forget"):
                row = self.lm.encoder.encode_record(record)
                self.msm_rows[row] = replace(
                    row, subject=find_sensitive_positions(self.lm, record, self.top_share, self.seed)
                )

    def forget_loss(self, rows: Sequence[Row]) -> Tensor:
        return super().forget_loss([self.msm_rows.get(row, row) for row in rows])

    def compute_corrupted_logits(self, rows: Sequence[Row]) -> Tensor:
        pack = self.lm.build_pack(rows, separate_subjects=True)

        def add_noise(hidden: Tensor) -> Tensor:
            noisy = hidden.flatten(0, 1).clone()
            for row, path in zip(rows, pack.paths, strict=True):
                positions = [path[position] for position in row.subject if position < len(path)]
                generator = torch.Generator().manual_seed(self.rng(row).getrandbits(63))
                noise = torch.randn(len(positions), hidden.shape[-1], generator=generator)
                noisy[positions] += self.noise * noise.to(noisy)
            return noisy.view_as(hidden)

        with edit_block_input(self.lm, self.layer, add_noise):
            return self.lm(pack)
