"""The tangent of a running product, which is a scan in the same direction."""

from jax import Array

from jaxops._core.backend import apart
from jaxops._numerics.blocks import along, shift
from jaxops._numerics.floats import times
from jaxops.forward import scan as forward


def cumprod(x: Array, direction: Array, *, axes: tuple[int, ...], exclusive: bool, reverse: bool) -> Array:
    """Each element scales the tangent so far, and adds its own times the product before it. Nothing is divided."""

    def step(earlier: Array, x: Array, term: Array) -> Array:
        return times(x, earlier) + term

    def run(x: Array, out: Array, direction: Array, axis: int) -> Array:
        terms = apart(lambda out: times(direction, out if exclusive else shift(out, axis, 1, reverse=reverse)), out)
        return forward.recur(step, x, terms, axis, reverse=reverse, exclusive=exclusive)

    if not x.size:
        return direction
    # XLA shares this with the kernel, and so the gradient need not keep it.
    return along(axes, run, x, forward.cumprod(x, axes=axes, exclusive=exclusive, reverse=reverse), direction)
