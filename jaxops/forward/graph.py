"""Kernels that pass messages along edges, or from a table into bags. They meet a run of the edges at a time.

A row is flat, and holds the features of one head after another. An edge has a weight for each head. All that belongs
to a dropped edge is read as 0.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._core.backend import ByBackend
from jaxops._core.dtypes import wide_dtype
from jaxops._core.sharding import vary_like
from jaxops._numerics import blocks, carries, indexing, means, tiles
from jaxops._numerics.basics import PRECISE
from jaxops._numerics.blocks import block_size, is_known
from jaxops._numerics.tiles import Cut, Span

T = TypeVar("T")
Reduce = Literal["sum", "mean", "max", "min"]

# The elements in the messages of a run. An accelerator fuses a gather with its sum or scatter, and stores none of them.
_RUN = ByBackend(cpu=2**16, accelerator=2**28)
# On a CPU, features are summed faster by a matrix product. That adds one after another, so it gets blocks.
_SUMS_AS_PRODUCTS = ByBackend(cpu=True, accelerator=False)


class Run(NamedTuple):
    """Some of the edges: a span of the last axis of their arrays. The sender and receiver of a dropped one are -1.

    Without `receivers`, the leading axes are the bags that receive them.
    """

    span: Span
    senders: Array
    receivers: Array | None
    dtype: DTypeLike

    @property
    def axis(self) -> int:
        return self.senders.ndim - 1

    def kept(self, x: Array, otherwise: float = 0) -> Array:
        return jnp.where(indexing.trailing(self.senders >= 0, x.ndim), x, otherwise)

    def of(self, by_edge: Array) -> Array:
        return self.kept(_part(by_edge, self.span, self.axis).astype(self.dtype))

    def added(self, by_edge: Array, part: Array) -> Array:
        part = _part(by_edge, self.span, self.axis) + self.kept(part)
        return lax.dynamic_update_slice_in_dim(by_edge, part, self.span.start, self.axis, allow_negative_indices=False)

    def _rows(self, x: Array, ids: Array) -> Array:
        # On a CPU, rows that are only copied are slower to arrive than rows that meet some arithmetic.
        return indexing.read(x, ids[..., None]).astype(self.dtype) * lax.optimization_barrier(jnp.ones((), self.dtype))

    def at_senders(self, x: Array) -> Array:
        return self._rows(x, self.senders)

    def at_receivers(self, x: Array) -> Array:
        if self.receivers is None:
            return self.kept(jnp.expand_dims(x, self.axis).astype(self.dtype))
        return self._rows(x, self.receivers)

    def weighted(self, rows: Array, weights: Array | None) -> Array:
        if weights is None:
            return rows
        own, heads = self.of(weights), weights.shape[-1]
        return rows * (own if heads in (0, 1) else jnp.repeat(own, rows.shape[-1] // heads, -1))

    def to_receivers(self, total: Array, messages: Array, reduce: Reduce = "sum") -> Array:
        """For extremes and counts. Floats keep their digits in `Edges.received`."""
        if self.receivers is not None:
            scatter = {"max": lax.scatter_max, "min": lax.scatter_min}.get(reduce, lax.scatter_add)
            return indexing.put(scatter, total, self.receivers[..., None], messages)
        if reduce in ("sum", "mean"):
            return total + self.kept(messages).sum(self.axis, dtype=total.dtype)
        # XLA's CPU library may overlook a NaN in an extreme, but not in a sum.
        messages = self.kept(messages, -jnp.inf if reduce == "max" else jnp.inf)
        nan = jnp.where(jnp.isnan(messages), messages, 0).sum(self.axis)
        if reduce == "max":
            return jnp.maximum(total, messages.max(self.axis) + nan)
        return jnp.minimum(total, messages.min(self.axis) + nan)


def _part(x: Array, span: Span, axis: int) -> Array:
    return lax.dynamic_slice_in_dim(x, span.start, span.size, axis, allow_negative_indices=False)


class Edges(NamedTuple):
    """All the edges from the rows of `x`, to `targets` rows or else to bags. They are summed in `dtype`.

    Attributes:
        senders: Of shape (shards, edges), as `tiles.by_device` splits them; or (bags..., edges).
    """

    x: Array
    senders: Array
    receivers: Array | None
    targets: tuple[int, ...]
    dtype: DTypeLike

    @classmethod
    def of(cls, x: Array, senders: Array, receivers: Array | None, count: int | None, *more: Array | None) -> "Edges":
        """`more` are the other floats that have a say in the dtype."""
        dtype = wide_dtype(jnp.result_type(x, *(array for array in more if array is not None)))
        return cls(x, senders, receivers, senders.shape[:-1] if count is None else (count,), dtype)

    def full(self, shape: tuple[int, ...], fill: float = 0, dtype: DTypeLike | None = None) -> Array:
        return vary_like(jnp.full(shape, fill, dtype or self.dtype), self.x)

    def in_runs(self, step: Callable[[Run, T], T], state: T, width: int | None = None) -> T:
        """`step(run, state)` for each run. A message has `width` elements, by default those of a row."""
        if not self.senders.size:
            return state

        def loop(elements: int) -> T:
            cut = self._cut(elements, width)
            return tiles.loop(cut.runs, lambda index, state: step(self._run(cut.span(index)), state), state)

        return _RUN.apply(loop)

    def received(self, messages: Callable[[Run], Array]) -> Array:
        """For each target, the sum of the rows that `messages(run)` gives for its edges."""
        shape = self.targets + self.x.shape[1:]
        if self.receivers is not None:
            return self._by_index(shape, self.receivers, lambda run: (run.receivers, messages(run)))

        def loop(elements: int) -> Array:
            def step(index: Array, total: Array) -> Array:
                run = self._run(cut.span(index))
                return run.to_receivers(total, messages(run))

            cut = self._cut(elements)
            return carries.summed(cut.runs, step, self.full(shape))

        return _RUN.apply(loop) if self.senders.size else self.full(shape)

    def returned(self, messages: Callable[[Run], Array]) -> Array:
        """The same for each row of `x`, and the edges that leave it."""
        return self._by_index(self.x.shape, self.senders, lambda run: (run.senders, messages(run)))

    def _by_index(self, shape: tuple[int, ...], ids: Array, terms: Callable[[Run], tuple[Any, Array]]) -> Array:
        def feed(add: indexing.Add, sums: T) -> T:
            def step(run: Run, sums: T) -> T:
                own, messages = terms(run)
                lines = indexing.positions(ids.shape[:-1])[..., None] * jnp.asarray(ids.shape[-1], jnp.uint32)
                places = lines + lax.expand_dims(run.span.places().astype(jnp.uint32), range(run.axis))
                return add(sums, own[..., None], places, messages)

            return self.in_runs(step, sums)

        return indexing.add_up(shape, self.dtype, ids[..., None], feed)

    def _cut(self, elements: int, width: int | None = None) -> Cut:
        across = math.prod(self.senders.shape[:-1]) * (width or self.x.shape[1])
        return Cut.even(self.senders.shape[-1], max(elements // max(across, 1), 1) if is_known(across) else 1024)

    def _run(self, span: Span) -> Run:
        senders = indexing.signed(_part(self.senders, span, self.senders.ndim - 1))
        kept = (span.places() >= span.fresh) & (senders >= 0) & (senders < self.x.shape[0])
        if self.receivers is None:
            return Run(span, jnp.where(kept, senders, -1), None, self.dtype)
        receivers = indexing.signed(_part(self.receivers, span, 1))
        kept &= (receivers >= 0) & (receivers < self.targets[0])
        return Run(span, jnp.where(kept, senders, -1), jnp.where(kept, receivers, -1), self.dtype)

    def sums_by_head(self, products: Callable[[Run], Array], heads: int) -> Array:
        """For each edge and head, the sum of `products(run)` over the features."""
        features = self.x.shape[1] // max(heads, 1)

        def total(by_head: Array, as_product: bool) -> Array:
            if not (as_product and is_known(features) and features):
                return by_head.sum(-1)
            size = block_size(features, min(features, carries.LONG))
            # The barrier stops XLA from turning the product into a sum.
            ones = lax.optimization_barrier(jnp.ones(size, self.dtype))
            return jnp.matmul(blocks.cut(by_head, by_head.ndim - 1, size, 0), ones, precision=PRECISE).sum(-1)

        def step(run: Run, sums: Array) -> Array:
            by_head = products(run).reshape(*run.senders.shape, heads, features)
            return run.added(sums, _SUMS_AS_PRODUCTS.apply(partial(total, by_head)))

        return self.in_runs(step, self.full((*self.senders.shape, heads)))

    def degrees(self) -> Array:
        """How many edges each target receives, ready to broadcast against its row."""

        def step(run: Run, total: Array) -> Array:
            return run.to_receivers(total, jnp.ones(run.senders.shape, jnp.int32))

        return self.in_runs(step, self.full(self.targets, 0, jnp.int32), width=1)[..., None]


def aggregate(
    x: Array, senders: Array, receivers: Array | None, weights: Array | None, *, count: int | None, reduce: Reduce
) -> Array:
    edges = Edges.of(x, senders, receivers, count, weights)

    def messages(run: Run) -> Array:
        return run.weighted(run.at_senders(x), weights)

    if reduce == "sum":
        return edges.received(messages)
    if reduce == "mean":
        sizes = jnp.maximum(edges.degrees(), 1).astype(edges.dtype)
        shrunk = partial(edges.received, lambda run: run.weighted(means.shrunk(run.at_senders(x)), weights))
        return means.quotient(edges.received(messages), shrunk, sizes)
    start = edges.full(edges.targets + x.shape[1:], -jnp.inf if reduce == "max" else jnp.inf)
    extremes = edges.in_runs(lambda run, total: run.to_receivers(total, messages(run), reduce), start)
    return jnp.where(edges.degrees() == 0, 0, extremes)


def embedding_bag(table: Array, ids: Array, weights: Array | None, *, reduce: Reduce) -> Array:
    return aggregate(table, ids, None, weights, count=None, reduce=reduce)


def edge_dot(a: Array, b: Array, senders: Array, receivers: Array, *, heads: int) -> Array:
    edges = Edges.of(a, senders, receivers, b.shape[0], b)
    return edges.sums_by_head(lambda run: run.at_senders(a) * run.at_receivers(b), heads)
