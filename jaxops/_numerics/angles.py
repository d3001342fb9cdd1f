"""The cosine and sine of `position * frequency`, right at any position without float64.

A float32 product of 10**6 radians is wrong by up to 0.03. So an angle is counted in 2**-32 turns, in integers whose
overflow drops the whole turns.
"""

import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.convert import Data
from jaxops._core.dtypes import is_float, widen

_TURN = Fraction("0.15915494309189533576888376337251436")  # a radian, in turns
# The same as a sum of five numbers of 12 bits. Their products with 12 more bits are exact in float32.
_TURN_IN_PIECES = np.array([int(_TURN * 2**bits) % 2**12 / 2**bits for bits in range(12, 61, 12)], np.float32)


def _digits(frequencies: Data) -> list[Data]:
    """The part of a turn that each frequency makes, as four signed digits in base 2**16. NumPy's stay on the host."""
    if frequencies.dtype == np.float64:
        pieces = frequencies[None] / math.tau
    else:
        high = lax.reduce_precision(frequencies, 8, 11)
        pieces = lax.collapse(jnp.stack([high, frequencies - high])[:, None] * _TURN_IN_PIECES[:, None], 0, 2)
    digits = []
    for _ in range(4):
        pieces = (pieces - pieces.round()) * 2**16
        digits.append(pieces.round().astype(np.int32).sum(0, dtype=np.int32))
    return digits


def _phases(positions: Array, frequencies: Data) -> Array:
    """The angles at whole positions, in 2**-32 turns, as uint32."""
    first, second, third, fourth = _digits(frequencies)
    positions = positions.astype(jnp.int32) if positions.dtype.itemsize < 4 else positions
    wrapped = positions.astype(jnp.uint32) * (first * 2**16 + second).astype(np.uint32)
    wrapped += (positions >> 16).astype(jnp.uint32) * third.astype(np.uint32)
    rest = (positions & 0xFFFF).astype(jnp.float32) * (third.astype(np.float32) * 2**-16)
    rest += positions.astype(jnp.float32) * (fourth.astype(np.float32) * 2**-32)
    return wrapped + rest.astype(jnp.int32).astype(jnp.uint32)


def _cos(phases: Array) -> Array:
    """By Taylor's series about the nearest quarter turn. XLA's CPU backend would call libm for each element."""
    quarter = (phases + 2**29) >> 30
    angle = (phases - (quarter << 30)).astype(jnp.int32).astype(jnp.float32) * (math.tau / 2**32)
    is_sine, series = quarter & 1 == 1, jnp.ones_like(angle)
    for n in range(8, 0, -2):
        series = 1 - series * angle**2 * jnp.where(is_sine, np.float32(1 / (n * n + n)), np.float32(1 / (n * n - n)))
    size = jnp.where(is_sine, series * angle, series)
    return jnp.where((quarter + 1) & 2 == 0, size, -size)


def _exactly(positions: Array, frequencies: Data) -> Array:
    if is_float(positions):
        whole = positions.round()
        turns = (positions - whole).astype(jnp.float32) * (frequencies / math.tau).astype(np.float32)
        part = ((turns - turns.round()) * 2.0**32).astype(jnp.int32).astype(jnp.uint32)
        phases = _phases(whole.astype(jnp.int32), frequencies) + part
    else:
        phases = _phases(positions, frequencies)
    both = _cos(phases - (lax.broadcasted_iota(jnp.uint32, (2, *phases.shape), 0) << 30))
    valid = jnp.isfinite(frequencies.astype(np.float32)) & (abs(positions) < 2.0**31 if is_float(positions) else True)
    return jnp.where(valid, both, jnp.nan)


def cos_and_sin(positions: Array, frequencies: Data, dtype: np.dtype) -> Array:
    """Both, along a new first axis, with a last one for the frequencies. `dtype` is float32 or float64."""
    positions = (widen(positions) if is_float(positions) else positions)[..., None]
    if dtype == np.float64:
        angles = positions.astype(dtype) * frequencies.astype(dtype)
        return jnp.stack([jnp.cos(angles), jnp.sin(angles)])
    on_host = frequencies if isinstance(frequencies, np.ndarray) else None

    def jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
        cos, sin = both = exactly(*primals)
        moving = [(t, other) for t, other in zip(tangents, primals[::-1], strict=True) if is_float(t)]
        return both, jnp.stack([-sin, cos]) * sum(t.astype(dtype) * other.astype(dtype) for t, other in moving)

    exactly = jax.custom_jvp(lambda positions, given: _exactly(positions, given if on_host is None else on_host))
    exactly.defjvp(jvp)
    return exactly(positions, widen(jnp.asarray(frequencies if on_host is None else on_host.astype(dtype))))
