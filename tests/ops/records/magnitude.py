import jax.numpy as jnp
import numpy as np

from tests.ops.records._record import FLOAT
from tests.ops.records._slices import extreme, reduction


def _variance(v, ddof=0):
    return np.nan if not len(v) else 0 if len(v) == 1 else np.var(v, ddof=ddof)


def _amax(largest, v):
    return largest(abs(v)) if len(v) else 0


RECORDS = (
    reduction("reduce_asum", lambda v: abs(v).sum(), namesake=jnp.sum),
    extreme("reduce_amax", _amax, options={"axis": 1, "keepdims": True}),
    extreme("reduce_amin", lambda largest, v: -largest(-abs(v))),
    reduction("reduce_norm1", lambda v: abs(v).sum(), options={"axis": None}, namesake=jnp.sum),
    extreme("reduce_norm_max", _amax, options={"axis": None}),
    reduction("reduce_norm2", np.linalg.norm, dtypes=FLOAT, smooth_at_zero=True),
    *(
        reduction(
            "reduce_norm",
            lambda v, p: (abs(v) ** p).sum() ** (1 / p),
            options={"p": p},
            label=f"p={p}",
            dtypes=FLOAT,
            bad=(({"p": 0}, "p must be above 0"), ({"p": np.nan}, "p must be above 0")),
            smooth_at_zero=p == 4,
        )
        for p in (4, 1.5)
    ),
    reduction(
        "reduce_sqnorm",
        lambda v: v @ v,
        dtypes=FLOAT,
        smooth_at_zero=True,
    ),
    reduction(
        "reduce_variance",
        _variance,
        options={"ddof": 1},
        dtypes=FLOAT,
        bad=(({"ddof": 6}, "ddof must be below"),),
        smooth_at_zero=True,
    ),
    reduction(
        "reduce_stdev",
        lambda v, ddof=0: np.sqrt(_variance(v, ddof)),
        options={"axis": (0, 2)},
        dtypes=FLOAT,
        bad=(({"ddof": -1}, "ddof must be 0 or more"),),
    ),
)
