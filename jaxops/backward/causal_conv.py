"""The rule of the causal convolution. Each input collects the gradients of the steps that read it."""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.convert import Tree
from jaxops._core.dtypes import wide_dtype
from jaxops._core.sharding import MeshAxes
from jaxops._core.shards import Shard, by_shard
from jaxops._numerics.blocks import pad
from jaxops._numerics.documents import Documents, Marks, chosen, marks_of
from jaxops.forward.causal_conv import axes, follow, letters, rows, sources
from jaxops.forward.sequence import Batch


def _shifted(
    grad: Array, of_final: Array | None, first: int, count: int, taps: int
) -> tuple[list[Array], Array | None]:
    """For `count` places from `first`: the gradient of the step that reads each at each lag, and that of its copy."""

    def window(x: Array, start: int) -> Array:
        return pad(x, 1, -start, start + count - x.shape[1], 0)

    copied = None if of_final is None else window(of_final, first + taps - 1 - grad.shape[1])
    return [window(grad, first + lag) for lag in range(taps)], copied


def _linked(
    marks: Marks, grad: Array, of_final: Array | None, first: int, count: int, taps: int
) -> tuple[list[Array], Array | None]:
    """The same among documents."""
    length = grad.shape[1]
    real, fresh = (pad(mark, 1, taps - 1, 1, end) for mark, end in zip(marks, (True, False), strict=True))
    own = lax.broadcasted_iota(jnp.int32, real.shape, 1) - (taps - 1)
    following = pad(lax.cummin(jnp.where(real, own, length), 1, reverse=True), 1, -1, 1, length)
    after = jnp.where(real & ~follow(fresh, following + taps - 1), following, length)
    places = own[:, first + taps - 1 :][:, :count]
    found = [places]
    while len(found) < taps:
        found.append(follow(after, found[-1] + taps - 1))
    copied = None
    if of_final is not None and taps > 1:
        is_row = places[..., None] == sources(marks, taps)[1][:, None]
        copied = rows(of_final, jnp.where(is_row, lax.iota(jnp.int32, taps - 1), -1).max(-1))
    return [
        chosen(marks.real, grad)
        if first == 0 and count
        else jnp.zeros_like(grad, shape=(*places.shape, grad.shape[2])),
        *(rows(grad, at) for at in found[1:]),
    ], copied


def _pulled(x: Array, kernel: Array, bias: Array | None, initial: Array | None, marks: Marks, grads: Tree) -> Tree:
    (grad, of_final), taps = grads, len(kernel)
    grad = jnp.zeros_like(x) if grad is None else grad
    wide = wide_dtype(jnp.result_type(*(y for y in (x, kernel, bias, initial, grad) if y is not None)))

    def collected(inputs: Array, first: int) -> tuple[Array, Array]:
        where = grad, of_final, first, inputs.shape[1], taps
        later, copied = _shifted(*where) if marks.real is None else _linked(marks, *where)
        later = [y.astype(wide) for y in reversed(later)]
        total = sum(y * weight for y, weight in zip(later, kernel.astype(wide), strict=True))
        total = total if copied is None else total + copied
        return total.astype(inputs.dtype), jnp.stack([(y * inputs).sum((0, 1)) for y in later])

    of_x, of_kernel = collected(chosen(marks.real, x), 0)
    of_initial = None
    if initial is not None:
        of_initial, more = collected(initial, 1 - taps)
        of_kernel += more
    return of_x, of_kernel, None if bias is None else chosen(marks.real, grad).sum((0, 1), wide), of_initial


def causal_conv_bp(
    x: Array,
    kernel: Array,
    bias: Array | None,
    initial: Array | None,
    documents: Documents,
    grads: tuple[Array | None, Array | None],
    *,
    mesh_axes: list[MeshAxes] | None,
) -> Tree:
    def local(_: Shard, x: Array, kernel: Array, bias: Array | None, *rest: Tree) -> Tree:
        batch = Batch(x.shape[:-2])
        x, initial, documents, grads = batch.merged((x, *rest))
        of_x, of_kernel, of_bias, of_initial = _pulled(x, kernel, bias, initial, marks_of(documents), grads)
        return batch.parted(of_x), of_kernel, of_bias, batch.parted(of_initial)

    both = axes(x, letters(x)[0], letters(x), summed=True)
    return by_shard(local, both, x, kernel, bias, initial, documents, grads, mesh_axes=mesh_axes)
