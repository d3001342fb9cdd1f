"""One line on stderr that says what a long check is doing. It shows only at a terminal."""

import shutil
import sys
import threading
import time

_PATIENCE = 1.0  # seconds before the line appears, so that a quick check prints nothing
_PERIOD = 0.2  # seconds between updates, which is about as fast as one can read them


class Progress:
    """Use it in a `with` block, and call it with what is being done. The line is erased at the end.

    A thread draws it, so its clock also runs while XLA compiles.
    """

    def __init__(self, title: str) -> None:
        self._title, self._text = title, ""
        self._ended, self._thread = threading.Event(), threading.Thread(target=self._draw, daemon=True)

    def __call__(self, doing: str, done: int | None = None, total: int | None = None) -> None:
        self._text = doing if done is None else f"{doing} {done:,}" + ("" if total is None else f" of {total:,}")

    def __enter__(self) -> "Progress":
        if sys.stderr is not None and sys.stderr.isatty():
            self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._ended.set()
        if self._thread.is_alive():
            self._thread.join()

    def _draw(self) -> None:
        start, width, stream = time.monotonic(), 0, sys.stderr
        while not self._ended.wait(_PERIOD if width else _PATIENCE):
            line = f"{self._title} [{time.monotonic() - start:.0f} s]: {self._text}"
            line = line[: shutil.get_terminal_size().columns - 1]
            width = max(width, len(line))
            print(f"\r{line:{width}}", end="", file=stream, flush=True)
        if width:
            print(f"\r{'':{width}}\r", end="", file=stream, flush=True)
