"""The mixture of experts and the grouped product, against float64 NumPy, on any routing and under any transform."""

import contextlib
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import special

import jaxops
from benchmarks.plain import experts as plain
from jaxops._core import backend
from jaxops._numerics import schedules
from tests.ops.records import experts as reference
from tests.ops.support import HURRY, assert_close, assert_like, pulled, run, seeds, slope, temporary_bytes

FLOATS = (0, 2, 3, 4, 5)
slow = pytest.mark.slow


def alone(platform=None):
    """The tests have four devices, and only a lone one keeps the hidden rows for the gradient."""
    return jax.set_mesh(jax.sharding.Mesh(jax.devices(platform)[:1], "one"))


@pytest.fixture(params=["kept", pytest.param("recomputed", marks=slow)])
def hidden_rows(request):
    with alone() if request.param == "kept" else contextlib.nullcontext():
        yield


def mixture(experts, count, width=3, hidden=5, outputs=None, seed=0, dtype=float):
    rng, experts = np.random.default_rng(seed), np.asarray(experts, np.int32)
    shapes = [(count, width, hidden)] * 2 + [(count, hidden, width if outputs is None else outputs)]
    x, weights, *matrices = (
        rng.normal(size=shape).astype(dtype) for shape in [(*experts.shape[:-1], width), experts.shape, *shapes]
    )
    return [x, experts, weights, *matrices]


def poisoned(x, experts, weights, *matrices):
    """NaN in all that is absent: padding's weights, tokens with nothing else, and experts without a token."""
    real, used = (experts >= 0) & (experts < len(matrices[-1])), np.isin(np.arange(len(matrices[-1])), experts)
    matrices = [None if w is None else np.where(used[:, None, None], w, np.nan) for w in matrices]
    return [np.where(real.any(-1, keepdims=True), x, np.nan), experts, np.where(real, weights, np.nan), *matrices]


def judge(op, expected):
    """A test of a call: its value, its tangent and each gradient. Calls with the same shapes share one program."""

    @partial(jax.jit, compiler_options=HURRY)
    def program(arrays, directions, grad):
        def of_floats(floats):
            return op(*(floats.get(i, x) for i, x in enumerate(arrays)))

        floats = {i: arrays[i] for i in directions}
        return *jax.jvp(of_floats, (floats,), (directions,)), *jax.vjp(of_floats, floats)[1](grad)

    def test(*arrays):
        rng, value = np.random.default_rng(1), expected(*arrays)
        floats = [i for i, x in enumerate(arrays) if x is not None and x.dtype.kind == "f"]
        directions, grad = {i: rng.normal(size=arrays[i].shape) for i in floats}, rng.normal(size=value.shape)
        found, tangent, gradients = jax.device_get(program(arrays, directions, grad))
        slopes = {
            i: slope(lambda x, i=i: expected(*arrays[:i], x, *arrays[i + 1 :]), arrays[i], directions[i])
            for i in floats
        }
        assert np.isfinite(value).all()
        assert_close(found, value, 1e-12, "value")
        assert_close(tangent, sum(slopes.values()), 1e-7, "tangent")
        for i in floats:
            assert_close(np.vdot(gradients[i], directions[i]), np.vdot(slopes[i], grad), 1e-6, f"gradient {i}")
            assert not gradients[i][np.isnan(arrays[i])].any()

    return test


def test_any_routing_with_nan_in_all_that_is_absent(x64, tuning, hidden_rows):
    rng, test = np.random.default_rng(0), judge(jaxops.mixture_of_experts, reference.mixture_of_experts)
    even = np.arange(200).reshape(100, 2) % 5
    routings = [
        even,
        np.full_like(even, 3),  # all to one expert, which each token names twice
        np.where(even == 2, 0, even),  # none to another
        np.full_like(even, -1),
        rng.integers(-2, 8, even.shape),
        rng.choice([0, 4, 5, 2**31 - 1, -(2**31)], even.shape),
        *(rng.choice(5, even.shape, p=rng.dirichlet(np.full(5, 0.5))) for _ in range(10)),
    ]
    for experts in routings:
        test(*poisoned(*mixture(experts, 5)))


