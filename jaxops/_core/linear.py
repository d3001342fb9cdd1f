"""Lets a linear function inside a kernel or a rule name its own transpose."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
from jax import Array

from jaxops._core.sealed import seal

# A function of an array in which it is linear, and of integers.
Linear = Callable[[Array, Array], Array]


def with_transpose(function: Linear, transpose: Linear) -> Linear:
    """Return `function`, whose derivatives of every order, in both modes, are calls of it and of `transpose`."""

    def pull(fixed: Sequence[Array], grads: Sequence[Array | None]) -> list[Array | None]:
        return [None if grad is None else with_transpose(transpose, function)(grad, *fixed) for grad in grads]

    def jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
        operands = tangents[0], primals[1]
        sealed = seal("linear", lambda *xs: [function(*xs)], operands, (True, False), lambda *xs: [custom(*xs)])
        return custom(*primals), dataclasses.replace(sealed, transpose=pull)(*operands)[0]

    custom = jax.custom_jvp(lambda x, integers: function(x, integers))
    custom.defjvp(jvp)
    return custom
