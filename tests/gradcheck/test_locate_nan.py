"""`locate_nan` names the op, the line and the element. A comment `# @name` marks the line that is expected."""

import io
import os
import re
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops import locate_nan
from jaxops.gradcheck import _progress
from jaxops.gradcheck._origin import follow, program
from tests.ops.support import mesh

slow = pytest.mark.slow
X = np.array([1.0, 0.0, 4.0], np.float32)


def line(name):
    [number] = (i for i, text in enumerate(Path(__file__).read_text().splitlines(), 1) if text.endswith(f"# @{name}"))
    return f"{__file__}:{number}"


def guarded_once(x):
    root = jnp.sqrt(x)  # @root
    return jnp.where(x > 0, root, 0)


def test_a_where_around_a_singular_point():
    origin = locate_nan(guarded_once, X)
    assert (origin.direction, origin.derivative_of, origin.source) == ("backward", "sqrt", line("root"))
    assert (origin.primitive, origin.index, origin.operands, origin.value) == ("div", (1,), (0.5, 0.0), np.inf)
    assert origin.reaches == "gradient of x[1] = NaN"
    assert "jnp.where(ok, f(jnp.where(ok, x, safe)), 0)" in origin.remedy
    assert str(origin).splitlines()[0].endswith(f"backward pass, in the derivative of sqrt, at {line('root')}")


def test_a_nan_that_only_the_value_masks_is_born_forward():
    origin = locate_nan(guarded_once, X - 2)
    assert (origin.primitive, origin.direction, origin.operands) == ("sqrt", "forward", (-1.0,))


WRAPPERS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "vmap": jax.vmap,
    "cond": lambda f: lambda x: lax.cond(x[2] > 0, f, jnp.log, x),
    "switch": lambda f: lambda x: lax.switch(x[2].astype(int), [jnp.log, jnp.log, f], x),
    "nested": lambda f: jax.jit(jax.checkpoint(lambda x: lax.map(jax.jit(f), x[None])[0])),
}


@slow
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize(("middle", "direction"), [(0, "backward"), (-1, "forward")])
def test_it_sees_through(wrap, middle, direction):
    origin = locate_nan(wrap(guarded_once), jnp.array([1.0, middle, 4.0]))
    assert (origin.source, origin.direction, origin.index) == (line("root"), direction, (1,))


@slow
def test_a_power_is_told_from_the_power_in_its_derivative():
    origins = [locate_nan(jax.checkpoint(lambda x: jnp.where(x > 0, x**0.5, 0)), x) for x in (X, X - 2)]
    assert (origins[0].direction, origins[0].operands) == ("backward", (0, -0.5))
    assert origins[1].operands[0] == -1


def layers(x, shifts, reverse=False):
    def layer(h, shift):
        h = jnp.sqrt(jnp.maximum(h - shift, 0))  # @layer
        return h + 1, h

    return lax.scan(layer, x, shifts, reverse=reverse)[0]  # @scan


@pytest.mark.parametrize("reverse", [False, pytest.param(True, marks=slow)])
def test_the_backward_pass_of_a_scan(reverse):
    shifts = np.zeros((7, 3), np.float32)
    shifts[4, 2] = 9
    origin = locate_nan(layers, X + 1, shifts, kwargs={"reverse": reverse})
    assert (origin.source, origin.direction, origin.index) == (line("layer"), "backward", (2,))
    assert (origin.iterations, origin.loops) == ((4,), (line("scan"),))


@slow
def test_each_loop_gives_its_iteration():
    shifts = np.zeros((3, 5, 3), np.float32)
    shifts[1, 3, 0] = 9
    origin = locate_nan(lambda x: lax.scan(lambda h, s: (layers(h, s), None), x, shifts)[0], X + 1)
    assert (origin.iterations, origin.index) == ((1, 3), (0,))


