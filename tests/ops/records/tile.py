import math

import jax.numpy as jnp
import numpy as np

from tests.ops.records._record import Record, Timed, normal, values
from tests.ops.records._slices import NO_AXIS


def _tile_to_shape(x, shape):
    sizes = (1,) * (len(shape) - x.ndim) + x.shape
    return np.tile(x, [target // size if size else 1 for size, target in zip(sizes, shape, strict=True)])


def _quarter(**options):
    return lambda rng, elements: ([normal(rng, *[math.isqrt(elements) // 2] * 2)], options)


def _row(rng, elements):
    return [normal(rng, math.isqrt(elements))], {"shape": (math.isqrt(elements),) * 2}


RECORDS = (
    Record(
        "tile_to_shape",
        _tile_to_shape,
        (values(4, 1, 2),),
        {"shape": lambda x: (x.shape[0], 3, 2 * x.shape[2])},
        bad=(({"shape": (4, 3, 3)}, "multiples"), ({"shape": (4, 2)}, "at least the 3 axes")),
        edges=tuple({0: values(2, size), "shape": (2 * n, size)} for n, size in [(32, 1023), (32, 1024), (33, 1024)]),
        timed=(
            Timed(
                _quarter(shape=lambda x: (2 * len(x),) * 2),
                lambda x, shape: jnp.tile(x, (2, 2)),
                lambda x, shape: x.repeat(2, 2),
            ),
        ),
    ),
    Record(
        "tile",
        lambda x, reps: np.tile(x, reps),
        (values(4, 2),),
        {"reps": (3,)},
        bad=(({"reps": (1, -2)}, "0 or more"),),
        timed=(Timed(_quarter(reps=(4, 1)), jnp.tile, lambda x, reps: x.repeat(*reps)),),
    ),
    Record(
        "broadcast_to",
        np.broadcast_to,
        (values(4, 1),),
        {"shape": lambda x: (2, x.shape[0], 3)},
        bad=(({"shape": (8, 3)}, "sizes of 1"),),
        timed=(Timed(_row, jnp.broadcast_to, lambda x, shape: x.expand(*shape).clone()),),
    ),
    Record(
        "repeat",
        np.repeat,
        (values(4, 3),),
        {"repeats": (2, 0, 3), "axis": -1},
        bad=(({"repeats": (1, 2)}, "each of 3 slices"), *NO_AXIS),
        edges=({"repeats": (255, 255, 257)}, {"repeats": (255, 256, 257)}, {"repeats": 2}),
        fixed_sizes=(3,),
        timed=(
            Timed(_quarter(repeats=4, axis=0), jnp.repeat, lambda x, repeats, axis: x.repeat_interleave(repeats, axis)),
        ),
    ),
)
