"""The tangents of the causal convolution. JAX would transpose the gathers of its rule into scatters."""

import jax.numpy as jnp
from jax import Array

from jaxops._core.convert import Tree
from jaxops._numerics.documents import Documents
from jaxops.forward import causal_conv as forward


def causal_conv(
    x: Array,
    kernel: Array,
    bias: Array | None,
    initial: Array | None,
    documents: Documents,
    directions: Tree,
    **options: Tree,
) -> tuple[Array, Array]:
    """It is linear in the inputs, the bias and the state together, and in the kernel."""
    of_x, of_kernel, of_bias, of_initial = directions
    of_x = jnp.zeros_like(x) if of_x is None else of_x
    out, final = forward.causal_conv(of_x, kernel, of_bias, of_initial, documents, **options)
    if of_kernel is not None:
        out += forward.causal_conv(x, of_kernel, None, initial, documents, **options)[0]
    return out, final
