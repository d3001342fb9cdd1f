"""Differentiable ops in pure JAX, a gradient checker and a scalable t-SNE."""

import importlib as _importlib
import importlib.util as _importlib_util
import sys as _sys
import typing as _typing

__version__ = "0.2.0"

# In newer JAX, importing `jax.extend` adds to jit's cache key, so every jitted function is traced again. Let that
# happen among a program's imports, and not at its first use of an op.
if _sys.modules.get("jax"):
    _importlib.import_module("jax.extend")

if _typing.TYPE_CHECKING:
    from jaxops._api import *  # noqa: F403
else:
    # Names load on first use (PEP 562), so that the command line can answer without waiting for JAX.

    def __getattr__(name):
        if name.isidentifier() and _importlib_util.find_spec(f"{__name__}.{name}"):
            return _importlib.import_module(f"{__name__}.{name}")
        if name == "__all__" or not name.startswith("_"):
            api = _importlib.import_module(f"{__name__}._api")
            public = {key: value for key, value in vars(api).items() if not key.startswith("_")}
            globals().update(public, __all__=sorted(public))
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__():
        return __getattr__("__all__")
