"""Higher derivatives of a rule that works in a basis, such as eigenvectors, which has no derivative of its own."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxops._core.autodiff import present_settings, zeros_of
from jaxops._core.convert import Tree
from jaxops._core.sealed import Sealed, seal


def linear_map(
    name: str,
    function: Callable[..., Tree],
    slope: Callable[..., Tree],
    point: Tree,
    cache: Tree,
    operand: Tree,
    *,
    symmetric: bool = False,
) -> Tree:
    """Return `function(point, cache, operand)`, which is linear in `operand`, with a given derivative by `point`.

    That is `slope(point, cache, operand, direction)`, where `direction` is like `point` with None for what stays still.
    `cache` follows from `point` and is never differentiated. A `jax.custom_jvp` would lose `slope` when it is
    transposed; this map keeps it. A `symmetric` map of one array is its own transpose.
    """
    cache = lax.stop_gradient(cache)
    leaves, tree = jax.tree.flatten((point, cache, operand))
    operand_tree = jax.tree.structure(operand)
    points, fixed = len(jax.tree.leaves(point)), len(jax.tree.leaves((point, cache)))
    types, results = [jax.typeof(x) for x in leaves[fixed:]], []

    def flat(*leaves: Array) -> list[Array]:
        values, structure = jax.tree.flatten(function(*jax.tree.unflatten(tree, leaves)))
        results.append(structure)
        return values

    def again(*leaves: Array) -> list[Array]:
        return jax.tree.leaves(
            linear_map(name, function, slope, *jax.tree.unflatten(tree, leaves), symmetric=symmetric)
        )

    def jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        moving, parts = [None if isinstance(t, SymbolicZero) else t for t in tangents], []
        if any(t is not None for t in moving[:points]):
            direction, _, _ = jax.tree.unflatten(tree, moving)
            parts.append(jax.tree.leaves(slope(*jax.tree.unflatten(tree, primals), direction)))
        if any(t is not None for t in moving[fixed:]) or not parts:
            parts.append(again(*primals[:fixed], *_or_zeros(moving[fixed:], types)))
        return again(*primals), [sum(terms[1:], terms[0]) for terms in zip(*parts, strict=True)]

    def transposed(linear: Callable[..., Tree]) -> Callable[..., Tree]:
        def run(point: Tree, cache: Tree, grads: list[Array], *direction: Tree) -> list[Array]:
            def of_operand(*leaves: Array) -> list[Array]:
                return jax.tree.leaves(linear(point, cache, jax.tree.unflatten(operand_tree, leaves), *direction))

            # A linear function's pullback, at any point, is its transpose.
            return list(jax.vjp(of_operand, *map(zeros_of, types))[1](grads))

        return run

    def transpose(given: Sequence[Array], grads: Sequence[Array | None]) -> list[Array]:
        if symmetric:
            return again(*given, *_or_zeros(grads, sealed.types))
        point, cache, _ = jax.tree.unflatten(tree, [*given, *types])
        return linear_map(name, transposed(function), transposed(slope), point, cache, _or_zeros(grads, sealed.types))

    twin = jax.custom_jvp(flat)
    twin.defjvp(present_settings()(jvp), symbolic_zeros=True)
    sealed = seal(name, flat, leaves, [i >= fixed for i in range(len(leaves))], twin)
    return jax.tree.unflatten(results[0], dataclasses.replace(sealed, transpose=transpose)(*leaves))


def _or_zeros(arrays: Sequence[Array | None], types: Sequence[jax.core.ShapedArray]) -> list[Array]:
    return [zeros_of(aval) if x is None else x for x, aval in zip(arrays, types, strict=True)]


def no_further(message: str, arrays: Tree, point: Tree) -> Tree:
    """Return `arrays`, which follow from `point`. Differentiating by `point` raises NotImplementedError."""
    leaves, tree = jax.tree.flatten(arrays)
    operands, count = [*leaves, *jax.tree.leaves(point)], len(leaves)

    def refuse(*operands: Array) -> list[Array]:
        raise NotImplementedError(message)

    types, linear = tuple(map(jax.typeof, leaves)), (False,) * len(operands)
    same = Sealed("no_further", lambda *operands: list(operands[:count]), types, linear, refuse)
    return jax.tree.unflatten(tree, same(*operands))
