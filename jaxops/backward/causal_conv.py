"""The rule of the causal convolution. Each input collects the gradients of the steps that read it."""

import itertools

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.autodiff import with_derivatives_of
from jaxops._core.backend import ByBackend, apart
from jaxops._core.convert import Tree
from jaxops._core.sharding import MeshAxes
from jaxops._core.shards import Shard, by_shard
from jaxops._numerics.basics import fused_sums
from jaxops._numerics.blocks import is_known
from jaxops._numerics.documents import Documents, Marks, chosen, marks_of
from jaxops.forward.causal_conv import Route, axes, letters, routes, seen, sum_dtype, weighed
from jaxops.forward.sequence import Batch

# XLA's CPU backend stores the terms of a plain sum. It fuses a sum of two arrays at once, and runs that on vectors of
# channels if it has at most this many steps.
_STEPS = ByBackend[int | None](cpu=8, accelerator=None)


def _in_pairs(*terms: Array) -> list[Array]:
    """Sum each over its third axis. An odd one joins the last pair."""
    edges = itertools.pairwise([*range(0, max(len(terms) - 1, 1), 2), len(terms)])
    return [total for start, stop in edges for total in fused_sums(terms[start:stop], 2)]


def _of_weights(by_tap: list[Route], x: Array, initial: Array | None, grad: Array, marks: Marks, wide: Tree) -> Tree:
    """The gradients of the kernel and of the bias."""

    def terms(x: Array, start: int, stop: int) -> list[Array]:
        own, present = (chosen(marks.real, y)[:, start:stop] for y in (grad, x))
        met = *(seen(route.part(start, stop), x, initial) for route in by_tap[:-1]), present
        return [y * own.astype(wide) for y in met]

    def totals(terms: list[Array]) -> Array:
        return jnp.stack([y.sum((0, 1)) for y in terms])

    def in_blocks(x: Array, steps: int) -> Array:
        blocks, rest = divmod(length, steps)
        parts = (y.reshape(batch, blocks, steps, channels) for y in terms(x, 0, length - rest))
        total = totals(with_derivatives_of(lambda *parts: [y.sum(2) for y in parts], _in_pairs)(*parts))
        return total + totals(terms(x, length - rest, length)) if rest else total

    def by(steps: int | None) -> tuple[Array, ...]:
        own = chosen(marks.real, grad).astype(wide)
        if steps is None:
            # Summing the batch apart keeps the partial sums few.
            by_row = jnp.stack([y.sum(1) for y in (*terms(x, 0, length), own)], 1)
            sums = lax.optimization_barrier(by_row).sum(0)
            return sums[:-1], sums[-1]
        if not is_known(length) or length < steps:
            return totals(terms(x, 0, length)), own.sum((0, 1))
        # Otherwise XLA would store what the taps meet in the forward pass.
        return apart(lambda x: in_blocks(x, steps), x), own.sum((0, 1))

    batch, length, channels = x.shape
    return _STEPS.apply(by)


def _pulled(x: Array, kernel: Array, bias: Array | None, initial: Array | None, marks: Marks, grads: Tree) -> Tree:
    (grad, of_final), taps = grads, len(kernel)
    grad = jnp.zeros_like(x) if grad is None else grad
    wide, (by_tap, last) = sum_dtype(x, kernel, bias, initial, grad), routes(marks, x.shape[1], taps)

    def collected(grad: Array, inputs: Array, first: int) -> Array:
        """The gradient of the `inputs` at the places from `first`."""
        if not inputs.size:
            return inputs
        *earlier, present, copied = (route.inverse(first, inputs.shape[1]) for route in (*by_tap, last))
        later = *(route.read(grad) for route in earlier), present.read(chosen(marks.real, grad))
        total = weighed(later, kernel.astype(wide))
        return (total if of_final is None or taps == 1 else total + copied.read(of_final)).astype(inputs.dtype)

    of_kernel, of_bias = _of_weights(by_tap, x, initial, grad, marks, wide)
    # Otherwise XLA would compute it again, and far more slowly, in the transposed operand of an earlier product's rule.
    of_x = apart(lambda grad: collected(grad, x, 0), grad)
    of_initial = None if initial is None else collected(grad, initial, 1 - taps)
    return of_x, of_kernel, None if bias is None else of_bias, of_initial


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
