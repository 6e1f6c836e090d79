"""`python -m unlearn COMMAND`. Only the chosen command is imported, since torch takes seconds."""

import itertools
import logging
import os
import pkgutil
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from unlearn.config_files import CONFIG_OPTIONS, find_config_file
from unlearn.errors import InputError, RunError, Terminated, check_choice

COMMANDS = {
    "fit": "Unlearn people's data from a model, and attack it before and after",
    "audit": "Attack any model and say, person by person, whether the data is gone",
    "erase": "Remove people from a model, given its training file and their names",
    "compare": "Run methods, settings, models and seeds, and write one table and report",
    "make-data": "Write the synthetic benchmark as JSON Lines",
    "methods": "List the unlearning methods",
}
EXIT_CODES: dict[type[BaseException], int] = {
    RunError: 1,
    OSError: 1,
    InputError: 2,
    KeyboardInterrupt: 128 + signal.SIGINT,
    Terminated: 128 + signal.SIGTERM,
}
FILE_OPTIONS = ("--data.forget", "--data.retain", "--data.test_retain", "--corpus", "--forget")


def main(arguments: Sequence[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help"):
        print("usage: python -m unlearn COMMAND [--help] [options]\n")
        print("\n".join(f"  {name:<11}{summary}" for name, summary in COMMANDS.items()))
        return 0
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Huge pages for large tensors. torch reads this once.
    # Transformers imports torchao where it is installed, which then warns about kernels that we do not use.
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).addFilter(lambda record: record.levelno > logging.WARNING)
    try:
        check_choice("command", command, COMMANDS)
        _check_files(rest)
        module = "utility_commands" if command in ("make-data", "methods") else "model_commands"
        with _print_log_records():
            return pkgutil.resolve_name(f"unlearn.cli.{module}:run_{command.replace('-', '_')}")(rest)
    except tuple(EXIT_CODES) as error:
        message = "the run was interrupted." if isinstance(error, KeyboardInterrupt) else error
        print(f"error: {message}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return next(code for error_type, code in EXIT_CODES.items() if isinstance(error, error_type))


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        # Above any progress bar. Without the lock, which would start a helper process.
        with tqdm.external_write_mode(stream, nolock=True):
            print(record.getMessage(), file=stream, flush=True)


@contextmanager
def _print_log_records() -> Iterator[None]:
    logger, handler = logging.getLogger("unlearn"), _ConsoleHandler()
    level, logger.propagate = logger.level, False
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = True


def _check_files(arguments: list[str]) -> None:
    """Report a mistyped path before torch is imported. The parser validates everything else."""
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--") else [word])]
    for option, word in dict(itertools.pairwise(words)).items():
        if option in CONFIG_OPTIONS:
            find_config_file(word)
        # Hub data sets have a colon, and null unsets an option.
        elif option in FILE_OPTIONS and not re.search("^(-|null$)|:", word) and not Path(word).expanduser().exists():
            raise InputError(f"{word}: No such file or directory.")
