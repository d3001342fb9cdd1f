"""Tells whether two traces are the same program. Their text would not: it leaves out constants and hides functions."""

from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.extend import core

# Their derivative rules are Python functions that each trace wraps anew.
_WITH_RULES = {"custom_jvp_call", "custom_vjp_call"}


def fingerprint(jaxpr: core.Jaxpr) -> tuple[Hashable, bool]:
    """A key that only traces of the same computation share, and whether it leaves out any custom derivative rule."""
    primitives = set[str]()

    def of_jaxpr(jaxpr: core.Jaxpr) -> Hashable:
        numbers: dict[object, int] = {}

        def of_atoms(atoms: list[Any]) -> Hashable:
            return tuple(
                (x.aval, of_array(x.val) if isinstance(x, core.Literal) else numbers.setdefault(x, len(numbers)))
                for x in atoms
            )

        def of_equation(equation: core.JaxprEqn) -> Hashable:
            primitives.add(name := equation.primitive.name)
            params = equation.params["call_jaxpr"] if name in _WITH_RULES else sorted(equation.params.items())
            return equation.primitive, of_atoms(equation.invars), of_atoms(equation.outvars), of_value(params)

        inputs = of_atoms([*jaxpr.constvars, *jaxpr.invars])
        return inputs, *map(of_equation, jaxpr.eqns), of_atoms(jaxpr.outvars)

    def of_value(x: Any) -> Hashable:
        if isinstance(x, core.ClosedJaxpr):
            return of_jaxpr(x.jaxpr), *map(of_array, x.consts)
        if isinstance(x, core.Jaxpr):
            return of_jaxpr(x)
        if isinstance(x, tuple | list):
            return tuple(map(of_value, x))
        return x if isinstance(x, Hashable) else object()

    return of_jaxpr(jaxpr), not primitives.isdisjoint(_WITH_RULES)


def of_array(x: Any) -> Hashable:
    """A key for the values of an array, which for one whose values cannot be read equals no other."""
    if isinstance(x, jax.core.Tracer) or jax.dtypes.issubdtype(jax.typeof(x).dtype, jax.dtypes.extended):
        return object()
    return np.asarray(x).tobytes()
