"""Keeps compiled programs between runs of the command, in JAX's persistent cache."""

import os
import sys

import platformdirs

from jaxops.cli._messages import log

MAX_MIB = 256


def configure(enabled: bool) -> None:
    """JAX reads these variables when it is imported. A program that has imported it keeps its own settings."""
    if "jax" in sys.modules:
        return
    if not enabled:
        os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
        return
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = platformdirs.user_cache_path("jaxops") / "compiled"
        try:
            # Whoever can write there can have code run.
            folder.mkdir(0o700, parents=True, exist_ok=True)
            (folder / ".lockfile").touch()
        except OSError as error:
            log.info(f"not keeping compiled programs: {error}")
            return
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(MAX_MIB * 2**20))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
