"""The weights and the loader state in a Lightning checkpoint."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from unlearn.errors import InputError


def remove_frozen_weights(state_dict: dict[str, Tensor], module: nn.Module, prefix: str) -> dict[str, Tensor]:
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if not parameter.requires_grad:
            state_dict.pop(prefix + name, None)
    return state_dict


def extract_weights(checkpoint: dict[str, Any], required_keys: Iterable[str]) -> dict[str, Tensor]:
    """Remove the weights from `checkpoint`, so that Lightning does not load them, and return them."""
    weights, checkpoint["state_dict"] = checkpoint["state_dict"], {}
    if missing_keys := [key for key in required_keys if key not in weights]:
        raise InputError(
            f"The checkpoint has no '{missing_keys[0]}': it is from another model, "
            "or from a method that trains other weights."
        )
    return weights


def migrate_loader_state(checkpoint: dict[str, Any]) -> None:
    """Derive the `StepLoader` state from the loop progress, if `checkpoint` was saved without one."""
    fit_loop = checkpoint["loops"]["fit_loop"]
    state = {
        "epoch": fit_loop["epoch_progress"]["current"]["processed"],
        "batch_index": fit_loop["epoch_loop.batch_progress"]["current"]["ready"],
    }
    fit_loop["state_dict"].setdefault("combined_loader", [state])


def align_loader_state(checkpoint: dict[str, Any]) -> None:
    """The loader counts fetched batches. Point its state to the batch with which Lightning's loop continues."""
    fit_loop = checkpoint["loops"]["fit_loop"]
    [state], progress = fit_loop["state_dict"]["combined_loader"], fit_loop["epoch_loop.batch_progress"]
    counts = progress["current"]
    # Saved in on_train_batch_start: the last fetched batch has not been trained on.
    state["batch_index"] -= counts["ready"] - counts["processed"]
    # Saved in on_train_batch_end of an epoch's last batch: the loop continues with the next epoch.
    if progress["is_last_batch"] and counts["processed"] > counts["completed"]:
        state["batch_index"] = 0
