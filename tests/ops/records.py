"""One record for each op that takes arrays. The generic tests beside this file run over all of them."""

import dataclasses
import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.ops import references

FLOAT = ("float16", "bfloat16", "float32", "float64")
NUMERIC = (*FLOAT, "int8", "uint32")
ANY = (*NUMERIC, "bool")
TOLERANCE = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 2e-5, "float64": 1e-12}


@dataclasses.dataclass(frozen=True)
class Record:
    """A call of an op.

    Attributes:
        arrays: Float64 arrays are the values, and integer arrays the indices.
        bad: Changes that make the call invalid, each with words from the ValueError. An integer key replaces an array.
        dtypes: The dtypes that the values may have.
        split: The arrays that share a leading batch axis, which can be sharded without any gather.
        smooth_at_zero: Whether second derivatives exist where some values are 0.
    """

    name: str
    arrays: tuple[np.ndarray, ...]
    options: dict = dataclasses.field(default_factory=dict)
    bad: tuple[tuple[dict, str], ...] = ()
    dtypes: tuple[str, ...] = ANY
    split: tuple[int, ...] = (0,)
    smooth_at_zero: bool = False

    @property
    def op(self):
        return partial(getattr(jaxops, self.name), **self.options)

    @property
    def bp(self):
        rule = getattr(jaxops, f"{self.name}_bp")
        return partial(rule, **{k: v for k, v in self.options.items() if k in inspect.signature(rule).parameters})

    @property
    def floats(self):
        return [i for i, x in enumerate(self.arrays) if x.dtype.kind == "f"]

    @property
    def point(self):
        """All the values, as one vector."""
        return np.concatenate([self.arrays[i].ravel() for i in self.floats])

    def at(self, point):
        """The arrays, with their values taken from the vector `point`."""
        arrays, start = list(self.arrays), 0
        for i in self.floats:
            arrays[i] = point[start : start + arrays[i].size].reshape(arrays[i].shape)
            start += arrays[i].size
        return arrays

    def point_in(self, dtype):
        """The nearest thing to `point` that `dtype` holds."""
        kind = jnp.dtype(dtype).kind
        return (self.point > 0 if kind == "b" else abs(self.point) if kind == "u" else self.point).astype(
            jnp.dtype(dtype)
        )

    def expected(self, point, table=references.EXACT):
        """The reference's result, computed in 64 bits."""
        wide = np.float64 if jnp.issubdtype(point.dtype, jnp.floating) else np.int64
        with np.errstate(all="ignore"):
            return table[self.name](*self.at(point.astype(wide)), **self.options)

    @property
    def weights(self):
        """An upstream gradient that every float dtype holds exactly."""
        shape = self.expected(self.point).shape
        return np.random.default_rng(1).choice([-1.5, -1.0, -0.5, 0.75, 1.0, 2.0], shape)

    def loss(self, point):
        """The weighted sum of the op's finite results."""
        out = self.op(*self.at(point))
        return (jnp.where(jnp.isfinite(out), out, 0) * self.weights.astype(out.dtype)).sum()

    @property
    def expected_loss(self):
        weights = self.weights
        return lambda point: (
            np.nan_to_num(self.expected(point, references.SMOOTH), posinf=0, neginf=0) * weights
        ).sum()


# Compilation is most of what these tests cost.
HURRY = {"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else {}


def run(function, *args):
    return jax.jit(function, compiler_options=HURRY)(*args)


def assert_close(actual, expected, tolerance, label=""):
    actual, expected = np.asarray(actual).astype(np.float64), np.asarray(expected).astype(np.float64)
    assert actual.shape == expected.shape, label
    scale = max(abs(expected[np.isfinite(expected)]).max(initial=0), 1)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale, err_msg=label)


def values(*shape):
    """Values of both signs whose magnitudes are distinct, away from 0 and exact in bfloat16."""
    rng, size = np.random.default_rng(shape), int(np.prod(shape))
    return ((rng.permutation(size) + 16) / 16 * rng.choice([-1, 1], size)).reshape(shape)


def _reduction(name, dtypes=ANY, bad=(), smooth_at_zero=False, **options):
    bad += (({"axis": 3}, r"axis must be in \[-3, 3\)"), ({"axis": (0, -3)}, "at most once"))
    return Record(name, (values(4, 2, 3),), {"axis": (1, -1)} | options, bad, dtypes, smooth_at_zero=smooth_at_zero)


# Duplicates, a slot that nothing addresses, and padding on both sides.
IDS = np.array([2, 0, 2, -1, 0, 2, 9, 3])
PAIRS = np.array([[1, 0], [0, 1], [1, 0], [0, 2], [-1, 1], [1, 1], [1, 0], [2, 0]])


def _scatter(name, dtypes=NUMERIC, smooth_at_zero=False):
    bad = (({2: values(2, 8)}, r"updates must have shape \(8, 2\)"), ({0: values()}, "x must have rank 1"))
    return Record(name, (values(4, 2) * 1.03125, IDS, values(8, 2)), {}, bad, dtypes, (1, 2), smooth_at_zero)


def _scatter_nd(name, dtypes=NUMERIC):
    bad = (({2: values(8)}, r"updates must have shape \(8, 2\)"), ({1: np.zeros((8, 4), int)}, "at most 3"))
    return Record(name, (values(2, 2, 2), PAIRS, values(8, 2)), {}, bad, dtypes, (1, 2))


