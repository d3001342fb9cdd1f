"""The rule of every op that carries a state along a sequence. It runs the spans in reverse."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.backend import ByBackend
from jaxops._core.convert import Tree
from jaxops._core.sharding import MeshAxes
from jaxops._core.shards import Shard, by_shard
from jaxops._numerics import spans
from jaxops._numerics.documents import Documents, Marks, marks_of
from jaxops._numerics.spans import Cell, Inputs
from jaxops.forward.sequence import Batch, Layout, Recurrence, goes_by_spans, repaired

Gradients = tuple[Inputs, Array | None]


def _pulled(
    recurrence: Recurrence, wanted: Tree, inputs: Inputs, initial: Array | None, marks: Marks, kept: Tree, grads: Tree
) -> Gradients:
    zeros, like, (grad, of_final), cells = recurrence.zeros(inputs), inputs.steps[0], grads, recurrence.cells
    of_final = zeros if of_final is None else of_final.astype(zeros.dtype)
    room, by_steps = spans.blank(inputs, wanted[0], zeros), recurrence.by_steps(like.shape[1])

    def by(cell: Cell, kept: Tree, into: Inputs) -> Gradients:
        of_initial, found = spans.retreated(cell, of_final, inputs, marks, kept, grad, into)
        return found, of_initial if wanted[1] else None

    def again(start: Array, spoilt: Gradients) -> Gradients:
        return by(by_steps, spans.advanced(by_steps, start, inputs, marks, jnp.zeros_like(like))[2], spoilt[0])

    if 0 in (like.size, zeros.size):
        return room, of_final if wanted[1] else None
    if not goes_by_spans(like.shape[1]):
        return by(by_steps, kept, room)
    found = ByBackend((cells.cpu, kept[0]), (cells.accelerator, kept[1])).apply(lambda x: by(*x, room))
    return repaired(found, zeros if initial is None else initial.astype(zeros.dtype), again)


def scan_bp(
    inputs: Inputs,
    initial: Array | None,
    documents: Documents,
    grads: tuple[Array | None, Array | None],
    *,
    saved: Tree,
    wanted: Tree,
    recurrence: Recurrence,
    dtype: jnp.dtype,
    mesh_axes: list[MeshAxes] | None,
) -> Gradients:
    layout = Layout.of(recurrence, inputs)
    if not any(jax.tree.leaves(wanted[:2])):
        return Inputs(None), None

    def kernel(_: Shard, inputs: Inputs, initial: Array | None, documents: Documents, kept: Tree, grads: Tree) -> Tree:
        batch = Batch.of(layout, inputs)
        inputs, initial, documents, grads = batch.merged((inputs, initial, documents, grads))
        marks, kept = marks_of(documents), batch.merged(kept, 1)
        return batch.parted(_pulled(recurrence, wanted, inputs, initial, marks, kept, grads))

    axes = layout.axes((layout.kept, layout.results), (layout.inputs, layout.state), summed=True)
    return by_shard(kernel, axes, inputs, initial, documents, saved, grads, mesh_axes=mesh_axes)
