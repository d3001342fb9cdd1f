"""The kernel of every op that carries a state along a sequence. An op gives it a `Recurrence`.

A span is computed at once, by products in which 0 times NaN reaches earlier steps and other documents. That can only
show as a result that is not finite. The sequence then runs again, a step at a time, as its definition says.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.backend import ByBackend
from jaxops._core.convert import Tree
from jaxops._core.dtypes import widen
from jaxops._core.sharding import MeshAxes, varying_like
from jaxops._core.shards import Axes, Shard, batch_letters, by_shard
from jaxops._numerics import spans
from jaxops._numerics.blocks import is_known
from jaxops._numerics.documents import Documents, Marks, marks_of
from jaxops._numerics.spans import Cell, Inputs
from jaxops._numerics.tiles import common_flags

T = TypeVar("T")


class Recurrence(NamedTuple):
    """One call's kind of state.

    Attributes:
        step: The definition. `step(state, inputs)` takes arrays without their axis of steps, in the dtype of the state,
            and gives the next state and the output. A step whose inputs are 0 leaves a finite state as it is.
        cells: They give the same results for many steps at once.
        state: `state(inputs)` gives the shape of one sequence's state, from the last axes of the inputs.
        dtype: That of the state.
        letters: For `shards.by_shard`, those of the inputs after the axes of the batch and of the steps.
        state_letters: Those of the state after the batch.
        split: The letters of the axis that devices may divide, besides the batch.
    """

    step: Callable[[Array, Inputs], tuple[Array, Array]]
    cells: ByBackend[Cell]
    state: Callable[[Inputs], tuple[int, ...]]
    dtype: jnp.dtype
    letters: Inputs
    state_letters: str
    split: str

    def zeros(self, inputs: Inputs) -> Array:
        return jnp.zeros((inputs.steps[0].shape[0], *self.state(inputs)), self.dtype)

    def by_steps(self, length: int) -> Cell:
        """The definition as a cell. For its gradient it holds three times the cube root of `length` states."""
        if not goes_by_spans(length):
            return spans.single(self.step)
        root = math.ceil(math.cbrt(length))
        return spans.nested(spans.nested(spans.single(self.step), root), root**2)


def goes_by_spans(length: int) -> bool:
    return is_known(length) and length > 1


def repaired(results: T, start: Array, again: Callable[[Array, T], T]) -> T:
    """`results` if all are finite, and otherwise `again(start, results)`, in a loop of at most one trip.

    A loop can write over them, where a branch would copy. XLA moves out of it what does not depend on the trip, and
    then always runs that, so the first state is made to depend on it.
    """
    leaves = jax.tree.leaves(results)
    spoilt = common_flags(~jnp.isfinite(sum(widen(lax.stop_gradient(x)).sum() for x in leaves)))
    first = jax.tree.map(varying_like(leaves), (spoilt, results))
    return lax.while_loop(lambda x: x[0], lambda x: (~x[0], again(jnp.where(x[0], start, 0), x[1])), first)[1]


def run(recurrence: Recurrence, dtype: jnp.dtype, inputs: Inputs, initial: Array | None, marks: Marks) -> Tree:
    """The outputs, in `dtype`, and the final state; and then what the cells keep, for arrays with one batch axis."""
    like, cells = inputs.steps[0], recurrence.cells
    length, start = like.shape[1], recurrence.zeros(inputs) if initial is None else initial.astype(recurrence.dtype)

    def by(cell: Cell, start: Array, into: Array) -> tuple[tuple[Array, Array], Tree]:
        final, out, kept = spans.advanced(cell, start, inputs, marks, into)
        return (out, final), kept

    if 0 in (like.size, start.size):
        return (jnp.zeros(like.shape, dtype), start), None
    if not goes_by_spans(length):
        return by(spans.single(recurrence.step), start, jnp.zeros(like.shape, dtype))
    # The choice of a backend waits until the program is lowered, so there is room for what each cell keeps.
    forms = [
        jax.jit(lambda cell=cell: by(cell, start, jnp.zeros(like.shape, dtype)))
        for cell in (cells.cpu, cells.accelerator)
    ]

    def on(backend: int) -> Tree:
        (results, kept), unused = forms[backend](), forms[1 - backend].eval_shape()[1]
        unused = jax.tree.map(lambda x: varying_like(results)(jnp.zeros(x.shape, x.dtype)), unused)
        return results, (unused, kept) if backend else (kept, unused)

    results, kept = ByBackend(0, 1).apply(on)
    return repaired(results, start, lambda start, spoilt: by(spans.single(recurrence.step), start, spoilt[0])[0]), kept


class Layout(NamedTuple):
    """The letters of a call's arrays, in which the axes of the batch are capitals."""

    batch: str
    inputs: Inputs
    state: str
    kept: Tree
    split: str

    @classmethod
    def of(cls, recurrence: Recurrence, inputs: Inputs) -> "Layout":
        like, (steps, weights), cells = inputs.steps[0], recurrence.letters, recurrence.cells
        batch = batch_letters(like.ndim - 1 - len(steps[0]))
        spanned = goes_by_spans(like.shape[len(batch)])
        kept = (cells.cpu.letters, cells.accelerator.letters) if spanned else recurrence.state_letters
        kept = (
            jax.tree.map(lambda own: f"_{batch}{own}", kept)
            if like.size and math.prod(recurrence.state(inputs))
            else ""
        )
        letters = Inputs(tuple(f"{batch}_{own}" for own in steps), weights)
        return cls(batch, letters, batch + recurrence.state_letters, kept, recurrence.split)

    @property
    def results(self) -> tuple[str, str]:
        return self.inputs.steps[0], self.state

    def axes(self, more: Tree, outputs: Tree, *, summed: bool = False) -> Axes:
        """For a kernel of the inputs, the initial state, the documents and `more`."""
        given = self.inputs, self.state, Documents._make((f"{self.batch}_", self.batch)), *more
        return Axes(given, outputs, (*self.batch, self.split), summed)


