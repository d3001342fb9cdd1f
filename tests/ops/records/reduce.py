import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import logsumexp

from tests.ops.records._record import FLOAT, Timed, factors, near_one
from tests.ops.records._slices import by_rows, extreme, reduction, square

_PRODUCT = jnp.prod, lambda x, axis: x.prod(axis)


def _same(largest, v, op):
    return {"sum": np.sum, "prod": np.prod, "max": largest, "amin": lambda v: -largest(-abs(v))}[op](v)


RECORDS = (
    reduction("reduce_sum", np.sum, by_rows(jnp.sum, lambda x, axis: x.sum(axis), arithmetic=False), namesake=jnp.sum),
    reduction(
        "reduce_mean",
        lambda v: v.mean() if len(v) else np.nan,
        by_rows(jnp.mean, lambda x, axis: x.mean(axis), arithmetic=False),
        dtypes=FLOAT,
        smooth_at_zero=True,
    ),
    reduction(
        "reduce_prod",
        np.prod,
        by_rows(*_PRODUCT, near_one),
        by_rows(*_PRODUCT, arithmetic=False, label="underflowing"),
        namesake=jnp.prod,
        # The zero sends the product through its blocks.
        edges=tuple({0: factors(2, n) * (np.arange(n) != 5), "axis": 1} for n in (32, 33, 128, 129, 1025)),
        smooth_at_zero=True,
    ),
    extreme("reduce_max", lambda largest, v: largest(v), by_rows(jnp.max, lambda x, axis: x.amax(axis))),
    extreme(
        "reduce_min",
        lambda largest, v: -largest(-v),
        by_rows(jnp.min, lambda x, axis: x.amin(axis)),
        options={"axis": 1, "keepdims": True},
    ),
    reduction(
        "reduce_logsumexp",
        lambda v: logsumexp(v) if len(v) else -np.inf,
        by_rows(jax.nn.logsumexp, lambda x, axis: x.logsumexp(axis)),
        dtypes=FLOAT,
        smooth_at_zero=True,
    ),
    extreme(
        "reduce_same",
        _same,
        Timed(square(op="sum"), lambda x, axis, op: x.sum(axis), lambda x, axis, op: x.sum(axis)),
        options={"op": "max"},
        bad=(({"op": 7}, "op must be one of"), ({"op": "mean"}, "op must be one of")),
    ),
)