@slow
def test_a_long_loop_is_compiled_and_not_called_fused():
    def f(x):
        return lax.fori_loop(0, follow._MOST_DISPATCHED // 4, lambda i, h: h / 2 + jnp.log(jnp.abs(i - 7.0)), x)

    origin = locate_nan(f, X)
    assert (origin.primitive, origin.iterations, origin.notes) == ("log", (7,), ())


def logs(x, count):
    def step(state):
        return state[0] + 1, jnp.log(state[1])  # @while

    return lax.while_loop(lambda state: state[0] < count, step, (0, x))[1]


@slow
def test_a_while_loop_has_its_value_examined():
    origin = locate_nan(logs, 10.0, 9)  # 10, 2.3, 0.83, -0.18
    assert (origin.source, origin.iterations) == (line("while"), (3,))
    assert locate_nan(logs, 10.0, 3) is None


@slow
def test_a_member_of_a_vmap_that_has_left_its_loop_is_not_blamed():
    origin = locate_nan(jax.vmap(logs), jnp.array([0.5, 10.0, 1e9]), jnp.array([1, 4, 5]))
    assert (origin.index, origin.iterations) == ((1,), (3,))


@jax.custom_vjp
def cube(x):
    return x**3


def cube_backward(x, grad):
    slope = 3 * x**3 / x  # @vjp
    return (grad * slope,)


cube.defvjp(lambda x: (cube(x), x), cube_backward)


@jax.custom_jvp
def square(x):
    return x**2


@square.defjvp
def square_tangent(primals, tangents):
    slope = 2 * primals[0] ** 2 / primals[0]  # @jvp
    return square(*primals), slope * tangents[0]


@pytest.mark.parametrize(("rule", "kind"), [(cube, "vjp"), (square, "jvp")])
def test_a_custom_rule_gives_its_own_line_and_its_caller(rule, kind):
    @jax.jit
    def f(x):
        harmless = rule(x + 1)
        return (harmless + rule(x)).sum()  # @caller

    jax.make_jaxpr(jax.grad(f))(X)  # JAX remembers what it traced for the user's own step.
    origin = locate_nan(f, X)
    assert (origin.source, origin.direction, origin.index) == (line(kind), "backward", (1,))
    assert origin.within == f"the custom_{kind} {rule.__name__}, which is called at {line('caller')}"


@slow
def test_the_forward_half_of_a_rule():
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (jnp.log(x), None), lambda _, grad: (grad,))  # @half
    origin = locate_nan(f, X)
    assert (origin.source, origin.direction, origin.primitive) == (line("half"), "forward", "log")


def test_an_error_in_a_rule_is_not_taken_for_a_missing_gradient():
    def backward(_, grad):
        raise ValueError("my own error")

    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), backward)
    with pytest.raises(ValueError, match="my own error"):
        locate_nan(lambda x: f(x) + logs(9.0, 1), X)


@slow
def test_it_passes_through_our_ops_to_the_harmful_element():
    def f(x):
        scores = jnp.log(x)  # @scores
        return jaxops.rms_norm(jaxops.softmax(scores, where=np.array([False, True, True, True])))

    assert locate_nan(lambda x: f(x + 0), jnp.array([1.0, 1, 2, 3])) is None
    origin = locate_nan(f, jnp.array([-1.0, 1, -2, 3]))
    assert (origin.source, origin.index) == (line("scores"), (2,))


@slow
def test_a_birth_inside_one_of_our_ops():
    origin = locate_nan(lambda x: jaxops.reduce_sqnorm(x), X * 1e30)  # @op
    assert (origin.source, origin.within, origin.iterations) == (line("op"), "jaxops.reduce_sqnorm", ())
    assert origin.library.startswith(str(Path(jaxops.__file__).parent))


@slow
def test_a_backward_rule_of_ours_and_a_label_out_of_range():
    origin = locate_nan(lambda x: jaxops.rms_norm(x)[0] * 6e4, X.astype(np.float16) / 100)
    assert (origin.direction, origin.within, origin.derivative_of) == ("backward", "jaxops.rms_norm_bp", None)
    assert "label beyond" in locate_nan(jaxops.cross_entropy, X, 3).remedy


@slow
def test_the_user_comes_before_the_library():
    optax = pytest.importorskip("optax")
    origin = locate_nan(lambda x: optax.cosine_similarity(x, x + 1), X * 0)  # @optax
    assert origin.source == line("optax")
    assert f"{os.sep}optax{os.sep}" in origin.library


def test_a_nan_is_traced_to_its_overflow_in_the_dtype_given():
    def f(x):
        squares = x * x  # @squares
        return squares / squares.sum()  # @shares

    origin = locate_nan(f, X.astype(np.float16) * 100)
    assert (origin.source, origin.dtype, origin.operands) == (line("squares"), "float16", (400, 400))
    assert origin.notes == (f"It becomes NaN at {line('shares')}, in div(inf, inf).",)
    assert "65504" in origin.remedy


@slow
def test_an_overflow_is_blamed_before_the_mask_that_it_meets():
    origin = locate_nan(lambda mask, x: jax.nn.softmax(mask + jnp.exp(x)), np.array([0, 0, -np.inf]), X * 80)
    assert (origin.primitive, origin.index) == ("exp", (2,))


