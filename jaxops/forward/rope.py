"""The kernel of the rotary position embedding. The frequencies are an array, or else the option `fixed`."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.backend import apart
from jaxops._core.convert import Data
from jaxops._core.dtypes import wide_dtype, widen
from jaxops._numerics.angles import cos_and_sin


def either(frequencies: Array | None, fixed: tuple[float, ...]) -> Data:
    return np.array(fixed, np.float64) if frequencies is None else frequencies


def table(positions: Array, frequencies: Data, dtype: np.dtype) -> tuple[Array, Array]:
    """The cosines and the sines, with an axis for the heads. They are stored, or each head would compute them again."""
    both = apart(lambda positions: cos_and_sin(positions, frequencies, wide_dtype(dtype)), positions)
    cos, sin = lax.optimization_barrier(both)[..., None, :]
    return cos, sin


def pairs(x: Array, count: int, *, interleaved: bool) -> tuple[Array, Array]:
    """The first and the second members of the pairs that turn."""
    x = widen(x[..., : 2 * count])
    return (x[..., ::2], x[..., 1::2]) if interleaved else (x[..., :count], x[..., count:])


def turned(x: Array, cos: Array, sin: Array, *, interleaved: bool) -> Array:
    count = cos.shape[-1]
    a, b = pairs(x, count, interleaved=interleaved)
    both = [(a * cos - b * sin).astype(x.dtype), (b * cos + a * sin).astype(x.dtype)]
    both = [lax.collapse(jnp.stack(both, -1), -2)] if interleaved else both
    return jnp.concatenate([*both, x[..., 2 * count :]], -1)


def rope(
    x: Array, positions: Array, frequencies: Array | None, *, fixed: tuple[float, ...], interleaved: bool
) -> Array:
    return turned(x, *table(positions, either(frequencies, fixed), x.dtype), interleaved=interleaved)
