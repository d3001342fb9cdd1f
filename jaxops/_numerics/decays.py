"""What is left of one step's key at another step of the same chunk, and the products that this weighs.

Arrays are (..., groups, members, steps, features), where the heads of a group share a query and a key. Every factor is
the exponential of a sum of log decays, and none is a quotient of two, so nothing overflows however strong the decay is.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._numerics.tile_products import product

# Its exponential is 0 in every dtype, and float32 adds 256 eighths of that size exactly.
FLOOR = -4096.0


class Products(NamedTuple):
    """Products of the last two axes, in this dtype.

    On a `cpu`, XLA has fast kernels neither for a left operand that is transposed nor for short sums.
    """

    dtype: np.dtype
    cpu: bool

    def __call__(self, axes: str, a: Array, b: Array, *, exact: bool = False) -> Array:
        """In float32 or wider. Unless it must be `exact`, it passes through the dtype, which halves its traffic."""
        (left, right), result = axes[:5].split(","), axes[-2:]
        if self.cpu and left[0] not in result:
            left, a = left[::-1], lax.optimization_barrier(a.mT)
        if not self._shares(a, b):
            a, b = (jnp.broadcast_to(x, (*np.maximum(a.shape[:-2], b.shape[:-2]), *x.shape[-2:])) for x in (a, b))
            found = product(f"{left},{right}->{result}", a, b, self.dtype)
        elif a.shape[-3] == 1:
            found = product(f"{left},m{right}->m{result}", a.squeeze(-3), b, self.dtype)
        else:
            found = product(f"m{left},{right}->m{result}", a, b.squeeze(-3), self.dtype)
        return found if exact else found.astype(self.dtype).astype(found.dtype)

    def _shares(self, a: Array, b: Array) -> bool:
        """Whether one meets all the members of the other in one product. For a few, a CPU is faster with copies."""
        return a.shape[-3] != b.shape[-3] and (not self.cpu or max(a.shape[-3], b.shape[-3]) > 4)

    def operand(self, x: Array) -> Array:
        """`x`, stored in the dtype. XLA would keep it wide for a use that is."""
        return x if self.cpu else lax.optimization_barrier(x.astype(self.dtype))

    def totals(self, x: Array) -> Array:
        """The sum of each row, as a column."""
        return (x @ jnp.ones(x.shape[-1], x.dtype) if self.cpu else x.sum(-1))[..., None]

    def pooled(self, terms: Array, like: Array) -> Array:
        """Those of each member, summed if the members share the array `like`."""
        if like.shape[-3] == terms.shape[-3]:
            return terms
        if self.cpu:
            return functools.reduce(jnp.add, jnp.split(terms, terms.shape[-3], -3))
        return terms.sum(-3, keepdims=True)

    def read(self, x: Array, factor: Array, state: Array) -> Array:
        """`(x * factor) @ state`."""
        return factor * self("ik,kv->iv", x, state) if factor.shape[-1] == 1 else self("ik,kv->iv", x * factor, state)

    def read_bp(self, x: Array, factor: Array, state: Array, grad: Array) -> tuple[Array, Array]:
        """The gradients of `x` and of the logarithm of `factor`."""
        if factor.shape[-1] == 1 and self._shares(x, grad):
            of_x = product("miv,mkv->ik", factor * grad, state, self.dtype)[..., None, :, :]
            return of_x, self.totals(grad * self.read(x, factor, state))
        of_x = factor * self("iv,kv->ik", grad, state)
        return self.pooled(of_x, x), self.shared(x * of_x, factor)

    def shared(self, terms: Array, factor: Array) -> Array:
        """The terms of each feature, summed if the features share one factor."""
        return self.totals(terms) if factor.shape[-1] == 1 else terms

    def write(self, x: Array, factor: Array, y: Array) -> Array:
        """`(x * factor).mT @ y`."""
        return self("ik,iv->kv", x, factor * y) if factor.shape[-1] == 1 else self("ik,iv->kv", x * factor, y)


def lower(size: int, diagonal: int = 0) -> Array:
    return jnp.tri(size, k=diagonal, dtype=bool)


def parts(log_decay: Array) -> tuple[Array, Array]:
    """Eighths, whose running sums are exact, and a small rest. So a strong decay costs the steps after it no digits."""
    bounded = jnp.maximum(log_decay, FLOOR)
    coarse = jnp.round(8 * lax.stop_gradient(bounded)) / 8
    return coarse, bounded - coarse


@dataclasses.dataclass
class Decay:
    """One decay for all the features of a head, from the running sums of both its `parts`."""

    sums: tuple[Array, Array]
    dot: Products

    @functools.cached_property
    def since_start(self) -> Array:
        return jnp.exp(self.sums[0] + self.sums[1])

    @functools.cached_property
    def until_end(self) -> Array:
        return jnp.exp(sum(x[..., -1:, :] - x for x in self.sums))

    @property
    def whole(self) -> Array:
        """The factor of a state."""
        return self.since_start[..., -1:, :].mT

    def _between(self) -> Array:
        gaps = sum(x - x.mT for x in self.sums)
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


class FeatureDecay(Decay):
    """A decay for each feature. The decay of a pair is split at a step between the two, which many pairs share."""

    def _halvings(self) -> Iterator[Halving]:
        *leading, size, features = shape = self.sums[0].shape
        for half, pairs in corners(size):
            blocks = (x.reshape(*leading, size // (2 * half), 2 * half, features) for x in self.sums)
            gaps = sum(x - x[..., half - 1 : half, :] for x in blocks).reshape(shape)
            later = pairs.any(1, keepdims=True)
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
