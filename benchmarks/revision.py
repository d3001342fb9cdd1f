"""Loads the jaxops of a git revision beside the present one, so that the two can take turns in one process."""

import contextlib
import importlib
import io
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.case import Case

ROOT = Path(__file__).parents[1]


def _unload() -> dict:
    names = [name for name in sys.modules if name.partition(".")[0] in ("jaxops", "benchmarks")]
    return {name: sys.modules.pop(name) for name in names}


class Revision:
    """Its jaxops runs the present cases."""

    def __init__(self, name: str) -> None:
        command = ["git", "archive", "--format=zip", "--end-of-options", name, "jaxops"]
        if (git := subprocess.run(command, cwd=ROOT, capture_output=True)).returncode:
            raise ValueError(f"git finds no jaxops at {name!r}: {git.stderr.decode().strip()}")
        self._folder, self._modules = tempfile.TemporaryDirectory(), {}
        zipfile.ZipFile(io.BytesIO(git.stdout)).extractall(self._folder.name)

    @contextlib.contextmanager
    def loaded(self) -> Iterator[None]:
        """Imports find the revision's modules inside this block."""
        present = _unload()
        sys.modules.update(self._modules)
        sys.path.insert(0, self._folder.name)
        try:
            yield
        finally:
            sys.path.remove(self._folder.name)
            self._modules = _unload()
            sys.modules.update(present)

    def forms(self, case: Case, elements: int) -> list[Callable]:
        with self.loaded():
            cases = importlib.import_module("benchmarks.cases").CASES
            return next(own for own in cases if own.title == case.title).build(elements)[1]["ours"]
