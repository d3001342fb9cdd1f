"""Kernels that pass messages along edges, or from a table into bags. They meet a run of the edges at a time.

A row is flat, and holds the features of one head after another. An edge has a weight for each head. The rows of a
dropped edge are read as 0, and its message goes nowhere.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._core.autodiff import with_derivatives_of
from jaxops._core.backend import ByBackend, apart
from jaxops._core.dtypes import wide_dtype
from jaxops._core.sharding import vary_like
from jaxops._numerics import blocks, carries, indexing, means, meshes, tiles
from jaxops._numerics.basics import PRECISE
from jaxops._numerics.blocks import block_size, is_known
from jaxops._numerics.ties import as_keys, from_keys, identity
from jaxops._numerics.tiles import Cut, Span

T = TypeVar("T")
Reduce = Literal["sum", "mean", "max", "min"]

# A CPU takes runs that fit its cache. An accelerator fuses a gather with its sum or scatter, and stores no message.
_FOR_A_CPU = ByBackend(cpu=True, accelerator=False)
# The elements in the messages of a run, on each. A CPU's cores share the gather of a long run, and then only one of the
# two tables is in use at a time. Bags have one table, and do better in short runs.
_CPU_RUN, _CPU_RUN_OF_BAGS, _ACCELERATOR_RUN = 2**20, 2**14, 2**28
# A CPU sums up to this many features fastest as it gathers them.
_FEW_FEATURES = 32


class Run(NamedTuple):
    """Some of the edges: a span of the last axis of their arrays. Those that are not `inside` are dropped.

    Without `receivers`, the leading axes are the bags that receive them.
    """

    span: Span
    inside: Array
    senders: Array
    receivers: Array | None
    dtype: DTypeLike
    on_cpu: bool

    @property
    def axis(self) -> int:
        return self.senders.ndim - 1

    def kept(self, x: Array, otherwise: float | np.integer = 0) -> Array:
        return jnp.where(indexing.trailing(self.inside, x.ndim), x, otherwise)

    def added(self, part: Array, by_edge: Array) -> Array:
        """`part` is 0 for a dropped edge."""
        part = _part(by_edge, self.span, self.axis) + part
        return lax.dynamic_update_slice_in_dim(by_edge, part, self.span.start, self.axis, allow_negative_indices=False)

    def _rows(self, x: Array, ids: Array) -> Array:
        return self.kept(indexing.clamped(x, ids[..., None])).astype(self.dtype)

    def coordinates(self, ids: Array) -> Array:
        return self.kept(ids, -1)[..., None]

    def at_senders(self, x: Array) -> Array:
        return self._rows(x, self.senders)

    def at_receivers(self, x: Array) -> Array:
        if self.receivers is None:
            return self.kept(jnp.expand_dims(x, self.axis).astype(self.dtype))
        return self._rows(x, self.receivers)

    def weighted(self, rows: Array, weights: Array | None) -> Array:
        if weights is None:
            return rows
        own, heads = _part(weights, self.span, self.axis).astype(self.dtype), weights.shape[-1]
        return rows * (own if heads in (0, 1) else jnp.repeat(own, rows.shape[-1] // heads, -1))

    def to_receivers(self, messages: Array, total: Array, reduce: Reduce = "sum") -> Array:
        """For the keys of extremes, and for counts. Floats keep their digits in `Edges.received`."""
        if self.receivers is not None:
            scatter = {"max": lax.scatter_max, "min": lax.scatter_min}.get(reduce, lax.scatter_add)
            return indexing.put(scatter, total, self.coordinates(self.receivers), messages)
        if reduce in ("sum", "mean"):
            return total + self.kept(messages).sum(self.axis, dtype=total.dtype)
        messages = self.kept(messages, identity(total.dtype, largest=reduce == "max"))
        return (
            jnp.maximum(total, messages.max(self.axis))
            if reduce == "max"
            else jnp.minimum(total, messages.min(self.axis))
        )


Messages = Callable[[Run], Array]


def _part(x: Array, span: Span, axis: int) -> Array:
    return lax.dynamic_slice_in_dim(x, span.start, span.size, axis, allow_negative_indices=False)


def _fused_sum(x: Array) -> Array:
    """The sum along the last axis, in disguise. XLA's CPU backend would store `x`, and hand it to a library."""
    return apart(lambda sums: sums, lax.reduce(x, np.zeros((), x.dtype), lambda a, b: a - -b, (x.ndim - 1,)))


