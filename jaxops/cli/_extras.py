"""Says which extra a feature needs."""

import importlib
import importlib.util
from typing import Any


def require(module: str, feature: str, extra: str = "cli") -> None:
    """Raise if a package is missing, without the wait for an import."""
    if importlib.util.find_spec(module) is None:
        package = "scikit-learn" if module == "sklearn" else module
        raise ImportError(f"{feature} needs {package}; install jaxops with its '{extra}' extra")


def imported(module: str) -> Any:
    """A module that reads a format."""
    require(module.partition(".")[0], "this file's format", "formats")
    return importlib.import_module(module)
