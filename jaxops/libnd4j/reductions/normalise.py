"""Decoders of the normalisation layers."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops._core import check, convert
from jaxops._core.dtypes import FLOAT, widen
from jaxops.libnd4j._entry import Call, Entry
from jaxops.ops.clip import clip_by_global_norm
from jaxops.ops.normalise import batch_norm, group_norm, l2_normalize, layer_norm, rms_norm
from jaxops.ops.reduce import reduce_mean


def _batchnorm(call: Call) -> list[Array]:
    """libnd4j names the axes that are kept. They move to the end, and become one axis of channels."""
    x = call["x"]
    call.require(len(call.iargs) >= 2, "iargs must begin with the flags applyScale and applyOffset", call.iargs)
    call.require(call.targs, "targs must hold epsilon", call.targs)
    wanted = [key for key, flag in zip(("scale", "bias"), call.iargs, strict=False) if flag]
    given = [call[key] for key in ("gamma", "beta") if key in call]
    call.require(len(given) == len(wanted), f"iargs ask for {len(wanted)} of gamma and beta", len(given))
    kept = check.axes(call.iargs[2:] or -1, x.shape)
    sizes, last = tuple(x.shape[axis] for axis in kept), tuple(range(-len(kept), 0))
    shape = sizes if len(kept) == 1 else tuple(size if axis in kept else 1 for axis, size in enumerate(x.shape))
    parameters = {"mean": call["mean"], "variance": call["variance"], **dict(zip(wanted, given, strict=True))}
    for key, vector in parameters.items():
        check.shape(key, vector, shape, f"the axes {kept} of x's shape {x.shape}")
    scale, bias, mean, variance = (
        parameters[key].ravel() if key in parameters else None for key in ("scale", "bias", "mean", "variance")
    )
    batch = tuple(size for axis, size in enumerate(x.shape) if axis not in kept)

    def by_channel(x: convert.Data) -> Array:
        return jnp.moveaxis(x, kept, last).reshape(math.prod(batch), math.prod(sizes))

    def restored(rows: Array) -> Array:
        return jnp.moveaxis(rows.reshape(batch + sizes), last, kept)

    rows, options = by_channel(x), {"mean": mean, "variance": variance, "eps": call.targs[0]}
    if not call.is_bp:
        return [restored(call.run(rows, scale, bias, grad=None, **options)[0])]
    check.shape("grad", call["grad"], x.shape, "that of x")
    of_x, *affine, of_mean, of_variance = call.run(rows, scale, bias, grad=by_channel(call["grad"]), **options)
    # As in training, the statistics count as those of x, so their gradients flow on into it.
    deviations = widen(rows) - reduce_mean(widen(rows), 0, keepdims=True)
    of_x += ((of_mean[None] + 2 * of_variance[None] * deviations) / len(rows)).astype(of_x.dtype)
    gradients = [jnp.zeros_like(of_mean), jnp.zeros_like(of_variance), *affine]
    return [restored(of_x), *(g.reshape(shape) for g in gradients)]


def _layer_norm(call: Call) -> list[Array]:
    """libnd4j has no epsilon, and lays its vectors along axis 1 or the last, whatever the reduced axes are."""
    x = call["x"]
    call.require(call.iargs, "iargs must hold the reduced axes", call.iargs)
    axis, vectors = check.axis(1 if call.flag(0, default=True) else -1, x.shape), list[object]()
    for key in ("gain", "bias"):
        if key in call:
            check.shape(key, call[key], (x.shape[axis],), f"axis {axis} of x's shape {x.shape}")
        vectors.append(jnp.expand_dims(call[key], [i for i in range(x.ndim) if i != axis]) if key in call else None)
    first, *rest = call.run(x, *vectors, axis=call.iargs, eps=0)
    return [first, *(vector.ravel() for vector in rest)]


def _epsilon(call: Call) -> dict[str, Any]:
    return dict(zip(["eps"], call.targs, strict=False))


def _rms_norm(call: Call) -> list[Array]:
    return call.run(call["x"], call.inputs.get("scale"), axis=call.iargs or -1, **_epsilon(call))


def _group_norm(call: Call) -> list[Array]:
    call.require(call.iargs, "iargs must hold the number of groups", call.iargs)
    arrays = (call.inputs.get(key) for key in ("x", "scale", "bias"))
    return call.run(*arrays, groups=call.iargs[0], **_epsilon(call))


def _l2_normalize(call: Call) -> list[Array]:
    return call.run(call["x"], axis=call.iargs or -1)


def _clip(call: Call) -> list[Array]:
    arrays = list(call.inputs.values())
    call.require(call.targs, "targs must hold the limit", call.targs)
    if not call.is_bp:
        return call.run(arrays, call.targs[0])
    count, odd = divmod(len(arrays), 2)
    call.require(not odd, "inputs must be the arrays, and then a gradient for each", f"{len(arrays)} arrays")
    return call.run(arrays[:count], grad=arrays[count:], max_norm=call.targs[0])


_FORWARD = (
    Entry(
        "batchnorm",
        batch_norm,
        _batchnorm,
        "x, mean, variance, [gamma], [beta]",
        "iargs: applyScale, applyOffset, [kept axes...]; targs: epsilon",
        dtypes=FLOAT,
        differences="It uses the given statistics and returns the result alone. Its _bp takes them for those of x.",
    ),
    Entry(
        "layer_norm",
        layer_norm,
        _layer_norm,
        "x, gain, [bias]",
        "iargs: reduced axes...; bargs: [channelsFirst = true]",
        differences="It has no epsilon, and its vectors lie along axis 1 or the last.",
    ),
    Entry("rms_norm", rms_norm, _rms_norm, "x, [scale]", "iargs: [axes...]; targs: [epsilon]"),
    Entry("group_norm", group_norm, _group_norm, "x, [scale], [bias]", "iargs: groups; targs: [epsilon]"),
    Entry("l2_normalize", l2_normalize, _l2_normalize, "x", "iargs: [axes...]"),
)

ENTRIES = (
    *(entry for forward in _FORWARD for entry in forward.with_bp()),
    *Entry("clip_by_global_norm", clip_by_global_norm, _clip, "[x...]", "targs: limit").with_bp("[x and then grad...]"),
)