class Batch(NamedTuple):
    """The batch axes of one device's arrays, which the loops take as one."""

    shape: tuple[int, ...]

    @classmethod
    def of(cls, layout: Layout, inputs: Inputs) -> "Batch":
        return cls(inputs.steps[0].shape[: len(layout.batch)])

    def merged(self, arrays: Tree, axis: int = 0) -> Tree:
        """All but the weights of `Inputs`. An axis of size 1 broadcasts."""

        def merge(x: Array) -> Array:
            before, after = x.shape[:axis], x.shape[axis + len(self.shape) :]
            return jnp.broadcast_to(x, (*before, *self.shape, *after)).reshape(*before, math.prod(self.shape), *after)

        return _but_weights(merge, arrays)

    def parted(self, arrays: Tree, axis: int = 0) -> Tree:
        return _but_weights(lambda x: x.reshape(*x.shape[:axis], *self.shape, *x.shape[axis + 1 :]), arrays)


def _but_weights(function: Callable[[Array], Array], arrays: Tree) -> Tree:
    def apply(x: Array | Inputs) -> Array | Inputs:
        return x._replace(steps=jax.tree.map(function, x.steps)) if isinstance(x, Inputs) else function(x)

    return jax.tree.map(apply, arrays, is_leaf=lambda x: isinstance(x, Inputs))


def scan(
    inputs: Inputs,
    initial: Array | None,
    documents: Documents,
    *,
    recurrence: Recurrence,
    dtype: jnp.dtype,
    mesh_axes: list[MeshAxes] | None,
) -> tuple[tuple[Array, Array], Tree]:
    layout = Layout.of(recurrence, inputs)

    def kernel(_: Shard, inputs: Inputs, initial: Array | None, documents: Documents) -> Tree:
        batch = Batch.of(layout, inputs)
        inputs, initial, documents = batch.merged((inputs, initial, documents))
        results, kept = run(recurrence, dtype, inputs, initial, marks_of(documents))
        return batch.parted(results), batch.parted(kept, 1)

    axes = layout.axes((), (layout.results, layout.kept))
    return by_shard(kernel, axes, inputs, initial, documents, mesh_axes=mesh_axes)


def kept_by(*arrays: Tree, **options: Tree) -> Tree:
    return scan(*arrays, **options)[1]
