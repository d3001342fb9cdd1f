"""Lets a linear function, or the tangent of any other, name its own transpose."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxops._core.dtypes import is_float
from jaxops._core.sealed import Flat, Sealed, Transpose, of_only, seal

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


def with_pullback(sealed: Sealed, pullback: Transpose) -> Flat:
    """The twin of `sealed` for forward mode. Reverse mode takes `pullback(operands, cotangents)` instead."""

    def jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Sequence[Array], list[Array]]:
        moving = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero) and is_float(t)]
        count, operands = len(primals), [*primals, *(tangents[i] for i in moving)]

        def slopes(*operands: Array, form: Flat = sealed.twin) -> list[Array]:
            function = of_only(moving, form, operands[:count])
            return jax.jvp(function, [operands[i] for i in moving], list(operands[count:]))[1]

        def transpose(given: Sequence[Array], cotangents: Sequence[Array | None]) -> list[Array | None]:
            found = pullback(given, cotangents)
            return [found[i] for i in moving]

        linear = (False,) * count + (True,) * len(moving)
        pushed = dataclasses.replace(
            sealed, name=f"{sealed.name}_jvp", function=slopes, linear=linear, twin=slopes, transpose=transpose
        )
        if (lowered := sealed.lowered) is not None:
            pushed = dataclasses.replace(pushed, lowered=lambda target: partial(slopes, form=lowered(target)))
        return sealed(*primals), pushed(*operands)

    custom = jax.custom_jvp(sealed.function)
    custom.defjvp(jvp, symbolic_zeros=True)
    return custom
