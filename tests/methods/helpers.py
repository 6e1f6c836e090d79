import torch
from lightning import Callback

from tests.helpers import build_datamodule, train_method

# One name for each built-in method class.
FAMILIES = ("ga_kl", "dpo_gd", "npo_gd", "permu", "permu_tok", "redact", "rmu", "simnpo", "uld", "undial", "whp")


class FirstStepRecorder(Callback):
    """Records the first step's gradient and losses. In the weights, Adam would amplify rounding errors."""

    def __init__(self):
        self.gradient, self.losses = None, None

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if self.gradient is None:
            self.gradient = torch.cat([p.grad.flatten() for p in module.parameters() if p.grad is not None])
            self.losses = {name: float(loss) for name, loss in trainer.callback_metrics.items()}


def run_first_step(method, data=None, **options):
    train_method(method, data, callbacks=[recorder := FirstStepRecorder()], **options)
    return recorder


def encode_forget_rows(lm):
    return lm.encoder.encode_records(build_datamodule().splits["forget"])
