import jax.numpy as jnp
import numpy as np

from tests.ops.records._record import NUMERIC, Record, factors, near_one, values
from tests.ops.records._slices import NO_AXIS, axes_of, by_rows, slices


def _scan(combine):
    def reference(x, axis=None, exclusive=False, reverse=False):
        axes = axes_of(x, axis)
        rows, places = slices(x, axes), slices(np.arange(x.size).reshape(x.shape), axes)
        result = np.empty(x.size, x.dtype)
        for i in range(rows.shape[-1]):
            run = rows[..., i + exclusive :] if reverse else rows[..., : i + 1 - exclusive]
            result[places[..., i]] = combine(run, axis=-1)
        return result if axis is None else result.reshape(x.shape)

    return reference


_EDGES = tuple({0: factors(2, n)} for n in (7, 8, 9, 16, 65))

RECORDS = (
    Record(
        "cumsum",
        _scan(np.sum),
        (values(4, 10),),
        {"axis": 1, "exclusive": True},
        dtypes=NUMERIC,
        bad=NO_AXIS,
        edges=_EDGES,
        timed=(by_rows(jnp.cumsum, lambda x, axis: x.cumsum(axis), arithmetic=False),),
    ),
    Record(
        "cumprod",
        _scan(np.prod),
        (values(4, 3),),
        {"axis": 1, "reverse": True},
        bad=NO_AXIS,
        edges=_EDGES,
        smooth_at_zero=True,
        timed=(by_rows(jnp.cumprod, lambda x, axis: x.cumprod(axis), near_one),),
    ),
)
