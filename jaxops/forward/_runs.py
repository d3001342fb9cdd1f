"""Runs of a head's rows, each of which meets all the classes before the next begins."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.convert import Tree
from jaxops._numerics.basics import ceil_div
from jaxops._numerics.blocks import is_known
from jaxops._numerics.tiles import Cut
from jaxops.forward._logits import Head, Inputs

T = TypeVar("T")
# Up to this many sums in bfloat16 lose about as much as the rounding of the slopes does.
FEW = 4


class Runs(NamedTuple):
    """How the rows are cut.

    Attributes:
        size: About how many a run has.
        unrolled: Whether the runs stand in no loop, since each waits for other devices.
        narrow: Whether they are so few that they add to a bfloat16 gradient in that dtype.
    """

    size: int
    unrolled: bool = False
    narrow: bool = False

    def over(
        self, inputs: Inputs, beside: Tree, step: Callable[[Inputs, Tree, T], tuple[T, Tree]], state: T
    ) -> tuple[T, Tree]:
        """As `lax.scan`, over `inputs` and the arrays `beside` them, whose rows become one axis.

        The rows that the last run repeats are padding in it.
        """
        cut, shape = Cut.even(inputs.labels.size, self.size), inputs.labels.shape

        def rows_of(index: Array) -> Tree:
            def of(x: Array) -> Array:
                flat = x.reshape(cut.length, *x.shape[len(shape) :])
                return lax.dynamic_slice_in_dim(flat, span.start, span.size, allow_negative_indices=False)

            span = cut.span(index)
            x, labels, others = jax.tree.map(of, (inputs.x, inputs.labels, beside))
            return x, jnp.where(span.places() >= span.fresh, labels, -1), others

        def run(state: T, rows: Tree) -> tuple[T, Tree]:
            return step(inputs._replace(x=rows[0], labels=rows[1]), rows[2], state)

        def as_given(x: Array) -> Array:
            x = lax.collapse(x, 0, 2)
            x = jnp.concatenate([x[: -cut.size], x[-(cut.length % cut.size) :]]) if cut.overlaps() else x
            return x.reshape((*shape, *x.shape[1:]))

        if not self.unrolled:
            again = jax.checkpoint(lambda state, index: run(state, rows_of(index)), prevent_cse=False)
            state, found = lax.scan(again, state, lax.iota(jnp.int32, cut.runs), unroll=cut.runs == 1)
            return state, jax.tree.map(as_given, found)
        parts: list[Tree] = []
        for index in range(cut.runs):
            # Without the barrier, XLA would hold the logits of all the runs side by side.
            rows, state, parts[-1:] = lax.optimization_barrier((rows_of(jnp.int32(index)), state, parts[-1:]))
            state, part = run(state, rows)
            parts.append(part)
        return state, jax.tree.map(lambda *xs: as_given(jnp.stack(xs)), *parts)


def enough(head: Head, rows: int) -> int:
    """More rows for a run, if so few classes would leave it smaller than the smallest tile."""
    return max(rows, head.tiling.logits[0] // head.length)


def to_store(head: Head, most: int = FEW, *, longer: bool = False) -> Runs | None:
    """Runs whose logits can be stored, if there are any. If the classes are split, there are at `most` so many.

    `longer` ones have up to twice the rows, while their logits fit one tile and there remain a `FEW` of them.
    """
    count, tiling = head.present.size, head.tiling
    if head.shard.devices > 1 or not is_known(count * head.length) or not count:
        return None
    is_half = head.w.dtype == jnp.bfloat16 and tiling.half
    if head.shard.parts("c") > 1:
        runs = max(ceil_div(count * head.length, tiling.logits[1]), FEW)
        size = enough(head, max(ceil_div(count, runs), tiling.stored // 2))
        return Runs(size, unrolled=True, narrow=is_half and runs == FEW) if runs <= most else None
    few = max(ceil_div(count, FEW), tiling.stored // 2)
    rows = max(tiling.stored, min(few, 2 * tiling.stored, tiling.logits[1] // head.length) * longer)
    # A stored logit takes 6 bytes, and a wide gradient 4 for each feature of its class.
    narrow = is_half and 6 * few <= 6 * rows + 4 * head.x.shape[-1]
    return Runs(enough(head, few if narrow else rows), narrow=narrow)
