"""The method, data and trainer that `unlearn fit` would use, for benchmarks that run one phase of it."""

from unlearn.workflows.fit import FitJob, build_fit_job, open_fit_runtime
from unlearn.workflows.parser import parse_fit_arguments


def build_job(*options: object) -> FitJob:
    config = parse_fit_arguments([*map(str, options), "--trainer.enable_progress_bar=false"])
    with open_fit_runtime(config) as runtime:
        return build_fit_job(config, runtime)
