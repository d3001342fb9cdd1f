"""Activations and dropout. Each `where` puts a kink on the side whose slope libnd4j takes there."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core import check
from jaxops._core.convert import Data
from jaxops.libnd4j._composite import Composite
from jaxops.libnd4j._entry import Call
from jaxops.libnd4j.elementwise.arithmetic import clip

# From Klambauer et al., "Self-Normalizing Neural Networks", 2017.
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def relu(x: Data, cutoff: float = 0.0) -> Array:
    return jnp.where(x <= cutoff, cutoff, x)


def leaky(x: Data, alpha: Data | float) -> Array:
    return jnp.where(x < 0, alpha * jnp.where(x < 0, x, 0), x)


def thresholded(x: Data, theta: float) -> Array:
    return jnp.where(x <= theta, 0, x)


def elu(x: Data, alpha: float) -> Array:
    return jnp.where(x < 0, alpha * jnp.expm1(jnp.where(x < 0, x, 0)), x)


def hard_sigmoid(x: Data) -> Array:
    return 0.2 * clip(x, -2.5, 2.5) + 0.5


def softsign(x: Data) -> Array:
    """Beyond 1 it divides by x, so that neither infinity nor the slope's cancellation gives a wrong number."""
    far = jnp.abs(x) > 1
    near, large = jnp.where(far, 0, x), jnp.where(far, jnp.abs(x), 1)
    return jnp.where(far, jnp.sign(x) / (1 + 1 / large), near / (1 + abs(near)))


def _relu6(x: Data, cutoff: float) -> Array:
    y = relu(x, cutoff)
    return jnp.where(y >= 6, 6, y)


def _selu(x: Data) -> Array:
    return _SELU_SCALE * jnp.where(x > 0, x, _SELU_ALPHA * jnp.expm1(jnp.where(x > 0, 0, x)))


def _rational_tanh(x: Data) -> Array:
    """The sign is a constant of each side, which keeps the slope at 0. At the clip the result is at its limit."""
    sign = jnp.where(x < 0, -1, 1)
    u = clip(sign * x * (2 / 3), 0, 1e4 if x.dtype == jnp.float32 else 1e30)
    rise = u + u**2 + 1.41645 * u**4
    return 1.7159 * sign * jnp.where(u < 1, rise / (1 + rise), 1 - 1 / (1 + rise))


def _crelu(call: Call) -> Array:
    x = call["x"]
    check.rank("x", x, 1)
    return jnp.concatenate([relu(x), relu(-x)], -1)


def _prelu(call: Call) -> Array:
    x, alpha = call["x"], call["alpha"]
    check.rank("x", x, 2)
    shared = {axis if axis > 0 else axis + x.ndim - 1 for axis in call.iargs}
    call.require(shared <= set(range(1, x.ndim)), f"iargs must name axes of {x.shape} after the first", call.iargs)
    shape = tuple(1 if axis in shared else x.shape[axis] for axis in range(1, x.ndim))
    call.require(alpha.size == math.prod(shape), f"alpha must have the size of shape {shape}", f"shape {alpha.shape}")
    return leaky(x, alpha.reshape(shape))


def _kept(call: Call) -> Array:
    """The mask, which depends on nothing but the seed, p and the shape."""
    x, p, seed = call["x"], call.targ(0, "p"), call.iarg(0, "the seed")
    call.require(0 < p <= 1, "targs[0], the chance p to keep a value, must be above 0 and at most 1", p)
    shape = call.listed("noise_shape") if "noise_shape" in call else x.shape
    fits = len(shape) <= x.ndim and all(n in (1, size) for n, size in zip(shape[::-1], x.shape[::-1], strict=False))
    call.require(fits, f"noise_shape must broadcast to {x.shape}", shape)
    key = jax.random.wrap_key_data(jnp.array(divmod(seed % 2**64, 2**32), np.uint32), impl="threefry2x32")
    return jax.random.bernoulli(key, np.float32(p), shape)


