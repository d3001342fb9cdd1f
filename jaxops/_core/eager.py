"""Lets a repeated eager call skip the door, which takes about as long as a small op does."""

import copy
import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array

from jaxops._core import checking, tracing
from jaxops._core.cache import Programs, jit_named
from jaxops._core.op import may_be_fleeting
from jaxops._core.plan import Tree

_SCALARS = frozenset({type(None), bool, int, float, str, np.int32, np.int64})
_PLAIN = _SCALARS | {tuple, list}


def remembering(
    function: Callable[..., Tree],
    converters: Sequence[Callable[[object], Tree]],
    is_routine: Callable[[tuple, dict[str, object]], bool],
) -> Callable[..., Tree]:
    """`function`, jitted whole when it gets an untraced array for each converter, and then only plain options.

    A converter makes what is still on the host safe for jit, which would narrow it blindly. `is_routine(args, kwargs)`
    is asked once for each set of options. It is False if the door has to read the arrays.
    """
    count = len(converters)
    # By the text of the options: Python counts 1, 1.0 and True, or 0.0 and -0.0, as one key, and NaN as many.
    programs = Programs[str, Callable[..., Tree] | None]()

    def program(args: tuple, kwargs: dict[str, object]) -> Callable[..., Tree] | None:
        if not (_SCALARS.issuperset(map(type, jax.tree.leaves((args[count:], kwargs)))) and is_routine(args, kwargs)):
            return None
        options, named = copy.deepcopy((args[count:], kwargs))
        return jit_named(function.__name__, lambda *arrays: function(*arrays, *options, **named))

    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> Tree:
        arrays, options = args[:count], args[count:]
        if (
            len(arrays) < count
            or any(map(_may_be_traced, map(type, arrays)))
            or not _PLAIN.issuperset(map(type, (*options, *kwargs.values())))
            or tracing.is_recording()
            or checking.is_checking()
        ):
            return function(*args, **kwargs)
        if (key := repr((options, kwargs))) not in programs:
            programs.keep(key, program(args, kwargs), fleeting=may_be_fleeting((options, kwargs)))
        if (compiled := programs.get(key)) is None:
            return function(*args, **kwargs)
        if all(map(_is_array, map(type, arrays))):
            return compiled(*arrays)
        return compiled(*[convert(x) for convert, x in zip(converters, arrays, strict=True)])

    return call


# Both are cached, since `isinstance` with one of JAX's classes runs Python code.
@functools.cache
def _is_array(kind: type) -> bool:
    return issubclass(kind, Array)


@functools.cache
def _may_be_traced(kind: type) -> bool:
    return issubclass(kind, jax.core.Tracer) or (hasattr(kind, "__jax_array__") and not issubclass(kind, Array))
