"""The rule of a span of the selective scan. It makes the span's states again, and then their gradients.

Nothing is divided by a decay, and no state is found as a difference, so a strong decay loses no digits.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.backend import in_order
from jaxops._core.sharding import varying_like
from jaxops._numerics import spans, sweeps, tiles
from jaxops._numerics.blocks import is_known
from jaxops._numerics.documents import Marks
from jaxops._numerics.spans import Inputs
from jaxops._numerics.tiles import Cut
from jaxops.forward.selective_scan import LACKS, Steps, contracted, finite, gathered, ordered, spread

# `sum(axis, *factors)` gives the sum of their product along one axis, which it keeps.
Sum = Callable[..., Array]

# The elements of a tile's state on a CPU. A span's decays, states and gradients then fit a core's own cache together.
_TILE = 2048
# The most terms of a sum that are written out.
_WRITTEN_OUT = 32


def _fused(axis: int, first: Array, *rest: Array) -> Array:
    return math.prod(rest, start=first).sum(axis, keepdims=True)


def _written_out(axis: int, *factors: Array) -> Array:
    """XLA's CPU backend makes one loop over the channels of this, where it would store the terms of a reduction."""
    if not is_known(size := factors[0].shape[axis]) or size > _WRITTEN_OUT:
        return _fused(axis, *factors)
    first, *rest = (a * b * c for a, b, c in zip(*(jnp.split(x, size, axis) for x in factors), strict=True))
    return sum(rest, first)


def _gradients(
    of_two: Sum, of_three: Sum, steps: Steps, a: Array, grad: Array, decayed: Array, of_states: Array
) -> tuple[Array, ...]:
    """Those of x, dt, b, c and a, from each state after its decay, and the gradient of each after its addition."""
    x, dt, b, _, _ = steps
    of_added = of_two(-2, of_states, b)
    return (
        of_added * dt,
        of_added * x + of_three(-2, of_states, decayed, finite(a)[None, None]),
        of_two(-1, of_states, dt * x),
        of_two(-1, decayed, grad) + b * of_two(-1, dt * x, grad),
        of_three(0, of_states, decayed, dt),
    )


def _as_inputs(of_steps: Sequence[Array], of_a: Array) -> Inputs:
    return Inputs(tuple(map(gathered, of_steps, LACKS)), (of_a.sum((0, 1)),))


def retreat_at_once(
    of_last: Array, inputs: Inputs, marks: Marks, state: Array, grad: Array, _: Inputs
) -> tuple[Array, Inputs]:
    """In a few large kernels, of which XLA drops those that no wanted gradient needs."""
    a = inputs.weights[0].astype(state.dtype)
    parts = sweeps.dealt((Steps.of(ordered(inputs), marks, state.dtype), spread(in_order(grad), 2, state.dtype)))
    decayed = sweeps.grouped(state, [steps.terms(a) for steps, _ in parts])[1]
    back = [steps.terms(a)._replace(left=own, right=steps.c) for steps, own in parts]
    of_first, of_states = sweeps.grouped(of_last, back, reverse=True)
    each = zip(parts, decayed, of_states, strict=True)
    *of_steps, of_a = zip(
        *(_gradients(_fused, _fused, steps, a, own, *both) for (steps, own), *both in each), strict=True
    )
    return of_first, ordered(_as_inputs([sweeps.undealt(x, grad.shape[1]) for x in of_steps], sum(of_a[1:], of_a[0])))


def _retreat_in_turn(of_last: Array, inputs: Inputs, marks: Marks, state: Array, grad: Array) -> tuple[Array, Inputs]:
    steps, a = Steps.of(inputs, marks, state.dtype), inputs.weights[0].astype(state.dtype)
    terms, grad = steps.terms(a), spread(grad, 2, state.dtype)
    decayed = sweeps.looped(state, terms)[1]
    of_first, of_states = sweeps.looped(of_last, terms._replace(left=grad, right=steps.c), reverse=True)
    *of_steps, of_a = _gradients(contracted, _written_out, steps, a, grad, decayed, of_states)
    return of_first, _as_inputs(of_steps, of_a)


def retreat_by_tiles(
    of_last: Array, inputs: Inputs, marks: Marks, state: Array, grad: Array, wanted: Inputs
) -> tuple[Array, Inputs]:
    """A few sequences and channels at a time."""
    batch, states, channels = state.shape
    if not is_known(*state.shape) or state.size <= _TILE:
        return _retreat_in_turn(of_last, inputs, marks, state, grad)
    across = Cut.even(channels, max(_TILE // states, 32))
    cuts: dict[str | int, Cut] = {"b": Cut.even(batch, max(_TILE // (states * across.size), 1)), "d": across}
    letters = Inputs(("btd", "btd", "btn", "btn"), ("nd",))

    def add_tile(index: Array, totals: tuple[Array, Inputs]) -> tuple[Array, Inputs]:
        def own(x: Array) -> Array:
            """An upstream gradient, but for the places that belong to an earlier tile."""
            x = tile.of(x, "b_d")
            for letter, shape in (("b", (-1, 1, 1)), ("d", (1, 1, -1))):
                if cuts[letter].overlaps():
                    x = jnp.where(tile[letter].places().reshape(shape) >= tile[letter].fresh, x, 0)
            return x

        tile = tiles.tile_number(index, cuts)
        part, marked = jax.tree.map(tile.of, inputs, letters), jax.tree.map(lambda x: tile.of(x, "bt"), marks)
        found = _retreat_in_turn(own(of_last), part, marked, tile.of(state, "bnd"), own(grad))
        return jax.tree.map(
            lambda axes, total, part: None if total is None else tile.added(total, axes, part),
            ("bnd", letters),
            totals,
            found,
        )

    room = spans.blank(jax.tree.map(lambda x: x.astype(state.dtype), inputs), wanted, state)
    vary = varying_like(jax.tree.leaves((of_last, inputs, marks, state, grad)))
    return tiles.loop(cuts["b"].runs * cuts["d"].runs, add_tile, jax.tree.map(vary, (jnp.zeros_like(state), room)))
