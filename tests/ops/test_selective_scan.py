"""What is particular to `selective_scan`. `test_sequences.py` holds the convention that the scans share."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._core import backend
from jaxops.backward import sequence as backward
from jaxops.forward import sequence as forward
from tests.ops.records import mamba
from tests.ops.support import HURRY, assert_close, run, seeds, slope, temporary_bytes

NAMES = "x", "dt", "a", "b", "c", "initial"


@pytest.fixture
def no_rerun(monkeypatch):
    """The stepwise rerun would hide a span that gives NaN. The shapes that these tests use are theirs alone."""
    for module in (forward, backward):
        monkeypatch.setattr(module, "repaired", lambda results, *_: results)


def _arrays(rng, batch, length, channels=7, states=3):
    steps = (*batch, length)
    x, b, c = (rng.normal(size=(*steps, size)) for size in (channels, states, states))
    dt, a = np.exp(rng.uniform(-5, 0, x.shape)), -rng.uniform(0.1, 4, (channels, states))
    return [np.float32(y) for y in (x, dt, a, b, c, rng.normal(size=(*batch, channels, states)))]


def _op(x, dt, a, b, c, initial, segment_ids=None):
    return jaxops.selective_scan(x, dt, a, b, c, initial=initial, segment_ids=segment_ids)


@partial(jax.jit, compiler_options=HURRY)
def _pulled(arrays, ids, grads):
    results, pullback = jax.vjp(lambda *arrays: _op(*arrays, ids), *arrays)
    return results, pullback(tuple(g.astype(y.dtype) for g, y in zip(grads, results, strict=True)))


def _gradients(arrays, ids, grads):
    """Those of the float64 recurrence, by autodiff. A rate of -inf is one of -1e200."""

    def step(a, state, own):
        x, dt, b, c, fresh = own
        state = jnp.where(fresh, 0, jnp.exp(dt[:, None] * a) * state) + jnp.outer(dt * x, b)
        return state, state @ c

    def row(x, dt, a, b, c, state, ids):
        def marked(carry, own):
            (state, last), (*own, now) = carry, own
            after, out = step(a, state, (*own, (last >= 0) & (now != last)))
            return (jnp.where(now < 0, state, after), jnp.where(now < 0, last, now)), jnp.where(now < 0, 0, out)

        (final, _), out = jax.lax.scan(marked, (state, -1), (x, dt, b, c, ids))
        return out, final

    with jax.enable_x64():
        ids = np.zeros(arrays[0].shape[:-1], int) if ids is None else ids
        rows = jnp.vectorize(row, signature="(t,d),(t,d),(d,n),(t,n),(t,n),(d,n),(t)->(t,d),(d,n)")
        wide = [np.maximum(np.float64(x), -1e200) for x in arrays]
        return jax.device_get(
            run(lambda wide, ids, grads: jax.vjp(lambda *xs: rows(*xs, ids), *wide)[1](grads), wide, ids, grads)
        )


def _check(arrays, ids=None, tolerance=2e-5):
    rng = np.random.default_rng(0)
    grads = tuple(rng.choice([-1.5, -1.0, 0.75, 2.0], arrays[i].shape) for i in (0, 5))
    results, gradients = _pulled(arrays, ids, grads)
    expected = *mamba.selective_scan(*map(np.float64, arrays), ids), *_gradients(arrays, ids, grads)
    for name, found, exact in zip(("y", "final", *NAMES), (*results, *gradients), expected, strict=True):
        assert_close(found, exact, tolerance, name)
    return results, gradients


def _ids(*edges, length=70):
    return np.searchsorted(edges, np.arange(length), "right")


@pytest.mark.parametrize("decay", ["mild", "-1.5 throughout", "one of -1e9", "a of -1e9", "a of -inf"])
def test_any_decay_is_exact_without_the_stepwise_rerun(decay, tuning, no_rerun):
    _, dt, a, *_ = arrays = _arrays(np.random.default_rng(0), (2,), 70)
    ids = np.stack([_ids(), _ids(30)])
    ids[1, [0, 13, 14, 69]] = -1
    if decay == "-1.5 throughout":
        dt[:], a[:] = 0.5, -3
    elif decay == "one of -1e9":
        arrays[0][:, 20], dt[:, 20], a[:] = 1e-9, 1e9, -1
    elif decay != "mild":
        a[1], a[4, 2] = (float(decay.removeprefix("a of ")),) * 2
    gradients = _check(arrays, ids)[1]
    assert not np.asarray(gradients[2])[a < -1e8].any()


def test_boundaries_on_and_beside_the_edges_of_spans(tuning, no_rerun):
    """A CPU cuts 70 steps into spans of 14, and an accelerator into groups of 4."""
    arrays = _arrays(np.random.default_rng(1), (2,), 70)
    for first, second in [((14, 40), (8, 56)), ((13, 39), (15, 41)), ((13, 14, 15, 39, 40, 41), range(70))]:
        _check(arrays, np.stack([_ids(*first), _ids(*second)]))


@pytest.mark.slow
@pytest.mark.parametrize("length", [0, 1, 4, 5, 16, 17, 32, 33])
def test_lengths_on_both_sides_of_each_span(length, tuning, no_rerun):
    _check(_arrays(np.random.default_rng(length), (), length))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(3, 19, 150, 16), (23, 5, 21, 9), (1, 18, 70, 33)])
def test_tiles_that_overlap_count_each_place_once(shape, no_rerun):
    rng = np.random.default_rng(2)
    _check(_arrays(rng, shape[:1], *shape[1:]), rng.integers(-1, 2, shape[:2]))


@pytest.mark.slow
def test_several_spans_of_an_accelerator(monkeypatch, no_rerun):
    """They have 24 steps, and the last repeats one. Otherwise only a far larger call has more than one."""
    monkeypatch.setattr("jaxops.ops.selective_scan._ELEMENTS", 1)
    arrays = _arrays(np.random.default_rng(1), (2,), 71)
    arrays[2][0] = -np.inf
    with backend.forced("accelerator"):
        for first, second in [((24, 48), (47,)), ((23, 49), (25, 47, 48))]:
            _check(arrays, np.stack([_ids(*first, length=71), _ids(*second, length=71)]))


@seeds(1, 4)
def test_random_calls_follow_the_recurrence(seed, tuning, no_rerun):
    rng = np.random.default_rng(seed)
    batch, length = [(), (3,), (2, 2)][seed % 3], int(rng.integers(2, 140))
    arrays = _arrays(rng, batch, length, *rng.integers(1, 40, 2).tolist())
    arrays[2][rng.random(arrays[2].shape) < 0.1] = -np.inf
    ids = np.where(rng.random((*batch, length)) < 0.2, -1, (rng.random((*batch, length)) < 0.05).cumsum(-1))
    _check(arrays, ids if seed % 2 else None)


@pytest.mark.slow
def test_bfloat16_inputs_with_float32_step_sizes_and_rates(tuning):
    arrays = _arrays(np.random.default_rng(3), (2,), 150)
    for i in (0, 3, 4):
        arrays[i] = arrays[i].astype(jnp.bfloat16)
    (y, final), gradients = _check(arrays, tolerance=4e-3)
    assert [x.dtype for x in (y, final, *gradients)] == [arrays[0].dtype, np.float32, *(x.dtype for x in arrays)]
    assert_close(final, mamba.selective_scan(*map(np.float64, arrays))[1], 2e-6)


@pytest.mark.slow
def test_tangents_and_second_derivatives_beside_a_rate_of_minus_infinity(tuning, no_rerun, x64):
    rng = np.random.default_rng(4)
    arrays, ids = list(map(np.float64, _arrays(rng, (2,), 19, 140, 8))), rng.integers(-1, 2, (2, 19))
    arrays[2][0] = -np.inf
    directions = [3 * rng.normal(size=x.shape) for x in arrays]

    def both(*arrays):
        (y, final), pullback = jax.vjp(lambda *arrays: _op(*arrays, ids), *arrays)
        return y, final, *pullback((jnp.cos(y), final))

    compiled = jax.jit(both, compiler_options=HURRY)

    def moved(i, step):
        return compiled(*(x + step * d for x, d in zip(arrays, directions, strict=True)))[i]

    for i, tangent in enumerate(run(lambda *given: jax.jvp(both, *given)[1], arrays, directions)):
        assert_close(tangent, slope(lambda step, i=i: moved(i, step), 0, 1, 1e-7), 1e-5, str(i))


def test_a_step_of_size_0_keeps_the_state_whatever_the_rate():
    x, dt, a, b, c, initial = _arrays(np.random.default_rng(5), (), 1)
    np.testing.assert_array_equal(_op(x, 0 * dt, a * np.inf, b, c, initial)[1], initial)


@pytest.mark.slow
def test_the_gradient_of_x_alone_makes_no_states(tuning):
    arrays = _arrays(np.random.default_rng(6), (), 256, 256, 16)

    def flops(*argnums):
        gradient = jax.grad(lambda *arrays: _op(*arrays)[0].sum(), argnums)
        return jax.jit(gradient).lower(*arrays).compile(HURRY).cost_analysis()["flops"]

    assert flops(0) < 0.7 * flops(*range(6))


@pytest.mark.slow
def test_the_states_of_all_steps_are_never_held():
    x, b, a = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(4096, 512), (4096, 16), (512, 16)])
    assert temporary_bytes(lambda *arrays: jaxops.selective_scan(*arrays)[0], x, x, a, b, b) < 4 * x.size * 16 / 6
