import math

import jax.numpy as jnp
import numpy as np

from tests.ops.records._record import FLOAT, Timed, torch
from tests.ops.records._slices import by_rows, extreme, reduction, square


def _variance(v, ddof=0):
    return np.nan if not len(v) else 0 if len(v) == 1 else np.var(v, ddof=ddof)


def _amax(largest, v):
    return largest(abs(v)) if len(v) else 0


def _norm(order, arithmetic=True):
    return by_rows(
        lambda x, axis: jnp.linalg.norm(x, order, axis),
        lambda x, axis: torch().linalg.vector_norm(x, order, axis),
        arithmetic=arithmetic,
    )


_CUBIC = Timed(
    square(p=3),
    lambda x, p, axis: jnp.linalg.norm(x, p, axis),
    lambda x, p, axis: torch().linalg.vector_norm(x, p, axis),
    arithmetic=True,
)

RECORDS = (
    reduction("reduce_asum", lambda v: abs(v).sum(), _norm(1, arithmetic=False), namesake=jnp.sum),
    extreme("reduce_amax", _amax, _norm(math.inf, arithmetic=False), options={"axis": 1, "keepdims": True}),
    extreme("reduce_amin", lambda largest, v: -largest(-abs(v)), _norm(-math.inf, arithmetic=False)),
    reduction("reduce_norm1", lambda v: abs(v).sum(), _norm(1), options={"axis": None}, namesake=jnp.sum),
    extreme("reduce_norm_max", _amax, _norm(math.inf), options={"axis": None}),
    reduction("reduce_norm2", np.linalg.norm, _norm(2), dtypes=FLOAT, smooth_at_zero=True),
    *(
        reduction(
            "reduce_norm",
            lambda v, p: (abs(v) ** p).sum() ** (1 / p),
            *timed,
            options={"p": p},
            label=f"p={p}",
            dtypes=FLOAT,
            bad=(({"p": 0}, "p must be above 0"), ({"p": np.nan}, "p must be above 0")),
            smooth_at_zero=p == 4,
        )
        for p, timed in [(4, [_CUBIC]), (1.5, [])]
    ),
    reduction(
        "reduce_sqnorm",
        lambda v: v @ v,
        by_rows(lambda x, axis: jnp.square(x).sum(axis), lambda x, axis: x.square().sum(axis)),
        dtypes=FLOAT,
        smooth_at_zero=True,
    ),
    reduction(
        "reduce_variance",
        _variance,
        by_rows(jnp.var, lambda x, axis: x.var(axis, correction=0)),
        options={"ddof": 1},
        dtypes=FLOAT,
        bad=(({"ddof": 6}, "ddof must be below"),),
        smooth_at_zero=True,
    ),
    reduction(
        "reduce_stdev",
        lambda v, ddof=0: np.sqrt(_variance(v, ddof)),
        by_rows(jnp.std, lambda x, axis: x.std(axis, correction=0)),
        options={"axis": (0, 2)},
        dtypes=FLOAT,
        bad=(({"ddof": -1}, "ddof must be 0 or more"),),
    ),
)
