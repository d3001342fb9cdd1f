"""Softmax rules."""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.backend import ByBackend
from jaxops._core.dtypes import widen
from jaxops._numerics.blocks import is_known
from jaxops._numerics.exponentials import Exponentials, exp_below
from jaxops._numerics.moments import Slices
from jaxops.forward import softmax as forward

# One kernel on a GPU holds a row of this length and sums it for nothing, while a saved sum takes a pass of its own.
_ROW_IN_ONE_KERNEL = ByBackend[int | None](cpu=None, accelerator=2**14)


def softmax_bp(x: Array, where: Array | None, grad: Array, *, out: Array, axes: tuple[int, ...]) -> Array:
    slices = Slices(axes, where)
    grad = slices.present(grad)
    return slices.present(out * (grad - (out * grad).sum(axes, keepdims=True)))


def log_softmax_bp(x: Array, where: Array | None, grad: Array, *, saved: Exponentials, axes: tuple[int, ...]) -> Array:
    """From `x`, since the exponential of a result in half precision would magnify its rounding."""
    slices, grad = Slices(axes, where), widen(grad)

    def rule(x: Array, sums: Exponentials) -> Array:
        empty, terms = sums.total == 0, exp_below(slices.present(widen(x), -jnp.inf), sums.peak)
        share = jnp.where(empty, 0, slices.sum(grad)) / sums.divisor()
        return slices.present(jnp.where(empty, 0, grad) - terms * share)

    def run(longest: int | None) -> Array:
        if longest is None:
            # Or XLA would store the exponentials of the forward pass.
            return rule(x, lax.optimization_barrier(saved))
        if axes == (x.ndim - 1,) and is_known(x.shape[-1]) and x.shape[-1] <= longest:
            own = lax.optimization_barrier(x)
            return rule(own, forward.sums(own, where, axes=axes))
        return rule(x, saved)

    return _ROW_IN_ONE_KERNEL.apply(run)
