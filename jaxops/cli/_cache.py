"""Keeps compiled programs between runs of the command, in JAX's persistent cache."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from jaxops.cli._messages import log

MAX_MIB = 256


@contextlib.contextmanager
def kept(enabled: bool) -> Iterator[None]:
    """Use the cache for a block, and empty it if JAX had trouble with it.

    A full disk or a kill leaves a short entry, at which JAX would fail in every later run.
    """
    folder, troubles = _configure(enabled), []

    def is_news(record: logging.LogRecord) -> bool:
        if is_trouble := folder is not None and "persistent compilation cache entry" in record.getMessage():
            troubles.append(record.getMessage())
        return not is_trouble

    log.addFilter(is_news)
    try:
        yield
    finally:
        log.removeFilter(is_news)
        if folder is not None and troubles:
            log.info(f"emptying the cache of compiled programs ({troubles[0]})")
            for entry in folder.glob("[!.]*"):
                with contextlib.suppress(OSError):
                    entry.unlink()


def _configure(enabled: bool) -> Path | None:
    """Set the variables that JAX reads when it is imported, unless it has been. Return the folder if it is ours."""
    if "jax" in sys.modules:
        return None
    if not enabled:
        os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
        return None
    folder = None
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = platformdirs.user_cache_path("jaxops") / "compiled"
        try:
            # Whoever can write there can have code run.
            folder.mkdir(0o700, parents=True, exist_ok=True)
            (folder / ".lockfile").touch()
        except OSError as error:
            log.info(f"not keeping compiled programs: {error}")
            return None
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(MAX_MIB * 2**20))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    return folder
