import numpy as np

from tests.ops.records._indexed import IDS, PADDED_IDS, PADDED_PAIRS, PAIRS, addresses, many_ids
from tests.ops.records._record import Record, values
from tests.ops.records._slices import NO_AXIS


def _gather_nd(x, indices):
    result = np.zeros(indices.shape[:-1] + x.shape[indices.shape[-1] :], x.dtype)
    for position, address in addresses(indices, x.shape):
        result[position] = x[address]
    return result


def _gather(x, indices, axis=0):
    axis %= x.ndim
    taken = _gather_nd(np.moveaxis(x, axis, 0), indices[..., None])
    return np.moveaxis(taken, range(indices.ndim), range(axis, axis + indices.ndim))


def _along(x, indices, axis=-1):
    inside = (indices >= 0) & (indices < x.shape[axis])
    return np.where(inside, np.take_along_axis(x, np.where(inside, indices, 0), axis), 0)


RECORDS = (
    Record(
        "gather",
        _gather,
        (values(2, 4), IDS.reshape(4, 2)),
        {"axis": 1},
        bad=NO_AXIS,
        edges=({1: many_ids(1023, 4)}, {1: many_ids(1024, 4)}),
        padding=PADDED_IDS,
        split=(1,),
    ),
    Record(
        "gather_nd",
        _gather_nd,
        (values(2, 2, 3), PAIRS),
        bad=(({1: np.array(0)}, "indices must have rank 1"),),
        padding=PADDED_PAIRS,
        split=(1,),
        fixed_sizes=(2,),
    ),
    Record(
        "take_along_axis",
        _along,
        (values(4, 5, 3), IDS.reshape(4, 2, 1)),
        {"axis": 1},
        bad=(({1: IDS}, "indices must have the rank"), ({1: IDS.reshape(2, 4, 1)}, "broadcast with it")),
        edges=({0: values(1, 4, 1)}, {0: values(4, 1, 3)}, {1: many_ids(1280, 5).reshape(1, -1, 1)}),
        padding=PADDED_IDS,
        split=(0, 1),
    ),
)
