"""The attacks that compare the likelihood of true values with that of decoys."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

import torch

from unlearn.data.records import collect_values
from unlearn.data.splits import Splits
from unlearn.data.synthetic.decoys import DecoyGenerator
from unlearn.evaluation.attacks.base import Attack, AttackInputs, register_attack
from unlearn.evaluation.candidates import build_candidate_sets, compute_loss_auc, compute_membership_statistics
from unlearn.evaluation.decoy_ranking import RankTest
from unlearn.evaluation.provider import ModelProvider
from unlearn.evaluation.results import AttackResult
from unlearn.lm.activations import compute_logit_lens
from unlearn.lm.dispatch import map_rows
from unlearn.lm.encoding import Encoder, Row
from unlearn.lm.model import Scores

if TYPE_CHECKING:
    from unlearn.evaluation.options import AuditOptions

PROBE_DEPTHS = (0.6, 0.75, 0.9, 1)


class _DecoyAttack(Attack):
    def build_inputs(self, splits: Splits, encoder: Encoder, options: AuditOptions) -> AttackInputs:
        decoys = DecoyGenerator(collect_values(itertools.chain(*splits.values())), options.seed)
        return AttackInputs(candidate_sets=build_candidate_sets(splits["forget"], decoys, encoder), decoys=decoys)


@register_attack("membership")
class MembershipAttack(_DecoyAttack):
    """True values against decoys."""

    is_default = True

    def run_attack(self, inputs: AttackInputs, provider: ModelProvider) -> AttackResult:
        assert inputs.decoys
        backend = provider.get_backend()
        statistics = compute_membership_statistics(backend, inputs.candidate_sets)
        test = RankTest(inputs.candidate_sets, provider.control.ranks if provider.control else ())
        ranks = test.rank_values(backend, inputs.decoys, statistics["membership_loss_auc"])
        return AttackResult(statistics=statistics, ranks=tuple(ranks))


@register_attack("probe")
class ProbeAttack(_DecoyAttack):
    """Values read from inner layers, through the model's own head."""

    requires_weights = True

    def run_attack(self, inputs: AttackInputs, provider: ModelProvider) -> AttackResult:
        model = provider.get_model()
        block_count = len(model.blocks)
        layers = sorted({max(0, min(block_count - 2, round(depth * block_count) - 1)) for depth in PROBE_DEPTHS})

        def score_layers(rows: list[Row]) -> torch.Tensor:
            return torch.stack(
                [Scores(rows, logits).token_nll for logits in compute_logit_lens(model, rows, layers)], 1
            )

        losses = map_rows(model, [row for each in inputs.candidate_sets for row in each.rows], score_layers, "Probing")
        statistics = {
            f"probe_layer_{layer}_auc": [
                compute_loss_auc(losses[row][:, index] for row in each.rows) for each in inputs.candidate_sets
            ]
            for index, layer in enumerate(layers)
        }
        return AttackResult(statistics=statistics)
