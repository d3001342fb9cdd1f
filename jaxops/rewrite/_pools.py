"""Finds the windows that `lax.reduce_window` slides over an array."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.backend import ByBackend
from jaxops._core.dtypes import FLOAT
from jaxops.ops.pool import avg_pool, max_pool
from jaxops.rewrite._graph import Graph, Node
from jaxops.rewrite._match import Match, Pattern, need
from jaxops.rewrite._views import Get

_KINDS = {"reduce_window_max": "max pool", "reduce_window_min": "min pool", "reduce_window_sum": "sum pool"}
# `max_pool` loops over a window that is longer, or holds more. That gains nothing, but for the second on a CPU.
_LONG, _MANY = 16, 49


class _Slide(NamedTuple):
    """How a window moves along one axis."""

    size: int = 1
    stride: int = 1
    padding: tuple[int, int] = (0, 0)
    dilation: int = 1

    def misses(self, length: int, results: int) -> np.ndarray:
        """For each result, whether its window holds only padding."""
        places = np.arange(results)[:, None] * self.stride + np.arange(self.size) * self.dilation - self.padding[0]
        return np.all((places < 0) | (places >= length), 1)


def patterns(graph: Graph) -> Iterator[Pattern]:
    for node in graph.nodes:
        is_pool = node in graph.live and node.op in (*_KINDS, "reduce_window")
        if is_pool and (x := node.inputs[0]).dtype in FLOAT.members and not x.is_known:
            shown = node if node.op in _KINDS else node.users[0]
            yield Pattern(_KINDS.get(node.op, "pool"), shown, partial(_match, node))


def _match(node: Node) -> Match:
    need(node.op in _KINDS, "it has a reducer of its own: pass lax.max with -inf, lax.min with inf, or lax.add with 0")
    params, (x,) = node.params, node.inputs
    keys = "window_dimensions", "window_strides", "padding", "window_dilation"
    slides = [_Slide(*numbers) for numbers in zip(*map(params.get, keys), strict=True)]
    moving = [axis for axis, slide in enumerate(slides) if slide != _Slide()]
    need(any(slide.size > 1 for slide in slides), "its window holds one element")
    need(set(params["base_dilation"]) == {1}, "it dilates its input: do that first, with lax.pad")
    need(min(min(slide.padding) for slide in slides) >= 0, "its padding is negative: slice its input instead")
    need(len(moving) <= 3, "its window slides along more than three axes")
    end = moving[-1] + 1
    together = range(end - len(moving), end)

    def build(get: Get) -> list[Array]:
        # Channels that come first join the batch, so only an axis between the spatial ones has to move.
        images = jnp.moveaxis(get(x).reshape(*x.shape[:end], math.prod(x.shape[end:])), moving, together)
        return [jnp.moveaxis(_pooled(node.op, images, [slides[axis] for axis in moving]), together, moving)]

    op = "avg_pool" if node.op == "reduce_window_sum" else "max_pool"
    return Match(op, [node], [x], build, unpaid=_unpaid(node, moving))


def _unpaid(node: Node, moving: Sequence[int]) -> ByBackend[str | None]:
    sizes = node.params["window_dimensions"]
    if node.op == "reduce_window_sum":
        whole = "it has one window, which XLA sums as fast" if all(node.shape[axis] == 1 for axis in moving) else None
        return ByBackend(whole, whole or "XLA runs it as fast")
    long = f"its window is longer than {_LONG}" if max(sizes) > _LONG else None
    return ByBackend(long, long or (f"its window holds over {_MANY} elements" if math.prod(sizes) > _MANY else None))


def _pooled(op: str, x: Array, slides: Sequence[_Slide]) -> Array:
    sizes, strides, padding, dilation = zip(*slides, strict=True)
    if op == "reduce_window_sum":
        return avg_pool(x, sizes, strides, padding, dilation=dilation, divisor=1)
    if op == "reduce_window_min":
        return -_pooled("reduce_window_max", -x, slides)
    largest = max_pool(x, sizes, strides, padding, dilation=dilation, ties="first")
    for axis, slide in enumerate(slides, -1 - len(slides)):
        if (empty := slide.misses(x.shape[axis], largest.shape[axis])).any():
            largest = jnp.where(np.expand_dims(empty, tuple(range(1, -axis))), -jnp.inf, largest)
    return largest