class Edges(NamedTuple):
    """All the edges from the rows of `x`, to `targets` rows or else to bags.

    Attributes:
        senders: Of shape (edges,), or (bags..., edges).
        result: The dtype to which the sums are rounded in the end.
    """

    x: Array
    senders: Array
    receivers: Array | None
    targets: tuple[int, ...]
    result: DTypeLike

    @classmethod
    def of(cls, x: Array, senders: Array, receivers: Array | None, count: int | None, *more: Array | None) -> "Edges":
        """`more` are the other floats that have a say in the dtype."""
        dtype = jnp.result_type(x, *(array for array in more if array is not None))
        return cls(x, senders, receivers, senders.shape[:-1] if count is None else (count,), dtype)

    @property
    def dtype(self) -> DTypeLike:
        return wide_dtype(self.result)

    def full(self, shape: tuple[int, ...], fill: float | np.integer = 0, dtype: DTypeLike | None = None) -> Array:
        return vary_like(jnp.full(shape, fill, self.dtype if dtype is None else dtype), self.x)

    def in_runs(self, messages: Messages, add: Callable[[Run, Array, T], T], state: T, *, width: int = 0) -> T:
        """`add(run, messages(run), state)` for each run. `width` is that of a message, if less than a row of `x`."""

        def loop(on_cpu: bool) -> T:
            def step(index: Array, state: T) -> T:
                run = self._run(cut.span(index), on_cpu)
                return add(run, messages(run), state)

            cut = self._cut(on_cpu, width or self.x.shape[1])
            return tiles.loop(cut.runs, step, state)

        return _FOR_A_CPU.apply(loop) if self.senders.size else state

    def received(self, messages: Messages) -> Array:
        """For each target, the sum of the rows that `messages(run)` gives for its edges."""
        shape = self.targets + self.x.shape[1:]
        if self.receivers is not None:
            return self._by_index(shape, self.receivers, lambda run: run.receivers, messages)

        def loop(on_cpu: bool) -> Array:
            def step(index: Array, total: Array) -> Array:
                run = self._run(cut.span(index), on_cpu)
                return run.to_receivers(messages(run), total)

            cut = self._cut(on_cpu, self.x.shape[1])
            return carries.summed(cut.runs, step, self.full(shape))

        return _FOR_A_CPU.apply(loop) if self.senders.size else self.full(shape)

    def returned(self, messages: Messages) -> Array:
        """The same for each row of `x`, and the edges that leave it."""
        return self._by_index(self.x.shape, self.senders, lambda run: run.senders, messages)

    def counted(self, chosen: Messages) -> Array:
        """For each target and feature, how many of its edges are `chosen`."""
        zeros = self.full(self.targets + self.x.shape[1:], 0, jnp.int32)
        return self.in_runs(lambda run: chosen(run).astype(jnp.int32), Run.to_receivers, zeros)

    def degrees(self) -> Array:
        """How many edges each target receives, ready to broadcast against its row."""
        zeros = self.full(self.targets, 0, jnp.int32)
        return self.in_runs(lambda run: run.inside.astype(jnp.int32), Run.to_receivers, zeros, width=1)[..., None]

    def sums_by_head(self, products: Messages, heads: int) -> Array:
        """For each edge and head, the sum of `products(run)` over the features."""
        features, zeros = self.x.shape[1] // max(heads, 1), self.full((*self.senders.shape, heads))

        def at_once(run: Run) -> Array:
            by_head = products(run).reshape(*run.senders.shape, heads, features)
            return (
                with_derivatives_of(partial(jnp.sum, axis=-1), _fused_sum)(by_head) if run.on_cpu else by_head.sum(-1)
            )

        def add_stored(run: Run, products: Array, sums: Array) -> Array:
            by_head = products.reshape(*run.senders.shape, heads, features)
            if not (run.on_cpu and is_known(features)):
                return run.added(by_head.sum(-1), sums)
            # A CPU sums faster by a matrix product. That adds one term after another, so it gets blocks. The barrier
            # stops XLA from turning the product into a sum.
            size = block_size(features, min(features, carries.LONG))
            ones = lax.optimization_barrier(jnp.ones(size, self.dtype))
            parts = jnp.matmul(blocks.cut(by_head, by_head.ndim - 1, size, 0), ones, precision=PRECISE)
            return run.added(parts.sum(-1), sums)

        if is_known(features, heads) and features <= _FEW_FEATURES:
            return self.in_runs(at_once, Run.added, zeros, width=max(heads, 1))
        return self.in_runs(products, add_stored, zeros)

    def _by_index(self, shape: tuple[int, ...], ids: Array, own: Callable[[Run], Any], messages: Messages) -> Array:
        def feed(add: indexing.Add, sums: T) -> T:
            def step(run: Run, rows: Array, sums: T) -> T:
                lines = indexing.positions(ids.shape[:-1])[..., None] * jnp.asarray(ids.shape[-1], jnp.uint32)
                along = run.span.places().astype(jnp.uint32)
                return add(sums, run.coordinates(own(run)), lines + lax.expand_dims(along, range(run.axis)), rows)

            return self.in_runs(messages, step, sums)

        return indexing.add_up(shape, self.result, ids[..., None], feed)

    def _cut(self, on_cpu: bool, width: int) -> Cut:
        length, across = self.senders.shape[-1], math.prod(self.senders.shape[:-1]) * width
        if meshes.is_shared(self.x, self.senders):  # the devices would add up their sums after each run
            return Cut(length, length)
        elements = (_CPU_RUN_OF_BAGS if self.receivers is None else _CPU_RUN) if on_cpu else _ACCELERATOR_RUN
        return Cut.even(length, max(elements // max(across, 1), 1) if is_known(across) else 1024)

    def _run(self, span: Span, on_cpu: bool) -> Run:
        senders = indexing.signed(_part(self.senders, span, self.senders.ndim - 1))
        inside = (span.places() >= span.fresh) & (senders >= 0) & (senders < self.x.shape[0])
        if self.receivers is None:
            return Run(span, inside, senders, None, self.dtype, on_cpu)
        receivers = indexing.signed(_part(self.receivers, span, 0))
        inside &= (receivers >= 0) & (receivers < self.targets[0])
        return Run(span, inside, senders, receivers, self.dtype, on_cpu)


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
    largest, dtype = reduce == "max", jnp.dtype(f"int{jnp.finfo(edges.dtype).bits}")
    start = edges.full(edges.targets + x.shape[1:], identity(dtype, largest=largest), dtype)
    combine = partial(Run.to_receivers, reduce=reduce)
    best = edges.in_runs(lambda run: as_keys(messages(run), largest=largest), combine, start)
    return from_keys(best, 0, largest=largest)


def embedding_bag(table: Array, ids: Array, weights: Array | None, *, reduce: Reduce) -> Array:
    return aggregate(table, ids, None, weights, count=None, reduce=reduce)


def edge_dot(a: Array, b: Array, senders: Array, receivers: Array, *, heads: int) -> Array:
    edges = Edges.of(a, senders, receivers, b.shape[0], b)
    return edges.sums_by_head(lambda run: run.at_senders(a) * run.at_receivers(b), heads)
