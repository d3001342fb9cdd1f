"""The softmax rule."""

from jax import Array

from jaxops._numerics.moments import Slices


def softmax_bp(x: Array, where: Array | None, grad: Array, *, out: Array, axes: tuple[int, ...]) -> Array:
    slices = Slices(axes, where)
    grad = slices.present(grad)
    return slices.present(out * (grad - (out * grad).sum(axes, keepdims=True)))