@slow
@pytest.mark.parametrize("given", ["literal", "argument", "closed over"])
def test_a_mask_of_infinities_is_blamed_for_nothing(given):
    def attempt(seen):
        mask = np.where(seen, 0, -np.inf).astype(np.float32)

        def f(x, argument):
            own = {"literal": jnp.where(seen, 0, -jnp.inf), "argument": argument, "closed over": mask}[given]
            return jax.nn.softmax(x + own)  # @softmax

        return locate_nan(f, X, mask)

    assert attempt(np.tri(3, dtype=bool)) is None
    origin = attempt(np.tri(3, dtype=bool)[[1, 0, 2]] & [False, True, True])
    assert (origin.source, origin.index[0], origin.argument) == (line("softmax"), 1, None)
    assert "jaxops.softmax" in origin.remedy


def test_an_argument_is_named_by_its_harmful_element():
    batch = {"rows": [X, np.array([np.nan, 1, np.nan], np.float32)]}
    origin = locate_nan(lambda batch: batch["rows"][1][1:].sum(), batch)
    assert (origin.primitive, origin.argument, origin.index) == ("argument", "batch['rows'][1]", (2,))
    assert str(origin).startswith("batch['rows'][1][2] is already NaN")


@slow
def test_other_arrays_that_already_hold_one():
    table = {"scale": np.array([1, np.inf, 1], np.float32)}
    assert locate_nan(lambda x: x + table["scale"], X).argument == "table['scale']"
    assert locate_nan(lambda x, y: x + y, X, kwargs={"y": table["scale"]}).argument == "y"
    assert locate_nan(lambda x, y: x + y, X, np.nan, argnums=0).argument == "y"
    assert locate_nan(lambda x: x, table["scale"]).index == (1,)
    assert locate_nan(lambda x: jnp.nan, X).primitive == "constant"


@slow
def test_a_nan_that_a_function_writes_for_one_that_it_found():
    assert locate_nan(lambda x: jnp.median(jnp.log(x - 0.5)), X).primitive == "log"
    assert locate_nan(lambda x: jnp.where(x > 0, x, jnp.nan), X).primitive == "select_n"


def distances(x):
    return jnp.sqrt(((x[:, None] - x) ** 2).sum(-1))


ZERO, LARGE, NONE = X * 0, X * 80, X > 9
# The faulty function, its argument, an op that the remedy must name, and that op's use, which must then be finite.
CAUSES = {
    "norm": (jnp.linalg.norm, ZERO, "reduce_norm2", lambda op, x: op(x)),
    "unit vector": (lambda x: x / jnp.linalg.norm(x), ZERO, "l2_normalize", lambda op, x: op(x)),
    "rsqrt": (lambda x: x * lax.rsqrt((x * x).sum()), ZERO, "l2_normalize", lambda op, x: op(x)),
    "distances": (distances, X[:, None], "pairwise_distances", lambda op, x: op(x, x)),
    "deviation": (jnp.std, ZERO, "reduce_stdev", lambda op, x: op(x)),
    "standardised": (lambda x: (x - x.mean()) / x.std(), ZERO, "layer_norm", lambda op, x: op(x)),
    "logsumexp": (lambda x: jnp.log(jnp.exp(x).sum()), LARGE, "reduce_logsumexp", lambda op, x: op(x)),
    "underflow": (lambda x: jnp.log(jnp.exp(x).sum()), X - 200, "reduce_logsumexp", lambda op, x: op(x)),
    "softplus": (lambda x: jnp.log1p(jnp.exp(x)), LARGE, "softplus", lambda op, x: op(x)),
    "log of softmax": (lambda x: jnp.log(jax.nn.softmax(x)), LARGE, "log_softmax", lambda op, x: op(x)),
    "empty": (lambda x: jax.nn.softmax(jnp.where(NONE, x, -np.inf)), X, "softmax", lambda op, x: op(x, where=NONE)),
    "mean": (lambda x: (x * NONE).sum() / jnp.sum(NONE), X, "reduce_mean", lambda op, x: op(x, where=NONE)),
    "half": (lambda x: x * x / (x * x).mean(), LARGE.astype(np.float16), "rms_norm", lambda op, x: op(x)),
    "ties": (lambda x: jnp.linalg.eigh(x)[1], np.eye(3, dtype=np.float32), "sqrtm", lambda op, x: op(x)),
}


