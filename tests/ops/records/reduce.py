import jax.numpy as jnp
import numpy as np
from scipy.special import logsumexp

from tests.ops.records._record import FLOAT, factors
from tests.ops.records._slices import extreme, reduction


def _same(largest, v, op):
    return {"sum": np.sum, "prod": np.prod, "max": largest, "amin": lambda v: -largest(-abs(v))}[op](v)


RECORDS = (
    reduction("reduce_sum", np.sum, namesake=jnp.sum),
    reduction(
        "reduce_mean",
        lambda v: v.mean() if len(v) else np.nan,
        dtypes=FLOAT,
        smooth_at_zero=True,
    ),
    reduction(
        "reduce_prod",
        np.prod,
        namesake=jnp.prod,
        # The zero sends the product through its blocks.
        edges=tuple({0: factors(2, n) * (np.arange(n) != 5), "axis": 1} for n in (32, 33, 128, 129, 1025)),
        smooth_at_zero=True,
    ),
    extreme("reduce_max", lambda largest, v: largest(v)),
    extreme(
        "reduce_min",
        lambda largest, v: -largest(-v),
        options={"axis": 1, "keepdims": True},
    ),
    reduction(
        "reduce_logsumexp",
        lambda v: logsumexp(v) if len(v) else -np.inf,
        dtypes=FLOAT,
        smooth_at_zero=True,
    ),
    extreme(
        "reduce_same",
        _same,
        options={"op": "max"},
        bad=(({"op": 7}, "op must be one of"), ({"op": "mean"}, "op must be one of")),
    ),
)
