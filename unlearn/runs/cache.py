"""Fine-tuned models by a hash of their inputs, and beside each one its stage results, which hold the same data."""

import hashlib
import json
import os
import tempfile
from dataclasses import asdict
from pathlib import Path

from unlearn.data.records import Record
from unlearn.evaluation.answers import Answer
from unlearn.evaluation.decoy_ranking import DecoyRank
from unlearn.evaluation.plan import AuditPlan
from unlearn.evaluation.results import AttackResult, StageResult
from unlearn.evaluation.utility import UtilityResult
from unlearn.frozen import FrozenMapping
from unlearn.lm.loading import hash_weights, load_config, load_encoder
from unlearn.training.fine_tuning import FineTuningConfig

# Raise these when the same inputs would give another model, or another result on the same model.
FINE_TUNING_VERSION = 1
STAGE_RESULT_VERSION = 3


def get_cache_directory() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("UNLEARN_CACHE") or home / "unlearn").expanduser().resolve()


def get_cached_model_directory(key: str) -> Path:
    return get_cache_directory() / "memorized" / key


def compute_model_key(pretrained: str, records: list[Record], config: FineTuningConfig, precision: object) -> str:
    encoder, model_config = load_encoder(pretrained), load_config(pretrained).to_dict()
    model_config = {k: v for k, v in model_config.items() if k not in ("_name_or_path", "transformers_version")}
    tokens = [(row.ids, row.start) for row in encoder.encode_records(records)]
    model = (hash_weights(pretrained), sorted(model_config.items()), *encoder.fingerprint)
    inputs = (FINE_TUNING_VERSION, *model, tokens, asdict(config), precision)
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:24]


def get_stage_result_path(model_directory: Path, plan: AuditPlan, precision: object) -> Path | None:
    """None if a plug-in attack runs, since its code may have changed."""
    if not all(type(plan.attacks[name]).__module__.startswith("unlearn.") for name in plan.inputs):
        return None
    requests = {key: [(r.prompt, r.seed) for p in prompts for r in p.requests] for key, prompts in plan.prompts.items()}
    examples = [example for examples in plan.utility_examples.values() for example in examples]
    scored = [(row.ids, row.start) for each in (*plan.candidate_sets, *examples) for row in each.rows]  # type: ignore[attr-defined]
    forget = [record.to_json() for record in plan.splits["forget"]]
    inputs = (STAGE_RESULT_VERSION, requests, scored, forget, plan.options, precision)
    return model_directory / f"findings-{hashlib.sha256(ascii(inputs).encode()).hexdigest()[:24]}.json"


def read_stage_result(path: Path) -> StageResult | None:
    if not path.exists():
        return None
    is_two_model_system, attacks, utility, benchmarks = json.loads(path.read_bytes())
    attack_results = {
        name: AttackResult(
            {tuple(key): [tuple(Answer(*answer) for answer in each) for each in group] for key, group in answers},
            statistics,
            tuple(DecoyRank(*rank) for rank in ranks),
        )
        for name, (answers, statistics, ranks) in attacks.items()
    }
    utility_results = {name: UtilityResult(*map(tuple, fields)) for name, fields in utility.items()}
    return StageResult(
        is_two_model_system, FrozenMapping(attack_results), FrozenMapping(utility_results), FrozenMapping(benchmarks)
    )


def write_stage_result(result: StageResult, path: Path) -> None:
    def serialize_attack(attack: AttackResult) -> object:
        answers = [
            (key, [[(answer, answer.is_truncated) for answer in samples] for samples in group])
            for key, group in attack.answers.items()
        ]
        return answers, dict(attack.statistics), attack.ranks

    attacks = {name: serialize_attack(attack) for name, attack in result.attacks.items()}
    utility = {name: list(vars(fields).values()) for name, fields in result.utility.items()}
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".partial-", delete=False) as file:
        json.dump([result.is_two_model_system, attacks, utility, dict(result.benchmarks)], file)
    Path(file.name).replace(path)
