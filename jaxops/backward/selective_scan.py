"""The rule of a span of the selective scan. It makes the span's states again, and then their gradients.

Nothing is divided by a decay, and no state is found as a difference, so a strong decay loses no digits.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.convert import Tree
from jaxops._core.sharding import varying_like
from jaxops._numerics import spans, sweeps, tiles
from jaxops._numerics.basics import PRECISE
from jaxops._numerics.blocks import is_known
from jaxops._numerics.documents import Marks
from jaxops._numerics.spans import Inputs
from jaxops._numerics.tiles import Cut
from jaxops.forward.selective_scan import Steps, finite, gathered, spread

# The elements of a tile's state on a CPU. A span's decays, states and gradients then fit a core's own cache together.
_TILE = 2048
# The most terms of a sum that are written out.
_WRITTEN_OUT = 32


class _Form(NamedTuple):
    """How a backend runs a span's states, and sums a product of two or of three arrays along an axis."""

    sweep: Callable[..., tuple[Array, Array]]
    of_two: Callable[[int, Array, Array], Array]
    of_three: Callable[[int, Array, Array, Array], Array]


def _fused(axis: int, first: Array, *rest: Array) -> Array:
    return math.prod(rest, start=first).sum(axis, keepdims=True)


def _by_matmul(axis: int, states: Array, vector: Array) -> Array:
    return jnp.matmul(*((vector.mT, states) if axis == 2 else (states, vector.mT)), precision=PRECISE)


def _written_out(axis: int, *factors: Array) -> Array:
    """XLA's CPU backend makes one loop over the channels of this, where it would store the terms of a reduction."""
    if not is_known(size := factors[0].shape[axis]) or size > _WRITTEN_OUT:
        return _fused(axis, *factors)
    return sum(a * b * c for a, b, c in zip(*(lax.split(x, [1] * size, axis) for x in factors), strict=True))


def _retreat(
    form: _Form, of_last: Array, inputs: Inputs, marks: Marks, state: Array, grad: Array
) -> tuple[Array, Inputs]:
    steps, a = Steps.of(inputs, marks, state.dtype), inputs.weights[0].astype(state.dtype)
    (x, dt, b, c, _), terms, grad = steps, steps.terms(a), spread(grad, 2, state.dtype)
    decayed = form.sweep(state, terms)[1]
    of_first, of_states = form.sweep(of_last, terms._replace(left=grad, right=c), reverse=True)
    of_left = form.of_two(2, of_states, b)
    of_dt = of_left * x + form.of_three(2, of_states, decayed, finite(a)[None, None])
    of_b = form.of_two(3, of_states, terms.left)
    of_c = form.of_two(3, decayed, grad) + b * form.of_two(3, terms.left, grad)
    of_a = form.of_three(0, of_states, decayed, dt).sum((0, 1))
    return of_first, Inputs(tuple(map(gathered, (of_left * dt, of_dt, of_b, of_c), (2, 2, 3, 3))), (of_a,))


def retreat_at_once(*arrays: Tree) -> tuple[Array, Inputs]:
    """In a few large kernels, of which XLA drops those that no wanted gradient needs."""
    return _retreat(_Form(sweeps.grouped, _fused, _fused), *arrays[:-1])


def retreat_by_tiles(
    of_last: Array, inputs: Inputs, marks: Marks, state: Array, grad: Array, wanted: Inputs
) -> tuple[Array, Inputs]:
    """A few sequences and channels at a time."""
    form, (batch, states, channels) = _Form(sweeps.looped, _by_matmul, _written_out), state.shape
    if not is_known(*state.shape) or state.size <= _TILE:
        return _retreat(form, of_last, inputs, marks, state, grad)
    cuts = {"d": Cut.even(channels, max(_TILE // states, 32))}
    cuts = {"b": Cut.even(batch, max(_TILE // (states * cuts["d"].size), 1))} | cuts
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
        given = jax.tree.map(tile.of, (inputs, marks, state), (letters, jax.tree.map(lambda _: "bt", marks), "bnd"))
        found = _retreat(form, own(of_last), *given, own(grad))
        return jax.tree.map(
            lambda axes, total, part: None if total is None else tile.added(total, axes, part),
            ("bnd", letters),
            totals,
            found,
        )

    room = spans.blank(jax.tree.map(lambda x: x.astype(state.dtype), inputs), wanted, state)
    vary = varying_like(jax.tree.leaves((of_last, inputs, marks, state, grad)))
    return tiles.loop(cuts["b"].runs * cuts["d"].runs, add_tile, jax.tree.map(vary, (jnp.zeros_like(state), room)))
