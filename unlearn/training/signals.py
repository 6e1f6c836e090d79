"""SIGTERM ends a run at once, unless the run first has something to save."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning import Callback

from unlearn.errors import Terminated

# Under SLURM, Lightning would answer SIGUSR1 with a world-readable checkpoint in the working directory.
SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGUSR1")]


class TerminationHandler(Callback):
    """One for each run. As a callback, it removes Lightning's SIGTERM handler, which would exit with status 0."""

    def __init__(self) -> None:
        self.is_requested = self._is_deferred = self._is_interrupted = False
        self._sigterm_handler: Any = None

    def __call__(self, *_: Any) -> None:
        if not self._is_deferred:
            raise Terminated
        self.is_requested = True

    def on_train_start(self, *_: Any) -> None:
        if self._sigterm_handler is not None:
            signal.signal(signal.SIGTERM, self._sigterm_handler)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._is_interrupted = isinstance(exception, KeyboardInterrupt)

    @contextmanager
    def install(self) -> Iterator[None]:
        """Only on the main thread, and only for signals that the application does not handle itself."""
        is_main_thread = threading.current_thread() is threading.main_thread()
        # SIGINT is restored too, as Lightning ignores it after the first one.
        previous = {number: signal.getsignal(number) for number in (*SIGNALS, signal.SIGINT) if is_main_thread}
        for number in SIGNALS:
            if previous.get(number) == signal.SIG_DFL:
                signal.signal(number, self)
        self._sigterm_handler = signal.getsignal(signal.SIGTERM) if is_main_thread else None
        try:
            yield
        except SystemExit:
            if self._is_interrupted:  # Lightning turns Ctrl-C into a silent exit with status 1.
                raise KeyboardInterrupt from None
            raise
        finally:
            self._sigterm_handler = None
            for number, handler in previous.items():
                if handler is not None:  # None is a handler that was not installed from Python.
                    signal.signal(number, handler)

    @contextmanager
    def defer(self) -> Iterator[None]:
        """The code inside checks `is_requested` where it can stop, or else runs to its end."""
        self._is_deferred, self.is_requested = True, False
        try:
            yield
        finally:
            self._is_deferred = False
        if self.is_requested:
            raise Terminated
