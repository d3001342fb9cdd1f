"""The ops that take another form on a mesh give the numbers of one device, at sizes that need their loops."""

from functools import partial

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxops
from benchmarks.plans import hlo
from tests.ops.records._record import normal
from tests.ops.support import HURRY, assert_close, mesh, run

pytestmark = pytest.mark.slow

_rng = np.random.default_rng(0)
NODES, ENDS = normal(_rng, 40, 64), _rng.integers(-1, 40, (2, 2000), np.int32)
IMAGES, WIDE = normal(_rng, 4, 132, 132, 4), normal(_rng, 2, 40, 12, 4)
HUGE = np.full((4, 16, 4), 3e38, np.float32)
LABELS = _rng.integers(1, 8, (4, 7), np.int32)

# A function, its arrays, and how each is sharded.
CALLS = {
    "aggregate": (
        lambda x, weights, *ends: jaxops.aggregate(x, *ends, 40, weights=weights, reduce="mean"),
        [NODES, normal(_rng, 2000), *ENDS],
        [P("b"), *[P("a")] * 3],
    ),
    "edge_dot": (jaxops.edge_dot, [NODES, -NODES, *ENDS], [P(None, "b"), P(None, "b"), P("a"), P("a")]),
    "conv": (jaxops.conv, [IMAGES, normal(_rng, 3, 3, 4, 2)], [P("a", "b"), P()]),
    "conv of one image": (partial(jaxops.conv, groups=2), [WIDE[:1], normal(_rng, 3, 3, 2, 4)], [P(None, "a"), P()]),
    "conv of a large window": (partial(jaxops.conv, groups=4), [WIDE, normal(_rng, 17, 1, 1, 4)], [P("a"), P()]),
    "conv of a long kernel": (partial(jaxops.conv, strides=2), [WIDE, normal(_rng, 17, 2, 4, 4)], [P("a", "b"), P()]),
    "conv_transpose": (
        partial(jaxops.conv_transpose, strides=(2, 2), padding="SAME"),
        [WIDE, normal(_rng, 3, 3, 4, 2)],
        [P("a"), P()],
    ),
    "an ensemble of convs": (
        jax.vmap(jaxops.conv, (None, 0)),
        [WIDE, normal(_rng, 2, 3, 3, 4, 4)],
        [P("b"), P("a")],
    ),
    "max_pool of a large window": (partial(jaxops.max_pool, window_shape=(17, 1)), [WIDE], [P("a", "b")]),
    "pnorm_pool of a large window": (partial(jaxops.pnorm_pool, window_shape=(17, 1)), [WIDE], [P("a", "b")]),
    "avg_pool that overflows": (partial(jaxops.avg_pool, window_shape=(3,)), [HUGE], [P("a", "b")]),
    "segment_mean that overflows": (
        partial(jaxops.segment_mean, num_segments=2),
        [HUGE, ENDS[0, :4] % 2],
        [P("a")] * 2,
    ),
    "pairwise_distances": (partial(jaxops.pairwise_distances, metric="manhattan"), [NODES.T, -NODES.T], [P("a")] * 2),
    "ctc_loss": (
        jaxops.ctc_loss,
        [normal(_rng, 4, 24, 8), np.zeros((4, 24), bool), LABELS, np.zeros((4, 7), bool)],
        [P("a", "b"), P("a", "b"), P("a"), P("a")],
    ),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["automatic", "explicit"])
def test_the_results_of_one_device_and_no_collective_in_a_loop(name, axis_type):
    (function, arrays, specs), devices = CALLS[name], mesh(axis_type, a=2, b=2)
    placed = jax.device_put(arrays, [NamedSharding(devices, spec) for spec in specs])

    def both(*arrays):
        out, pullback = jax.vjp(function, *arrays)
        return [out, *(g for g in pullback(jax.numpy.cos(out.clip(-9, 9))) if g.dtype != jax.dtypes.float0)]

    with jax.set_mesh(devices):
        compiled = jax.jit(both).lower(*placed).compile(HURRY)
    for found, expected in zip(compiled(*placed), run(both, *arrays), strict=True):
        assert_close(found, expected, 1e-4)
    assert [
        instruction.collective for instruction, depth in hlo.collectives(hlo.parse(compiled.as_text())) if depth
    ] == []
