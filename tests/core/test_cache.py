"""An option that changes in every eager call leaves only so much behind, and one that comes again is kept."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.backend import get_backend

import jaxops
from jaxops._core import cache
from jaxops._core.closure import opened
from tests.core.test_compilation import compilations
from tests.ops.support import assert_close

X = np.float32([3, 4])


def test_a_schedule_is_forgotten_and_the_options_of_a_deep_model_are_not():
    programs, made = cache.Programs(), []

    def use(keys, *, fleeting=True):
        made.clear()
        for key in keys:
            if key not in programs:
                made.append(programs.keep(key, key, fleeting=fleeting))
        return len(made)

    assert [use(range(-300, 0), fleeting=False) for _ in range(2)] == [300, 0]
    assert [use(range(100)) for _ in range(3)][2] == 0
    use(range(1000, 3000))
    assert len(programs) <= 400 + cache._ON_TRIAL
    assert use(range(-300, 0)) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        lambda t: jaxops.rms_norm(X, eps=t),
        lambda t: jax.grad(lambda x: jaxops.rms_norm(x, eps=t)[0])(X),
        lambda t: jaxops.matrix_function(np.eye(1), lambda w: t * w),
        lambda t: jaxops.execute("lstsq", [X[:, None], X[:, None]], targs=[t]),
    ],
    ids=["eager", "gradient", "function", "table"],
)
def test_a_dropped_program_is_freed(call, monkeypatch, request):
    def programs_after(t):
        jax.block_until_ready(call(t + len(request.node.name)))
        gc.collect()
        return len(get_backend().live_executables())

    monkeypatch.setattr(cache, "_ON_TRIAL", 1)
    counts = [programs_after(t) for t in (0.1, 0.2, 0.3)]
    assert counts[2] <= counts[0]


def test_a_new_limit_and_an_equal_function_compile_nothing():
    def step(limit):
        return jaxops.clip_by_global_norm(X, limit)[0], jaxops.matrix_function(np.eye(1), lambda w: jax.nn.relu(w))

    step(1.0)
    with compilations() as events:
        clipped = [step(limit)[0] for limit in (2.5, 10, np.float32(0.5), np.inf)]
    assert not events
    assert_close(clipped, [X / 2, X, X / 10, X], 1e-6)


def test_functions_share_a_program_only_if_nothing_tells_them_apart():
    def with_slope(slope):
        f = jax.custom_jvp(lambda w: jnp.round(w))
        f.defjvps(lambda t, _, w: t * slope(w))
        return f

    def with_pullback(slope):
        f = jax.custom_vjp(lambda w: jnp.round(w))
        f.defvjp(lambda w: (f(w), None), lambda _, grad: (slope * grad,))
        return f

    for make in [
        lambda t: lambda w: w * np.float32(1 + t * 2**-23),
        lambda t: lambda w: w**t,
        lambda t: jax.jit(lambda w: (w * (t * X)).sum()),
        lambda t: lambda w: jax.lax.cond(w > 0, lambda: w, lambda: w * t),
        lambda t: with_slope(lambda w: (t * X * w).sum()),
        lambda t: with_slope(with_slope(lambda w: t)),
        with_pullback,
    ]:
        first, same, other = (opened(make(t), [np.float32], jnp.asarray).function for t in (2, 2, 3))
        assert first == same != other
