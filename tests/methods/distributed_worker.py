"""Trains each case of a JSON file on two ranks, in a user's own Trainer."""

import json
import sys
from pathlib import Path

import torch
from lightning import Callback
from lightning.pytorch.strategies import ModelParallelStrategy

from benchmarks.tensor_peak import track_tensor_memory
from tests.helpers import build_datamodule, train_method
from unlearn import load_model
from unlearn.lm.generation import Request, generate
from unlearn.methods.registry import get_method


def count_local_bytes(tensor):
    tensor = getattr(tensor, "_local_tensor", tensor)
    return sum(map(count_local_bytes, (tensor.codes, tensor.scale))) if hasattr(tensor, "codes") else tensor.nbytes


class StateRecorder(Callback):
    """Adam is invariant to the gradient's scale, so the weights alone would not show whether it was clipped."""

    def __init__(self):
        self.results = {"rows": []}

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.results["rows"] += [row.question for row in batch.local_records["retain"]] * (trainer.global_step == 0)

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == 1:
            states = trainer.optimizers[0].state.values()
            tensors = [*module.parameters(), *(tensor for state in states for tensor in state.values())]
            self.results["bytes"] = sum(map(count_local_bytes, tensors))
            if not module.memory_options.low_memory:
                norm = torch.nn.utils.get_total_norm([state["exp_avg"] for state in states])
                self.results["momentum"] = float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)


def run_case(case, directory, devices):
    # Small packs give the ranks unequal pack counts. With batch_size 7, one rank has no row in the last step.
    method = get_method(case["method"])(**{"learning_rate": 1e-3, "pack_tokens": 70, **case["options"]})
    strategy = "auto" if case.get("ddp") or devices == 1 else ModelParallelStrategy(devices, 1)
    data, recorder = build_datamodule(batch_size=7), StateRecorder()
    options = {"devices": devices, "strategy": strategy, "gradient_clip_val": 0.1, "callbacks": [recorder]}
    trainer = train_method(method, data, **options, **case.get("trainer", {}))
    lm = method.unlearned()
    rows = lm.encoder.encode_records(data.splits["forget"][:3])
    recorder.results["answers"] = generate(lm, [Request(row.ids[: row.start]) for row in rows], 4)
    if lm.is_sharded or trainer.is_global_zero:
        lm.save(directory / "model")
    directory.mkdir(exist_ok=True)
    (directory / f"{trainer.global_rank}.json").write_text(json.dumps(recorder.results))


def measure_export_peak(source, directory):
    """Record this rank's peak tensor memory as a fraction of the model's size."""
    with track_tensor_memory() as tracker:
        lm = load_model(source, shard_device=torch.device("cpu"))
        lm.save(directory / "copy")
    peak_fraction = tracker.peak / sum(4 * parameter.numel() for parameter in lm.parameters())
    (directory / f"peak-{lm.context.rank}.json").write_text(json.dumps(peak_fraction))


if __name__ == "__main__":
    cases = Path(sys.argv[1])
    for label, case in json.loads(cases.read_text()).items():
        run_case(case, cases.parent / label, devices=2)
    measure_export_peak(cases.parent / "deep", cases.parent / "deep")
    torch.distributed.destroy_process_group()
