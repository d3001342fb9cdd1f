from functools import partial

import numpy as np

from tests.ops.records._indexed import IDS, PADDED_IDS, many_ids
from tests.ops.records._record import FLOAT, Record, factors, values
from tests.ops.records._slices import largest, soft_largest

RECEIVERS = np.array([0, 0, 2, 2, 2, 0, 0, 3])


def aggregated(x, senders, receivers, weights=None, *, num_nodes, reduce="sum", top=largest):
    combine = {"sum": partial(np.sum, axis=0), "mean": partial(np.mean, axis=0), "max": top, "min": lambda v: -top(-v)}
    weights = np.ones(len(senders)) if weights is None else weights
    weights, result = np.expand_dims(weights, (*range(weights.ndim, x.ndim),)), np.zeros((num_nodes, *x.shape[1:]))
    for node in range(num_nodes):
        if (edges := (receivers == node) & (senders >= 0) & (senders < len(x))).any():
            result[node] = combine[reduce](x[senders[edges]] * weights[edges])
    return result


def bagged(table, ids, weights=None, **options):
    bags = np.arange(np.prod(ids.shape[:-1], dtype=int))
    weights = None if weights is None else weights.reshape(ids.size, *weights.shape[ids.ndim :])
    result = aggregated(table, ids.ravel(), bags.repeat(ids.shape[-1]), weights, num_nodes=len(bags), **options)
    return result.reshape(ids.shape[:-1] + table.shape[1:])


def dotted(a, b, senders, receivers):
    kept = (senders >= 0) & (senders < len(a)) & (receivers >= 0) & (receivers < len(b))
    result = np.zeros((len(senders), *a.shape[1:-1]))
    result[kept] = (a[senders[kept]] * b[receivers[kept]]).sum(-1)
    return result


def _runs(nodes):
    """Rows so wide that a run holds 256 edges: one run, and two that overlap. Few nodes are summed run by run."""
    return [(factors(nodes, 1, 4096), many_ids(count, nodes), many_ids(count + 1, nodes)[1:]) for count in (256, 257)]


def _aggregate(reduce, weights, **fields):
    edges = [
        {0: x, 1: senders, 2: receivers, 3: factors(len(senders)), "num_nodes": len(x)}
        for x, senders, receivers in (_runs(3) + _runs(300)[1:] if reduce == "sum" else [])
    ]
    return Record(
        "aggregate",
        aggregated,
        (values(5, 2, 3) / 4, IDS, RECEIVERS, weights),
        {"num_nodes": 3, "reduce": reduce},
        label=reduce,
        keywords=("weights",),
        smooth=partial(aggregated, top=soft_largest),
        dtypes=FLOAT,
        edges=tuple(edges),
        padding=PADDED_IDS,
        split=(1, 2, 3),
        **fields,
    )


def _bag(reduce, **fields):
    return Record(
        "embedding_bag",
        bagged,
        (values(5, 3), IDS.reshape(4, 2), values(4, 2) / 2),
        {"reduce": reduce},
        label=reduce,
        keywords=("weights",),
        smooth=partial(bagged, top=soft_largest),
        dtypes=FLOAT,
        padding=PADDED_IDS,
        split=(1, 2),
        **fields,
    )


RECORDS = (
    _aggregate(
        "sum",
        values(8, 2),
        bad=(
            ({2: RECEIVERS[1:]}, r"receivers must have shape \(8,\)"),
            ({1: IDS.reshape(2, 4)}, "senders must be a vector"),
            ({3: values(8, 3)}, r"weights must have shape \(8,\) or \(8, 2\)"),
            ({"reduce": "prod"}, "reduce must be 'sum'"),
            ({"num_nodes": -1}, "num_nodes must be 0 or more"),
        ),
        smooth_at_zero=True,
    ),
    _aggregate("mean", values(8)),
    _aggregate("max", values(8) + 0.25),
    Record(
        "edge_dot",
        dotted,
        (values(5, 2, 3) / 4, values(3, 2, 3) / 4, IDS, RECEIVERS),
        dtypes=FLOAT,
        bad=(({1: values(3, 3)}, r"b must have shape \(3, 2, 3\)"), ({0: values(5)}, "a must have rank 2")),
        edges=tuple({0: x / 8, 1: x[::-1] / 4, 2: senders, 3: receivers} for x, senders, receivers in _runs(3)),
        padding=PADDED_IDS,
        split=(2, 3),
        smooth_at_zero=True,
    ),
    _bag(
        "sum",
        bad=(({2: values(4)}, r"weights must have shape \(4, 2\)"), ({1: np.array(0)}, "ids must have rank 1")),
        edges=tuple(
            {0: factors(3, 256), 1: many_ids(2 * n, 3).reshape(2, n), 2: factors(2, n) / 8} for n in (128, 129)
        ),
        smooth_at_zero=True,
    ),
    _bag("min"),
)
