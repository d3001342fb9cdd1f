"""The `jaxops` command. Its flags are the public interface; the modules here are not."""

from jaxops.cli._main import main

__all__ = ["main"]
