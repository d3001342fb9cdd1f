"""The one loop of the ops that carry a state along a sequence. It goes a span of steps at a time, in both directions.

All arrays of steps are (batch, length, ...), and a state is (batch, ...). Spans are read and written in place. The last
one is moved back so that it fits, and the steps that it repeats count as padding.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.convert import Tree
from jaxops._core.sharding import varying_like
from jaxops._numerics.basics import ceil_div
from jaxops._numerics.blocks import is_known
from jaxops._numerics.documents import Marks, chosen
from jaxops._numerics.tiles import Cut, Span


class Inputs(NamedTuple):
    """What drives a state. Its gradients, and the flags that say which of them are wanted, have the same form.

    Attributes:
        steps: A tuple of arrays with an entry for each step, or None. The outputs have the shape of the first.
        weights: A tuple of arrays that all steps and all sequences share.
    """

    steps: Tree
    weights: Tree = ()


class Cell(NamedTuple):
    """How a span of steps is computed. At padding its inputs and `grad` are 0, and its results are not read.

    Attributes:
        size: The most steps in a span.
        advance: `advance(state, inputs, marks)` gives the state after a span, its outputs, and what `retreat` needs.
        retreat: `retreat(of_state, inputs, marks, kept, grad, wanted)` takes the gradients of the state after the span
            and of its outputs, and gives those of the state before it and of its `inputs`. One that is not `wanted`
            may be None.
        unit: Unless one span holds all steps, its length is a multiple of this.
        letters: For `shards.by_shard`, those of the kept arrays after their batch axis: a tree like them, or a prefix.
        layout: Turns the caller's state into the one that this cell carries, and back.
    """

    size: int
    advance: Callable[[Array, Inputs, Marks], tuple[Array, Array, Tree]]
    retreat: Callable[[Array, Inputs, Marks, Tree, Array, Inputs], tuple[Array, Inputs]]
    unit: int = 1
    letters: Tree = ()
    layout: Callable[[Array], Array] = lambda state: state

    def cut(self, length: int) -> Cut:
        if self.size == 1:
            return Cut(length, 1)
        size = ceil_div(length, ceil_div(length, self.size))
        return Cut(length, min(ceil_div(size, self.unit) * self.unit, length))


def _of(span: Span, arrays: Tree) -> Tree:
    return jax.tree.map(
        lambda x: lax.dynamic_slice_in_dim(x, span.start, span.size, 1, allow_negative_indices=False), arrays
    )


def _read(cut: Cut, span: Span, inputs: Inputs, marks: Marks) -> tuple[Inputs, Marks]:
    steps, (real, fresh) = _of(span, (inputs.steps, marks))
    if cut.size > 1 and cut.overlaps():
        own = jnp.broadcast_to(span.places() >= span.fresh, steps[0].shape[:2])
        real, fresh = own if real is None else real & own, None if fresh is None else fresh & own
    return Inputs(jax.tree.map(lambda x: chosen(real, x), steps), inputs.weights), Marks(real, fresh)


def _written(cut: Cut, span: Span, whole: Array, part: Array, marks: Marks) -> Array:
    part = chosen(marks.real, part).astype(whole.dtype)
    if cut.size > 1 and cut.overlaps():
        part = chosen((span.places() >= span.fresh)[None], part, _of(span, whole))
    return lax.dynamic_update_slice_in_dim(whole, part, span.start, 1, allow_negative_indices=False)


def _loop(cut: Cut, body: Callable, carry: Tree, each: Tree, *, reverse: bool, beside: Tree) -> tuple[Tree, Tree]:
    """`lax.scan` of `body(carry, span, one of each)`. A single span makes no loop."""
    if is_known(cut.runs) and cut.runs == 1:
        carry, kept = body(carry, Span(0, cut.size, 0), jax.tree.map(lambda x: x[0], each))
        return carry, jax.tree.map(lambda x: x[None], kept)
    carry = jax.tree.map(varying_like(jax.tree.leaves((carry, each, beside))), carry)
    numbered = lax.iota(jnp.int32, cut.runs), each
    return lax.scan(lambda carry, one: body(carry, cut.span(one[0]), one[1]), carry, numbered, reverse=reverse)


def advanced(cell: Cell, state: Array, inputs: Inputs, marks: Marks, into: Array) -> tuple[Array, Array, Tree]:
    """The last state, the outputs written over `into`, and what each span keeps, along a new first axis."""
    cut = cell.cut(into.shape[1])

    def body(carry: tuple[Array, Array], span: Span, _: None) -> tuple[tuple[Array, Array], Tree]:
        own, own_marks = _read(cut, span, inputs, marks)
        state, out, kept = cell.advance(carry[0], own, own_marks)
        return (state, _written(cut, span, carry[1], out, own_marks)), kept

    (state, out), kept = _loop(cut, body, (cell.layout(state), into), None, reverse=False, beside=(inputs, marks))
    return cell.layout(state), out, kept


def retreated(
    cell: Cell, of_state: Array, inputs: Inputs, marks: Marks, kept: Tree, grad: Array | None, into: Inputs
) -> tuple[Array, Inputs]:
    """The gradients of the first state and of the inputs. The latter go where `into` has an array, as from `blank`."""
    like = inputs.steps[0]
    cut, wanted = cell.cut(like.shape[1]), jax.tree.map(lambda _, x: x is not None, inputs, into)

    def body(carry: Tree, span: Span, kept: Tree) -> tuple[Tree, None]:
        (of_state, so_far, excess), (own, own_marks) = carry, _read(cut, span, inputs, marks)
        of_out = jnp.zeros_like(own.steps[0]) if grad is None else chosen(own_marks.real, _of(span, grad))
        of_state, found = cell.retreat(of_state, own, own_marks, kept, of_out, wanted)
        pairs = zip(so_far.steps, found.steps, strict=True)
        steps = (x if x is None else _written(cut, span, x, y, own_marks) for x, y in pairs)
        # Kahan's sum: the next term makes up for what rounding has added.
        terms = tuple(x if x is None else y - x for x, y in zip(excess, found.weights, strict=True))
        weights = jax.tree.map(jnp.add, so_far.weights, terms)
        excess = jax.tree.map(lambda new, old, y: jnp.nan_to_num(new - old - y), weights, so_far.weights, terms)
        return (of_state, Inputs(tuple(steps), weights), excess), None

    zeros = jax.tree.map(jnp.zeros_like, into.weights)
    start = cell.layout(of_state), into._replace(weights=zeros), zeros
    (of_state, found, _), _ = _loop(cut, body, start, kept, reverse=True, beside=(inputs, marks, grad))
    return cell.layout(of_state), found


def blank(inputs: Inputs, wanted: Inputs, state: Array) -> Inputs:
    """Room for the gradients that are wanted. Those of the weights are sums, and as wide as the state."""
    steps = (jnp.zeros_like(x) if flag else None for x, flag in zip(inputs.steps, wanted.steps, strict=True))
    pairs = zip(inputs.weights, wanted.weights, strict=True)
    return Inputs(tuple(steps), tuple(jnp.zeros(x.shape, state.dtype) if flag else None for x, flag in pairs))


def single(step: Callable[[Array, Inputs], tuple[Array, Array]]) -> Cell:
    """A cell of one step, which JAX differentiates. `step` takes the inputs without their axis of steps."""

    def run(state: Array, inputs: Inputs, marks: Marks) -> tuple[Array, Array]:
        steps, (real, fresh) = jax.tree.map(lambda x: x[:, 0], (inputs.steps, marks))
        wide = jax.tree.map(lambda x: x.astype(state.dtype), Inputs(steps, inputs.weights))
        after, out = step(state if fresh is None else chosen(~fresh, state), wide)
        return chosen(real, after, state), out[:, None]

    def retreat(of_state: Array, inputs: Inputs, marks: Marks, state: Array, grad: Array, _: Inputs) -> Tree:
        """A step that no gradient reaches passes none on, whatever it holds. Nor does padding."""
        grads, results = (of_state, grad.astype(state.dtype)), run(state, inputs, marks)
        counts = _in_row([x != 0 for x in grads]) | ~_in_row([~jnp.isfinite(x) for x in results])
        counts = counts if marks.real is None else counts & marks.real[:, 0]
        state, steps = jax.tree.map(lambda x: chosen(counts, x).astype(state.dtype), (state, inputs.steps))
        weights = jax.tree.map(lambda x: x.astype(state.dtype), inputs.weights)
        return jax.vjp(lambda state, inputs: run(state, inputs, marks), state, Inputs(steps, weights))[1](grads)

    return Cell(1, lambda state, *rest: (*run(state, *rest), state), retreat)


def _in_row(flags: list[Array]) -> Array:
    return functools.reduce(jnp.logical_or, (x.any(range(1, x.ndim)) for x in flags))


def nested(inner: Cell, size: int) -> Cell:
    """A cell that runs `inner` over longer spans. It keeps their first states, and its `retreat` runs them again."""

    def run(state: Array, inputs: Inputs, marks: Marks) -> tuple[Array, Array, Tree]:
        return advanced(inner, state, inputs, marks, jnp.zeros(inputs.steps[0].shape, state.dtype))

    def retreat(of_state: Array, inputs: Inputs, marks: Marks, state: Array, grad: Array, wanted: Inputs) -> Tree:
        kept = run(state, inputs, marks)[2]
        return retreated(inner, of_state, inputs, marks, kept, grad, blank(inputs, wanted, state))

    return Cell(size, lambda state, *rest: (*run(state, *rest)[:2], state), retreat, unit=inner.size)
