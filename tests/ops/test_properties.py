"""Random calls of each family against the NumPy references: any rank, empty axes, ties, zeros, duplicates, padding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from jaxops._core.dtypes import wide_dtype
from tests.ops import records
from tests.ops.records import BY_NAME
from tests.ops.support import TOLERANCE, assert_close, differences, run

SIZES = st.sampled_from([2, 3, 1, 0, 2, 3])


def shapes(least=0, most=3):
    return st.lists(SIZES, min_size=least, max_size=most).map(tuple)


def names(*families):
    return st.sampled_from([record.title for family in families for record in family.RECORDS if record.floats])


def _call(name, arrays, options=()):
    return BY_NAME[name].called(arrays, dict(options))


def _array(draw, shape, choices):
    return np.random.default_rng(draw(st.integers(0, 999))).choice(choices, shape)


def _values(draw, shape, zeros=True):
    """Few distinct values, so that ties and zeros are common."""
    return _array(draw, shape, [-2.0, -1.0, 1.0, 2.0, 2.0, *[0.0] * zeros])


def _indices(draw, shape):
    return _array(draw, shape, [0, 0, 0, 1, 1, 2, 3, -1])


def _broadcast(draw, shape):
    return [draw(st.sampled_from([size, 1])) for size in shape]


def _mask(draw, shape):
    return _array(draw, _broadcast(draw, shape), [True, True, False])


def _axes(draw, rank):
    axes = draw(st.permutations(range(rank)))[: draw(st.integers(0, rank))]
    return draw(st.sampled_from([tuple(axes), tuple(axis - rank for axis in axes), None, *axes[:1]]))


@st.composite
def tiles(draw):
    name, x = draw(names(records.tile)), _values(draw, draw(shapes()))
    if name == "tile":
        return _call(name, (x,), {"reps": draw(shapes())})
    if name == "repeat":
        axis = draw(st.sampled_from([None, *range(-x.ndim, x.ndim)]))
        n = x.size if axis is None else x.shape[axis]
        return _call(name, (x,), {"repeats": draw(SIZES | shapes(n, n) if n else SIZES), "axis": axis})
    stretched = (size * draw(SIZES) if name == "tile_to_shape" or size == 1 else size for size in x.shape)
    return _call(name, (x,), {"shape": draw(shapes(0, 1)) + tuple(stretched)})


@st.composite
def matrices(draw):
    name, shape = draw(names(records.matrix)), draw(shapes(2))
    if name.startswith("diag"):
        return _call(name, (_values(draw, draw(shapes(0, 2)) * (2 if name == "diag_part" else 1)),))
    diagonal = [_values(draw, (*shape[:-2], min(shape[-2:])))] if name == "matrix_set_diag" else []
    widths = {side: draw(st.integers(-1, 3)) for side in ("lower", "upper") if name == "matrix_band_part"}
    return _call(name, (_values(draw, shape), *diagonal), widths)


@st.composite
def reductions(draw):
    name = draw(names(records.reduce, records.magnitude, records.arg_extreme))
    x = _values(draw, draw(shapes().filter(lambda shape: BY_NAME[name].differentiable or 0 not in shape)))
    options = {"axis": _axes(draw, x.ndim), "keepdims": draw(st.booleans())}
    options |= {"ddof": draw(st.integers(0, 1))} if name in ("reduce_variance", "reduce_stdev") else {}
    options |= {"op": draw(st.sampled_from(["sum", "prod", "amin"]))} if name == "reduce_same" else {}
    options |= {"p": BY_NAME[name].options["p"]} if "p" in BY_NAME[name].options else {}
    options |= {"where": _mask(draw, x.shape)} if draw(st.booleans()) and BY_NAME[name].differentiable else {}
    return _call(name, (x,), options)


@st.composite
def scans(draw):
    x = _values(draw, draw(shapes(0, 2) | st.tuples(st.integers(9, 12))))
    options = {"axis": _axes(draw, x.ndim), "exclusive": draw(st.booleans()), "reverse": draw(st.booleans())}
    return _call(draw(st.sampled_from(["cumsum", "cumprod"])), (x,), options)


@st.composite
def recurrences(draw):
    shape = draw(shapes(1, 2) | st.tuples(st.integers(9, 12)))
    axis = draw(st.integers(0, len(shape) - 1))
    arrays = (
        _values(draw, own)
        for own in (_broadcast(draw, shape), shape, _broadcast(draw, shape[:axis] + shape[axis + 1 :]))
    )
    return _call("linear_recurrence", arrays, {"axis": axis, "reverse": draw(st.booleans())})


@st.composite
def scatters(draw):
    name, shape, batch = draw(names(records.scatter)), draw(shapes(1)), draw(shapes(0, 2))
    k = draw(st.integers(0, len(shape))) if "_nd" in name else 1
    indices = _indices(draw, (*batch, k) if "_nd" in name else batch)
    updates = _values(draw, batch + shape[k:], zeros=name != "scatter_div")
    if name == "scatter_nd":
        return _call(name, (indices, updates), {"shape": shape})
    return _call(name, (_values(draw, shape), indices, updates))


@st.composite
def gathers(draw):
    x, batch = _values(draw, draw(shapes(1))), draw(shapes(0, 2))
    if draw(st.booleans()):
        return _call("gather", (x, _indices(draw, batch)), {"axis": draw(st.integers(-x.ndim, x.ndim - 1))})
    return _call("gather_nd", (x, _indices(draw, (*batch, draw(st.integers(0, x.ndim))))))


@st.composite
def segments(draw):
    name, batch = draw(names(records.segment)), draw(shapes(1, 2))
    options = {"num_segments": draw(SIZES)}
    options |= {} if name == "segment_softmax" else {"fill_value": draw(st.sampled_from([None, 1]))}
    return _call(name, (_values(draw, batch + draw(shapes(0, 1))), _indices(draw, batch)), options)


@st.composite
def layers(draw):
    x = _values(draw, draw(shapes(1)))
    where = _mask(draw, x.shape)
    if draw(st.booleans()):
        return _call("softmax masked", (x, where), {"axis": _axes(draw, x.ndim)})
    return _call("batch_norm masked", (x, where), {"eps": 0.25})


@st.composite
def norms(draw):
    x = _values(draw, draw(shapes(1)))
    arrays = x, *(_values(draw, _broadcast(draw, x.shape)) for _ in range(draw(st.integers(1, 2))))
    options = {"axis": _axes(draw, x.ndim), "eps": 0.25, "where": _mask(draw, x.shape)}
    return _call("rms_norm" if len(arrays) == 2 else "layer_norm", arrays, options)


@st.composite
def attentions(draw):
    (batch, queries, keys, features), (key_heads, group) = draw(shapes(4, 4)), draw(st.tuples(*[st.integers(1, 2)] * 2))
    query, key = (batch, queries, key_heads * group, features + 1), (batch, keys, key_heads, features + 1)
    scores = (batch, key_heads * group, queries, keys)
    choices = {
        "mask": _mask(draw, scores),
        "is_causal": True,
        "local_window_size": (1, 0),
        "logit_cap": 2.0,
        "query_seq_lengths": _indices(draw, batch),
        "key_value_seq_lengths": _indices(draw, batch),
        "segment_ids": _indices(draw, (batch, keys)) if keys == queries else None,
    }
    arrays = (_values(draw, shape) / 2 for shape in (query, key, (*key[:3], 2), _broadcast(draw, scores)))
    return _call("dot_product_attention", arrays, {key: x for key, x in choices.items() if draw(st.booleans())})


@st.composite
def losses(draw):
    rows, classes = draw(shapes(0, 2)), draw(st.integers(1, 4))
    labels, options = (
        np.asarray(np.minimum(_indices(draw, rows), classes - 1)),
        {"label_smoothing": draw(st.sampled_from([0.0, 0.25, 1.0]))},
    )
    if draw(st.booleans()):
        logits = _values(draw, (*rows, classes))
        return _call("cross_entropy", (logits, labels), options | {"where": _mask(draw, logits.shape)})
    features = draw(SIZES)
    x, w, bias = (_values(draw, shape) for shape in ((*rows, features), (features, classes), classes))
    return _call(
        "linear_cross_entropy", (x, w, labels, bias), options | {"logit_cap": draw(st.sampled_from([None, 2]))}
    )


@st.composite
def alignments(draw):
    (batch, length), frames = draw(shapes(2, 2)), draw(st.integers(0, 5))
    paddings = (_array(draw, (batch, n), [False, False, True]) for n in (frames, length))
    arrays = _values(draw, (batch, frames, 3)), next(paddings), _indices(draw, (batch, length)), next(paddings)
    return _call("ctc_loss", (*arrays[:3], arrays[3] | (arrays[2] >= 2)), {"blank_id": 2})


FAMILIES = [tiles, matrices, reductions, scans, scatters, gathers, segments, layers]
FAMILIES += [norms, alignments]
FAMILIES += [pytest.param(family, marks=pytest.mark.slow) for family in (recurrences, attentions, losses)]


@pytest.mark.parametrize("examples", [3, pytest.param(14, marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", FAMILIES)
def test_values_and_gradients(family, examples):
    chosen = settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
    chosen(given(data=st.data())(lambda data: _compare(family, data)))()


def _compare(family, data):
    record, x64 = data.draw(family(), label="call"), data.draw(st.booleans(), label="x64")
    dtypes = [dtype for dtype in record.dtypes if x64 or dtype != "float64"]
    dtype = jnp.dtype(data.draw(st.sampled_from(dtypes), label="dtype"))
    point, is_position = record.point_in(dtype), record.result is int
    differentiate = jnp.issubdtype(dtype, jnp.floating) and not is_position

    def results(x):
        return record.op(*record.at(x)), jax.grad(record.loss)(x) if differentiate else None

    with jax.enable_x64(x64):
        (out, gradient), promoted = run(results, point), record.promoted(dtype)
    assert out.dtype == (
        ("int64" if x64 else "int32") if is_position else wide_dtype(dtype) if record.widens else promoted
    )
    assert_close(out, record.expected(point).astype(out.dtype), TOLERANCE.get(dtype.name, 0))
    if differentiate:
        assert gradient.dtype == dtype
        assert_close(gradient, differences(record.expected_loss, record.point), max(TOLERANCE[dtype.name], 1e-5))
