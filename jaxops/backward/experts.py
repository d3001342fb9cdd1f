"""The rules of a mixture of experts and of the grouped product. A loop carries only the gradients that are wanted."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.autodiff import with_derivatives_of
from jaxops._core.convert import Tree
from jaxops._core.dtypes import wide_dtype
from jaxops._core.sharding import MeshAxes
from jaxops._numerics.blocks import is_known
from jaxops._numerics.routing import Routes, Tile
from jaxops.forward._routed import Options, as_rows, routed
from jaxops.forward.experts import Grouped, Mixture, activated, groups_of


def _chosen(wanted: Tree, arrays: Tree) -> Tree:
    """The arrays, with None for each that is not wanted."""
    return jax.tree.map(lambda flag, x: x if flag else None, wanted, arrays)


def _shaped(floats: Tree, gradients: Tree) -> Tree:
    """The gradients, which are in the order of the floats, with their structure, shapes and dtypes."""
    (leaves, tree), found = jax.tree.flatten(floats), jax.tree.leaves(gradients, is_leaf=lambda g: g is None)
    pairs = zip(leaves, found, strict=True)
    return jax.tree.unflatten(tree, [None if g is None else g.astype(x.dtype).reshape(x.shape) for x, g in pairs])


def _unmixed(routes: Routes, floats: Mixture, grad: Array, stores: list[Array], *, wanted: Mixture) -> Mixture:
    x, weights, grad = as_rows(floats.x), floats.weights.reshape(routes.experts.size, 1), as_rows(grad)
    wide, closed = wide_dtype(routes.dtype), floats.activation.floats
    by_token, by_expert = (wanted.x, wanted.weights, wanted.activation.floats), (wanted.hidden, wanted.down)

    def step(tile: Tile, own: Tree, state: Tree) -> Tree:
        (matrices, down), (of_x, of_weights, of_closed) = own, state
        rows, upstream, factors = tile.of_tokens(x), tile.of_tokens(grad), tile.of_slots(weights).astype(wide)
        is_kept = stores and tile.start is not None
        hidden = list(map(tile.load, stores)) if is_kept else [routes.times(rows, w) for w in matrices]

        def activate(closed: list[Array], hidden: list[Array]) -> Array:
            return tile.only(activated(tile, dataclasses.replace(floats.activation, floats=closed), hidden))

        inner, pullback = jax.vjp(activate, [c.astype(wide) for c in closed], [h.astype(wide) for h in hidden])
        # Unweighted, it also gives the gradient of the weights, and so the experts' outputs need not be kept.
        back = routes.times(upstream, down, transposed=True).astype(wide)
        terms, of_hidden = pullback(back * factors)
        of_hidden = list(map(tile.only, of_hidden))
        if of_x is not None:
            first, *others = (routes.times(*pair, transposed=True) for pair in zip(of_hidden, matrices, strict=True))
            of_x = tile.add_to_tokens(of_x, sum(others, first.astype(wide)))
        if of_weights is not None:
            of_weights = tile.add_to_slots(of_weights, (back * inner).sum(-1, keepdims=True))
        of_closed = [None if total is None else total + term for total, term in zip(of_closed, terms, strict=True)]
        # The weights go to the narrower side.
        is_wider = is_known(*down.shape[-2:]) and down.shape[-2] > down.shape[-1]
        of_down = routes.outer(inner, upstream * factors) if is_wider else routes.outer(inner * factors, upstream)
        of_matrices = tuple(routes.outer(rows, g) for g in of_hidden), of_down
        return (of_x, of_weights, of_closed), _chosen(by_expert, of_matrices)

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, wide), _chosen(by_token, (x, weights, closed)))
    matrices = floats.hidden, floats.down
    (of_x, of_weights, of_closed), of_matrices = routes.fold(step, matrices, zeros, _chosen(by_expert, matrices))
    return _shaped(floats, [of_x, of_weights, of_matrices, of_closed, [None] * len(floats.activation.others)])


def mixture_of_experts_bp(
    floats: Mixture,
    experts: Array,
    grad: Array,
    *,
    saved: list[Array],
    wanted: tuple[Mixture, bool],
    options: Options,
    mesh_axes: list[MeshAxes] | None,
) -> Mixture:
    letters, kernel = floats.letters(), partial(_unmixed, wanted=wanted[0])

    def pull(floats: Mixture, experts: Array, grad: Array, stores: list[Array]) -> Mixture:
        given = letters, letters.x, "__"
        return routed(kernel, (floats, grad, stores), (given, letters), experts, options, mesh_axes)

    if not saved:
        return pull(floats, experts, grad, [])
    # The kept rows are only a cache. A higher derivative computes them again.
    cached = with_derivatives_of(lambda floats, experts, grad, _: pull(floats, experts, grad, []), pull)
    return cached(floats, experts, grad, saved)


def _unmultiplied(routes: Routes, floats: Grouped, grad: Array, *, wanted: Grouped) -> Grouped:
    x, grad = as_rows(floats.x), as_rows(grad)

    def step(tile: Tile, w: Array, of_x: Array | None) -> Tree:
        upstream = tile.of_slots(grad)
        if of_x is not None:
            of_x = tile.add_to_slots(of_x, routes.times(upstream, w, transposed=True))
        return of_x, _chosen(wanted.w, routes.outer(tile.of_slots(x), upstream))

    zeros = _chosen(wanted.x, jnp.zeros(x.shape, routes.operands))
    of_x, of_w = routes.fold(step, floats.w, zeros, _chosen(wanted.w, floats.w))
    return _shaped(floats, [of_x, of_w])


def grouped_matmul_bp(
    floats: Grouped,
    sizes: Array,
    grad: Array,
    *,
    wanted: tuple[Grouped, bool],
    options: Options,
    mesh_axes: list[MeshAxes] | None,
) -> Grouped:
    letters = (floats.letters(), floats.result_letters()), floats.letters()
    kernel = partial(_unmultiplied, wanted=wanted[0])
    return routed(kernel, (floats, grad), letters, groups_of(floats.x, sizes), options, mesh_axes)
