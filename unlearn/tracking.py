"""Weights & Biases, through Lightning's logger. It receives metrics and settings, never text from the data."""

import os
from collections.abc import Mapping
from typing import Any

from lightning.pytorch.loggers import Logger, WandbLogger

from unlearn.errors import InputError
from unlearn.evaluation.metrics.keys import MetricKey, Metrics, find_worst_rate


class PrivateWandbLogger(WandbLogger):
    """Leaves out the console output, the command line, the code and git state: any of them can hold a name.

    Args:
        project: The W&B project.
        name: The run's name.
        group: Runs of one group are compared in W&B.
        entity: The W&B user or team.
        save_dir: Where W&B keeps its local files.
        offline: Write local files only, for `wandb sync` later.
    """

    def __init__(
        self,
        project: str = "unlearn",
        name: str | None = None,
        group: str | None = None,
        entity: str | None = None,
        save_dir: str = ".",
        offline: bool = False,
    ) -> None:
        import wandb

        # wandb has no setting for this, and reads the variable when its service process starts.
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        settings = wandb.Settings(
            console="off", x_disable_meta=True, x_save_requirements=False, disable_git=True, save_code=False
        )
        super().__init__(
            name, save_dir, offline=offline, project=project, group=group, entity=entity, settings=settings
        )

    def check_no_other_run(self) -> None:
        """Lightning would log to an open run, which lacks these settings."""
        import wandb

        if wandb.run is not None and wandb.run is not self._experiment:
            raise InputError("Another W&B run is open in this process. Call wandb.finish() first.")

    def close(self) -> None:
        """A later use starts a new run."""
        if self._experiment is not None:
            self._experiment.finish()
            self._experiment = None


def start_loggers(loggers: list[Logger], settings: Mapping[str, Any]) -> None:
    """Log the numeric and boolean settings. Text settings are paths, and a path can hold a name."""
    safe = {key: value for key, value in settings.items() if isinstance(value, int | float) or key == "method"}
    for logger in loggers:
        if not isinstance(logger, WandbLogger):
            logger.log_hyperparams(safe)
            continue
        import wandb

        if isinstance(logger, PrivateWandbLogger):
            logger.check_no_other_run()
        try:
            logger.log_hyperparams(safe)
        except wandb.Error as error:
            raise InputError(f"W&B did not start: {error} Run `wandb login`, or set WANDB_MODE=offline.") from None


def log_results(loggers: list[Logger], metrics: Metrics, step: int) -> None:
    for logger in loggers:
        logger.log_metrics(metrics.to_json(), step=step)
        if isinstance(logger, WandbLogger):
            _log_charts(logger, metrics)
        logger.finalize("success")


def close_loggers(loggers: list[Logger]) -> None:
    for logger in loggers:
        if isinstance(logger, PrivateWandbLogger):
            logger.close()


def _log_charts(logger: WandbLogger, metrics: Metrics) -> None:
    """W&B draws the charts of one key together for all the runs of a project."""
    import wandb

    if not (worst := find_worst_rate(metrics, "after")):
        return
    rows: list[list[Any]] = [[*key[:3], rate] for key, rate in metrics.items() if key.is_overall_rate]
    charts: dict[str, Any] = {"esr": wandb.Table(["stage", "split", "attack", "esr"], rows)}
    by_attack = wandb.Table(["attack", "esr"], [row[2:] for row in rows if row[:2] == ["after", "forget"]])
    charts["forget_esr_by_attack"] = wandb.plot.bar(by_attack, "attack", "esr", "Forget ESR after unlearning")
    if (retention := MetricKey("after", "test_retain", "direct", "esr")) in metrics:
        columns = ["worst forget ESR", "test-retain direct ESR"]
        point = wandb.Table([*columns], [[metrics[worst], metrics[retention]]])
        charts["trade_off"] = wandb.plot.scatter(point, columns[0], columns[1], "Forgetting against retention")
    logger.experiment.log(charts)
