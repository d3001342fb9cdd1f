"""Lets a repeated eager call skip the door, which takes about as long as a small op does."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from jaxops._core import checking, tracing
from jaxops._core.plan import Tree

_PLAIN = frozenset({type(None), bool, int, float, str, tuple})
# 64-bit integers on the host are not among them, for they may not fit.
_HOST_DTYPES = frozenset(map(np.dtype, ("bool", "int32", "float32", "float64")))
_MOST = 1024  # different sets of options to remember for one function


def remembering(
    function: Callable[..., Tree], count: int, is_routine: Callable[[tuple, dict[str, object]], bool]
) -> Callable[..., Tree]:
    """`function`, jitted whole when it gets `count` concrete arrays and then only plain options.

    `is_routine(args, kwargs)` is asked once for each set of options. It is False if the door has to read the arrays.
    """
    # By the text of the options: Python counts 1, 1.0 and True, or 0.0 and -0.0, as one key, and NaN as many.
    programs: dict[str, Callable[..., Tree] | None] = {}

    def program(args: tuple, kwargs: dict[str, object]) -> Callable[..., Tree] | None:
        options = args[count:]
        if not (_PLAIN.issuperset(map(type, jax.tree.leaves((options, kwargs)))) and is_routine(args, kwargs)):
            return None

        def whole(*arrays: Array) -> Tree:
            return function(*arrays, *options, **kwargs)

        whole.__name__ = whole.__qualname__ = function.__name__
        return jax.jit(whole)

    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> Tree:
        arrays, options = args[:count], args[count:]
        if (
            len(arrays) == count
            and all(map(_is_ready, arrays))
            and _PLAIN.issuperset(map(type, (*options, *kwargs.values())))
            and not (tracing.is_recording() or checking.is_checking())
        ):
            if (key := repr((options, kwargs))) not in programs:
                if len(programs) >= _MOST:
                    programs.clear()
                programs[key] = program(args, kwargs)
            if compiled := programs.get(key):
                try:
                    return compiled(*arrays)
                except TypeError:
                    pass  # The door words it better: it sees a dtype before JAX has narrowed it.
        return function(*args, **kwargs)

    return call


def _is_ready(x: object) -> bool:
    kind: type = type(x)
    return x.dtype in _HOST_DTYPES if type(x) is np.ndarray else _is_on_device(kind)


@functools.cache
def _is_on_device(kind: type) -> bool:
    return issubclass(kind, Array) and not issubclass(kind, jax.core.Tracer)
