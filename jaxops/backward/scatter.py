"""Scatter rules. Each returns the gradients of `x` and of `updates`."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.autodiff import with_derivatives_of
from jaxops._core.backend import shortcut
from jaxops._numerics import floats, indexing, product
from jaxops._numerics.leave_one_out import totals_and_others
from jaxops._numerics.product import Product
from jaxops._numerics.ties import reaches, tie_weight, winners
from jaxops.forward import scatter as forward


def scatter_add_bp(x: Array, coordinates: Array, updates: Array, grad: Array) -> tuple[Array, Array]:
    return grad, indexing.take(grad, coordinates)


def scatter_sub_bp(x: Array, coordinates: Array, updates: Array, grad: Array) -> tuple[Array, Array]:
    return grad, -indexing.take(grad, coordinates)


def scatter_nd_bp(coordinates: Array, updates: Array, grad: Array, *, shape: tuple[int, ...]) -> Array:
    return indexing.take(grad, coordinates)


def scatter_upd_bp(x: Array, coordinates: Array, updates: Array, grad: Array) -> tuple[Array, Array]:
    last, wins = forward.last_writers(x.shape, coordinates)
    return (
        jnp.where(indexing.trailing(last, x.ndim) < 0, grad, 0),
        jnp.where(indexing.trailing(wins, updates.ndim), indexing.take(grad, coordinates), 0),
    )


def scatter_extreme_bp(
    x: Array, coordinates: Array, updates: Array, grad: Array, *, out: Array, largest: bool
) -> tuple[Array, Array]:
    tied, ties = winners(updates, coordinates, out, largest=largest)
    kept = reaches(x, out, largest=largest)
    # Where no update is level with x, the op is the identity, whatever x holds.
    share = grad * jnp.where(ties == 0, 1, tie_weight(out, ties + kept, largest=largest))
    return jnp.where(kept, share, 0), jnp.where(tied, indexing.take(share, coordinates), 0)


def scatter_scale_bp(x: Array, coordinates: Array, updates: Array, grad: Array, *, divide: bool) -> tuple[Array, Array]:
    def slopes(x: Array, coordinates: Array, updates: Array) -> tuple[Array, Array]:
        """The derivatives of each slice of the result by x, and by each of its updates (negated, for a quotient)."""
        total, safe = product.attempt_by_index(x.shape, coordinates, updates)
        out = x / total if divide else x * total

        def careful() -> tuple[Array, Array]:
            total, factors = product.by_index(x.shape, coordinates, updates), Product.of(updates)
            out = forward.scaled(x, total, divide=divide).at(coordinates)
            by_x = forward.scaled(jnp.ones_like(x), total, divide=divide)
            return by_x.value(), (out.over(factors) if divide else out.without(factors)).value()

        return shortcut(
            safe & (floats.is_normal(out) | (x == 0)),
            lambda: (1 / total if divide else total, indexing.take(out, coordinates) / updates),
            careful,
            costly=True,
        )

    def slopes_by_scan(x: Array, coordinates: Array, updates: Array) -> tuple[Array, Array]:
        total, others = totals_and_others(x.shape, coordinates, updates)
        if divide:
            inside = indexing.in_range(coordinates, x.shape)
            return 1 / total, indexing.take(x / total, coordinates) / jnp.where(inside, updates, 1)
        return total, indexing.take(x, coordinates) * others

    inside = indexing.in_range(coordinates, x.shape)
    by_x, by_updates = with_derivatives_of(slopes_by_scan, slopes)(x, coordinates, updates)
    return grad * by_x, indexing.take(grad, coordinates) * jnp.where(inside, -by_updates if divide else by_updates, 0)


def with_own_output(
    kernel: Callable[..., Array], rule: Callable[..., tuple[Array, Array]], *arrays_and_grad: Array
) -> tuple[Array, Array]:
    """Run the rule of an extreme on a result of its own: one rounded to half precision cannot tell which update won."""
    return rule(*arrays_and_grad, out=kernel(*lax.stop_gradient(arrays_and_grad[:-1])))


def along_axis(
    rule: Callable[..., tuple[Array, Array]],
    axis: int,
    x: Array,
    coordinates: Array,
    updates: Array,
    grad: Array,
    **out: Array,
) -> tuple[Array, Array]:
    """Run a rule of rows on the slices along `axis`."""
    count, first = coordinates.ndim - 1, partial(forward.axis_first, axis=axis)
    of_x, of_updates = rule(first(x), coordinates, first(updates, count=count), first(grad), **jax.tree.map(first, out))
    return jnp.moveaxis(of_x, 0, axis), jnp.moveaxis(of_updates, range(count), range(axis, axis + count))
