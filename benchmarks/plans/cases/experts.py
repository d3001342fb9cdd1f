"""Mixtures of experts and the grouped product, at the sizes of real language models.

The plain forms do the same work for any routing, but jaxops' loops follow it. So each case names a routing, and its
plan counts the trips that this routing takes.
"""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

import jaxops
from benchmarks.case import times
from benchmarks.plain import experts as plain
from benchmarks.plans import draws
from benchmarks.plans.case import Budget, Like, Planned
from benchmarks.plans.h100 import AXIS
from benchmarks.plans.plan import Assumptions
from jaxops._numerics import schedules

_TOKENS = 32_768
# The width, the hidden width, the number of experts, and how many each token takes.
_MODELS = {"Mixtral-8x7B": (4096, 14_336, 8, 2), "Qwen3-30B-A3B": (2048, 768, 128, 8)}
# The loads of four experts, which all the others repeat, in units of an even share.
_LOADS = {"even": (1.1, 1, 1, 0.9), "skewed": (2, 2 / 3, 2 / 3, 2 / 3), "a quarter used": (4, 0, 0, 0)}
_LOADS["most overflow"] = 4 / 3, 4 / 3, 4 / 3, 0  # each by a little, which is about the worst
_LEAN = Budget(memory=1)
_SMALL = "the tokens beyond an expert's capacity go through a loop, whose tiles are small kernels for small experts"
_LOOPING = {("Qwen3-30B-A3B", "a quarter used"): 1.2, ("Qwen3-30B-A3B", "most overflow"): 1.85}


def _sizes(slots: int, count: int, load: str) -> np.ndarray:
    ends = np.round(np.cumsum(np.resize(_LOADS[load], count)) * slots / count)
    return np.int32(np.diff(ends, prepend=0))


def _assumed(slots: int, count: int, load: str, devices: int = 1) -> Assumptions:
    """The branch and the trips of one device, of `devices` that share out the experts."""
    sizes = _sizes(slots, count, load)[: count // devices]
    schedule = schedules.SCHEDULER.accelerator(slots // devices, count // devices, 1)
    pays = schedule.pays(sizes)
    tiles = np.ceil(np.maximum(sizes - schedule.capacity * pays, 0) / schedule.heights[0])
    trips, visits = int(tiles.sum()), np.count_nonzero(tiles)
    return Assumptions(trips, max if pays else min, (visits, trips / max(visits, 1)))


def _on_each_device(form, *arrays, split: bool):
    """Left to the compiler, a plain form would sort the tokens of all devices together."""

    def with_all_tokens(x, experts, weights, *matrices):
        x, experts, weights = (lax.all_gather(own, AXIS, tiled=True) for own in (x, experts, weights))
        own = experts - lax.axis_index(AXIS) * len(matrices[0])
        here = (own >= 0) & (own < len(matrices[0]))
        return lax.psum_scatter(form(x, jnp.where(here, own, 0), weights * here, *matrices), AXIS, tiled=True)

    specs, mesh = (P(AXIS),) * 3 + (P(AXIS) if split else P(),) * 3, jax.typeof(arrays[0]).sharding.mesh
    return jax.shard_map(with_all_tokens if split else form, mesh=mesh, in_specs=specs, out_specs=P(AXIS))(*arrays)


def _arrays(model: str, tokens: int, split: bool = False, load: str = "even") -> list[Like]:
    (width, hidden, count, top), axis = _MODELS[model], 0 if split else None
    experts = Like((tokens, top), "int32", batch=0, draw=draws.among(np.resize(_LOADS[load], count)))
    weights = Like((tokens, top), "float32", batch=0, draw=draws.between(0.0, 1.0))
    shapes = [(count, width, hidden)] * 2 + [(count, hidden, width)]
    matrices = (Like(shape, split=axis, draw=draws.scaled(shape[1])) for shape in shapes)
    return [Like((tokens, width), batch=0), experts, weights, *matrices]


def _mixture(model: str, load: str, *, split: bool = False, devices=(1,)) -> Planned:
    """With `split`, 8 devices share out both the tokens and the experts. `ragged_dot` is far slower than all rivals."""
    (*_, count, top), parts = _MODELS[model], 8 if split else 1
    rivals = {
        f"blocks of {block:,}": partial(_on_each_device, partial(plain.padded, block=block), split=split)
        for block in (512, 1024, 2048)
    }
    title = f"mixture_of_experts, {model}, {load}" + ", experts split" * split
    arrays, assumed = _arrays(model, _TOKENS // parts, split, load), _assumed(_TOKENS * top, count, load, parts)
    budget = Budget(_LOOPING[model, load], _SMALL, memory=1) if (model, load) in _LOOPING else _LEAN
    more = {"devices": devices, "budget": budget, "assumed": assumed}
    return Planned(title, "mixture_of_experts", arrays, jaxops.mixture_of_experts, rivals, **more)


def _decoding(model: str, tokens: int) -> Planned:
    rivals = {"gathered": plain.gathered, "dense": plain.dense, "blocks of 16": partial(plain.padded, block=16)}
    title = f"mixture_of_experts, {model}, decoding {tokens}"
    more = {"gradients": (), "devices": (1,), "assumed": Assumptions(trips=0)}
    return Planned(title, "mixture_of_experts", _arrays(model, tokens), jaxops.mixture_of_experts, rivals, **more)


def _product(model: str, load: str) -> Planned:
    width, hidden, count, top = _MODELS[model]
    sizes = Like((count,), "int32", draw=draws.given(_sizes(_TOKENS * top, count, load)))
    arrays = [Like((_TOKENS * top, width)), Like((count, width, hidden), draw=draws.scaled(width)), sizes]
    rivals = {f"blocks of {block:,}": partial(plain.padded_product, block=block) for block in (512, 1024, 2048)}
    title = f"grouped_matmul, {count} groups, {times(_TOKENS * top, width, hidden)}, {load}"
    more = {"devices": (1,), "budget": _LEAN, "assumed": _assumed(_TOKENS * top, count, load)}
    return Planned(title, "grouped_matmul", arrays, jaxops.grouped_matmul, rivals | {"ragged": lax.ragged_dot}, **more)


def cases() -> Iterator[Planned]:
    for model in _MODELS:
        yield _mixture(model, "even", devices=(1, 8))
        yield from (_mixture(model, load) for load in list(_LOADS)[1:])
        yield _mixture(model, "even", split=True, devices=(8,))
        yield from (_decoding(model, tokens) for tokens in (1, 64))
        yield from (_product(model, load) for load in ("even", "skewed"))
