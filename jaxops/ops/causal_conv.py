"""The causal convolution.

The short depthwise convolution before a state space or a linear attention.
"""

import jax.numpy as jnp
from jax import Array

from jaxops._core import check
from jaxops._core.convert import ArrayLike
from jaxops._core.dtypes import FLOAT
from jaxops._core.method import Method
from jaxops._core.op import op
from jaxops._core.roles import Values
from jaxops._core.shapes import Output
from jaxops._core.sharding import mesh_axes
from jaxops.backward import causal_conv as backward
from jaxops.forward import causal_conv as forward
from jaxops.ops import _sequence
from jaxops.tangent import causal_conv as tangent

_CONV = Method(
    forward.causal_conv,
    backward.causal_conv_bp,
    argnums=(0, 1, 2, 3),
    tangent=tangent.causal_conv,
    precision="own",
    by_shard=True,
)


@op(x=Values(FLOAT), kernel=Values(FLOAT), bias=Values(FLOAT), **_sequence.ROLES)
def causal_conv(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    initial: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    initial_id: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """Convolve each channel with a few taps of its own, over the present step and those before it.

    This is the short convolution of H3 (Fu et al., 2023) and Mamba (Gu and Dao, 2023). Without documents it is::

        seen = concatenate([initial, x], axis=-2)
        y = bias + sum(kernel[i] * seen[..., i : i + length, :] for i in range(taps))
        final = seen[..., length:, :]

    No output depends on a later step, on padding or on another document, even if those hold NaN. Half precision is
    summed in float32, and rounded once. The program grows with the taps, so use `conv` for a long kernel.

    Args:
        x: Floats of shape (..., length, channels).
        kernel: Floats of shape (taps, channels). The last tap meets the present step.
        bias: Floats of shape (channels,).
        initial: The inputs before the first step, of shape (..., taps - 1, channels). By default they are 0.
        segment_ids: Integers that broadcast to (..., length). A step whose id differs from the last real one opens a
            document, and meets zeros before it. A negative id is padding: its output is 0, and the taps pass over it
            to the real steps before it.
        initial_id: The id of the document to which `initial` belongs, which broadcasts to (...). By default, and where
            it is negative, `initial` belongs to the first real step.

    Returns:
        The pair `(y, final)`. `y` has the shape and dtype of `x`. `final` holds the last taps - 1 real inputs of the
        last document, with zeros before its start, in the wider dtype of `x` and `initial`. As the `initial` of the
        next call it continues the sequence exactly.

    Gradient:
        Return the gradients of `x`, `kernel`, `bias` and `initial`. `grad` is that of `y`, or a pair for both results.

    Examples:
        >>> x, kernel = [[1.0], [2.0], [3.0], [4.0]], [[10.0], [1.0]]
        >>> y, final = causal_conv(x, kernel)
        >>> y.tolist(), final.tolist()
        ([[1.0], [12.0], [23.0], [34.0]], [[4.0]])
        >>> causal_conv(x, kernel, segment_ids=[0, -1, 0, 1])[0].tolist()
        [[1.0], [0.0], [13.0], [4.0]]
        >>> causal_conv_bp(x, kernel, None, [[1.0], [1.0], [1.0], [1.0]])[1].tolist()
        [[6.0], [10.0]]
    """
    check.rank("x", x, 2)
    *batch, length, channels = x.shape
    if kernel.ndim != 2 or kernel.shape[1] != channels or not isinstance(taps := kernel.shape[0], int) or not taps:
        raise ValueError(f"kernel must have shape (taps, {channels}) with 1 or more taps, got {kernel.shape}")
    if bias is not None:
        check.shape("bias", bias, (channels,), "one for each channel")
    state = (*batch, taps - 1, channels)
    if initial is not None:
        check.shape("initial", initial, state, "that of the final state")
    documents = _sequence.documents(segment_ids, initial_id, (*batch, length))
    dtype = x.dtype if initial is None else jnp.promote_types(x.dtype, initial.dtype)
    final = Output(state, (*mesh_axes(x)[:-2], None, mesh_axes(x)[-1]), dtype=dtype)
    return _CONV(x, kernel, bias, initial, documents, out=(Output.like(x, weak=True), final))
