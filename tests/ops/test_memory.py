"""What the backward pass keeps, beside what autodiff keeps."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.ops.records import BY_NAME
from tests.ops.support import assert_like, pulled, temporary_bytes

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
    "log_softmax": lambda x, ids: jax.nn.log_softmax(x, 1),
    "l2_normalize": lambda x, ids: x / jnp.linalg.norm(x, axis=1, keepdims=True),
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
    a_few_numbers_for_each_row = 10 * 4 * X.shape[0]
    assert temporary_bytes(_ours(name), X, IDS) <= temporary_bytes(PLAIN[name], X, IDS) + a_few_numbers_for_each_row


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


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_attention_over_32768_tokens_fits_in_250_mb(dtype):
    x = jax.ShapeDtypeStruct((1, 32768, 2, 64), dtype)
    assert temporary_bytes(partial(jaxops.dot_product_attention, is_causal=True), x, x, x) < 250e6


@pytest.mark.slow
def test_attention_does_not_broadcast_a_bias_over_the_batch():
    def needs(batch):
        x, bias = (jax.ShapeDtypeStruct((batch, *s), "float32") for s in [(256, 256, 4, 32), (1, 4, 256, 256)])
        return temporary_bytes(jaxops.dot_product_attention, x, x, x, bias)

    assert needs(2) < 2.5 * needs(1) < 250e6


@pytest.mark.slow
@pytest.mark.parametrize("transposed", [False, True])
def test_the_loss_over_128000_words_fits_in_250_mb_and_so_copies_no_weights(transposed):
    w = (128_000, 1024) if transposed else (1024, 128_000)
    types = map(jax.ShapeDtypeStruct, [(8192, 1024), w, (8192,)], ["float32", "float32", "int32"])
    assert temporary_bytes(partial(jaxops.linear_cross_entropy, transposed=transposed), *types) < 250e6


@pytest.mark.slow
def test_a_hessian_product_of_attention_holds_no_matrix_of_scores():
    def gradient(x):
        return jax.grad(lambda x: jnp.sin(jaxops.dot_product_attention(x, x, x)).sum())(x)

    assert temporary_bytes(gradient, jax.ShapeDtypeStruct((16384, 1, 16), "float32")) < 4 * 16384**2 / 8


@pytest.mark.parametrize("name", ["gelu", "silu", "mish", "layer_norm", "rms_norm"])
def test_a_layer_keeps_its_input_and_a_few_numbers_for_each_row(name):
    pullback = jax.eval_shape(lambda x: jax.vjp(getattr(jaxops, name), x)[1], X)
    assert sum(leaf.size for leaf in jax.tree.leaves(pullback)) <= X.size + 4 * X.shape[0]


# For each op: which of its arrays a vmap maps, as a batch of examples would be.
EXAMPLES = {"conv dense": (0,), "conv_transpose": (0,), "conv_general_dilated": (0,), "embedding_bag sum": (1, 2)}
EXAMPLES |= {"gather": (1,), "gather_nd": (1,), "linear_cross_entropy": (0, 2)}
EXAMPLES |= {"linear_log_probs": (0, 2), "linear_divergence": (0, 2, 4)}


@pytest.mark.slow
@pytest.mark.parametrize("title", EXAMPLES)
def test_a_vmap_over_examples_gives_no_member_its_own_gradient_of_the_weights(title):
    record, mapped = BY_NAME[title], EXAMPLES[title]
    rng, shared = np.random.default_rng(0), min(set(record.floats) - set(mapped))
    # Two nested vmaps, over the last axes.
    arrays = [
        np.stack([np.stack([rng.permutation(x) for _ in range(7)], -1) for _ in range(11)], -1) if i in mapped else x
        for i, x in enumerate(record.narrow)
    ]
    axes = [-1 if i in mapped else None for i in range(len(arrays))]

    def one_by_one(*arrays):
        def member(j):
            return record.op(*(x[..., j % 7, j // 7] if i in mapped else x for i, x in enumerate(arrays)))

        results = jax.lax.map(member, jnp.arange(77))
        return results.reshape(11, 7, *results.shape[1:])

    together = jax.vmap(jax.vmap(record.op, axes), axes)
    assert_like(together, one_by_one, arrays)
    own = ",".join(map(str, (11, 7, *arrays[shared].shape)))
    assert f"f32[{own}]" not in str(jax.make_jaxpr(partial(pulled, together))(*arrays))