def _dropout(call: Call) -> Array:
    return jnp.where(_kept(call), call["x"], 0) / call.targs[0]


def _alpha_dropout(call: Call) -> Array:
    return jnp.where(_kept(call), call["x"], call.targ(3, "v")) * call.targ(1, "a") + call.targ(2, "b")


def _row(name: str, value: str, function: Callable[..., Data], **parameters: float | None) -> Composite:
    """A function of x and some targs, each with its default or None."""

    def decode(call: Call) -> Data:
        return function(call["x"], *(call.targ(i, *parameter) for i, parameter in enumerate(parameters.items())))

    listed = ", ".join(key if default is None else f"[{key} = {default:g}]" for key, default in parameters.items())
    return Composite(name, f"Return {value}.", decode, "x", listed and f"targs: {listed}", floats=True)


def _cut_off(name: str, value: str, function: Callable[..., Data], *synonyms: str) -> tuple[Composite, Composite]:
    """The op needs its cutoff. The gradient op of libnd4j reads none, so a caller may leave it out there."""
    lenient = _row(name, value, function, cutoff=0.0)
    return _row(name, value, function, cutoff=None).with_vjp(
        decode=lenient.decode, arguments=lenient.arguments, synonyms=synonyms
    )


_FORWARD = (
    dataclasses.replace(_row("cube", "x ** 3", lambda x: x**3), floats=False),
    _row("sigmoid", "1 / (1 + exp(-x))", jax.nn.sigmoid),
    _row("lrelu", "x, and alpha * x below 0", leaky, alpha=0.01),
    _row("elu", "x, and alpha * (exp(x) - 1) below 0", elu, alpha=1.0),
    _row("selu", "the scaled elu of self-normalising networks", _selu),
    _row("thresholdedrelu", "x where it is above theta, and 0 elsewhere", thresholded, theta=0.0),
    _row("hardsigmoid", "0.2 * x + 0.5, kept within 0 and 1", hard_sigmoid),
    _row("hardtanh", "x, kept within -1 and 1", lambda x: clip(x, -1, 1)),
    _row("rectifiedtanh", "max(tanh(x), 0)", lambda x: jnp.tanh(relu(x))),
    _row("rationaltanh", "a rational approximation of 1.7159 * tanh(2 * x / 3)", _rational_tanh),
    Composite("crelu", "Return relu(x) and relu(-x), joined on the last axis.", _crelu, "x", floats=True),
    Composite(
        "prelu",
        "Return x, and alpha * x below 0. alpha has an element for each of x[0], but one along a shared axis.",
        _prelu,
        "x, alpha",
        "iargs: [shared axes...], of which 0 is the last and -1 the one before",
        floats=True,
    ),
)
_DROPOUTS = (
    ("dropout", "Return x / p with chance p, and otherwise 0.", _dropout, "p"),
    ("alpha_dropout", "Return a * x + b with chance p, and otherwise a * v + b.", _alpha_dropout, "p, a, b, v"),
)

ENTRIES = (
    *Composite("identity", "Return x.", lambda call: call["x"], "x", synonyms=("linear",)).with_vjp(
        synonyms=("LinearGrad",)
    ),
    *_cut_off("relu", "max(x, cutoff)", relu, "ReluGrad"),
    *_cut_off("relu6", "max(x, cutoff), and at most 6", _relu6),
    *_row("tanh", "tanh(x)", jnp.tanh).with_vjp(synonyms=("TanhGrad",)),
    *_row("softsign", "x / (1 + abs(x))", softsign).with_vjp(synonyms=("SoftsignGrad",)),
    *(entry for forward in _FORWARD for entry in forward.with_vjp()),
    *(
        entry
        for name, about, decode, targs in _DROPOUTS
        for entry in Composite(
            name,
            about,
            decode,
            "x, [noise_shape]",
            f"iargs: seed; targs: {targs}",
            floats=True,
            concrete=("noise_shape",),
        ).with_vjp("x, grad, [noise_shape]")
    ),
)
