"""A policy for `jax.checkpoint` that knows which ops are products."""

from typing import Any

import jax

_POLICIES = jax.checkpoint_policies
_PRODUCTS = _POLICIES.save_only_these_names(
    "dot_product_attention",
    "flax_attention",
    "linear_cross_entropy",
    "linear_log_probs",
    "linear_divergence",
    "conv",
    "conv_transpose",
    "conv_general_dilated",
    "aggregate",
    "edge_dot",
    "embedding_bag",
    "pairwise_distances",
    "grouped_matmul",
    "mixture_of_experts",
    "linear_attention",
    "delta_rule",
)


def products_saveable(primitive: Any, *types: Any, **params: Any) -> bool:
    """Tell `jax.checkpoint` to save the results of products, those of jaxops among them.

    It saves what `jax.checkpoint_policies.dots_saveable` saves. That policy cannot see into an op, so this one also
    saves the results of attention, the convolutions, the three heads, the experts, `linear_attention`, `delta_rule`,
    `aggregate`, `edge_dot`, `embedding_bag` and `pairwise_distances`, with what their rules keep. It never saves a
    matrix of scores or of logits that one of these ops would not hold.

    The results of every op carry its name as a checkpoint name. So to save just some ops, use
    `jax.checkpoint_policies.save_only_these_names("dot_product_attention")` and the like.

    Args:
        primitive, types, params: What JAX gives to a policy. Pass the function itself as `policy=`.

    Returns:
        Whether the result of that step may be saved for the backward pass.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxops
        >>> def layer(x):
        ...     return jnp.tanh(jaxops.dot_product_attention(x, x, x)).sum()
        >>> jax.grad(jax.checkpoint(layer, policy=products_saveable))(jnp.ones((16, 2, 4))).shape
        (16, 2, 4)
    """
    return _POLICIES.dots_saveable(primitive, *types, **params) or _PRODUCTS(primitive, *types, **params)
