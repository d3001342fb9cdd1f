"""What keeps attention's rule exact where its products round, as they do on an accelerator."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.convert import Tree
from jaxops._numerics.tile_products import Bounded, largest, rounded
from jaxops.forward._scores import Scores

# The bfloat16 numbers whose sum has all the digits of a float32.
_PARTS = 3


class Leaky(NamedTuple):
    """A gradient for each query that is a weighted sum of those of its scores, whose plain sum is known.

    That is why an offset of the keys cancels in the query's gradient, and one of the scores in the scale's. Where
    rounding spoils the plain sum, the offset would multiply the leak, which is therefore measured and taken back.

    Attributes:
        total: The plain sum, as it was rounded for this gradient.
        slope: How much the gradient grows with the leak.
    """

    gradient: Array
    total: Array
    slope: Array


def mended(x: Tree, rise: Array) -> Tree:
    """Take the leaks back, once the queries have met all their keys. `rise` is the true sum."""

    def mend(x: Leaky | Array) -> Array:
        return x.gradient - (x.total - rise[..., None]) * x.slope if isinstance(x, Leaky) else x

    return jax.tree.map(mend, x, is_leaf=lambda x: isinstance(x, Leaky))


class Upstream:
    """The upstream gradient of a tile of queries, and what it makes of a tile of values.

    Attributes:
        level: For each query, its product with the result, less the gradient of the log-sum-exp.
    """

    def __init__(self, scores: Scores, grad: Array, level: Array) -> None:
        self.scores, self.level, self.most = scores, level, largest(grad)
        self.by_key = Bounded(scores.features_first(grad), self.most)
        self.grad = grad if scores.operands == jnp.float16 else grad.astype(scores.operands)
        self.is_folded = scores.weights_dtype == jnp.bfloat16 and not scores.inputs.has_dropout()
        self.is_folded &= scores.inputs.scale is None  # whose gradient is one number, which no rounding averages out of
        if self.is_folded:
            parts, rest = [], level
            for _ in range(_PARTS):
                parts.append(rounded(rest, jnp.bfloat16))
                rest -= parts[-1]
            self.grad = extended(self.grad, jnp.stack(parts, -1))

    def excess(self, value: Array, dropped: Callable[[Array], Array]) -> Array:
        """Its product with each value, less the level.

        In bfloat16 the product takes the level away itself, through further features. What is left may then be rounded,
        which halves its traffic.
        """
        scores = self.scores
        if not self.is_folded:
            return dropped(scores.pairs(Bounded(self.grad, self.most), value)) - self.level[..., None]
        value = extended(value, jnp.full((*value.shape[:-1], _PARTS), -1, value.dtype))
        return lax.optimization_barrier(scores.pairs(self.grad, value).astype(jnp.bfloat16)).astype(scores.wide)

    def bound(self, value: Array) -> Array:
        """One on the excess over these values."""
        length = jnp.sqrt(largest((value.astype(self.scores.wide) ** 2).sum(-1)))
        return self.scores.kept * self.most * value.shape[-1] ** 0.5 * length + largest(self.level)


def extended(x: Array, more: Array) -> Array:
    """`x` with more features, and zeros up to the multiple of 8 that a GPU's products want."""
    x = jnp.concatenate([x, more.astype(x.dtype)], -1)
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % 8)])
