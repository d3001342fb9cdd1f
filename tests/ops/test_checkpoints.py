"""What `jax.checkpoint` saves of an op, and so which kernels the backward pass runs again."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.ops.support import DIFFERENTIABLE, assert_close, for_each, run

named = jax.checkpoint_policies.save_only_these_names
PRODUCTS = {"dot_product_attention", "flax_attention", "linear_cross_entropy", "pairwise_distances"}
PRODUCTS |= {"linear_log_probs", "linear_divergence"}
PRODUCTS |= {"conv", "conv_transpose", "conv_general_dilated", "aggregate", "edge_dot", "embedding_bag"}
PRODUCTS |= {"grouped_matmul", "mixture_of_experts", "linear_attention", "delta_rule"}


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def runs(name, loss, x, policy):
    """How often the op's kernel stands in the program of a checkpointed value and gradient."""
    traced = jax.make_jaxpr(jax.value_and_grad(jax.checkpoint(loss, policy=policy)))(x)
    return sum(str(equation.params.get("sealed")) == name for equation in equations(traced.jaxpr))


@for_each(DIFFERENTIABLE, quick={"rms_norm", "softmax", "dot_product_attention"})
def test_a_policy_that_names_an_op_spares_its_second_run(record):
    def count(policy):
        return runs(record.name, lambda x: jnp.sin(record.op(*record.at(x))).sum(), record.point, policy)

    assert (count(named("another")), count(named(record.name))) == (2, 1)
    assert count(jaxops.products_saveable) == (1 if record.name in PRODUCTS else 2)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_scan_over_layers_saves_the_products_once_and_nothing_else(dtype):
    def loss(policy):
        def layer(x, w):
            heads = (jaxops.rms_norm(x) @ w).reshape(24, 2, 8)
            mixed = jaxops.dot_product_attention(heads, heads, heads, implementation="xla")
            return x + jaxops.gelu(mixed).reshape(24, 16), None

        step = layer if policy is None else jax.checkpoint(layer, policy=policy)
        return lambda ws, x: jax.lax.scan(step, x, ws)[0].astype("float32").sum()

    rng = np.random.default_rng(0)
    ws, x = jnp.asarray(rng.normal(size=(3, 16, 16)) / 4, dtype), jnp.asarray(rng.normal(size=(24, 16)), dtype)
    saved = jax.eval_shape(lambda ws, x: jax.tree.leaves(jax.vjp(loss(jaxops.products_saveable), ws, x)[1]), ws, x)
    # The input of each layer, its projection and the result of attention; and two numbers for each query and head.
    assert sorted(leaf.size // 3 for leaf in saved if leaf.shape != ws.shape) == [24 * 2] * 2 + [24 * 16] * 3
    if dtype == "float32":
        assert_close(*(run(jax.grad(loss(policy)), ws, x) for policy in (jaxops.products_saveable, None)), 1e-5)
