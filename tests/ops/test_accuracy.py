"""Long sums, outliers and results near 0, in float32 beside float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._core import backend
from jaxops._numerics import product
from tests.ops.support import check, run

N = 4_000_000


@pytest.mark.parametrize(
    "total",
    [
        lambda x, ids: jaxops.segment_sum(x, ids, 3),
        lambda x, ids: jaxops.segment_mean(x, ids, 3) * N,
        lambda x, ids: jaxops.scatter_add(jnp.zeros(3), ids, x),
        lambda x, ids: -jaxops.scatter_sub(jnp.zeros(3), ids, x),
        lambda x, ids: jaxops.scatter_nd(ids[:, None], x, (3,)),
        lambda x, ids: jaxops.gather_bp(jnp.zeros(3), ids, x),
        lambda x, ids: jnp.exp(jaxops.segment_logsumexp(jnp.log(x).at[0].add(1), ids, 3)),
    ],
    ids=["segment_sum", "segment_mean", "scatter_add", "scatter_sub", "scatter_nd", "gather_bp", "segment_logsumexp"],
)
def test_four_million_terms_at_one_index(total):
    """Added one after another, they come to 2% too much."""
    result = jax.jit(total)(np.full(N, 1000, np.float32), np.zeros(N, np.int32))
    np.testing.assert_allclose(result[0], 1000 * N, rtol=1e-5)


@pytest.mark.parametrize("name", ["variance", "stdev"])
def test_an_outlier_costs_the_gradient_of_a_deviation_no_digits(name, tuning):
    plain = {"variance": jnp.var, "stdev": jnp.std}[name]
    gradients = jax.jit(lambda x: [jax.grad(op)(x) for op in (getattr(jaxops, f"reduce_{name}"), plain)])
    for place in (0, 1, 49_998, -1, [0, -1]):
        x = np.random.default_rng(0).standard_normal(100_000, np.float32)
        x[place] = 1e6
        wide = x.astype(float)
        exact = (wide - wide.mean()) / len(x) * (2 if name == "variance" else 1 / wide.std())
        ours, theirs = (np.median(abs(np.asarray(gradient) / exact - 1)) for gradient in gradients(x))
        assert ours < max(theirs, 3 * np.finfo(np.float32).eps)


@pytest.mark.parametrize("op", [jaxops.reduce_logsumexp, lambda x: jaxops.segment_logsumexp(x, [0, 0], 1)])
def test_a_logsumexp_just_above_zero(op):
    for gap in (20, 4.2, 4.1):  # the last two are on both sides of the threshold for the careful sum
        term = np.exp(-np.float64(np.float32(gap)))
        check(op, [0, -gap], np.log1p(term), np.array([1, term]) / (1 + term), rtol=1e-6 if gap > 4.15 else 4e-6)


def test_a_product_does_not_rely_on_subnormals_being_flushed():
    """A CPU keeps float16 subnormals as a GPU keeps float32 ones, and the kernels take any float."""
    x = np.float16([2**-12, 1.3 * 2**-11, 2**13, 2**10])
    at = np.zeros((4, 1), np.int32)
    with backend.forced("accelerator"):
        _, kept = run(lambda x: product.attempt_by_index((1,), at, x), x)
        careful = run(lambda x: product.by_index((1,), at, x).value(), x)
    assert not kept.any()
    assert careful == x[1] * 2**11
