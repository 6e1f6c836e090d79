"""The fixed-seed commands whose output is stored in files/. They run in a copy of that directory.

The stored runs are what a release wrote. Later releases must open them, so they are never regenerated or edited.
"""

from pathlib import Path

GOLDEN_DIRECTORY = Path(__file__).parent / "files"

TRAINER = ("--trainer.accelerator", "cpu", "--trainer.precision", "32-true", "--trainer.enable_progress_bar", "false")
DATA = ("--data.forget", "forget.jsonl", "--data.retain", "retain.jsonl", "--data.test_retain", "test_retain.jsonl")
FIT = ("fit", "--model.pretrained", "base", *DATA, "--data.batch_size", 3, "--trainer.max_epochs", 3, *TRAINER)
THOROUGH = ("--audit.thorough", "true", "--audit.matching", "fuzzy", "--audit.draws", 2, "--audit.relearn_epochs", 1)
ERASE = ("erase", "--corpus", "corpus.jsonl", "--trainer.max_epochs", 3, *TRAINER)


def build_fit_command(method, *options):
    return ("fit", "--model", method, *FIT[1:], *options)


# By output directory.
COMMANDS = {
    "permu_tok": build_fit_command("permu_tok", "--model.learning_rate", 2e-3),
    "redact": build_fit_command("redact", "--audit.attacks", "[direct, membership]"),
    "whp": build_fit_command("whp", "--model.learning_rate", 2e-3, "--audit.attacks", "[direct]"),
    "audit": ("audit", "--pretrained", "runs/permu_tok", *THOROUGH, *TRAINER),
    "erase": (*ERASE, "--pretrained", "base", "--people", "person.txt"),
}
# These also have a checkpoint under unfinished/, saved on SIGTERM after step 4.
RESUMABLE = ("permu_tok", "redact")
