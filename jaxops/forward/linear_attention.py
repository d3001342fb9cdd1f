"""Linear attention and the delta rule: their definition, and the same for all the chunks of a span at once.

A step adds `outer(key, update)` to the state. The update is the value, or in the delta rule a part of what the state
does not yet predict of it. There the updates of a chunk depend on each other, and solve a triangular system.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.backend import ByBackend
from jaxops._core.convert import Tree
from jaxops._core.sharding import varying_like
from jaxops._numerics import decays
from jaxops._numerics.basics import ceil_div
from jaxops._numerics.blocks import is_known
from jaxops._numerics.decays import Decay, FeatureDecay
from jaxops._numerics.documents import Marks, chosen
from jaxops._numerics.floats import times
from jaxops._numerics.head_products import Products
from jaxops._numerics.spans import Inputs

# An accelerator takes longer to launch a kernel than to pass over fewer elements than this.
_WORTH_A_LAUNCH = 2**20
# With fewer heads than this, a CPU's kernels take several chunks at once.
_HEADS_IN_CACHE = 4


class Steps(NamedTuple):
    """Each is (batch, length, heads), and all but `beta` and a head's one decay have features after that."""

    value: Array
    query: Array
    key: Array
    beta: Array | None
    log_decay: Array | None

    @property
    def by_feature(self) -> bool:
        return self.log_decay is not None and self.log_decay.ndim == self.value.ndim


