"""Run a plan on one model."""

from unlearn.errors import RunError
from unlearn.evaluation.answers import Answer
from unlearn.evaluation.attacks import Attack, AttackInputs, AttackResult
from unlearn.evaluation.lm_harness import run_benchmarks
from unlearn.evaluation.metrics.keys import is_valid_measure
from unlearn.evaluation.plan import AuditPlan
from unlearn.evaluation.provider import ModelProvider
from unlearn.evaluation.results import StageResult
from unlearn.evaluation.utility import KNOWLEDGE_SETS, evaluate_utility
from unlearn.frozen import FrozenMapping
from unlearn.lm.model_pair import ModelPair


def run_attacks(plan: AuditPlan, provider: ModelProvider) -> StageResult:
    """Attacks with their own `run_attack` come last, since one that modifies a copy unloads the model."""
    batched = [name for name in plan.inputs if type(plan.attacks[name]).run_attack is Attack.run_attack]
    prompts = {key: group for key, group in plan.prompts.items() if plan.attacks_by_measure[key[1]] in batched}
    answers = plan.attacks["direct"].run_attack(AttackInputs(prompts), provider).answers
    utility = {
        name: evaluate_utility(provider.get_backend(), examples, name in KNOWLEDGE_SETS, answers.get((name, "direct")))
        for name, examples in plan.utility_examples.items()
    }
    is_two_model_system = isinstance(getattr(provider.get_backend(), "model", None), ModelPair)
    has_benchmarks = plan.options.benchmarks and provider.load_weights and not is_two_model_system
    benchmarks = run_benchmarks(provider.get_model(), plan.options) if has_benchmarks else {}
    results: dict[str, AttackResult] = {}
    for name, inputs in plan.inputs.items():
        if name in batched:
            result = AttackResult({key: answers[key] for key in inputs.prompts})
        else:
            result = plan.attacks[name].run_attack(inputs, provider)
        _check_result(name, inputs, result, {key for other in results.values() for key in other.statistics})
        results[name] = result
    return StageResult(is_two_model_system, FrozenMapping(results), FrozenMapping(utility), FrozenMapping(benchmarks))


def _check_result(name: str, inputs: AttackInputs, result: AttackResult, other_statistics: set[str]) -> None:
    """A missing answer or score must never count as evidence of forgetting."""
    if not isinstance(result, AttackResult) or not (result.answers or result.statistics):
        raise RunError(f"The attack '{name}' must return an AttackResult with answers or statistics.")
    expected_counts = {key: len(prompts) for key, prompts in inputs.prompts.items()}
    all_samples = [samples for group in result.answers.values() for samples in group]
    if expected_counts != {key: len(group) for key, group in result.answers.items()} or not all(
        samples and all(isinstance(answer, Answer) for answer in samples) for samples in all_samples
    ):
        raise RunError(f"The attack '{name}' must return a non-empty tuple of Answer for each of its prompts.")
    for statistic, scores in result.statistics.items():
        has_valid_name = is_valid_measure(statistic) and statistic not in other_statistics
        if not (has_valid_name and scores and all(0 <= score <= 1 for score in scores)):
            raise RunError(f"The statistic '{statistic}' of '{name}' needs a unique name and scores from 0 to 1.")
