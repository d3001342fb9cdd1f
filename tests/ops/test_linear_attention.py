"""What is particular to linear attention and the delta rule: strong decays, repeated keys, groups and dtypes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from benchmarks.plain import linear_attention as plain
from jaxops.backward import sequence as backward
from jaxops.forward import sequence as forward
from tests.ops.records import linear_attention as reference
from tests.ops.sequence_support import KINDS, assert_follows_the_recurrence, attention, pulled, upstream
from tests.ops.support import HURRY, assert_close, seeds

pytestmark = pytest.mark.usefixtures("x64")

# Longer than any chunk.
LENGTH = 301
NAMES = [name for name, kind in KINDS.items() if "key" in kind.steps]


@pytest.fixture
def by_chunks_alone(monkeypatch):
    """The stepwise rerun would hide a chunk that gives NaN. No other test has the shapes of those that use this."""
    for module in (forward, backward):
        monkeypatch.setattr(module, "repaired", lambda results, *_: results)


def _error(found, expected):
    return abs(np.float64(found) - expected).max() / abs(expected).max()


def _cast(arrays, dtype):
    """Models keep their gates and their state in float32."""
    return {name: x.astype(dtype if name in ("query", "key", "value") else "float32") for name, x in arrays.items()}


def _edges(kind):
    arrays = _cast(kind.arrays(np.random.default_rng(0), (1,), LENGTH), "float32")
    mild = arrays["log_decay"]
    yield from (arrays | {"log_decay": np.full_like(mild, level)} for level in (-1.5, -30, 0, 0.01))
    for level in (-1e9, -np.inf):
        some = mild.copy()
        some[0, [0, 45, 64, 255], ..., 1:] = level
        yield arrays | {"log_decay": some}


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * (x != "delta_rule")) for x in NAMES])
def test_any_decay_is_exact(name, tuning, by_chunks_alone):
    kind = KINDS[name]
    for arrays in _edges(kind):
        exact = assert_follows_the_recurrence(kind, jax.tree.map(np.float64, arrays))
        found = pulled(kind.op, arrays, {}, upstream(exact[0]))
        assert max(jax.tree.leaves(jax.tree.map(_error, found, exact))) < 5e-5
        # A model's gate would multiply any rounding here by 1e9.
        assert not found[1]["log_decay"][arrays["log_decay"] <= -1e9].any()


@pytest.mark.slow
@pytest.mark.parametrize("decay", ["head", "feature"])
@pytest.mark.parametrize("beta", [1.99, 2.0])
def test_the_same_key_again_and_again_with_beta_near_2(decay, beta, tuning, by_chunks_alone):
    """The system's inverse is then full of numbers near 2, and its power series would pass 1e100."""
    kind = attention(delta=True, decay=decay)
    arrays = kind.arrays(np.random.default_rng(0), (1,), LENGTH)
    arrays["key"][:], arrays["beta"][:], arrays["log_decay"][:] = arrays["key"][:, :1], beta, 0
    arrays = _cast(arrays, "float32")
    exact = assert_follows_the_recurrence(kind, jax.tree.map(np.float64, arrays))
    found = pulled(kind.op, arrays, {}, upstream(exact[0]))
    assert max(jax.tree.leaves(jax.tree.map(_error, found, exact))) < 3e-4


@seeds(1, 16)
def test_random_calls(seed, tuning):
    rng = np.random.default_rng(seed)
    groups, members, length = rng.integers(1, 3), rng.choice([1, 2, 6]), rng.choice([2, 31, 33, 64, 130, 257, 1100])
    sizes = {"groups": groups, "heads": groups * members, "features": tuple(rng.integers(1, 7, 2))}
    kind = attention(delta=seed % 2, decay=[None, "head", "feature"][seed % 3], **sizes)
    arrays = kind.arrays(rng, (1,), length)
    documents = {"segment_ids": np.sort(rng.integers(-1, 4, length))} if rng.random() < 0.5 else {}
    assert_follows_the_recurrence(kind, arrays, **documents)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), [*((name, "bfloat16") for name in NAMES), ("delta_rule", "float16")])
def test_half_precision_is_as_exact_as_the_published_chunks(name, dtype, tuning, by_chunks_alone):
    kind = attention(delta="delta" in name, decay="feature" if "feature" in name else "head", features=(16, 8))
    *arrays, _ = _cast(kind.arrays(np.random.default_rng(0), (1,), 384), jnp.dtype(dtype)).values()
    (grad,) = upstream(arrays[2:3])

    def results(form, arrays):
        def both(*arrays):
            out, pullback = jax.vjp(form, *arrays)
            return out, *pullback(jnp.asarray(grad, out.dtype))

        # A CPU would skip roundings that an accelerator makes.
        found = jax.jit(both, compiler_options=HURRY | {"xla_allow_excess_precision": False})(*arrays)
        return [np.float64(x) for x in found]

    exact = results(plain.recurrent, map(np.float64, arrays))
    forms = lambda *x: kind.op(*x)[0], lambda *x: plain.by_chunks(*x, chunk=32, solver=True)
    for ours, theirs, right in zip(*(results(form, arrays) for form in forms), exact, strict=True):
        assert np.linalg.norm(ours - right) < 1.5 * np.linalg.norm(theirs - right)


@pytest.mark.parametrize("length", [1, 5])
def test_the_outputs_keep_their_dtype_and_the_state_is_wide(length):
    x, gate = jax.ShapeDtypeStruct((length, 2, 4), "bfloat16"), jax.ShapeDtypeStruct((length, 2), "float32")
    for results in (
        jax.eval_shape(jaxops.delta_rule, x, x, x, gate, gate),
        jax.eval_shape(jaxops.linear_attention, x, x, x),
    ):
        assert [result.dtype for result in results] == ["bfloat16", "float32"]


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(6, 1), (1, 1, 4, 5), (2, 6, 4, 1)], ids=str)
def test_gates_broadcast(shape):
    rng = np.random.default_rng(0)
    arrays = KINDS["delta_rule"].arrays(rng, (2,), 6) | {
        "beta": rng.random(4),
        "log_decay": -np.array(rng.random(shape)),
    }
    assert_follows_the_recurrence(KINDS["delta_rule"], arrays)


def test_a_scale_replaces_the_default():
    arrays = KINDS["delta_rule"].arrays(np.random.default_rng(0), (), 1)
    assert_close(jaxops.delta_rule(**arrays, scale=-3)[0], reference.delta_rule(**arrays, scale=-3)[0], 1e-12)


@pytest.mark.slow
def test_a_gate_of_0_clears_a_state_that_has_overflowed():
    ones, value = np.ones((4, 1, 1)), np.array([np.inf, 1, 2, 3]).reshape(4, 1, 1)
    out, final = jaxops.linear_attention(ones, ones, value, [[0], [0], [-np.inf], [0]])
    assert (out.ravel().tolist(), final.item()) == ([np.inf, np.inf, 2, 5], 5)