@slow
def test_sizes_on_both_sides_of_every_height(x64, tuning, monkeypatch):
    monkeypatch.setattr(schedules, "_WORTH_COMPILING", 0)
    slots, count, rng = 16 * 256, 16, np.random.default_rng(0)
    heights, room, _ = schedules.SCHEDULER.now()(slots, count, 1)
    assert len(heights) > 4 or room
    edges = {before + height for before in (0, room, heights[-1], room + heights[-1]) for height in (0, *heights)}
    test = judge(jaxops.mixture_of_experts, reference.mixture_of_experts)
    for edge in sorted(edges - {0}):
        # With many slots for the other experts, an accelerator starts with its batched product.
        for others in (0, (slots - 3 * edge) // (count - 3)):
            sizes = rng.permutation([edge - 1, edge, edge + 1, *[others] * (count - 3)])
            experts = np.pad(np.repeat(np.arange(count), sizes), (0, slots - sizes.sum()), constant_values=-1)
            with alone():
                test(*poisoned(*mixture(rng.permutation(experts).reshape(-1, 2), count)))


@seeds(1, 12)
def test_any_shape(x64, seed):
    """There may be more experts than tokens, and no gate."""
    rng = np.random.default_rng(seed)
    count, shape = rng.choice([1, 3, 40]), (*rng.integers(1, 6, seed % 4), rng.integers(1, 5))
    arrays = mixture(rng.integers(-1, count + 1, shape), count, *rng.integers(1, 5, 3), seed=seed)
    arrays[3] = None if seed % 3 == 0 else arrays[3]
    with backend.forced(str(rng.choice(["cpu", "accelerator"]))), alone() if seed % 2 else contextlib.nullcontext():
        judge(jaxops.mixture_of_experts, reference.mixture_of_experts)(*poisoned(*arrays))


@slow
@pytest.mark.parametrize("empty", range(6), ids=["tokens", "k", "count", "width", "hidden", "outputs"])
def test_a_size_of_0(x64, tuning, empty):
    tokens, top, count, *widths = (0 if i == empty else size for i, size in enumerate([9, 2, 3, 2, 4, 2]))
    arrays = mixture(np.arange(tokens * top).reshape(tokens, top) % 3, count, *widths)
    with alone():
        judge(jaxops.mixture_of_experts, reference.mixture_of_experts)(*arrays)
    judge(jaxops.grouped_matmul, reference.grouped_matmul)(arrays[0], arrays[4], np.full(count, 2))


@slow
def test_nan_in_a_token_reaches_no_other_token_and_no_other_expert(tuning, hidden_rows):
    arrays = mixture(np.arange(120).reshape(60, 2) % 4, 4, dtype=np.float32)
    clean = run(partial(pulled, jaxops.mixture_of_experts), *arrays)
    arrays[0][0] = np.nan  # its experts are 0 and 1
    dirty = run(partial(pulled, jaxops.mixture_of_experts), *arrays)
    for found, expected, first in zip(dirty, clean, (1, 1, 1, 2, 2, 2), strict=True):
        assert np.isnan(found[:first]).all()
        np.testing.assert_allclose(found[first:], expected[first:], rtol=1e-6, equal_nan=False)


ACTIVATIONS = {
    "relu": (jax.nn.relu, lambda x: np.maximum(x, 0)),
    "an op": (partial(jaxops.gelu, approximate=False), lambda x: x * special.ndtr(x)),
    "singular at 0": (lambda x: jnp.log(x * x), lambda x: np.log(x * x)),
    "constant": (lambda x: 2.0, lambda x: 0 * x + 2),
}


@slow
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_other_activations(x64, name):
    ours, theirs = ACTIVATIONS[name]
    test = judge(
        partial(jaxops.mixture_of_experts, activation=ours), partial(reference.mixture_of_experts, activation=theirs)
    )
    test(*poisoned(*mixture(np.arange(22).reshape(11, 2) % 4 - 1, 4)))


@slow
def test_what_an_activation_closes_over_has_a_gradient(x64, tuning, hidden_rows):
    """The activation is infinite for the zeros of a tile's empty rows."""

    def with_parameters(op, log, *arrays):
        return op(*arrays[:-1], activation=lambda x: arrays[-1][0] * log(x * x) + arrays[-1][1] * x)

    test = judge(
        partial(with_parameters, jaxops.mixture_of_experts, jnp.log),
        partial(with_parameters, reference.mixture_of_experts, np.log),
    )
    test(*poisoned(*mixture(np.arange(22).reshape(11, 2) % 4 - 1, 4)), np.array([0.5, -2.0]))


def test_an_activation_that_is_not_elementwise_is_refused():
    arrays = mixture([[0]], 1, dtype=np.float32)
    with pytest.raises(ValueError, match=r"^mixture_of_experts: activation must .* one number, got shape \(5,\)"):
        jaxops.mixture_of_experts(*arrays, activation=lambda x: x * jnp.ones(5))
    with pytest.raises(TypeError, match=r"^mixture_of_experts: activation must be a function of \(x\), got 'silu'"):
        jaxops.mixture_of_experts(*arrays, activation="silu")
    with pytest.raises(ValueError, match=r"^mixture_of_experts: activation must be a function of one number"):
        jaxops.mixture_of_experts(*arrays, activation=jax.nn.glu)


def test_the_dtype_is_that_of_the_tokens_and_the_matrices():
    x, experts, weights, *matrices = mixture([[0]], 1, dtype=jnp.bfloat16)
    found = jax.eval_shape(partial(pulled, jaxops.mixture_of_experts), x, experts, np.float32(weights), *matrices)
    assert [y.dtype.name for y in found] == ["bfloat16"] * 2 + ["float32"] + ["bfloat16"] * 3
    assert jax.eval_shape(jaxops.mixture_of_experts, np.float32(x), experts, weights, *matrices).dtype == np.float32


@slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision(tuning, hidden_rows, dtype):
    x, experts, weights, *matrices = mixture(np.random.default_rng(0).choice(4, (300, 2), p=[0.4, 0.2, 0.2, 0.2]), 4)
    assert_like(jaxops.mixture_of_experts, plain.dense, [x, experts, weights, *(w / 2 for w in matrices)], dtype)


@slow
def test_a_half_precision_gradient_is_summed_in_float32_over_all_of_an_experts_tiles(tuning):
    """Each tile adds the same term, and such a sum in bfloat16 drifts."""
    x, w, sizes = jnp.full((64 * 48, 1), 1.1, "bfloat16"), jnp.ones((256, 1, 1), "bfloat16"), np.eye(256, dtype=int)[7]
    found = jaxops.grouped_matmul_bp(x, w, sizes * len(x), jnp.ones_like(x))[1]
    assert found[7, 0, 0] == x.astype("float32").sum().astype("bfloat16")


@slow
def test_a_sum_over_many_tiles_keeps_its_digits():
    """The terms are equal, so that their rounding does not average out."""
    x, _, weights, *matrices = (abs(x) for x in mixture([[0, 0]], 2, 16, 16, dtype=np.float32))
    token = x, np.zeros((1, 2), np.int32), weights, np.ones_like(x)
    one, many = (
        jaxops.mixture_of_experts_bp(*rows[:3], *matrices, rows[3])[2:]
        for rows in (token, [np.repeat(x, 2**16, 0) for x in token])
    )
    for term, total in zip(one, many, strict=True):
        np.testing.assert_allclose(total, 2**16 * term, rtol=2e-5)


@slow
@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint32", "int64"])
def test_any_integer_dtype(x64, dtype):
    """Neither the number of experts nor that of rows fits the narrow ones."""
    limits, (x, _, *others) = np.iinfo(dtype), mixture(np.zeros((300, 1)), 300)
    experts = np.resize(np.array([0, limits.min, limits.max, 100, limits.max // 2 + 2], dtype), (300, 1))
    assert_close(*(op(x, experts, *others) for op in (jaxops.mixture_of_experts, reference.mixture_of_experts)), 1e-12)
    arrays = x, others[1][:5], np.array([100, limits.min, 100, limits.max, limits.max], dtype)
    assert_close(*(op(*arrays) for op in (jaxops.grouped_matmul, reference.grouped_matmul)), 1e-12)


def test_any_group_sizes(x64, tuning):
    rng, test = np.random.default_rng(0), judge(jaxops.grouped_matmul, reference.grouped_matmul)
    x, w, most = rng.normal(size=(70, 3)), rng.normal(size=(4, 3, 2)), 2**31 - 1
    named = [[70, 0, 0, 0], [0, 0, 0, 70], [0, 0, 0, 0], [20, -5, 30, 0], [60, 60, 1, 0], [3, most, most, most]]
    for sizes in np.array([*named, *rng.integers(0, 25, (10, 4))], np.int32):
        ends = np.minimum(np.cumsum(np.maximum(sizes, 0), dtype=np.int64), len(x))
        unused = np.diff(ends, prepend=0)[:, None, None] == 0
        test(np.where(np.arange(70)[:, None] < ends[-1], x, np.nan), np.where(unused, np.nan, w), sizes)


@slow
def test_the_grouped_product_is_ragged_dot_and_each_member_of_a_batch_may_have_its_own_sizes(tuning):
    rng = np.random.default_rng(0)
    arrays = rng.normal(size=(3, 40, 5)), rng.normal(size=(4, 5, 2)), np.int32([[9, 0, 31, 0], [1, 2, 3, 4], [10] * 4])
    assert_like(jaxops.grouped_matmul, lambda x, w, sizes: jnp.stack([*map(lax.ragged_dot, x, [w] * 3, sizes)]), arrays)


@slow
@pytest.mark.parametrize("mapped", [(0, 1, 2), (1,), (3, 4, 5), range(6)], ids=["tokens", "routing", "matrices", "all"])
def test_each_member_of_a_vmap_has_its_own_gradients(tuning, hidden_rows, mapped):
    """The members' loops have different lengths."""
    routings = np.arange(120).reshape(60, 2) % 4, np.full((60, 2), 3), np.full((60, 2), -1)
    members = [mixture(experts, 4, seed=seed, dtype=np.float32) for seed, experts in enumerate(routings)]
    members = [[own[i] if i in mapped else x for i, x in enumerate(members[0])] for own in members]
    arrays = [np.stack(xs) if i in mapped else xs[0] for i, xs in enumerate(zip(*members, strict=True))]
    axes = [0 if i in mapped else None for i in range(6)]
    found, expected = (
        run(jax.vmap(partial(pulled, f), axes), *arrays) for f in (jaxops.mixture_of_experts, plain.dense)
    )
    for pair in zip(found, expected, strict=True):
        assert_close(*pair, 2e-5)


def _types(tokens, count=8, width=64, hidden=128, dtype="float32"):
    shapes = [(tokens, width), (tokens, 2), (tokens, 2), *[(count, width, hidden)] * 2, (count, hidden, width)]
    return [jax.ShapeDtypeStruct(shape, "int32" if i == 1 else dtype) for i, shape in enumerate(shapes)]


def _compiled(function, *types):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(function).lower(*types).compile(HURRY)


@slow
def test_a_vmap_gives_no_loop_a_mapped_length():
    """Such a loop selects between its old and its new state, and so copies all of that in every step."""
    types = [jax.ShapeDtypeStruct((3, *x.shape), x.dtype) for x in _types(100)]
    text = jax.jit(jax.vmap(partial(pulled, jaxops.mixture_of_experts))).lower(*types).as_text()
    assert "stablehlo.while" in text
    assert not re.findall(r"stablehlo\.select .*tensor<3x(100x64|8x64x128)xf32>", text)


@slow
def test_a_vmap_over_examples_is_one_call():
    x, experts, weights, *matrices = _types(4, count=32)
    batch = [jax.ShapeDtypeStruct((64, *own.shape), own.dtype) for own in (x, experts, weights)]
    mapped = jax.vmap(jaxops.mixture_of_experts, (0, 0, 0, None, None, None))
    assert temporary_bytes(mapped, *batch, *matrices) <= temporary_bytes(jaxops.mixture_of_experts, *batch, *matrices)


@slow
@pytest.mark.parametrize(("argnums", "products"), [(FLOATS, 6), ((0,), 3), ((2,), 1), ((3,), 2), ((5,), 1)])
def test_a_gradient_that_nobody_asks_for_takes_no_product(tuning, argnums, products):
    def count(function):
        with alone("cpu"):
            return len(re.findall(r" dot\(", _compiled(function, *_types(64)).as_text()))

    def total(*arrays):
        return jaxops.mixture_of_experts(*arrays).sum()

    # Each tile has three products forward. An accelerator's loop computes the hidden rows again, if it needs them.
    tiles, again = count(total) // 3, 2 * bool(schedules.SCHEDULER.now()(128, 8, 1).capacity)
    assert count(jax.value_and_grad(total, argnums)) == tiles * (3 + products) + again


@slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_value_holds_neither_all_hidden_rows_nor_all_matrices(dtype):
    with alone("cpu"):
        compiled = _compiled(jaxops.mixture_of_experts, *_types(4096, count=128, hidden=512, dtype=dtype))
    assert compiled.memory_analysis().temp_size_in_bytes < 4e6  # the rows have 34 MB in float32, the matrices 50


@slow
def test_memory_is_linear_in_the_tokens_in_every_mode():
    def tangent(x, experts, *others):
        return jax.jvp(lambda x, *others: jaxops.mixture_of_experts(x, experts, *others), *[(x, *others)] * 2)[1]

    with alone("cpu"):
        for function in (jaxops.mixture_of_experts, tangent):
            few, many = (temporary_bytes(function, *_types(tokens, 8, 32, 64)) for tokens in (2000, 20_000))
            assert many < 12 * few
            assert many < 12 * 4 * 40_000 * 64  # a few hidden rows for each slot, and no matrix


@slow
def test_third_derivatives_in_reverse_mode(x64):
    x, experts, *others = mixture(np.arange(10).reshape(5, 2) % 3, 3, 2, 2)

    def third(op, scale):
        return jax.grad(jax.grad(jax.grad(lambda s: jnp.sin(op(s * x, experts, *(s * w for w in others))).sum())))(
            scale
        )

    with alone():
        assert_close(*(run(partial(third, op), 0.7) for op in (jaxops.mixture_of_experts, plain.dense)), 1e-10)


@slow
def test_the_precision_reaches_every_product():
    def derivatives(x, experts, weights, gate, up, down):
        def loss(x, gate):
            y = jaxops.mixture_of_experts(x, experts, weights, gate, up, down, precision="highest")
            return jaxops.grouped_matmul(y, gate, experts[:8, 0], precision="highest").sum()

        return jax.jvp(jax.value_and_grad(loss, (0, 1)), (x, gate), (x, gate))

    text = jax.export.export(jax.jit(derivatives), platforms=["cpu", "cuda"])(*_types(64)).mlir_module()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products
    assert [line for line in products if "HIGHEST" not in line] == []
