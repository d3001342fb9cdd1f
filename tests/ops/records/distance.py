import numpy as np
from scipy.spatial.distance import cdist

from tests.ops.records._record import FLOAT, Record, factors, values


def _distances(x, y=None, metric="euclidean"):
    return cdist(x, x if y is None else y, metric.replace("manhattan", "cityblock"))


def _cosine(x, y, axis=-1):
    return (x * y).sum(axis) / np.sqrt((x * x).sum(axis) * (y * y).sum(axis))


def _pairs(metric, *arrays, **fields):
    label = metric if len(arrays) == 2 else f"{metric} within"
    return Record("pairwise_distances", _distances, arrays, {"metric": metric}, label=label, dtypes=FLOAT, **fields)


_X, _Y = values(4, 3), values(5, 3) + 1 / 32
_BAD = (
    ({1: values(5, 2)}, r"y must have shape \(5, 3\)"),
    ({0: values(3)}, "x must have rank 2"),
    ({"metric": "cityblock"}, "metric must be one of 'euclidean'"),
)
# Where the features and the points take several passes; and a pair so close that it rules out the matrix products.
_PASSES = tuple({0: factors(2, features), 1: factors(points, features) * 2} for features, points in [(16, 3), (33, 67)])
_CLOSE = {1: np.concatenate([_X[:1] + 1 / 32, _Y])}

RECORDS = (
    _pairs("euclidean", _X, _Y, bad=_BAD, edges=(*_PASSES, _CLOSE)),
    _pairs("sqeuclidean", _X, _Y, smooth_at_zero=True),
    _pairs("manhattan", _X, _Y, edges=_PASSES[1:]),
    _pairs("cosine", _X, _Y),
    _pairs("euclidean", _X, split=()),
    Record(
        "cosine_similarity",
        _cosine,
        (values(4, 3), values(4, 3)[::-1]),
        dtypes=FLOAT,
        bad=(({1: values(4, 1)}, "y must match x's shape"), ({1: values(2, 3)}, "y must match"), ({"axis": 2}, "axis")),
        edges=({0: values(4, 1, 3), 1: values(5, 3)}, {1: values(3)}),
        split=(0, 1),
        smooth_at_zero=True,
    ),
)