@slow
@pytest.mark.parametrize(("f", "x", "name", "use"), CAUSES.values(), ids=CAUSES)
def test_the_op_that_a_remedy_names_is_right_there(f, x, name, use):
    remedy = locate_nan(f, x).remedy
    assert name in (named := re.findall(r"jaxops\.(\w+)", remedy))
    assert set(named) <= set(jaxops.__all__)
    value, gradient = jax.value_and_grad(lambda x: use(getattr(jaxops, name), x).sum())(x)
    assert np.isfinite(value)
    assert np.isfinite(gradient).all()


@slow
def test_an_index_out_of_range_and_a_bad_matrix():
    assert "out of range" in locate_nan(lambda x: jnp.take(x, jnp.array([1, 7])), X).remedy
    assert locate_nan(lambda x: jnp.linalg.cholesky(jnp.diag(x - 2)), X).primitive == "cholesky"
    assert locate_nan(lambda x: jnp.linalg.cholesky(jnp.diag(jnp.sqrt(x - 0.5))), X).primitive == "sqrt"


@slow
@pytest.mark.parametrize(
    ("f", "x"),
    [
        (lambda x: (x > 0).astype(x.dtype) * jnp.log(x), X - 2),
        (lambda x: jnp.log(jnp.exp(x)), LARGE),
        (lambda x: jnp.log(1 - x.astype(jnp.bfloat16).astype(jnp.float32)), np.float32(0.9999)),
    ],
)
def test_one_that_xla_may_hide_is_found(f, x):
    assert not np.isfinite(f(jnp.asarray(x))).all()
    origin = locate_nan(f, x)
    assert origin.primitive in ("log", "exp")
    compiled = jax.jit(lambda x: (f(x), jax.grad(lambda x: f(x).sum())(x)))(x)
    assert ("only op by op" in str(origin.notes)) == np.isfinite(compiled).all()


@slow
def test_a_product_with_a_boolean_mask_hides_what_it_hides_in_jax():
    def f(x, y):
        return ((x > 0) * jnp.log(x)).sum() + jnp.sqrt(y)

    assert np.isfinite(f(jnp.asarray(X - 2), 1.0))
    assert locate_nan(f, X - 2, 1.0, argnums=1) is None
    assert locate_nan(f, X - 2, -1.0).primitive == "sqrt"


@slow
def test_one_that_only_the_compiled_program_has():
    def f(x, y):
        return jnp.sqrt(x * x - y * y + 1e-30)  # @fused

    x = jnp.linspace(0.1, 1, 16)
    assert np.isfinite(f(x, x)).all()
    if np.isfinite(jax.jit(f)(x, x)).all():
        pytest.skip("this backend has no fused multiply-add")
    origin = locate_nan(f, x, x)
    assert (origin.source, origin.primitive) == (line("fused"), "sqrt")
    assert "only in compiled code" in origin.notes[0]


@slow
@pytest.mark.parametrize(("bad_runs", "blamed"), [(1, "jit"), (2, "scan")])
def test_one_that_no_replay_repeats_is_still_reported(bad_runs, blamed):
    runs = []

    def flaky(x):
        runs.append(1)
        return np.float32("nan" if len(runs) <= bad_runs else 1)

    origin = locate_nan(lambda x: lax.map(lambda x: jax.pure_callback(flaky, x, x), x), X[:1])
    assert origin.primitive == blamed
    assert "does not give the same result each time" in origin.notes[-1]


def test_a_finite_step_runs_once():
    runs = []

    def f(x):
        jax.debug.callback(lambda: runs.append(1))
        return jnp.where(x > 0, x, 0) + jnp.exp(jnp.where(x > 0, x, -jnp.inf))

    assert locate_nan(f, X) is None
    jax.effects_barrier()
    assert runs == [1]


@slow
def test_an_opaque_call_is_named_unless_it_only_passes_one_on():
    def kernel(x, out):
        out[...] = jnp.log(x[...])

    calls = {
        "pallas_call": lambda x: pl.pallas_call(kernel, jax.ShapeDtypeStruct((3,), x.dtype), interpret=True)(x),
        "pure_callback": lambda x: jax.pure_callback(lambda x: np.where(x > 0, x, np.float32("nan")), x, x),
    }
    for name, call in calls.items():
        origin = locate_nan(call, X)
        assert (origin.primitive, origin.index) == (name, (1,))
        assert "cannot be looked into" in origin.within
        assert locate_nan(lambda x, call=call: call(jnp.sqrt(x - 0.5)), X).primitive == "sqrt"


