"""Ops that exist only to test the spine."""

import jax

from jaxops._core.op import Op
from jaxops._core.plan import Output, Plan
from jaxops._core.roles import Values


def _like_the_first(name, x, *others):
    return Plan(jax.tree.map(Output.like, x))


def toy(method, inputs="x", plan=_like_the_first, **extras):
    """An op and its `_bp`. `inputs` gives the roles by name, or just the one-letter names of some `Values`."""
    roles = inputs if isinstance(inputs, dict) else dict.fromkeys(inputs, Values())
    op = Op("toy", plan, method, roles, extras)

    def named(arrays):
        return dict(zip(roles, arrays, strict=True))

    return lambda *arrays: op(named(arrays)), lambda *arrays, grad: op.bp(named(arrays), grad)