def _segment(name, dtypes=ANY, smooth_at_zero=False):
    bad = (({1: IDS[:7]}, r"segment_ids must have shape \(8,\)"), ({"num_segments": -1}, "num_segments must be 0"))
    return Record(name, (values(8, 2), IDS), {"num_segments": 4}, bad, dtypes, (0, 1), smooth_at_zero)


_NOT_A_MATRIX = (({0: values(3)}, "x must have rank 2"),)
_NO_EXTREME = (({0: values(4, 0, 3)}, "axis of size 0"),)
_NO_AXIS = (({"axis": 2}, r"axis must be in \[-2, 2\)"),)

RECORDS = (
    Record(
        "tile_to_shape",
        (values(4, 1, 2),),
        {"shape": (4, 3, 4)},
        (({"shape": (4, 3, 3)}, "multiples"), ({"shape": (4, 2)}, "at least the 3 axes")),
    ),
    Record("tile", (values(4, 2),), {"reps": (3,)}, (({"reps": (1, -2)}, "0 or more"),)),
    Record("broadcast_to", (values(4, 1),), {"shape": (2, 4, 3)}, (({"shape": (8, 3)}, "sizes of 1"),)),
    Record(
        "repeat",
        (values(4, 3),),
        {"repeats": (2, 0, 3), "axis": -1},
        (({"repeats": (1, 2)}, "each of 3 slices"), *_NO_AXIS),
    ),
    Record("diag", (values(4, 2),), split=()),
    Record("diag_part", (values(2, 3, 2, 3),), bad=(({0: values(2, 3)}, "equal halves"),), split=()),
    Record("matrix_diag", (values(4, 3),), bad=(({0: values()}, "x must have rank 1"),)),
    Record("matrix_diag_part", (values(4, 3, 2),), bad=_NOT_A_MATRIX),
    Record(
        "matrix_set_diag",
        (values(4, 2, 3), values(4, 2)),
        bad=(({1: values(2)}, r"diagonal must have shape \(4, 2\)"),),
        split=(0, 1),
    ),
    Record("matrix_band_part", (values(4, 3, 3),), {"lower": 1, "upper": 0}, _NOT_A_MATRIX),
    Record("trace", (values(4, 2, 3),), bad=_NOT_A_MATRIX, dtypes=NUMERIC),
    *(_reduction(f"reduce_{name}") for name in ("sum", "max", "asum", "amin")),
    *(_reduction(f"reduce_{name}", axis=1, keepdims=True) for name in ("min", "amax")),
    *(_reduction(f"reduce_{name}", axis=None) for name in ("norm1", "norm_max")),
    *(_reduction(f"reduce_{name}", FLOAT, smooth_at_zero=True) for name in ("mean", "norm2", "sqnorm", "logsumexp")),
    _reduction("reduce_prod", smooth_at_zero=True),
    _reduction("reduce_variance", FLOAT, (({"ddof": 6}, "ddof must be below"),), smooth_at_zero=True, ddof=1),
    _reduction("reduce_stdev", FLOAT, (({"ddof": -1}, "ddof must be 0 or more"),), axis=(0, 2)),
    _reduction("reduce_same", bad=(({"op": 7}, "op must be one of"), ({"op": "mean"}, "op must be one of")), op="max"),
    *(_reduction(name, bad=_NO_EXTREME) for name in ("argmax", "argamin")),
    *(_reduction(name, bad=_NO_EXTREME, axis=1) for name in ("argmin", "argamax")),
    Record("cumsum", (values(4, 10),), {"axis": 1, "exclusive": True}, _NO_AXIS, NUMERIC),
    Record("cumprod", (values(4, 3),), {"axis": 1, "reverse": True}, _NO_AXIS, smooth_at_zero=True),
    *(_scatter(f"scatter_{name}") for name in ("add", "sub", "div")),
    *(_scatter(f"scatter_{name}", ANY) for name in ("max", "min", "upd")),
    _scatter("scatter_mul", smooth_at_zero=True),
    _scatter_nd("scatter_nd_add"),
    _scatter_nd("scatter_nd_sub"),
    _scatter_nd("scatter_nd_update", ANY),
    Record(
        "scatter_nd",
        (PAIRS, values(8, 3)),
        {"shape": (2, 2, 3)},
        (({"shape": (2, 2)}, r"updates must have shape \(8,\)"),),
        NUMERIC,
        (0, 1),
    ),
    Record("gather", (values(2, 4), IDS.reshape(4, 2)), {"axis": 1}, _NO_AXIS, split=(1,)),
    Record("gather_nd", (values(2, 2, 3), PAIRS), bad=(({1: np.array(0)}, "indices must have rank 1"),), split=(1,)),
    *(_segment(f"segment_{name}") for name in ("sum", "max", "min")),
    *(_segment(f"segment_{name}", FLOAT) for name in ("mean", "sqrt_n", "logsumexp", "softmax")),
    _segment("segment_prod", smooth_at_zero=True),
)
BY_NAME = {record.name: record for record in RECORDS}
DIFFERENTIABLE = [record for record in RECORDS if not record.name.startswith("arg")]
# These run the code of another record with a flag changed, so the costliest tests of transforms leave them out.
_TWINS = """tile reduce_min reduce_amin reduce_norm1 reduce_norm_max reduce_same reduce_sqnorm reduce_variance
argmin argamin scatter_sub scatter_min scatter_div scatter_nd_sub segment_min segment_sqrt_n"""
DISTINCT = [record for record in RECORDS if record.name not in _TWINS.split()]
INDEXED = [record for record in RECORDS if len(record.floats) < len(record.arrays)]


def for_each(records):
    return pytest.mark.parametrize("record", records, ids=lambda record: record.name)
