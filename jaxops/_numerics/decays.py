"""What is left of one step's key at another step of the same chunk, and the products that this weighs.

Arrays are (..., steps, features). Every factor is the exponential of a sum of log decays, and none is a quotient of
two, so nothing overflows however strong the decay is.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._numerics.head_products import Products

# Its exponential is 0 in every dtype, and float32 adds 256 eighths of that size exactly.
_FLOOR = -4096.0


def lower(size: int, diagonal: int = 0) -> Array:
    return jnp.tri(size, k=diagonal, dtype=bool)


def parts(log_decay: Array) -> tuple[Array, Array]:
    """Eighths, whose running sums are exact, and a small rest. So a strong decay costs the steps after it no digits."""
    bounded = jnp.maximum(log_decay, _FLOOR)
    coarse = jnp.round(8 * lax.stop_gradient(bounded)) / 8
    return coarse, bounded - coarse


@dataclasses.dataclass
class Decay:
    """One decay for all the features of a head, from the running sums of both its `parts`."""

    sums: tuple[Array, ...]
    dot: Products

    def _joined(self, difference: Callable[[Array], Array]) -> Array:
        """A difference of the running sums, taken in each part before those are added."""
        return jnp.add(*map(difference, self.sums))

    @functools.cached_property
    def since_start(self) -> Array:
        return jnp.exp(self._joined(lambda x: x))

    @functools.cached_property
    def until_end(self) -> Array:
        return jnp.exp(self._joined(lambda x: x[..., -1:, :] - x))

    @property
    def whole(self) -> Array:
        """The factor of a state."""
        return self.since_start[..., -1:, :].mT

    def _between(self) -> Array:
        gaps = self._joined(lambda x: x - x.mT)
        return jnp.exp(jnp.where(lower(gaps.shape[-1]), gaps, -jnp.inf))

    def pairs(self, x: Array, key: Array, *, exact: bool = False) -> Array:
        """The product of each row of `x` with each key up to its own, as far as that has decayed."""
        return self.dot("ik,jk->ij", x, key, exact=exact) * self._between()

    def pairs_bp(self, x: Array, key: Array, grad: Array) -> tuple[Array, Array, Array]:
        """The gradients of `x`, of `key` and of the running sums."""
        of_gaps = jnp.where(lower(grad.shape[-1], -1), grad * self.dot.operand(self.pairs(x, key)), 0)
        of_sums = self.dot.totals(of_gaps) - self.dot.totals(of_gaps.mT)
        grad = self.dot.pooled(grad * self._between(), x)
        return self.dot("ij,jk->ik", grad, key), self.dot("ij,ik->jk", grad, x), of_sums


class Halving(NamedTuple):
    """The pairs whose steps lie in the two halves of a block. Each step's factor is its decay to or from the middle."""

    pairs: np.ndarray
    later: np.ndarray
    factor: Array


def corners(size: int) -> Iterator[tuple[int, np.ndarray]]:
    """The half of each size of block, and the lower left corners of those blocks. They tile the lower triangle."""
    i, j = np.indices((size, size))
    for half in 2 ** np.arange(size.bit_length() - 1):
        yield int(half), (i // half == j // half + 1) & (i // half % 2 == 1)


def _from_middles(half: int, sums: Array) -> Array:
    blocks = sums.reshape(*sums.shape[:-2], sums.shape[-2] // (2 * half), 2 * half, sums.shape[-1])
    return (blocks - blocks[..., half - 1 : half, :]).reshape(sums.shape)


class FeatureDecay(Decay):
    """A decay for each feature. The decay of a pair is split at a step between the two, which many pairs share."""

    def _halvings(self) -> Iterator[Halving]:
        for half, pairs in corners(self.sums[0].shape[-2]):
            gaps, later = self._joined(functools.partial(_from_middles, half)), np.reshape(pairs.any(1), (-1, 1))
            yield Halving(pairs, later, jnp.exp(jnp.where(later, gaps, -gaps)))

    def pairs(self, x: Array, key: Array, *, exact: bool = False) -> Array:
        own = self.dot.totals(x.astype(self.sums[0].dtype) * key)
        found = jnp.where(np.eye(x.shape[-2], dtype=bool), own, 0)
        for pairs, later, factor in self._halvings():
            both = jnp.where(later, x, key) * factor
            found = jnp.where(pairs, self.dot("ik,jk->ij", both, both, exact=exact), found)
        return found

    def pairs_bp(self, x: Array, key: Array, grad: Array) -> tuple[Array, Array, Array]:
        own = self.dot.totals(jnp.where(np.eye(x.shape[-2], dtype=bool), grad, 0))
        of_x, of_key, of_sums = own * key, own * x, jnp.zeros_like(self.sums[0])
        mirrored = jnp.where(lower(x.shape[-2]), grad, grad.mT)
        for pairs, later, factor in self._halvings():
            # With the operand as it was rounded, the terms of a pair cancel outside its two steps.
            both = (jnp.where(later, x, key) * factor).astype(self.dot.dtype)
            of_both = self.dot("ij,jk->ik", jnp.where(pairs | pairs.T, mirrored, 0), both, exact=True)
            of_x, of_key = of_x + jnp.where(later, of_both * factor, 0), of_key + jnp.where(later, 0, of_both * factor)
            of_sums += jnp.where(later, of_both, -of_both) * both
        return of_x, of_key, of_sums
