"""Decoders of the normalisation layers."""

import math

import jax.numpy as jnp
from jax import Array

from jaxops._core import validate
from jaxops._core.dtypes import FLOAT, widen
from jaxops.libnd4j._entry import Call, Entry
from jaxops.ops.normalise import batch_norm


def _batchnorm(call: Call) -> list[Array]:
    """libnd4j names the axes that are kept. They move to the end, and become one axis of channels."""
    x, name = call["x"], call.entry.name
    call.require(len(call.iargs) >= 2, "iargs must begin with the flags applyScale and applyOffset", call.iargs)
    call.require(call.targs, "targs must hold epsilon", call.targs)
    wanted = [key for key, flag in zip(("scale", "bias"), call.iargs, strict=False) if flag]
    given = [call[key] for key in ("gamma", "beta") if key in call]
    call.require(len(given) == len(wanted), f"iargs ask for {len(wanted)} of gamma and beta", len(given))
    kept = validate.as_axes(name, call.iargs[2:] or -1, x.shape)
    sizes, last = tuple(x.shape[axis] for axis in kept), tuple(range(-len(kept), 0))
    shape = sizes if len(kept) == 1 else tuple(size if axis in kept else 1 for axis, size in enumerate(x.shape))
    parameters = {"mean": call["mean"], "variance": call["variance"], **dict(zip(wanted, given, strict=True))}
    for key, vector in parameters.items():
        validate.check_shape(name, key, vector, shape, f"the axes {kept} of x's shape {x.shape}")
    scale, bias, mean, variance = (
        parameters[key].ravel() if key in parameters else None for key in ("scale", "bias", "mean", "variance")
    )
    batch = tuple(size for axis, size in enumerate(x.shape) if axis not in kept)

    def by_channel(x: validate.Data) -> Array:
        return jnp.moveaxis(x, kept, last).reshape(math.prod(batch), math.prod(sizes))

    def restored(rows: Array) -> Array:
        return jnp.moveaxis(rows.reshape(batch + sizes), last, kept)

    rows, options = by_channel(x), {"mean": mean, "variance": variance, "eps": call.targs[0]}
    if not call.is_bp:
        return [restored(call.run(rows, scale, bias, grad=None, **options)[0])]
    validate.check_shape(name, "grad", call["grad"], x.shape, "that of x")
    of_x, *affine, of_mean, of_variance = call.run(rows, scale, bias, grad=by_channel(call["grad"]), **options)
    # As in training, the statistics count as those of x, so their gradients flow on into it.
    deviations = widen(rows) - widen(rows).mean(0)
    of_x += ((of_mean[None] + 2 * of_variance[None] * deviations) / len(rows)).astype(of_x.dtype)
    gradients = [jnp.zeros_like(of_mean), jnp.zeros_like(of_variance), *(g for g in affine if g is not None)]
    return [restored(of_x), *(g.reshape(shape) for g in gradients)]


ENTRIES = Entry(
    "batchnorm",
    batch_norm,
    _batchnorm,
    "x, mean, variance, [gamma], [beta]",
    "iargs: applyScale, applyOffset, [kept axes...]; targs: epsilon",
    dtypes=FLOAT,
    differences="It uses the given statistics and returns the result alone. Its _bp takes them for those of x.",
).with_bp()
