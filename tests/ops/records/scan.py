import jax.numpy as jnp
import numpy as np

from tests.ops.records._record import FLOAT, Record, factors, values
from tests.ops.records._slices import NO_AXIS, axes_of, slices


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


def linear_recurrence(a, b, initial=0.0, axis=0, reverse=False):
    out = np.empty(b.shape)
    gates, terms, states = (np.moveaxis(x, axis, 0) for x in (np.broadcast_to(a, b.shape), b, out))
    for t in range(len(terms))[:: -1 if reverse else 1]:
        initial = states[t] = gates[t] * initial + terms[t]
    return out


_EDGES = tuple({0: factors(2, n)} for n in (7, 8, 9, 16, 65))

RECORDS = (
    Record(
        "cumsum",
        _scan(np.sum),
        (values(4, 10),),
        {"axis": 1, "exclusive": True},
        namesake=jnp.cumsum,
        bad=NO_AXIS,
        edges=_EDGES,
    ),
    Record(
        "cumprod",
        _scan(np.prod),
        (values(4, 3),),
        {"axis": 1, "reverse": True},
        namesake=jnp.cumprod,
        bad=NO_AXIS,
        edges=_EDGES,
        smooth_at_zero=True,
    ),
    Record(
        "linear_recurrence",
        linear_recurrence,
        (*values(2, 4, 3) / [[[4]], [[1]]], values(4)),
        {"axis": 1, "reverse": True},
        keywords=("initial",),
        dtypes=FLOAT,
        bad=(*NO_AXIS, ({0: values(4)}, "a must broadcast"), ({2: values(3)}, "initial must broadcast")),
        # The larger one does not fit the cache, and so goes by blocks.
        edges=tuple({0: factors(n, 17) / 2, 1: factors(n, 17), 2: np.ones(1)} for n in (2**17 // 17, 2**17 // 17 + 1)),
        split=(0, 1, 2),
        smooth_at_zero=True,
    ),
)
