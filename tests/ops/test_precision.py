"""Every op in half precision beside plain JAX, and under the caller's precision for matrix products."""

import contextlib
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.ops.records import timed
from tests.ops.support import DIFFERENTIABLE, HURRY, for_each

ELEMENTS = 2**14


def _results(call, function, grad, directions, *arrays):
    """The value, the gradients and a tangent."""

    def of_floats(*floats):
        return function(*(dict(zip(call.floats, floats, strict=True)).get(i, x) for i, x in enumerate(arrays)))

    floats = [arrays[i] for i in call.floats]
    out, pullback = jax.vjp(of_floats, *floats)
    return [out, *pullback(grad.astype(out.dtype)), jax.jvp(of_floats, floats, directions)[1]]


def _shifted(call, offset, shifted, dtype):
    """An upstream gradient, directions and the arrays, of which some share an offset."""
    rng = np.random.default_rng(1)
    grad = rng.standard_normal(jax.eval_shape(call.op, *call.arrays).shape)
    directions = [rng.standard_normal(call.arrays[i].shape) for i in call.floats]
    return _cast([grad, directions, *(x + offset if i in shifted else x for i, x in enumerate(call.arrays))], dtype)


def _cast(tree, dtype):
    return jax.tree.map(lambda x: x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree)


def _rounded(tree, dtype):
    """Round as a CPU or TPU does, which unlike NumPy flushes what is subnormal in float32 to 0."""
    return _cast(jax.tree.map(lambda x: np.where(abs(x) < np.finfo(np.float32).tiny, 0, x), tree), dtype)


def _errors(found, exact):
    pairs = zip(_cast(jax.device_get(found), float), exact, strict=True)
    return np.array([np.linalg.norm(np.where(x == y, 0, x - y)) for x, y in pairs])


@for_each(DIFFERENTIABLE, quick=())
@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.slow)])
def test_inputs_that_share_an_offset_cost_at_most_three_times_the_error_of_plain_jax(record, dtype):
    """Where plain JAX has no such op, or none in this dtype, the measure is what rounding the exact results costs."""
    case, dtype = timed(record), jnp.dtype(dtype)
    call = record.enlarged(case, ELEMENTS) if case else record
    ours = plain = jax.jit(partial(_results, call, call.op), compiler_options=HURRY)
    if case and case.plain and case.autodiff:
        plain = jax.jit(partial(_results, call, call.using(case.plain)), compiler_options=HURRY)
    subsets, judged = {tuple(call.floats), tuple(call.floats[1:]), *((i,) for i in call.floats)}, 0
    for offset, shifted in [(0, ()), *((offset, some) for offset in (8, 100) for some in sorted(subsets) if some)]:
        arguments = _shifted(call, offset, shifted, dtype)
        with jax.enable_x64():
            exact = jax.device_get(ours(*_cast(arguments, float)))  # which other tests hold to NumPy's
        with np.errstate(all="ignore"):
            allowed = _errors(_rounded(exact, dtype), exact)
            if not np.isfinite(allowed).all():  # as in a long product
                continue
            with contextlib.suppress(NotImplementedError, TypeError, ValueError):
                allowed = np.maximum(allowed, _errors(plain(*arguments), exact)) if plain is not ours else allowed
            found, sizes = _errors(ours(*arguments), exact), _errors(jax.tree.map(np.zeros_like, exact), exact)
        assert np.isfinite(found).all(), (offset, shifted)
        assert not (found > 3 * allowed + 1e-6 * sizes).any(), (offset, shifted, found / allowed)
        judged += 1
    assert judged


@for_each(DIFFERENTIABLE, quick=("dot_product_attention", "linear_cross_entropy", "conv dense"))
def test_a_matmul_precision_that_is_set_inside_the_loss_reaches_every_derivative(record):
    def loss(*floats):
        with jax.default_matmul_precision("highest"):
            arrays = dict(enumerate(record.narrow)) | dict(zip(record.floats, floats, strict=True))
            return jnp.sin(record.op(*arrays.values())).sum()

    def derivatives(*floats):
        gradients = jax.grad(loss, range(len(floats)))
        return jax.jvp(gradients, floats, floats), jax.grad(lambda x: jax.jvp(loss, x, x)[1])(floats)

    exported = jax.export.export(jax.jit(derivatives), platforms=["cuda"])(*(record.narrow[i] for i in record.floats))
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", exported.mlir_module())
    assert [line for line in products if "HIGHEST" not in line] == []
    assert products or not re.search("attention|linear_(cross|log|div)|^conv", record.name)
