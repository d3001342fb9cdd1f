"""Products of the small matrices of many heads, as linear attention has them.

Arrays are (..., groups, members, rows, columns). The heads of a group are its members, and an array that they share, as
they do a query or a key, has one member. A factor has one column, or one for each feature of the key.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._numerics.tile_products import product

# For up to this many members, a CPU is faster with copies of what they share than with the transposes that spare them.
_COPIED = 4


class Products(NamedTuple):
    """Products of the last two axes, in this dtype.

    On a `cpu`, XLA has fast kernels neither for a left operand that is transposed nor for short sums.
    """

    dtype: np.dtype
    cpu: bool
    precision: lax.PrecisionLike

    def __call__(self, axes: str, a: Array, b: Array, *, exact: bool = False) -> Array:
        """In float32 or wider. Unless it must be `exact`, it passes through the dtype, which halves its traffic."""
        (left, right), result = axes[:5].split(","), axes[-2:]
        if self.cpu and left[0] not in result:
            left, a = left[::-1], lax.optimization_barrier(a.mT)
        if not self._shares(a, b):
            a, b = (jnp.broadcast_to(x, (*np.maximum(a.shape[:-2], b.shape[:-2]), *x.shape[-2:])) for x in (a, b))
            found = product(f"{left},{right}->{result}", a, b, self.dtype, self.precision)
        elif a.shape[-3] == 1:
            found = product(f"{left},m{right}->m{result}", a.squeeze(-3), b, self.dtype, self.precision)
        else:
            found = product(f"m{left},{right}->m{result}", a, b.squeeze(-3), self.dtype, self.precision)
        return found if exact else found.astype(self.dtype).astype(found.dtype)

    def _shares(self, a: Array, b: Array) -> bool:
        """Whether one meets all the members of the other in one product."""
        return a.shape[-3] != b.shape[-3] and (not self.cpu or max(a.shape[-3], b.shape[-3]) > _COPIED)

    def operand(self, x: Array) -> Array:
        """`x`, stored in the dtype. XLA would keep it wide for a use that is."""
        return x if self.cpu else lax.optimization_barrier(x.astype(self.dtype))

    def totals(self, x: Array) -> Array:
        """The sum of each row, as a column."""
        return (jnp.dot(x, jnp.ones(x.shape[-1], x.dtype), precision="highest") if self.cpu else x.sum(-1))[..., None]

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
            of_x = product("miv,mkv->ik", factor * grad, state, self.dtype, self.precision)[..., None, :, :]
            return of_x, self.totals(grad * self.read(x, factor, state))
        of_x = factor * self("iv,kv->ik", grad, state)
        return self.pooled(of_x, x), self.shared(x * of_x, factor)

    def shared(self, terms: Array, factor: Array) -> Array:
        """The terms of each feature, summed if the features share one factor."""
        return self.totals(terms) if factor.shape[-1] == 1 else terms

    def write(self, x: Array, factor: Array, y: Array) -> Array:
        """`(x * factor).mT @ y`."""
        return self("ik,iv->kv", x, factor * y) if factor.shape[-1] == 1 else self("ik,iv->kv", x * factor, y)
