"""Ops that exist only to test the spine."""

import inspect

import jax

from jaxops._core.op import op
from jaxops._core.pullback import pullback
from jaxops._core.roles import Values
from jaxops._core.shapes import Output


def toy(method, inputs="x", out=lambda x: jax.tree.map(Output.like, x), several=False):
    """An op that hands its arrays to `method`, and its `_bp`.

    `inputs` gives the roles by name, or just the one-letter names of some `Values`. `out` takes the first array.
    """
    roles = inputs if isinstance(inputs, dict) else dict.fromkeys(inputs, Values())

    def toy(**arrays):
        arrays = [arrays[name] for name in roles]
        return method(*arrays, out=out(arrays[0]))

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    toy.__signature__ = inspect.Signature([inspect.Parameter(name, kind, default=None) for name in roles])
    function = op(**roles)(toy)
    return function, pullback(function, several=several)
