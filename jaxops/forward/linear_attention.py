"""Linear attention and the delta rule: their definition, and the same for all the chunks of a span at once.

A step adds `outer(key, update)` to the state. The update is the value, or in the delta rule a part of what the state
does not yet predict of it. There the updates of a chunk depend on each other, and solve a triangular system.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.convert import Tree
from jaxops._core.sharding import varying_like
from jaxops._numerics import decays
from jaxops._numerics.basics import ceil_div
from jaxops._numerics.decays import Decay, FeatureDecay, Products
from jaxops._numerics.documents import Marks, chosen
from jaxops._numerics.floats import times
from jaxops._numerics.spans import Inputs


class Steps(NamedTuple):
    """Each is (batch, length, heads), and all but `beta` and a head's one decay have features after that."""

    value: Array
    query: Array
    key: Array
    beta: Array | None
    log_decay: Array | None


def step(state: Array, inputs: Inputs, *, scale: float) -> tuple[Array, Array]:
    update, query, key, beta, log_decay = inputs.steps
    query, key = (jnp.repeat(x, update.shape[1] // x.shape[1], 1)[..., None] for x in (query, key))
    if log_decay is not None:
        state = times(jnp.expand_dims(jnp.exp(log_decay), range(log_decay.ndim, 4)), state)
    if beta is not None:
        update = beta[..., None] * (update - (key * state).sum(2))
    state += key * update[:, :, None]
    return state, scale * (query * state).sum(2)


def inverse_by_products(matrix: Array) -> Array:
    """That of the identity plus the part below the diagonal, from those of ever larger blocks on the diagonal."""
    inverse = jnp.broadcast_to(jnp.eye(matrix.shape[-1], dtype=matrix.dtype), matrix.shape)
    for half, pairs in decays.corners(matrix.shape[-1]):
        corner = jnp.where(pairs, matrix, 0)
        if half > 1:
            corner = jnp.matmul(inverse, jnp.matmul(corner, inverse, precision="highest"), precision="highest")
        inverse -= corner
    return inverse


def inverse_by_solver(matrix: Array) -> Array:
    identity = jnp.broadcast_to(jnp.eye(matrix.shape[-1], dtype=matrix.dtype), matrix.shape)
    return lax.linalg.triangular_solve(matrix, identity, left_side=True, lower=True, unit_diagonal=True)


class Form(NamedTuple):
    """How a backend computes a span.

    Attributes:
        chunk: The steps in a chunk: a power of 2, up to 256.
        chunks: The most chunks in a span.
        half: Whether bfloat16 is multiplied as it is.
    """

    chunk: int
    chunks: int
    half: bool
    inverse: Callable[[Array], Array]
    unroll: bool = False


class Kept(NamedTuple):
    """For each chunk, the state before it; and in the delta rule, the inverse of its system and its updates."""

    state: Array
    inverse: Array | None
    update: Array | None


class Chunks:
    """A span, whose arrays are (chunks, batch, groups, members, steps, features). Steps that do nothing fill it up."""

    def __init__(self, form: Form, steps: Steps, marks: Marks, wide: jnp.dtype) -> None:
        (self.batch, self.length, self.heads, _), self.groups = steps.value.shape, steps.key.shape[2]
        self.size, self.form = min(form.chunk, 1 << (self.length - 1).bit_length()), form
        self.count = ceil_div(self.length, self.size)
        given = jnp.result_type(steps.value, steps.query, steps.key)
        self.dot = Products(
            given if form.half and given == jnp.bfloat16 and wide == jnp.float32 else wide, not form.half
        )
        self.value, self.query, self.key = (self.cut(x).astype(self.dot.dtype) for x in steps[:3])
        self.beta = None if steps.beta is None else self.cut(steps.beta).astype(wide)
        log_decay = jnp.zeros((self.batch, self.length, 1)) if steps.log_decay is None else steps.log_decay
        self.log_decay = chosen(None if marks.fresh is None else ~marks.fresh, log_decay.astype(wide), -jnp.inf)
        sums = (self.summed(decays.lower(self.size), x) for x in decays.parts(self.cut(self.log_decay)))
        self.decay = (FeatureDecay if log_decay.ndim == 4 else Decay)(tuple(sums), self.dot)

    def by_chunk(self, x: Array) -> Array:
        """(batch, length, ...) as (batch, chunks, steps, ...)."""
        x = jnp.pad(x, [(0, 0), (0, self.count * self.size - self.length), *[(0, 0)] * (x.ndim - 2)])
        return x.reshape(self.batch, self.count, self.size, *x.shape[2:])

    def from_chunks(self, x: Array) -> Array:
        return lax.collapse(x, 1, 3)[:, : self.length]

    def by_head(self, x: Array) -> Array:
        groups = min(self.groups, x.shape[3])
        return x.reshape(*x.shape[:3], groups, x.shape[3] // groups, -1).transpose(1, 0, 3, 4, 2, 5)

    def from_heads(self, x: Array) -> Array:
        return lax.collapse(x.transpose(1, 0, 4, 2, 3, 5), 3, 5)

    def cut(self, x: Array) -> Array:
        return self.by_head(self.by_chunk(x))

    def joined(self, x: Array) -> Array:
        return self.from_chunks(self.from_heads(x))

    def grouped(self, x: Array) -> Array:
        """(..., heads, rows, columns) with its heads in groups."""
        return x.reshape(*x.shape[:-3], self.groups, self.heads // self.groups, *x.shape[-2:])

    def summed(self, which: Array, x: Array) -> Array:
        """For each step, the sum of those that its row of `which` marks. All heads share that matrix."""
        if x.shape[-1] == 1:
            return jnp.matmul(lax.collapse(x[..., 0], 2, 4), which.mT.astype(x.dtype), precision="highest").reshape(
                x.shape
            )
        which = which if which.ndim == 2 else which[:, :, None, None]
        return jnp.matmul(jnp.broadcast_to(which.astype(x.dtype), (*x.shape[:-1], self.size)), x, precision="highest")

    def scan(self, body: Callable, state: Array, each: Tree, *, reverse: bool = False) -> tuple[Array, Tree]:
        """`lax.scan` over the chunks, from a state whose heads are not in groups, to another."""
        state = varying_like(jax.tree.leaves((state, each)))(self.grouped(state))
        state, found = lax.scan(body, state, each, reverse=reverse, unroll=self.form.unroll)
        return lax.collapse(state, 1, 3), found


def advance(state: Array, inputs: Inputs, marks: Marks, *, form: Form, scale: float) -> tuple[Array, Array, Kept]:
    span = Chunks(form, Steps(*inputs.steps), marks, state.dtype)
    key, decay, dot = span.key, span.decay, span.dot

    def adding(state: Array, each: Tree) -> tuple[Array, Array]:
        whole, added = each
        return whole * state + added, state.astype(dot.dtype)

    def correcting(state: Array, each: Tree) -> tuple[Array, tuple[Array, Array]]:
        key, value, beta, inverse, since_start, until_end, whole = each
        update = dot("ij,jv->iv", inverse, beta * (value - dot.read(key, since_start, state)))
        return whole * state + dot.write(key, until_end, update), (state.astype(dot.dtype), update.astype(dot.dtype))

    if span.beta is None:
        state, before = span.scan(adding, state, (decay.whole, dot.write(key, decay.until_end, span.value)))
        kept, update = Kept(before, None, None), span.value
    else:
        inverse = form.inverse(span.beta * decay.pairs(key, key)).astype(dot.dtype)
        each = key, span.value, span.beta, inverse, decay.since_start, decay.until_end, decay.whole
        state, (before, update) = span.scan(correcting, state, each)
        kept = Kept(before, inverse, update)
    out = dot.read(span.query, decay.since_start, before) + dot("ij,jv->iv", decay.pairs(span.query, key), update)
    return state, span.joined(scale * out), jax.tree.map(lambda x: lax.collapse(x, 2, 4).swapaxes(0, 1), kept)
