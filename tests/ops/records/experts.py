import numpy as np
from scipy import special

from tests.ops.records._record import FLOAT, Record, values


def silu(x):
    return x * special.expit(x)


def mixture_of_experts(x, experts, weights, gate, up, down, activation=silu):
    """One expert at a time, on the tokens that name it."""
    y = np.zeros((*x.shape[:-1], down.shape[2]))
    for e, k in np.ndindex(len(up), experts.shape[-1]):
        own = experts[..., k] == e
        hidden = activation(x[own] @ up[e]) if gate is None else activation(x[own] @ gate[e]) * (x[own] @ up[e])
        y[own] += weights[own][:, k, None] * (hidden @ down[e])
    return y


def grouped_matmul(x, w, group_sizes):
    y, sizes = np.zeros((*x.shape[:-1], w.shape[2])), np.broadcast_to(group_sizes, (*x.shape[:-2], len(w)))
    for i in np.ndindex(x.shape[:-2]):
        start = 0
        for matrix, size in zip(w, sizes[i].tolist(), strict=True):
            rows = slice(start, start := start + max(size, 0))
            y[i][rows] = x[i][rows] @ matrix
    return y


# Expert 2 gets no token, one token names expert 0 twice, and one has only padding.
_EXPERTS = np.array([[0, 1, 3], [0, 0, -1], [4, -2, 7], [3, 1, 0]])
_SIZES = np.array([2, 0, 2])
_PRODUCTS = {
    "test_long_sums_keep_their_digits": "its sums are matrix products, and that over the tiles has its own test"
}


def _tokens(count):
    rng = np.random.default_rng(count)
    return {0: rng.normal(size=(count, 2)), 1: rng.integers(-1, 4, (count, 2)), 2: rng.normal(size=(count, 2)) / count}


RECORDS = (
    Record(
        "grouped_matmul",
        grouped_matmul,
        (values(4, 5, 2), values(3, 2, 2), _SIZES),
        dtypes=FLOAT,
        bad=(
            ({0: values(2)}, "x must have rank 2"),
            ({1: values(3, 3, 2)}, r"w must have shape \(groups, 2, columns\)"),
            ({1: values(2, 2)}, "w must have shape"),
            ({2: _SIZES[:2]}, r"group_sizes must have shape \(4, 3\)"),
        ),
        edges=({0: values(8, 2)}, {0: values(9, 2)}, {0: values(600, 2) / 600, 2: np.array([513, 1, 80])}),
        smooth_at_zero=True,
        exempt=_PRODUCTS,
    ),
    Record(
        "mixture_of_experts",
        mixture_of_experts,
        (values(4, 2) / 2, _EXPERTS, values(4, 3), values(4, 2, 3) / 4, values(4, 2, 3)[::-1] / 4, values(4, 3, 2) / 4),
        dtypes=FLOAT,
        bad=(
            ({0: np.array(1.0)}, "x must have rank 1"),
            ({1: _EXPERTS[:3]}, r"experts must have shape \(4, k\)"),
            ({1: _EXPERTS[:, 0]}, "experts must have shape"),
            ({2: values(4, 2)}, r"weights must have shape \(4, 3\)"),
            ({3: values(4, 2, 2)}, r"gate must have shape \(4, 2, 3\)"),
            ({4: values(4, 3, 3)}, r"up must have shape \(count, 2, hidden\)"),
            ({5: values(3, 3, 2)}, r"down must have shape \(4, 3, outputs\)"),
            ({"precision": "best"}, "precision must be"),
        ),
        edges=(_tokens(4), _tokens(5), _tokens(300)),
        padding=(4, -1),
        split=(0, 1, 2),
        smooth_at_zero=True,
        exempt=_PRODUCTS,
    ),
)
