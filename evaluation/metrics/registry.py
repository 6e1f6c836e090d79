"""Metrics of a model's answers, by name."""

from collections.abc import Callable

from torchmetrics import Metric

from unlearn.registry import Registry

METRIC_REGISTRY = Registry[type[Metric]](
    "metric",
    "unlearn.metrics",
    "a subclass of torchmetrics.Metric",
    lambda item: isinstance(item, type) and issubclass(item, Metric),
    ["unlearn.evaluation.metrics.text"],
)


def register_metric[MetricClass: type[Metric]](name: str) -> Callable[[MetricClass], MetricClass]:
    """Make a metric available as `name` in `audit.metrics`.

    It is constructed without arguments for each stage and split. `update(answers, records)` receives the model's
    answers to the records' own questions, and `compute()` returns one number.
    """

    def decorate(metric_class: MetricClass) -> MetricClass:
        METRIC_REGISTRY.add(name, metric_class)
        return metric_class

    return decorate
