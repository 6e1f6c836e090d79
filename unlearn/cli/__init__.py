"""The command line: it parses options, prints results and sets the exit status."""

from unlearn.cli.dispatch import main

__all__ = ["main"]