@slow
@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
def test_the_replay_draws_the_same_numbers(make):
    def step(key, _):
        key, own = jax.random.split(key)
        return key, 2 + jax.random.normal(own, (5,))

    drawn = np.asarray(lax.scan(step, make(0), length=40)[1])
    origin = locate_nan(
        lambda x, key: lax.scan(lambda k, _: (step(k, _)[0], jnp.log(x * step(k, _)[1])), key, length=40)[1],
        1.0,
        make(0),
    )
    assert [*origin.iterations, *origin.index] == np.argwhere(drawn < 0)[0].tolist()
    np.testing.assert_allclose(origin.operands[0], drawn[drawn < 0][0], atol=1e-5)


@slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_arguments_and_shard_map(axis_type):
    grid = mesh(axis_type, a=2, b=2)
    x = jax.device_put(jnp.ones((4, 6)).at[1, 5].set(0), NamedSharding(grid, P("a", "b")))

    def body(x):
        x = lax.all_gather(lax.map(guarded_once, x), "b", axis=1, tiled=True)
        return lax.psum(jaxops.silu(x).sum(), ("a", "b"))

    mapped = jax.shard_map(body, mesh=grid, in_specs=P("a", "b"), out_specs=P())
    assert locate_nan(lambda x: jaxops.silu(guarded_once(x)), x).index == (1, 5)
    inside = locate_nan(mapped, x)
    assert (inside.source, inside.iterations, inside.index) == (line("root"), (1,), (0, 1, 2))
    before = locate_nan(lambda x: mapped(1 / x), x)
    assert (before.primitive, before.index) == ("div", (1, 5))


@slow
def test_complex_numbers_and_float64(x64):
    origin = locate_nan(lambda x: jnp.abs(jnp.fft.fft(jnp.log(x))), X.astype(np.complex128))
    assert (origin.primitive, origin.index, origin.dtype) == ("log", (1,), "complex128")
    assert locate_nan(jnp.exp, LARGE.astype(np.float64)) is None


@slow
def test_stretches_run_again_to_the_same_end(monkeypatch):
    def f(x):
        return jnp.cumsum(jnp.tanh(guarded_once(x * 2)) * x)

    whole = locate_nan(f, X)
    monkeypatch.setattr(program, "_STRETCH_BYTES", 20)
    assert str(locate_nan(f, X)) == str(whole)


@slow
def test_only_the_chosen_gradients_count():
    def f(weights, x, name):
        return jnp.sqrt(weights["a"] + 1) + jnp.sqrt(x), {"loss": jnp.log(x), "count": 3}

    arguments = {"a": X}, X, "a string"
    assert locate_nan(f, *arguments, has_aux=True).reaches == "gradient of x[1] = inf"
    assert locate_nan(f, *arguments, has_aux=True, argnums=0) is None
    assert locate_nan(f, *arguments, has_aux=True, wrt="a") is None
    assert locate_nan(f, *arguments, argnums=()).reaches == "value[1]['loss'][1] = -inf"


def test_it_works_under_debug_nans():
    with jax.debug_nans(True), jax.debug_infs(True):
        assert locate_nan(guarded_once, X).source == line("root")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: locate_nan(X), TypeError, "f must be callable, got ndarray"),
        (lambda: locate_nan(jnp.sin, X, kwargs=[1]), TypeError, "kwargs must map names"),
        (lambda: locate_nan(jnp.sin, X, argnums=1), ValueError, "argnums=1 is out of range"),
        (lambda: locate_nan(jnp.sin, X, argnums="x"), TypeError, "argnums must be an integer"),
        (lambda: locate_nan(lambda x: x, X, wrt="w"), ValueError, "wrt='w' is in no path"),
        (lambda: locate_nan(jnp.sin, X, has_aux=True), TypeError, "with has_aux, f must return a pair"),
        (lambda: locate_nan(jnp.argmax, X), ValueError, "f must return at least one floating-point array"),
        (lambda: locate_nan(lambda x: x if x[0] else -x, X), TypeError, "f must work under jax.jit"),
        (lambda: jax.make_jaxpr(lambda x: locate_nan(lambda y: y, x))(X), TypeError, "y is a tracer"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=f"^locate_nan: {message}"):
        call()


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_only_at_a_terminal_and_is_erased(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr(_progress, "_PATIENCE", 0.001)
    with _progress.Progress("search") as progress:
        progress("replaying op", 1200, 3400)
        deadline = time.monotonic() + (30 if is_terminal else 0.05)
        while "3,400" not in stream.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)
    pattern = r"(?s).*\rsearch \[\d+ s\]: replaying op 1,200 of 3,400 *\r +\r" if is_terminal else ""
    assert re.fullmatch(pattern, stream.getvalue())
