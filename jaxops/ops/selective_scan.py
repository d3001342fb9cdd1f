"""The selective scan.

Mamba's state space layer.
"""

import jax.numpy as jnp
from jax import Array

from jaxops._core.backend import ByBackend
from jaxops._core.convert import ArrayLike
from jaxops._core.dtypes import FLOAT
from jaxops._core.op import op
from jaxops._core.roles import Values
from jaxops._numerics import spans
from jaxops._numerics.spans import Inputs
from jaxops.forward.sequence import Recurrence
from jaxops.ops import _sequence


def _step(state: Array, inputs: Inputs) -> tuple[Array, Array]:
    (x, dt, b, c), (a,) = inputs
    state = jnp.exp(dt[..., None] * a) * state + (dt * x)[..., None] * b[:, None]
    return state, (state * c[:, None]).sum(-1)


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
    inputs, cell = Inputs((x, dt, b, c), (a,)), spans.nested(spans.single(_step), 32)._replace(letters="dn")
    dtype, letters = _sequence.state_dtype(inputs, initial), Inputs(("d", "d", "n", "n"), ("dn",))
    recurrence = Recurrence(_step, ByBackend(cell, cell), lambda own: own.weights[0].shape, dtype, letters, "dn", "d")
    return _sequence.scan(recurrence, inputs, initial, segment_ids, initial_id, x.dtype)
