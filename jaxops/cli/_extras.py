"""Says which extra a feature needs, before the work starts and without the wait for an import."""

import importlib.util


def require(module: str, feature: str) -> None:
    if importlib.util.find_spec(module) is None:
        package = "scikit-learn" if module == "sklearn" else module
        raise ImportError(f"{feature} needs {package}; install jaxops with its 'cli' extra")
