"""The tangent of a linear op is the op itself."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from jaxops._core.convert import Tree
from jaxops._core.method import Method


def linear(kernel: Callable[..., Array], rule: Callable[..., Tree], **more: Any) -> Method:
    """The method of a kernel that is linear in all its arrays together, and that JAX can differentiate."""

    def tangent(*arguments: Tree, **options: object) -> Array:
        types: list[ShapedArray]
        *types, directions = arguments
        pairs = zip(types, directions if len(types) > 1 else [directions], strict=True)
        return kernel(*(jnp.zeros(x.shape, x.dtype) if moved is None else moved for x, moved in pairs), **options)

    return Method(kernel, rule, tangent=tangent, linear=True, **more)


def bilinear(kernel: Callable[..., Array]) -> Callable[..., Array]:
    """The tangent rule of a kernel that is linear in each of its two arrays."""

    def tangent(a: Array, b: Array, directions: tuple[Array | None, Array | None], **options: object) -> Array:
        pairs = (directions[0], b), (a, directions[1])
        first, *rest = (kernel(x, y, **options) for x, y in pairs if x is not None and y is not None)
        return sum(rest, first)

    return tangent
