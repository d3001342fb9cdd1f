import numpy as np
from scipy import special

from tests.ops.records._record import FLOAT, Record, values
from tests.ops.records._slices import NO_AXIS


def _softmax(x, axis=-1, where=True):
    terms = np.where(where, np.exp(x), 0)
    return np.where(where, terms / terms.sum(axis, keepdims=True), 0)


RECORDS = (
    Record(
        "softmax",
        _softmax,
        (values(4, 3),),
        dtypes=FLOAT,
        bad=NO_AXIS,
        smooth_at_zero=True,
    ),
    Record(
        "softmax",
        _softmax,
        (values(4, 2, 3), np.array([[1, 1, 1], [1, 0, 1], [0, 0, 0], [0, 1, 0]], bool)[:, None]),
        {"axis": (1, 2)},
        label="masked",
        keywords=("where",),
        dtypes=FLOAT,
        bad=(({1: np.ones(2, bool)}, "where must broadcast"),),
        split=(0, 1),
        smooth_at_zero=True,
    ),
    Record(
        "log_softmax",
        lambda x, axis=-1, where=True: np.where(where, special.log_softmax(np.where(where, x, -np.inf), axis), -np.inf),
        (values(4, 3),),
        dtypes=FLOAT,
        bad=NO_AXIS,
        smooth_at_zero=True,
    ),
)
