"""The rules of the rotary position embedding. The transpose of a rotation turns back."""

import jax.numpy as jnp
from jax import Array

from jaxops._core.dtypes import is_float
from jaxops._numerics.tiles import summed_to
from jaxops.forward.rope import either, pairs, table, turned


def rope_bp(
    x: Array, positions: Array, frequencies: Array | None, grad: Array, *, fixed: tuple[float, ...], interleaved: bool
) -> Array:
    cos, sin = table(positions, either(frequencies, fixed), x.dtype)
    return turned(grad, cos, -sin, interleaved=interleaved).astype(x.dtype)


def with_angles(
    x: Array, positions: Array, frequencies: Array | None, grad: Array, *, fixed: tuple[float, ...], interleaved: bool
) -> tuple[Array, Array | None, Array | None]:
    """The gradients of float positions and of the frequencies too."""
    given = either(frequencies, fixed)
    cos, sin = table(positions, given, x.dtype)
    (a, b), (of_a, of_b) = (pairs(y, len(given), interleaved=interleaved) for y in (x, grad))
    of_angles = (of_b * (a * cos - b * sin) - of_a * (b * cos + a * sin)).sum(-2)
    of_positions = (of_angles * given.astype(cos.dtype)).sum(-1)
    return (
        turned(grad, cos, -sin, interleaved=interleaved),
        summed_to(of_positions, positions.shape) if is_float(positions) else None,
        None if frequencies is None else summed_to(of_angles * jnp.expand_dims(positions, -1), frequencies.shape),
    )
