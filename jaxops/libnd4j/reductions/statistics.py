"""Moments, order statistics, and the normalisations and clips that have no public op of their own."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.convert import Data
from jaxops._core.dtypes import NUMERIC
from jaxops.libnd4j._composite import Composite
from jaxops.libnd4j._entry import Call
from jaxops.libnd4j.reductions.reduce import distinct_axes, keepdims_and_correction
from jaxops.ops.magnitude import reduce_norm2, reduce_variance
from jaxops.ops.normalise import batch_norm, layer_norm
from jaxops.ops.reduce import reduce_mean, reduce_sum

_LEAST_EPSILON = 1.001e-5  # of fused_batch_norm, after cuDNN's


def _fused_batch_norm(call: Call) -> tuple[Array, Array, Array]:
    axis, training = (-1, 1)[call.choice(0, "isNCHW", default=None)], call.choice(1, "training", default=None)
    channels = call.sizes(x="batch channels height width" if axis == 1 else "batch height width channels")["channels"]
    call.require(training or "variance" in call, "outside training, inputs must hold mean and variance", "fewer")
    x, affine = jnp.moveaxis(call["x"], axis, -1), (call.flat(name, channels) for name in ("gamma", "beta"))
    mean, variance = (None if training else call.flat(name, channels) for name in ("mean", "variance"))
    eps = max(call.targ(0, "epsilon", 0.001), _LEAST_EPSILON)
    y, *found = batch_norm(x, *affine, mean=mean, variance=variance, eps=eps)
    count = math.prod(x.shape[:-1])
    mean, variance = (
        (found[0], found[1] * (count / max(count - 1, 1))) if training else jnp.zeros_like(x, shape=(2, channels))
    )
    return jnp.moveaxis(y, -1, axis), mean, variance


def _standardize(call: Call) -> Array:
    axes = call.listed("axes")
    call.require(axes, "iargs or the input axes must name at least one axis", "none")
    return layer_norm(call["x"], axis=distinct_axes(call, axes), eps=0)


def _local_response(call: Call) -> Array:
    x, channels = call["x"], call.sizes(x="batch height width channels")["channels"]
    radius = min(call.count(0, "the radius", least=0), channels)
    bias, alpha, beta = (call.targ(i, name) for i, name in enumerate(("bias", "alpha", "beta")))
    padding = [(0, 0)] * 3 + [(radius, radius)]
    squares = lax.reduce_window(x**2, 0.0, lax.add, (1, 1, 1, 2 * radius + 1), (1,) * 4, padding)
    return x * (bias + alpha * squares) ** -beta


def _clipped(call: Call, average: bool) -> Array:
    x, axes, limit = call["x"], distinct_axes(call, call.iargs), call.targ(0, "the limit")
    call.require(limit >= 0, "targs[0], the limit, must be 0 or more", limit)
    norm = reduce_norm2(x, axes, keepdims=True)
    limit *= math.prod(x.shape[axis] for axis in axes) if average else 1
    within = norm <= limit
    return jnp.where(within, x, x / jnp.where(within, 1, norm) * jnp.where(within, 0, limit))


def _moments(call: Call) -> tuple[Array, Array]:
    axes, keepdims = distinct_axes(call, call.iargs or call.listed("axes")), keepdims_and_correction(call)[0]
    return reduce_mean(call["x"], axes, keepdims=keepdims), reduce_variance(call["x"], axes, keepdims=keepdims)


def _sufficient_statistics(call: Call) -> list[Array]:
    x, axes = call["x"], distinct_axes(call, call.listed("axes"))
    count, *shift = (jnp.asarray(n, x.dtype) for n in (float(math.prod(x.shape[i] for i in axes)), *call.targs[:1]))
    return [count, reduce_sum(x, axes), reduce_sum(x**2, axes), *shift]


def _normalize_moments(call: Call) -> tuple[Data, Data]:
    call.sizes(sums="...", squares="...")
    count = call.flat("count", 1)[0]
    mean = call["sums"] / count
    return mean + call.targ(0, "the shift", 0.0), call["squares"] / count - mean**2


def _dot(call: Call) -> Array:
    call.sizes(x="...", y="...")
    listed = () if call.is_bp and call["grad"].size == 1 else call.listed("axes")
    return reduce_sum(call["x"] * call["y"], distinct_axes(call, listed), keepdims=keepdims_and_correction(call)[0])


def _top_k(call: Call) -> tuple[Array, Array]:
    x, length = call["x"], call.sizes(x="... length")["length"]
    k = call.single("k") if "k" in call else call.iarg(0, "k", 1)
    call.require(1 <= k <= length, f"k must be from 1 to the {length} of x's last axis", k)
    places = lax.top_k(x, k)[1].astype(int)
    places = places if call.flag(0, default=True) else jnp.sort(places)
    return jnp.take_along_axis(x, places, -1), places


def _nth_element(call: Call) -> Array:
    n, length = call.single("n"), call.sizes(x="... length")["length"]
    call.require(0 <= n < length, f"n must be 0 or more, and below the {length} of x's last axis", n)
    return jnp.sort(call["x"])[..., length - 1 - n if call.choice(0, "descending") else n]


_CLIP = "iargs: [axes... = all]; targs: limit"
_AXES = ("axes",)

ENTRIES = (
    Composite(
        "fused_batch_norm",
        "Return x normalised by channel; then, in training, its mean and unbiased variance, and otherwise zeros.",
        _fused_batch_norm,
        "x, gamma, beta, [mean], [variance]",
        "iargs: isNCHW, training; targs: [epsilon = 0.001]",
        floats=True,
    ),
    *Composite(
        "standardize",
        "Return x less its mean, over its biased deviation; constant input gives 0.",
        _standardize,
        "x, [axes]",
        "iargs: axes...",
        floats=True,
        concrete=_AXES,
    ).with_vjp(),
    *Composite(
        "lrn",
        "Return x / (bias + alpha * s) ** beta, where s sums x ** 2 within a radius along the last of 4 axes.",
        _local_response,
        "x",
        "iargs: radius; targs: bias, alpha, beta",
        ("local_response_normalization",),
        floats=True,
    ).with_vjp(),
    *Composite(
        "clipbynorm",
        "Scale each slice down until its norm is at most the limit.",
        lambda call: _clipped(call, average=False),
        "x",
        _CLIP,
        floats=True,
    ).with_vjp(),
    *Composite(
        "clipbyavgnorm",
        "Scale each slice down until its norm over its size is at most the limit.",
        lambda call: _clipped(call, average=True),
        "x",
        _CLIP,
        floats=True,
    ).with_vjp(),
    Composite(
        "moments",
        "Return the mean and the biased variance.",
        _moments,
        "x, [axes]",
        "iargs: [axes...], which win; targs: [keepDims]",
        floats=True,
        concrete=_AXES,
    ),
    Composite(
        "sufficient_statistics",
        "Return the count, the sum, the sum of squares and any shift, which is not subtracted.",
        _sufficient_statistics,
        "x, axes",
        "targs: [shift]",
        floats=True,
        concrete=_AXES,
    ),
    Composite(
        "normalize_moments",
        "Return the mean plus the shift, and the variance, from sufficient statistics.",
        _normalize_moments,
        "count, sums, squares",
        "targs: [shift = 0]",
        floats=True,
    ),
    *Composite(
        "reduce_dot",
        "Return the sum of x * y.",
        _dot,
        "x, y, [axes]",
        "iargs: [axes...]; bargs, or else targs: [keepDims]",
        floats=True,
        concrete=_AXES,
    ).with_vjp("x, y, grad, [axes]"),
    Composite(
        "top_k",
        "Return the k largest values along the last axis, and their places. Unsorted, they keep their order.",
        _top_k,
        "x, [k]",
        "iargs: [k = 1]; bargs: [sorted = true]",
        dtypes=NUMERIC,
        concrete=("k",),
    ),
    Composite(
        "nth_element",
        "Return element n, from 0, of the sorted last axis.",
        _nth_element,
        "x, n",
        "iargs: [descending = 0]",
        concrete=("n",),
    ),
)
