"""What the backward pass keeps, beside what autodiff keeps."""

import re

import jax
import jax.numpy as jnp
import pytest

import jaxops

X = jax.ShapeDtypeStruct((1024, 512), "float32")
IDS = jax.ShapeDtypeStruct((1024,), "int32")

PLAIN = {
    "reduce_sum": lambda x, ids: x.sum(1),
    "reduce_prod": lambda x, ids: x.prod(1),
    "reduce_max": lambda x, ids: x.max(1),
    "reduce_norm2": lambda x, ids: jnp.linalg.norm(x, axis=1),
    "reduce_stdev": lambda x, ids: x.std(1),
    "reduce_logsumexp": lambda x, ids: jax.nn.logsumexp(x, 1),
    "softmax": lambda x, ids: jax.nn.softmax(x, 1),
    "cumprod": lambda x, ids: x.cumprod(1),
    "gather": lambda x, ids: x[ids],
    "segment_mean": lambda x, ids: jax.ops.segment_sum(x, ids, 99) / jax.ops.segment_sum(x[:, :1] ** 0, ids, 99),
    "segment_max": lambda x, ids: jax.ops.segment_max(x, ids, 99),
}


def _ours(name):
    op, indexed = getattr(jaxops, name), {"gather": (), "segment_mean": (99,), "segment_max": (99,)}
    return lambda x, ids: op(x, ids, *indexed[name]) if name in indexed else op(x, 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", PLAIN)
def test_a_backward_pass_needs_no_more_memory_than_autodiff(name):
    def temporary_bytes(op):
        def both(x, ids, grad):
            out, pullback = jax.vjp(lambda x: op(x, ids), x)
            return out, pullback(grad)

        with jax.default_device(jax.devices("cpu")[0]):
            compiled = jax.jit(both).lower(X, IDS, jax.eval_shape(op, X, IDS)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    a_few_numbers_for_each_row = 10 * 4 * X.shape[0]
    assert temporary_bytes(_ours(name)) <= temporary_bytes(PLAIN[name]) + a_few_numbers_for_each_row


@pytest.mark.parametrize("name", ["reduce_sum", "cumsum", "gather", "segment_mean"])
def test_a_linear_op_does_not_keep_its_input(name):
    pullback = jax.eval_shape(lambda x, ids: jax.vjp(lambda x: _ours(name)(x, ids), x)[1], X, IDS)
    assert sum(leaf.size for leaf in jax.tree.leaves(pullback)) <= IDS.size


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div", "max", "min", "upd"])
def test_a_scatter_into_a_donated_table_costs_what_its_updates_do(name):
    table, ids, updates = (
        jax.ShapeDtypeStruct(*t) for t in [((10**6, 4), "float32"), ((2,), "int32"), ((2, 4), "float32")]
    )
    with jax.default_device(jax.devices("cpu")[0]):
        compiled = jax.jit(getattr(jaxops, f"scatter_{name}"), donate_argnums=0).lower(table, ids, updates).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10_000
    # Only the scatter that writes in place has the table for its result.
    assert len(re.findall(r"= \w+\[1000000\S* (?!parameter)", compiled.as_text().partition("ENTRY")[2])) == 1
