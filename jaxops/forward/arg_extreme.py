"""The kernel that finds where an extreme is. It keeps the reduced axes, at size 1."""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.backend import ByBackend
from jaxops._numerics.blocks import is_known, slice_size
from jaxops._numerics.moments import Slices
from jaxops._numerics.ties import identity, magnitude, plain_extreme

# Along any axis but the last, find the extreme and then its position; one pass is slow on a CPU.
_TWO_PASSES = ByBackend(cpu=True, accelerator=False)


def arg_extreme(x: Array, where: Array | None, *, axes: tuple[int, ...], largest: bool, absolute: bool) -> Array:
    """The C-order position, within `axes`, of the first NaN or else of the first extreme; 0 if all is masked."""
    slices, x = Slices(axes, where), lax.stop_gradient(magnitude(x) if absolute else x)
    x = slices.present(x, identity(x.dtype, largest=largest))
    n, shape = slice_size(x, axes), [size if axis in axes else 1 for axis, size in enumerate(x.shape)]

    def search(two_passes: bool) -> Array:
        if where is None and len(axes) == 1 and (axes[0] == x.ndim - 1 or not two_passes):
            return (jnp.argmax if largest else jnp.argmin)(x, axes[0], keepdims=True)
        positions = jnp.arange(n, dtype=jnp.int32 if is_known(n) and n < 2**31 else int).reshape(shape)
        found = slices.present(x == plain_extreme(x, axes, largest=largest))
        ranks = jnp.where(jnp.isnan(x), positions - n, jnp.where(found, positions, n))
        return (ranks.min(axes, keepdims=True) % n).astype(int)

    return _TWO_PASSES.apply(search)
