from functools import partial

import jax.numpy as jnp
import numpy as np

from tests.ops.records._indexed import IDS, PADDED_IDS, PADDED_PAIRS, PAIRS, cells, groups, many_ids, peer_reduce, rows
from tests.ops.records._record import ANY, NUMERIC, Record, Timed, factors, near_one, normal, values
from tests.ops.records._slices import largest, soft_largest

_total = partial(np.sum, axis=0)


def _combined(combine, nd=False):
    def reference(x, indices, updates):
        result = x.copy()
        for address, group in groups(indices if nd else indices[..., None], updates, x.shape).items():
            result[address] = combine(np.stack([x[address], *group]))
        return result

    return reference


def _subtract(stack):
    return stack[0] - _total(stack[1:])


def _divide(stack):
    quotient = stack[0]
    for divisor in stack[1:]:
        quotient = quotient / divisor if stack.dtype.kind == "f" else np.where(divisor, np.trunc(quotient / divisor), 0)
    return quotient


# Where a sum is split into lanes, and where only the rows that have updates are read.
_MANY = tuple({1: many_ids(count, 4), 2: factors(count, 2)} for count in (1023, 1024))
_FEW = tuple({0: values(slots, 2) * 1.03125} for slots in (32, 33, 512, 513))


def _rows(name, combine, plain, peer, *, fill=normal, autodiff=True, smooth=None, dtypes=NUMERIC, **fields):
    return Record(
        name,
        _combined(combine),
        (values(4, 2) * 1.03125, IDS, values(8, 2)),
        smooth=smooth and _combined(smooth),
        dtypes=dtypes,
        bad=(({2: values(2, 8)}, r"updates must have shape \(8, 2\)"), ({0: values()}, "x must have rank 1")),
        padding=PADDED_IDS,
        split=(1, 2),
        timed=(Timed(lambda rng, elements: (rows(rng, elements, fill), {}), plain, peer, autodiff=autodiff),),
        **fields,
    )


def _slices(name, combine, plain, peer, **fields):
    return Record(
        name,
        _combined(combine, nd=True),
        (values(2, 2, 2), PAIRS, values(8, 2)),
        bad=(({2: values(8)}, r"updates must have shape \(8, 2\)"), ({1: np.zeros((8, 4), int)}, "at most 3")),
        padding=PADDED_PAIRS,
        split=(1, 2),
        fixed_sizes=(2,),
        timed=(Timed(lambda rng, elements: (cells(rng, elements), {}), plain, peer),),
        **{"dtypes": NUMERIC, **fields},
    )


def _into_zeros(rng, elements):
    grid, *arrays = cells(rng, elements)
    return arrays, {"shape": grid.shape}


RECORDS = (
    _rows("scatter_add", _total, lambda x, i, u: x.at[i].add(u), lambda x, i, u: x.index_add(0, i, u), edges=_MANY),
    _rows(
        "scatter_sub",
        _subtract,
        lambda x, i, u: x.at[i].subtract(u),
        lambda x, i, u: x.index_add(0, i, u, alpha=-1),
        edges=_MANY,
    ),
    _rows(
        "scatter_mul",
        partial(np.prod, axis=0),
        lambda x, i, u: x.at[i].mul(u),
        partial(peer_reduce, how="prod"),
        fill=near_one,
        autodiff=False,
        edges=_FEW[2:],
        smooth_at_zero=True,
    ),
    _rows(
        "scatter_div",
        _divide,
        lambda x, i, u: x.at[i].divide(u),
        lambda x, i, u: x / peer_reduce(x.new_ones(x.shape), i, u, "prod"),
        fill=near_one,
        autodiff=False,
        edges=_FEW[3:],
    ),
    _rows(
        "scatter_max",
        largest,
        lambda x, i, u: x.at[i].max(u),
        partial(peer_reduce, how="amax"),
        smooth=soft_largest,
        dtypes=ANY,
        edges=tuple({0: values(slots, 2) * 1.03125} for slots in (8, 9, 513)),
    ),
    _rows(
        "scatter_min",
        lambda stack: -largest(-stack),
        lambda x, i, u: x.at[i].min(u),
        partial(peer_reduce, how="amin"),
        smooth=lambda stack: -soft_largest(-stack),
        dtypes=ANY,
    ),
    _rows(
        "scatter_upd",
        lambda stack: stack[-1],
        lambda x, i, u: x.at[i].set(u),
        lambda x, i, u: x.index_copy(0, i, u),
        dtypes=ANY,
        edges=_FEW,
    ),
    _slices(
        "scatter_nd_add", _total, lambda x, i, u: x.at[*i.T].add(u), lambda x, i, u: x.index_put(tuple(i.T), u, True)
    ),
    _slices(
        "scatter_nd_sub",
        _subtract,
        lambda x, i, u: x.at[*i.T].subtract(u),
        lambda x, i, u: x.index_put(tuple(i.T), -u, True),
    ),
    _slices(
        "scatter_nd_update",
        lambda stack: stack[-1],
        lambda x, i, u: x.at[*i.T].set(u),
        lambda x, i, u: x.index_put(tuple(i.T), u),
        dtypes=ANY,
        edges=({0: values(2, 256, 2)}, {0: values(2, 257, 2)}),
    ),
    Record(
        "scatter_nd",
        lambda indices, updates, shape: _combined(_total, nd=True)(np.zeros(shape, updates.dtype), indices, updates),
        (PAIRS, values(8, 3)),
        {"shape": lambda indices, updates: (2, 2, updates.shape[1])},
        dtypes=NUMERIC,
        bad=(({"shape": (2, 2)}, r"updates must have shape \(8,\)"),),
        padding=PADDED_PAIRS,
        split=(0, 1),
        fixed_sizes=(2,),
        timed=(
            Timed(
                _into_zeros,
                lambda i, u, shape: jnp.zeros(shape).at[*i.T].add(u),
                lambda i, u, shape: u.new_zeros(shape).index_put(tuple(i.T), u, True),
            ),
        ),
    ),
)
