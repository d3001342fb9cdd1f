"""On four devices, the experts' matrices stay where they are, and no loop waits for another device."""

import contextlib
from functools import partial

import jax
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import jaxops
from benchmarks.plans import hlo
from jaxops._core import backend
from tests.ops.records import experts as reference
from tests.ops.support import HURRY, assert_close, mesh, pulled, run

pytestmark = pytest.mark.slow
both_kinds = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["automatic", "explicit"])

# The mesh, the axes that split the tokens, the experts and the hidden width, and whether the tokens are gathered.
LAYOUTS = {
    "tokens": ({"t": 4}, "t", None, None, False),
    "experts": ({"e": 4}, None, "e", None, False),
    "hidden": ({"h": 4}, None, None, "h", False),
    "tokens and experts apart": ({"t": 2, "e": 2}, "t", "e", None, False),
    "tokens and experts together": ({"e": 4}, "e", "e", None, True),
    "experts and hidden": ({"e": 2, "h": 2}, "e", "e", "h", True),
}
TOKENS, COUNT, WIDTH, HIDDEN = (4, 24), 8, 12, 20


def _mixture():
    rng = np.random.default_rng(0)
    shapes = [(*TOKENS, WIDTH), (*TOKENS, 2), *[(COUNT, WIDTH, HIDDEN)] * 2, (COUNT, HIDDEN, WIDTH)]
    x, *others = (rng.standard_normal(shape, np.float32) / 2 for shape in shapes)
    for w in others[1:]:
        w[2] = np.nan
    return [x, rng.choice(np.int32([-1, 0, 0, 0, 1, 3, 4, 5, 6, 7, 8]), (*TOKENS, 2)), *others]


def _product():
    x, _, _, w, *_ = _mixture()
    return [x.reshape(-1, WIDTH), w, np.int32([30, 5, 0, 11, 1, 20, 7, 13])]


@pytest.fixture(scope="module")
def expected():
    """On one device, where other tests hold the ops to NumPy."""
    calls = {jaxops.mixture_of_experts: _mixture(), jaxops.grouped_matmul: _product()}
    found = {op: jax.device_get(run(partial(pulled, op), *arrays)) for op, arrays in calls.items()}
    assert_close(found[jaxops.mixture_of_experts][0], reference.mixture_of_experts(*_mixture()), 2e-5)
    return found


def _moved(function, arrays, devices, specs, expected):
    """The shapes that the collectives move, other than in a sum. The results must be as expected."""
    placed = jax.device_put(arrays, [NamedSharding(devices, spec) for spec in specs])
    # As in a training step, a gradient is sharded like its array.
    like = [None, *(x.sharding for x in placed if x.dtype.kind == "f")]
    with jax.set_mesh(devices) if devices.explicit_axes else contextlib.nullcontext():
        compiled = jax.jit(partial(pulled, function), out_shardings=like).lower(*placed).compile(HURRY)
        results = compiled(*placed)
    for pair in zip(results, expected, strict=True):
        assert_close(*pair, 2e-5)
    found = list(hlo.collectives(hlo.parse(compiled.as_text())))
    assert [instruction.name for instruction, depth in found if depth] == []
    moves = (instruction for instruction, _ in found if instruction.collective not in ("all-reduce", "reduce-scatter"))
    return {shape.sizes for instruction in moves for shape in instruction.shapes}


@both_kinds
@pytest.mark.parametrize(
    ("layout", "kind"), [*((name, "cpu") for name in LAYOUTS), ("experts and hidden", "accelerator")]
)
def test_a_mixtures_matrices_stay_in_place(layout, kind, axis_type, expected):
    (sizes, tokens, experts, hidden, gathers), op = LAYOUTS[layout], jaxops.mixture_of_experts
    specs = [*[P(tokens)] * 3, *[P(experts, None, hidden)] * 2, P(experts, hidden)]
    with backend.forced(kind):
        moved = _moved(op, _mixture(), mesh(axis_type, **sizes), specs, expected[op])
    assert {shape[:2] for shape in moved} == ({TOKENS} if gathers else set())


@both_kinds
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_grouped_products_matrices_stay_in_place(layout, axis_type, expected):
    (sizes, rows, groups, columns, gathers), op = LAYOUTS[layout], jaxops.grouped_matmul
    moved = _moved(op, _product(), mesh(axis_type, **sizes), [P(rows), P(groups, None, columns), P()], expected[op])
    assert {shape[0] for shape in moved} == ({TOKENS[0] * TOKENS[1]} if gathers else set())


@both_kinds
def test_matrices_whose_widths_share_the_tokens_axis_go_to_the_tokens(axis_type, expected):
    """That is fully sharded data parallelism."""
    devices, op = mesh(axis_type, d=4), jaxops.mixture_of_experts
    moved = _moved(op, _mixture(), devices, [*[P("d")] * 3, *[P(None, "d")] * 3], expected[op])
    assert {shape[0] for shape in moved} == {COUNT}
    op = jaxops.grouped_matmul
    assert _moved(op, _product(), devices, [P("d"), P(None, "d"), P()], expected[op]) == {(COUNT, WIDTH, HIDDEN)}


def test_inside_shard_map_the_other_devices_experts_are_padding(tuning, expected):
    specs = [*[P("t")] * 3, *[P("e")] * 3]

    @partial(jax.shard_map, in_specs=tuple(specs), out_specs=P("t"))
    def layer(x, experts, weights, gate, up, down):
        own = experts - lax.axis_index("e") * len(up)
        return lax.psum(jaxops.mixture_of_experts(x, own, weights, gate, up, down), "e")

    assert not _moved(layer, _mixture(), mesh(AxisType.Explicit, t=2, e=2), specs, expected[jaxops.mixture_of_experts])


@both_kinds
def test_forward_mode_gathers_no_matrices(axis_type):
    def tangent(x, experts, *others):
        return jax.jvp(lambda x, *others: jaxops.mixture_of_experts(x, experts, *others), *[(x, *others)] * 2)[1]

    devices, arrays = mesh(axis_type, t=2, e=2), _mixture()
    placed = jax.device_put(arrays, [NamedSharding(devices, P(axis)) for axis in "ttteee"])
    with jax.set_mesh(devices):
        compiled = jax.jit(tangent).lower(*placed).compile(HURRY)
        found = compiled(*placed)
    exchanges = {(step.collective, depth) for step, depth in hlo.collectives(hlo.parse(compiled.as_text()))}
    assert exchanges == {("all-reduce", 0)}
    assert_close(found, run(tangent, *arrays), 2e-5)
