"""Rotary position embedding.

The rotation of queries and keys by which attention sees how far apart they stand.
"""

import numpy as np
from jax import Array

from jaxops._core import check
from jaxops._core.convert import ArrayLike, Tree
from jaxops._core.dtypes import FLOAT, NUMERIC, is_float
from jaxops._core.method import Method
from jaxops._core.op import Call, Run, op
from jaxops._core.roles import Values, Weights
from jaxops._core.shapes import Output
from jaxops.backward import rope as backward
from jaxops.forward import rope as forward

_FIXED = Method(forward.rope, backward.rope_bp, linear=True, precision="own")
_MOVING = Method(forward.rope, backward.with_angles, argnums=(0, 1, 2), linear=(0,), precision="own")


def _keeping_digits(call: Call, run: Run) -> Tree:
    """Frequencies on the host become an option, since JAX would round an array of them to float32."""
    if isinstance(call.arrays["frequencies"], np.ndarray):
        call.options["frequencies"] = call.arrays.pop("frequencies")
    return run(call)


def _by_base(base: float, x: Array) -> np.ndarray:
    if not isinstance(features := x.shape[-1], int) or features % 2:
        raise ValueError(f"x must have a known, even number of features, or frequencies be given, got shape {x.shape}")
    return base ** (-np.arange(0, features, 2) / features)


@op(_keeping_digits, x=Values(FLOAT), positions=Weights(), frequencies=Weights())
def rope(
    x: ArrayLike,
    positions: ArrayLike,
    *,
    base: float = 10000.0,
    frequencies: ArrayLike | None = None,
    interleaved: bool = False,
) -> Array:
    """Turn each pair of features by its position times its frequency (Su et al., 2021).

    The pair `(a, b)` becomes `(a * cos - b * sin, b * cos + a * sin)`. The cosine and the sine are as exact at position
    2**31 as at 1, with no float64 on the device. A float32 angle is wrong by up to 0.03 at position 10**6. Half
    precision is turned in float32, and rounded once.

    Args:
        x: Floats of shape (..., length, heads, features).
        positions: Integers that broadcast to (..., length), such as one row for all the sequences or one for each. They
            may be traced or negative, and may be floats below 2**31 in size.
        base: Pair i has the frequency `base ** (-2 * i / features)`, unless `frequencies` are given.
        frequencies: The radians by which each pair turns from one position to the next. With n of them, only the first
            2 * n features turn. A NumPy array or a list keeps its float64 digits, and is static. A JAX array may be
            traced, and is taken at its own precision.
        interleaved: Whether the pairs are neighbours, as in GPT-J. By default they are the features i and i + n, as in
            Hugging Face's Llama, where n is the number of frequencies.

    Returns:
        An array with the shape and dtype of `x`.

    Gradient:
        Return `grad`, turned back by the same angles.

        Autodiff gives the gradients of `frequencies` and of float `positions` too.

    Examples:
        >>> rope([[[1.0, 0.0]], [[1.0, 0.0]]], [0, 10**9]).round(4)
        Array([[[1.    , 0.    ]],
        <BLANKLINE>
               [[0.8379, 0.5458]]], dtype=float32)
        >>> rope_bp([[[0.0, 0.0, 0.0]]], 1, [[[1.0, 2.0, 3.0]]], frequencies=[np.pi / 2]).tolist()
        [[[2.0, -1.0, 3.0]]]
    """
    check.rank("x", x, 3)
    NUMERIC.check("positions", positions.dtype)
    check.broadcasts("positions", positions, x.shape[:-2])
    if not check.tolerance("base", base):
        raise ValueError(f"base must be above 0, got {base}")
    if not isinstance(frequencies, Array):
        frequencies = _by_base(base, x) if frequencies is None else np.array(frequencies, np.float64)
    if frequencies.ndim != 1 or 2 * len(frequencies) > x.shape[-1]:
        most = x.shape[-1] // 2
        raise ValueError(f"frequencies must be a vector of at most {most}, one for each pair, got {frequencies.shape}")
    fixed, traced = (tuple(frequencies), None) if isinstance(frequencies, np.ndarray) else ((), frequencies)
    if not np.isfinite(fixed).all():
        raise ValueError(f"frequencies must be finite, got {frequencies}")
    if traced is not None:
        FLOAT.check("frequencies", traced.dtype)
    method = _FIXED if traced is None and not is_float(positions) else _MOVING
    interleaved = check.flag("interleaved", interleaved)
    return method(x, positions, traced, fixed=fixed, interleaved=interleaved, out=Output.like(x))
