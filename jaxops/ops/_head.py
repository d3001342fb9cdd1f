"""The checks that the heads share."""

import math

from jax import Array

from jaxops._core import check
from jaxops.forward._logits import Options


def classes(x: Array, w: Array, bias: Array | None, options: Options, prefix: str = "") -> int:
    """Return how many a linear layer has. The names of its arrays begin with `prefix`."""
    check.rank(f"{prefix}x", x, 1)
    if w.ndim != 2 or w.shape[options.transposed] != x.shape[-1]:
        expected = f"(classes, {x.shape[-1]})" if options.transposed else f"({x.shape[-1]}, classes)"
        raise ValueError(f"{prefix}w must have shape {expected} for {prefix}x's shape {x.shape}, got {w.shape}")
    count = check.classes(f"{prefix}w", w, 0 if options.transposed else 1)
    if bias is not None:
        check.shape("bias", bias, (count,), "a term for each class")
    return count


def temperature(value: object) -> float:
    if isinstance(value, int | float) and not 0 < value < math.inf:
        raise ValueError(f"temperature must be finite and above 0, got {value}")
    return check.tolerance("temperature", value)
