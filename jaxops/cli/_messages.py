"""What the command says on stderr: one line for each note, warning and error."""

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence

log = logging.getLogger("jaxops.cli")


class _Lines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # Messages quote the input, whose control characters must not reach the terminal.
        text = "".join(char if char.isprintable() else " " for char in record.getMessage())
        return text if record.levelno < logging.WARNING else f"jaxops: {record.levelname.lower()}: {text}"


@contextlib.contextmanager
def on_stderr(quiet: bool) -> Iterator[None]:
    """Print the log, and Python's warnings, for the length of a block."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Lines())
    log.addHandler(handler)
    log.setLevel(logging.WARNING if quiet else logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: log.warning(str(message).removeprefix("embed: "))
            yield
    finally:
        log.removeHandler(handler)


def discard_stdout() -> None:
    """After a failure to write, which Python would otherwise report again when it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def quote(text: str) -> str:
    return repr(text if len(text) <= 40 else text[:39] + "…")


def listed(items: Sequence[str], limit: int = 6) -> str:
    """Join the items, leaving out the middle of a long list."""
    return ", ".join(items if len(items) <= limit else [*items[: limit - 2], "...", items[-1]])


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def columns(names: Sequence[str]) -> str:
    return f"column{'s' * (len(names) > 1)} {listed(names, 10)}"


def rows_at(which: Sequence[int], lines: Sequence[int] | None) -> str:
    """Where rows stand: on their lines, if the file has lines."""
    places = listed([str(lines[row] if lines else row) for row in which], 10)
    return f"line{'s' * (len(which) > 1)} {places}" if lines else f"the row{'s' * (len(which) > 1)} at index {places}"
