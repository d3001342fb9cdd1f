"""Whole methods for one platform, and kernels with effects."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from jax.experimental import pallas as pl
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.pallas import tpu as pltpu

from jaxops._core.method import Implementation, Method
from jaxops._core.sealed import calling_back
from tests.core.toys import toy

HERE = {"gpu": "cuda"}.get(jax.default_backend(), jax.default_backend())
CUBE = Method(lambda x: (x**3, x**2), lambda x, grad, saved: 3 * saved * grad, residuals=lambda x: x**2)
# Off by one, with residuals of another structure, and with nothing for JAX to differentiate.
FAST = Method(
    lambda x: jax.lax.stop_gradient((x**3 + 1, {"slope": 3 * x**2 + 1, "count": jnp.arange(5)})),
    lambda x, grad, saved: jax.lax.stop_gradient(saved["slope"] * grad),
    residuals=True,
)


def cube(*implementations):
    return toy(CUBE.but(implementations=implementations))


@pytest.mark.parametrize(("platform", "off"), [(HERE, 1), ("rocm", 0)])
def test_an_implementation_takes_its_other_derivatives_from_the_plain_method(platform, off):
    op, bp = cube(Implementation(platform, FAST))

    def results(x):
        higher = (outer(inner(op))(x) for outer in (jax.jacfwd, jax.grad) for inner in (jax.jacfwd, jax.grad))
        return *jax.value_and_grad(op)(x), bp(x, 1.0), jax.jacfwd(op)(x), *higher

    assert jax.jit(results)(2.0) == (8 + off, 12 + off, 12 + off, 12, 12, 12, 12, 12)


def test_the_first_implementation_for_the_platform_runs():
    other = FAST.but(kernel=lambda x: (0 * x, None))
    op, _ = cube(Implementation("rocm", other), Implementation(HERE, FAST), Implementation(HERE, other))
    assert op(1.0) == 2


def test_an_exported_program_takes_the_plain_method():
    op, _ = cube(Implementation(HERE, FAST))
    function, x = jax.jit(jax.vmap(jax.value_and_grad(op))), jnp.array([2.0])
    assert function(x) == (9, 13)
    assert jax.export.export(function)(x).call(x) == (8, 12)
    wavy = Method(lambda x: jnp.sin(x), lambda x, grad: jnp.sin(x) * grad)
    hessian = jax.jit(jax.hessian(cube(Implementation(HERE, wavy))[0]))
    assert "sine" not in jax.export.export(hessian)(2.0).mlir_module()


def test_the_platform_is_the_one_that_the_program_is_compiled_for():
    op, _ = cube(Implementation("tpu", FAST.but(kernel=lambda x: (jnp.sin(x), None))))
    programs = (jax.jit(op).trace(1.0).lower(lowering_platforms=(name,)).as_text() for name in ("cpu", "tpu"))
    assert ["stablehlo.sine" in text for text in programs] == [False, True]


def test_the_kernel_of_an_implementation_runs_once_under_a_scan():
    runs = []

    def kernel(x):
        jax.debug.callback(lambda: runs.append(1))
        return FAST.kernel(x)

    op, _ = cube(Implementation(HERE, FAST.but(kernel=kernel)))
    assert jax.jit(jax.grad(lambda x: jax.lax.scan(lambda x, _: (op(x), None), x, length=2)[0]))(1.0) == 4 * 13
    jax.effects_barrier()
    assert len(runs) == 2


def test_an_implementation_may_need_to_know_its_devices():
    """As cuDNN's attention does."""
    same = custom_partitioning(lambda x: x)
    same.def_partition(partition=None, sharding_rule="->")
    same = calling_back(same)
    op, bp = cube(Implementation(HERE, Method(lambda x: x**3 * same(1.0), lambda x, grad: 3 * x**2 * grad * same(1.0))))
    for function, expected in [
        (op, 8),
        (jax.grad(op), 12),
        (lambda x: bp(x, grad=1.0), 12),
        (jax.jacfwd(op), 12),
        (jax.hessian(op), 12),
        (lambda x: jax.vmap(jax.grad(jax.checkpoint(op)))(x[None])[0], 12),
    ]:
        assert jax.jit(function)(2.0) == expected


def test_effects_happen_in_order_even_if_no_result_is_used():
    log = []

    def noted(word, x):
        io_callback(lambda: log.append(word), None, ordered=True)
        return x

    op, _ = toy(Method(lambda x: noted("kernel", x), lambda x, grad: noted("rule", grad)))

    @jax.jit
    def step(x):
        jax.grad(op)(noted("before", x))
        noted("after", x)

    step(1.0)
    jax.effects_barrier()
    assert log == ["before", "kernel", "rule", "after"]


@pytest.mark.slow
def test_a_pallas_kernel_runs_under_the_simulator():
    def product(a, b):
        def kernel(a, b, out):
            out[...] = a[...] * b[...]

        return pl.pallas_call(kernel, jax.ShapeDtypeStruct(a.shape, a.dtype), interpret=pltpu.InterpretParams())(a, b)

    simulated = Method(lambda x: product(x, x), lambda x, grad: 2 * product(x, grad))
    square = Method(jnp.square, lambda x, grad: 2 * x * grad, implementations=(Implementation(HERE, simulated),))
    x = np.arange(8 * 128, dtype=np.float32).reshape(8, 128) % 7
    for op, _ in map(toy, (simulated, square)):
        value, gradient = jax.jit(jax.value_and_grad(lambda x, op=op: op(x).sum()))(x)
        assert value == (x**2).sum()
        np.testing.assert_array_equal(gradient, 2 * x)
    np.testing.assert_array_equal(jax.jit(lambda x: jax.jvp(op, (x,), (x,))[1])(x), 2 * x**2)
