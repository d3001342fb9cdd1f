"""A caller's function of numbers, applied to whole tiles inside a kernel.

It was traced among the caller's types. The kernel has one device's part of the arrays, and computes in float32 or
wider. So the trace is replayed equation by equation, without its shardings and without its half precision.
"""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._core import closure, walk
from jaxops._core.closure import Closure
from jaxops._core.dtypes import BOOL, NUMERIC, is_float, wide_dtype, widen
from jaxops._core.sharding import varying_like
from jaxops._core.walk import Equation, Trace

# Primitives that only say where an array is.
_PLACEMENTS = {"pvary", "reshard", "sharding_constraint", "device_put"}


def opened(name: str, function: Any, parameters: Mapping[str, DTypeLike], dtype: DTypeLike, beside: object) -> Closure:
    """Trace a function from numbers of these dtypes to one of `dtype`."""
    expected = f"{name} must be a function of ({', '.join(parameters)})"
    if not callable(function):
        raise TypeError(f"{expected}, got {function!r:.60}")
    try:
        inspect.signature(function).bind(*parameters)
    except TypeError as error:
        raise TypeError(f"{expected}: {error}") from None

    def checked(y: Array) -> Array:
        if y.shape:
            raise ValueError(f"{expected} that gives one number, got shape {y.shape}")
        (BOOL if dtype is bool else NUMERIC).check(f"the result of {name}", y.dtype)
        return y.astype(dtype)

    try:
        with jax.disable_jit():  # which leaves no calls in the trace
            found = closure.opened(function, list(parameters.values()), checked, beside)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        remedy = "use jnp.where for `if`, & for `and`, | for `or`, and jnp.asarray on a NumPy array that it indexes"
        raise TypeError(f"{name} must be a function that JAX can trace: {remedy}") from error
    # A typed key cannot pass through `custom_partitioning`, so it travels as its bits.
    return dataclasses.replace(found, others=[jax.random.key_data(x) if _is_key(x) else x for x in found.others])


def _is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def reads(f: Closure) -> list[bool]:
    """For each argument, whether the function uses it."""
    jaxpr = f.function.jaxpr
    used = {id(atom) for atom in (*jaxpr.outvars, *(atom for equation in jaxpr.eqns for atom in equation.invars))}
    return [id(variable) in used for variable in jaxpr.invars]


def only_adds(f: Closure) -> bool:
    """Whether the function is its first argument, plus or minus terms that do not depend on it."""
    jaxpr = f.function.jaxpr
    total = jaxpr.invars[0]
    for equation in jaxpr.eqns:
        if places := [i for i, atom in enumerate(equation.invars) if atom is total]:
            if (equation.primitive.name, places) not in (("add", [0]), ("add", [1]), ("sub", [0])):
                return False
            if any(atom is total for other in jaxpr.eqns if other is not equation for atom in other.invars):
                return False
            total = equation.outvars[0]
    return total is jaxpr.outvars[0]


def applied(f: Closure, *arguments: Array, where: Array | None = None) -> Array:
    """The function of each element of the arguments, which broadcast. The result has the axes of those that it reads.

    Args:
        where: The elements that count. The others may be NaN, and still put none into the gradient of `f.floats`.
    """
    pairs = zip(f.function.arrays(list(map(widen, f.floats)), f.others), f.function.jaxpr.constvars, strict=True)
    arrays = [jax.random.wrap_key_data(x, dtype=own.aval.dtype) if _is_key(own.aval) else x for x, own in pairs]
    given = [x if read else np.zeros((), x.dtype) for x, read in zip(arguments, reads(f), strict=True)]

    def replay(counts: Array, *numbers: Array) -> Array:
        tamed = None if where is None else lambda x: jnp.where(counts, x, 1)
        return _replayed(f.function.jaxpr, arrays, numbers, tamed)[0]

    return jnp.vectorize(replay)(True if where is None else where, *given)


def _replayed(
    jaxpr: Trace, arrays: Sequence[Array], numbers: Sequence[Array], tamed: Callable[[Array], Array] | None = None
) -> list[Array]:
    """A float that follows from the numbers is `tamed` wherever it is used."""
    own = set(map(id, jaxpr.invars))

    def read(atom: Any, value: Array) -> Array:
        return tamed(value) if tamed and id(atom) in own and is_float(atom.aval) else value

    def apply(equation: Equation, operands: list[Array]) -> list[Array]:
        if not own.isdisjoint(map(id, equation.invars)):
            own.update(map(id, equation.outvars))
        return _results(equation, list(map(read, equation.invars, operands)))

    results = walk.walk(jaxpr, [*arrays, *numbers], apply, lambda x, _: jnp.asarray(x.val, wide_dtype(x.aval.dtype)))
    return list(map(read, jaxpr.outvars, results))


def _called(trace: Trace, *operands: Array) -> list[Array]:
    return _replayed(trace.jaxpr, [widen(jnp.asarray(x)) for x in trace.consts], operands)


def _results(equation: Equation, operands: list[Array]) -> list[Array]:
    name, parameters = equation.primitive.name, dict(equation.params)
    if name in _PLACEMENTS:
        return operands
    operands = list(map(varying_like(operands), operands))
    if name == "jit":
        return _called(parameters["jaxpr"], *operands)
    if name == "custom_jvp_call":
        return _with_its_rule(equation)(*operands)
    if name == "cond" and not parameters.get("branches_platforms"):
        branches = (_called(branch, *operands[1:]) for branch in parameters["branches"])
        return [lax.select_n(operands[0], *cases) for cases in zip(*branches, strict=True)]
    if name == "bitcast_convert_type" or any(
        walk.traces_in(tuple(parameters.values()))
    ):  # they are tied to their dtypes
        operands = [x.astype(own.dtype) for x, own in zip(operands, _types(equation), strict=True)]
    else:
        parameters |= {key: wide_dtype(x) for key, x in parameters.items() if isinstance(x, np.dtype)}
        parameters |= {key: None for key in parameters if key in walk.PLACEMENTS}
    return [widen(x) if is_float(x) else x for x in walk.bound(equation.primitive, parameters, *operands)]


def _types(equation: Equation) -> list[Any]:
    return [atom.aval for atom in equation.invars]


def _with_its_rule(equation: Equation) -> Callable[..., list[Array]]:
    """A function such as `jax.nn.softplus`. Its rule is traced among the caller's types too, and then replayed."""
    types, original = _types(equation), partial(walk.bound, equation.primitive, equation.params)
    function = jax.custom_jvp(partial(_called, equation.params["call_jaxpr"]))

    @function.defjvp
    def rule(points: Sequence[Array], directions: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        with jax.sharding.use_abstract_mesh(max((x.sharding.mesh for x in types), key=lambda mesh: mesh.size)):
            trace = jax.make_jaxpr(partial(jax.jvp, original))(types, [x.to_tangent_aval() for x in types])
        found = _called(trace, *points, *directions)
        return found[: len(found) // 2], found[len(found) // 2 :]

    return function
