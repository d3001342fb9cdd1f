import numpy as np

from tests.ops.records._record import Record, values
from tests.ops.records._slices import NO_AXIS


def _tile_to_shape(x, shape):
    sizes = (1,) * (len(shape) - x.ndim) + x.shape
    return np.tile(x, [target // size if size else 1 for size, target in zip(sizes, shape, strict=True)])


RECORDS = (
    Record(
        "tile_to_shape",
        _tile_to_shape,
        (values(4, 1, 2),),
        {"shape": lambda x: (x.shape[0], 3, 2 * x.shape[2])},
        bad=(({"shape": (4, 3, 3)}, "multiples"), ({"shape": (4, 2)}, "at least the 3 axes")),
        edges=tuple({0: values(2, size), "shape": (2 * n, size)} for n, size in [(32, 1023), (32, 1024), (33, 1024)]),
    ),
    Record(
        "tile",
        lambda x, reps: np.tile(x, reps),
        (values(4, 2),),
        {"reps": (3,)},
        bad=(({"reps": (1, -2)}, "0 or more"),),
    ),
    Record(
        "broadcast_to",
        np.broadcast_to,
        (values(4, 1),),
        {"shape": lambda x: (2, x.shape[0], 3)},
        bad=(({"shape": (8, 3)}, "sizes of 1"),),
    ),
    Record(
        "repeat",
        np.repeat,
        (values(4, 3),),
        {"repeats": (2, 0, 3), "axis": -1},
        bad=(({"repeats": (1, 2)}, "each of 3 slices"), *NO_AXIS),
        edges=({"repeats": (255, 255, 257)}, {"repeats": (255, 256, 257)}, {"repeats": 2}),
        fixed_sizes=(3,),
    ),
)