def step(state: Array, inputs: Inputs, *, scale: float) -> tuple[Array, Array]:
    update, query, key, beta, log_decay = inputs.steps
    query, key = (jnp.repeat(x, update.shape[1] // x.shape[1], 1)[..., None] for x in (query, key))
    if log_decay is not None:
        state = times(jnp.expand_dims(jnp.exp(log_decay), range(log_decay.ndim, 4)), state)
    if beta is not None:
        update = beta[..., None] * (update - (key * state).sum(2))
    state += key * update[:, :, None]
    return state, scale * (query * state).sum(2)


def _inverse_by_products(matrix: Array) -> Array:
    """That of the identity plus the part below the diagonal, from those of ever larger blocks on the diagonal."""
    inverse = jnp.broadcast_to(jnp.eye(matrix.shape[-1], dtype=matrix.dtype), matrix.shape)
    for half, pairs in decays.corners(matrix.shape[-1]):
        corner = jnp.where(pairs, matrix, 0)
        if half > 1:
            corner = jnp.matmul(inverse, jnp.matmul(corner, inverse, precision="highest"), precision="highest")
        inverse -= corner
    return inverse


def _inverse_by_solver(matrix: Array) -> Array:
    identity = jnp.broadcast_to(jnp.eye(matrix.shape[-1], dtype=matrix.dtype), matrix.shape)
    return lax.linalg.triangular_solve(matrix, identity, left_side=True, lower=True, unit_diagonal=True)


class Form(NamedTuple):
    """How a backend computes a call. A `chunk` of steps is a power of 2 up to 256, and a span holds some `chunks`."""

    chunk: int
    chunks: int
    cpu: bool
    scale: float = 1.0
    precision: lax.PrecisionLike = None


def forms(steps: Steps, devices: int) -> ByBackend[Form]:
    """A CPU takes what fits its cache, and an accelerator as much as makes few, large kernels."""
    *batch, length, heads, features = steps.value.shape
    states, size = math.prod(batch) * heads, steps.key.shape[-1] * features
    if not all(map(is_known, (length, states, size))):
        return ByBackend(Form(32, 1, cpu=True), Form(64, 16, cpu=False))
    light = steps.beta is None and not steps.by_feature
    cpu = Form(64 if light else 32, max(_HEADS_IN_CACHE * devices // max(states, 1), 1), cpu=True)
    chunk = 64 if steps.by_feature else 128
    if states * size < _WORTH_A_LAUNCH * devices:
        chunk, span = 2 * chunk, max(length // 4, 1024)
    else:  # To cut out a span is to copy it, which would add a fifth to the time of the light form.
        span = length if light else length // 4
    return ByBackend(cpu, Form(chunk, max(ceil_div(span, chunk), 1), cpu=False))


class Kept(NamedTuple):
    """For each chunk, the state before it and, in the delta rule, the inverse of its system."""

    state: Array
    inverse: Array | None


class Chunks:
    """A span, whose arrays are (chunks, batch, groups, members, steps, features). Steps that do nothing fill it up."""

    def __init__(self, form: Form, steps: Steps, marks: Marks, wide: jnp.dtype) -> None:
        (self.batch, self.length, self.heads, _), self.groups = steps.value.shape, steps.key.shape[2]
        self.size = min(form.chunk, 1 << (self.length - 1).bit_length())
        self.count = ceil_div(self.length, self.size)
        narrow = jnp.result_type(*steps[:3]) == jnp.bfloat16 and wide == jnp.float32 and not form.cpu
        self.dot = Products(jnp.dtype(jnp.bfloat16) if narrow else wide, form.cpu, form.precision)
        self.value, self.query, self.key = (self.cut(x).astype(self.dot.dtype) for x in steps[:3])
        self.beta = None if steps.beta is None else self.cut(steps.beta).astype(wide)
        log_decay = jnp.zeros((self.batch, self.length, 1)) if steps.log_decay is None else steps.log_decay
        self.log_decay = chosen(None if marks.fresh is None else ~marks.fresh, log_decay.astype(wide), -jnp.inf)
        sums = (self.summed(decays.lower(self.size), x) for x in decays.parts(self.cut(self.log_decay)))
        self.decay = (FeatureDecay if steps.by_feature else Decay)(tuple(sums), self.dot)

    def cut(self, x: Array) -> Array:
        """An array of (batch, length, heads, ...) in this layout."""
        x = jnp.pad(x, [(0, 0), (0, self.count * self.size - self.length), *[(0, 0)] * (x.ndim - 2)])
        groups = min(self.groups, heads := x.shape[2])
        return x.reshape(self.batch, self.count, self.size, groups, heads // groups, -1).transpose(1, 0, 3, 4, 2, 5)

    def joined(self, x: Array) -> Array:
        """As (batch, length, heads, features)."""
        return lax.collapse(lax.collapse(x.transpose(1, 0, 4, 2, 3, 5), 3, 5), 1, 3)[:, : self.length]

    def grouped(self, x: Array) -> Array:
        """(..., heads, rows, columns) with its heads in groups."""
        return x.reshape(*x.shape[:-3], self.groups, self.heads // self.groups, *x.shape[-2:])

    def summed(self, which: Array, x: Array) -> Array:
        """For each step, the sum of those that its row of `which` marks. All heads share that matrix."""
        which, matmul = which.astype(x.dtype), partial(jnp.matmul, precision="highest")
        if x.shape[-1] == 1:
            return matmul(lax.collapse(x[..., 0], 2, 4), which.mT).reshape(x.shape)
        which = which if which.ndim == 2 else which[:, :, None, None]
        return matmul(jnp.broadcast_to(which, (*x.shape[:-1], self.size)), x)

    def scan(self, body: Callable, state: Array, each: Tree, *, reverse: bool = False) -> tuple[Array, Tree]:
        """`lax.scan` over the chunks, from a state whose heads are not in groups, to another."""
        state = varying_like(jax.tree.leaves((state, each)))(self.grouped(state))
        state, found = lax.scan(body, state, each, reverse=reverse)
        return lax.collapse(state, 1, 3), found


def updates(dot: Products, state: Array, inverse: Array, key: Array, value: Array, beta: Array, left: Array) -> Array:
    """Those of the delta rule, from the state before their chunk, of which each step sees as much as is `left`."""
    return dot("ij,jv->iv", inverse, beta * (value - dot.read(key, left, state)))


def advance(state: Array, inputs: Inputs, marks: Marks, *, form: Form) -> tuple[Array, Array, Kept]:
    span = Chunks(form, Steps(*inputs.steps), marks, state.dtype)
    key, decay, dot = span.key, span.decay, span.dot

    def adding(state: Array, each: Tree) -> tuple[Array, Array]:
        whole, added = each
        return whole * state + added, state.astype(dot.dtype)

    def correcting(state: Array, each: Tree) -> tuple[Array, tuple[Array, Array]]:
        key, value, beta, inverse, since_start, until_end, whole = each
        update = updates(dot, state, inverse, key, value, beta, since_start)
        return whole * state + dot.write(key, until_end, update), (state.astype(dot.dtype), update.astype(dot.dtype))

    if span.beta is None:
        added = dot.operand(dot.write(key, decay.until_end, span.value))
        state, before = span.scan(adding, state, (decay.whole, added))
        kept, update = Kept(before, None), span.value
    else:
        invert = _inverse_by_products if form.cpu else _inverse_by_solver
        inverse = invert(span.beta * decay.pairs(key, key, exact=True)).astype(dot.dtype)
        each = key, span.value, span.beta, inverse, decay.since_start, decay.until_end, decay.whole
        state, (before, update) = span.scan(correcting, state, each)
        kept = Kept(before, inverse)
    out = dot.read(span.query, decay.since_start, before) + dot("ij,jv->iv", decay.pairs(span.query, key), update)
    return state, span.joined(form.scale * out), jax.tree.map(lambda x: lax.collapse(x, 2, 4).swapaxes(0, 1), kept)
