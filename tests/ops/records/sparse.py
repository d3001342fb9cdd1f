from functools import partial

import numpy as np

from tests.ops.records._record import FLOAT, NUMERIC, Record, values

# An empty row, a repeated pair, and unused positions at both ends.
ROW_P, COL_P = np.array([1, 3, 3, 6, 7]), np.array([99, 2, 1, 0, 2, 3, 1, -5])


def _entries(row_p, col_p, val_p):
    return [(r, col_p[i], val_p[i]) for r in range(len(row_p) - 1) for i in range(row_p[r], row_p[r + 1])]


def symmetrized(row_p, col_p, val_p):
    """Dictionaries keep the order of first insertion, which is libnd4j's order."""
    rows = [{} for _ in row_p[1:]]
    for r, c, v in _entries(row_p, col_p, val_p):
        rows[r][c] = rows[r].get(c, 0) + float(v) / 2
        rows[c][r] = rows[c].get(r, 0) + float(v) / 2
    return np.cumsum([0, *map(len, rows)]), [c for row in rows for c in row], [v for row in rows for v in row.values()]


def _symmetric_values(row_p, col_p, val_p, size):
    found = symmetrized(row_p, col_p, val_p)[2]
    return np.pad(found, (0, size - len(found))).astype(val_p.dtype)


def edge_forces(row_p, col_p, val_p, y):
    forces = np.zeros(y.shape)
    for r, c, v in _entries(row_p, col_p, val_p):
        forces[r] += v * (y[r] - y[c]) / (1 + ((y[r] - y[c]) ** 2).sum())
    return forces


def _gains(gains, grad, step):
    return np.maximum(np.where(np.sign(grad) != np.sign(step), gains + 0.2, gains * 0.8), 0.01)


def _contains(center, half_width, point):
    return (abs(point - center) <= half_width).all()


_NO_PADDING = {"test_padding_raises_when_indices_are_checked": "a CSR matrix has no padding; see test_sparse.py"}
_RANKS = _NO_PADDING | {"test_a_sharded_batch_under_vmap_and_shard_map": "ranking gathers; see test_sparse.py"}
_matrix = partial(
    Record,
    split=(),
    bad=(({0: ROW_P[None]}, "row_p must be a vector"),),
    fixed_sizes=(5, 8),
    exempt=_NO_PADDING,
)
_THREE = values(4, 2), values(2, 4).T, values(8).reshape(4, 2)

RECORDS = (
    _matrix(
        "barnes_symmetrized",
        _symmetric_values,
        (ROW_P, COL_P, values(8)),
        {"size": 10},
        output=2,
        exempt=_RANKS,
        dtypes=NUMERIC,
    ),
    _matrix(
        "barnes_row_count",
        lambda row_p, col_p: np.diff(symmetrized(row_p, col_p, col_p)[0]),
        (ROW_P, COL_P),
        dtypes=(),
        result="int32",
        exempt=_RANKS,
    ),
    _matrix(
        "barnes_edge_forces",
        edge_forces,
        (ROW_P, COL_P, values(8), values(5, 2)),
        dtypes=FLOAT,
        smooth_at_zero=True,
    ),
    Record(
        "barnes_gains",
        _gains,
        _THREE,
        dtypes=FLOAT,
        bad=(({2: values(2)}, r"step must have shape \(4, 2\)"),),
        split=(0, 1, 2),
    ),
    Record(
        "cell_contains",
        _contains,
        (_THREE[0], abs(_THREE[1]) + 2, _THREE[2]),
        result=bool,
        bad=(({2: values(2)}, r"point must have shape \(4, 2\)"),),
        split=(0, 1, 2),
    ),
)
