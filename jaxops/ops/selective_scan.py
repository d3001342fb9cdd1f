"""The selective scan.

Mamba's state space layer.
"""

import jax.numpy as jnp
from jax import Array

from jaxops._core import check
from jaxops._core.backend import ByBackend
from jaxops._core.convert import ArrayLike
from jaxops._core.dtypes import FLOAT
from jaxops._core.op import op
from jaxops._core.roles import Values
from jaxops._numerics.blocks import is_known
from jaxops._numerics.spans import Cell, Inputs
from jaxops._numerics.sweeps import UNROLLED
from jaxops.backward import selective_scan as backward
from jaxops.forward import selective_scan as forward
from jaxops.forward.sequence import Recurrence
from jaxops.ops import _sequence

# The gradient keeps one state for each span.
_CPU = Cell(16, forward.advance_in_turn, backward.retreat_by_tiles, 1, "nd", jnp.matrix_transpose)
_ACCELERATOR = Cell(32, forward.advance_at_once, backward.retreat_at_once, UNROLLED, "nd", jnp.matrix_transpose)
# An accelerator's spans grow until they are this few, and until their states have this many elements. Otherwise its
# time would go on launching kernels.
_SPANS, _ELEMENTS = 64, 2**24
_LETTERS = Inputs(("d", "d", "n", "n"), ("nd",))


def _cells(length: int, elements: int) -> ByBackend[Cell]:
    """For a call whose steps' states have so many elements in all."""
    size = max(length // _SPANS, length * _ELEMENTS // max(elements, 1)) if is_known(length, elements) else 0
    return ByBackend(_CPU, _ACCELERATOR._replace(size=max(size, _ACCELERATOR.size)))


def _state(inputs: Inputs) -> tuple[int, ...]:
    return inputs.weights[0].shape[::-1]


@op(x=Values(FLOAT), dt=Values(FLOAT), a=Values(FLOAT), b=Values(FLOAT), c=Values(FLOAT), **_sequence.ROLES)
def selective_scan(
    x: ArrayLike,
    dt: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike,
    *,
    initial: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    initial_id: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """Run Mamba's state space along a sequence, with a step size for each token and channel (Gu and Dao, 2023).

    Each step computes, for a state `h` of shape (channels, states)::

        h = exp(dt[t][:, None] * a) * h + outer(dt[t] * x[t], b[t])
        y[t] = h @ c[t]

    The softplus of `dt`, the skip connection and the gate are the caller's. The states of all steps are never stored:
    the gradient keeps one for each short span, and computes the others again. All arithmetic is in float32 or wider,
    whatever the precision of matrix products. No output depends on a later step, on padding or on another document,
    even if those hold NaN. For Mamba-2, whose states share one decay (Dao and Gu, 2024), use `linear_attention`.

    Args:
        x: Floats of shape (..., length, channels).
        dt: The step sizes, with the shape of `x`. They are usually positive.
        a: The rates, of shape (channels, states). They are usually negative. One of -inf forgets its state at every
            step whose size is not 0.
        b, c: What each step writes to the states and reads from them, of shape (..., length, states).
        initial: The state before the first step, of shape (..., channels, states). By default it is 0.
        segment_ids: Integers that broadcast to (..., length). The state is 0 before a step whose id differs from the
            last real one. A negative id is padding: the state passes it unchanged, and its output is 0.
        initial_id: The id of the document to which `initial` belongs, which broadcasts to (...). By default, and where
            it is negative, `initial` belongs to the first real step.

    Returns:
        The pair `(y, final)`. `y` has the shape and dtype of `x`. `final` is the state after the last step, in float32
        or the widest dtype of the arguments. As the `initial` of the next call it continues the sequence.

    Kinks:
        A rate of -inf has the gradient 0, and its decay adds nothing to that of `dt`.

    Gradient:
        Return the gradients of `x`, `dt`, `a`, `b`, `c` and `initial`.

        `grad` is that of `y`, or a pair for both results.

    Examples:
        >>> x, ones, a = [[8.0], [0.0], [1.0]], jnp.ones((3, 1)), jnp.log(jnp.array([[0.5]]))
        >>> y, final = selective_scan(x, ones, a, ones, ones)
        >>> y.round(4).tolist(), final.round(4).tolist()
        ([[8.0], [4.0], [3.0]], [[3.0]])
        >>> selective_scan(x, ones, a, ones, ones, segment_ids=[0, -1, 1])[0].tolist()
        [[8.0], [0.0], [1.0]]
        >>> selective_scan_bp(x, ones, a, ones, ones, ones)[0].round(4).tolist()
        [[1.75], [1.5], [1.0]]
    """
    check.rank("x", x, 2)
    check.shape("dt", dt, x.shape, "that of x")
    if a.ndim != 2 or a.shape[0] != x.shape[-1]:
        raise ValueError(f"a must have shape ({x.shape[-1]}, states), with a row for each channel, got {a.shape}")
    for name, given in (("b", b), ("c", c)):
        check.shape(name, given, (*x.shape[:-1], a.shape[1]), "the steps of x, and the states of a")
    inputs, cells = Inputs((x, dt, b, c), (a.T,)), _cells(x.shape[-2], x.size * a.shape[1])
    recurrence = Recurrence(forward.step, cells, _state, _sequence.state_dtype(inputs, initial), _LETTERS, "dn", "d")
    return _sequence.scan(recurrence, inputs, initial, segment_ids, initial_id, x.dtype)
