"""The causal convolution.

The short depthwise convolution before a state space or a linear attention.
"""

import jax.numpy as jnp
from jax import Array

from jaxops._core.convert import ArrayLike
from jaxops._core.dtypes import FLOAT
from jaxops._core.op import op
from jaxops._core.roles import Values


@op(x=Values(FLOAT), kernel=Values(FLOAT), bias=Values(FLOAT), initial=Values(FLOAT))
def causal_conv(
    x: ArrayLike, kernel: ArrayLike, bias: ArrayLike | None = None, *, initial: ArrayLike | None = None
) -> tuple[Array, Array]:
    (*batch, length, channels), taps = x.shape, len(kernel)
    seen = jnp.concatenate([jnp.zeros((*batch, taps - 1, channels), x.dtype) if initial is None else initial, x], -2)
    out = sum(seen[..., i : i + length, :] * kernel[i] for i in range(taps))
    return out if bias is None else out + bias, seen[..., length:, :]
