"""On data-, FSDP-, tensor- and sequence-parallel meshes, no loop of an op waits for other devices."""

import contextlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import jaxops
from benchmarks.plans import blank, hlo
from tests.ops.records import RECORDS, timed
from tests.ops.support import HURRY, assert_close, for_each, mesh, value_and_gradients

DEVICES = 4
# Nothing is run at these sizes, so they can be beyond every block and tile, even an accelerator's of 2**28.
ELEMENTS, GROWTH = 25_600**2, 256

both_kinds = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["automatic", "explicit"])


def _entered(devices):
    """An automatic mesh works without being set, and its users often do not."""
    return jax.set_mesh(devices) if devices.explicit_axes else contextlib.nullcontext()


def _in_loops(lowered):
    """The collectives inside the loops of a program. The compiler adds no loop before it has partitioned."""
    if "stablehlo.while" not in lowered.as_text():
        return set()
    found = hlo.collectives(hlo.parse(lowered.compile(HURRY).as_text()))
    return {f"{instruction.collective} of {instruction.shapes[-1]}" for instruction, depth in found if depth}


def _blank(*shape, dtype=np.float32):
    return np.broadcast_to(np.zeros((), dtype), shape)


def _large(record):
    """Large calls of a record: its timed case, or else its own arrays made larger, and for a model's ops a model's."""
    grown = [_blank(*(n if n == 1 else n * GROWTH for n in x.shape), dtype=x.dtype) for x in record.narrow]
    if not (case := timed(record)):
        return [record.called(grown, record.options)]
    call = record.enlarged(case, ELEMENTS, blank.Generator())
    whole = [x[: len(x) // DEVICES * DEVICES] if i in record.split else x for i, x in enumerate(call.arrays)]
    tokens = _blank(4, 4096, dtype=np.int32)
    of_a_model = {
        "dot_product_attention": [_blank(4, 4096, 8, 64), *[_blank(4, 4096, 4, 64)] * 2],
        "flax_attention": [*[_blank(4, 2048, 4, 64)] * 3, _blank(4, 2048, 2048), _blank(2048, 2048, dtype=bool)],
        "linear_cross_entropy": [_blank(4, 4096, 576), _blank(576, 49_152), tokens, _blank(49_152)],
        "linear_divergence": [*[_blank(4, 4096, 576), _blank(576, 49_152)] * 2, _blank(4, 4096, dtype=bool)],
        "gather": [_blank(49_152, 576), tokens],
        "pairwise_distances": [_blank(65_536, 32), _blank(16_384, 32)],
    }
    more = [call.called(of_a_model[record.name], call.options)] if record.name in of_a_model else []
    return [call.called(whole, call.options), *more]


def _layouts(call):
    """For each layout, the axis that is split in each array. The arrays outside the batch are the parameters."""
    arrays = dict(enumerate(call.arrays))
    batch = {i: x for i, x in arrays.items() if i in call.split or not call.split}
    parameters = {i: arrays[i] for i in call.floats if i not in batch}
    features = {i: x.ndim - 1 for i, x in batch.items() if i in call.floats and x.ndim > 1}
    widths = [arrays[i].shape[-1] for i in features][:1]
    rows = {i: x.shape.index(width) for i, x in parameters.items() for width in widths if width in x.shape}
    layouts = {
        "data": dict.fromkeys(batch, 0),
        "FSDP": dict.fromkeys(batch, 0) | {i: max(x.ndim - 2, 0) for i, x in parameters.items()},
        "sequence": {i: 1 for i, x in batch.items() if x.ndim > 1},
        "tensor, by heads": {i: 2 for i, x in batch.items() if x.ndim > 3},
        "tensor, by features": features | rows,
        "tensor, by the parameters' columns": {i: x.ndim - 1 for i, x in parameters.items()},
    }
    distinct = {}
    for name, axes in layouts.items():
        if even := {i: axis for i, axis in axes.items() if arrays[i].shape[axis] % DEVICES == 0}:
            distinct.setdefault(frozenset(even.items()), (name, even))
    return dict(distinct.values())


def _abstract(x, devices, axis):
    spec = P() if axis is None else P(*[None] * axis, "x")
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(devices, spec))


@pytest.mark.slow
@for_each([record for record in RECORDS if record.arrays])
@both_kinds
def test_no_collective_stands_inside_a_loop(record, axis_type, tuning):
    devices, found = mesh(axis_type, x=DEVICES), []
    for call in _large(record):
        function, layouts = jax.jit(value_and_gradients(call)), _layouts(call)
        assert layouts
        for name, axes in layouts.items():
            arrays = [_abstract(x, devices, axes.get(i)) for i, x in enumerate(call.arrays)]
            with _entered(devices):
                if looped := _in_loops(function.lower(*arrays)):
                    found.append(f"{name}, at {call.arrays[0].shape}: {', '.join(sorted(looped))}")
    assert not found, "\n".join(found)


@pytest.mark.parametrize(("axis", "expected"), [(0, {"all-reduce of f32[8]"}), (1, set())])
def test_a_collective_is_found_inside_a_loop_and_not_after_it(axis, expected):
    def centred(x):
        return lax.fori_loop(0, 5, lambda _, x: jnp.sin(x - x.sum(0)), x).sum()

    lowered = jax.jit(centred).lower(_abstract(_blank(8, 8), mesh(x=DEVICES), axis))
    assert _in_loops(lowered) == expected


# The mesh, and how it shards the tokens, the weights that widen, and those that narrow again.
STEPS = {
    "data": ({"d": 4}, P("d", None), P(), P()),
    "FSDP": ({"d": 4}, P("d", None), P("d", None), P(None, "d")),
    "tensor": ({"t": 4}, P(None, None), P(None, "t"), P("t", None)),
    "sequence": ({"s": 4}, P(None, "s"), P(), P()),
    "FSDP and tensor": ({"d": 2, "t": 2}, P("d", None), P("d", "t"), P("t", "d")),
}
BATCH, LENGTH, WIDTH, HEADS, WORDS = 4, 640, 32, 4, 2400


def _step(weights, tokens, labels, rows=None, columns=None):
    """On an explicit mesh, `rows` shards the tokens' axes of a product, and `columns` the features that it widens."""

    def times(x, w, last=None):
        return jnp.matmul(x, w, out_sharding=rows and P(*rows, last))

    def loss(weights):
        (query, key, value, up, head), (table, merge, down), (first, second, bias) = weights
        x = jaxops.gather(table, tokens)
        h = jaxops.rms_norm(x, first)
        heads = (times(h, w, columns).reshape(BATCH, LENGTH, HEADS, -1) for w in (query, key, value))
        x = x + times(jaxops.dot_product_attention(*heads, is_causal=True).reshape(x.shape), merge)
        x = x + times(jaxops.gelu(times(jaxops.layer_norm(x, second, bias), up, columns)), down)
        return jaxops.linear_cross_entropy(x, head, labels, reduce="mean")

    return jax.value_and_grad(loss)(weights)


@pytest.fixture(scope="module")
def on_one_device():
    rng = np.random.default_rng(0)

    def matrix(*shape):
        return rng.standard_normal(shape, np.float32) / WIDTH**0.5

    widening = [matrix(WIDTH, n) for n in (WIDTH, WIDTH, WIDTH, 2 * WIDTH, WORDS)]
    narrowing = [matrix(n, WIDTH) for n in (WORDS, WIDTH, 2 * WIDTH)]
    arrays = [widening, narrowing, list(1 + matrix(3, WIDTH))], *rng.integers(0, WORDS, (2, BATCH, LENGTH), np.int32)
    return arrays, jax.jit(_step)(*arrays)


@pytest.mark.slow
@pytest.mark.parametrize("layout", STEPS)
@both_kinds
def test_a_transformers_step_is_that_of_one_device(layout, axis_type, tuning, on_one_device):
    (arrays, expected), (sizes, rows, widening, narrowing) = on_one_device, STEPS[layout]
    devices = mesh(axis_type, **sizes)
    specs = [widening, narrowing, P()], rows, rows
    placed = jax.device_put(arrays, jax.tree.map(partial(NamedSharding, devices), specs))
    step = partial(_step, rows=rows, columns="t" if "t" in sizes else None) if devices.explicit_axes else _step
    with _entered(devices):
        lowered = jax.jit(step).lower(*placed)
        found = lowered.compile(HURRY)(*placed)
    for actual, right in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        scale = abs(np.asarray(right)).max()
        assert_close(np.asarray(actual) / scale, np.asarray(right) / scale, 2e-5)
    assert not _in_loops(lowered)
