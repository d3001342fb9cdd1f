"""Decoders of the reductions, the scans and the softmax."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops._core import check
from jaxops._core.dtypes import FLOAT, NUMERIC, Dtypes
from jaxops.libnd4j._entry import Call, Entry
from jaxops.ops import arg_extreme, magnitude, reduce, scan, softmax
from jaxops.ops.reduce import ALL_AXES


def distinct_axes(call: Call, listed: tuple[int, ...]) -> tuple[int, ...]:
    """The distinct axes in `listed`; an empty list means all of them."""
    shape = call["x"].shape
    call.require(len(listed) <= len(shape), f"axes must number at most the {len(shape)} of shape {shape}", listed)
    return tuple(sorted({check.axis(axis, shape) for axis in listed} or range(len(shape))))


def _run(call: Call, axes: tuple[int, ...], keepdims: bool, **options: Any) -> list[Array]:
    x = call["x"]
    if not call.is_bp:
        return call.run(x, axis=axes, keepdims=keepdims, **options)
    grad, shape = call["grad"], tuple(1 if i in axes else size for i, size in enumerate(x.shape))
    # Without keepDims, libnd4j reshapes any gradient with the right number of elements.
    fits = (
        [n for n in grad.shape if n != 1] == [n for n in shape if n != 1] if keepdims else grad.size == math.prod(shape)
    )
    call.require(fits, f"grad must hold one value for each slice, as shape {shape} does", f"shape {grad.shape}")
    return call.run(x, grad=grad.reshape(shape), axis=axes, keepdims=True, **options)


def keepdims_and_correction(call: Call) -> list[bool]:
    """keepDims and biasCorrected: from bargs or, only if there are none, from targs."""
    return [*(call.bargs or map(bool, call.targs)), False, False]


def _reduction(call: Call) -> list[Array]:
    return call.like_x(_run(call, distinct_axes(call, call.listed("axes")), keepdims_and_correction(call)[0]))


def _deviation(call: Call) -> list[Array]:
    keepdims, corrected, *_ = keepdims_and_correction(call)
    return _run(call, distinct_axes(call, call.listed("axes")), keepdims, ddof=int(corrected))


def _norm(call: Call) -> list[Array]:
    return _run(call, distinct_axes(call, call.listed("axes")), call.flag(0), p=(*call.targs, 2)[0])


def _logsumexp(call: Call) -> list[Array]:
    return _run(call, distinct_axes(call, call.listed("axes")), any(call.targs[:1]))


def _position(call: Call) -> list[Array]:
    listed = call.listed("axes")
    if listed in ((), (ALL_AXES,)):
        return call.run(call["x"])
    return _run(call, distinct_axes(call, listed), call.flag(0))


def _reduce_same(call: Call) -> list[Array]:
    call.require(call.op_num is not None, "op_num must number the reduction, from 0 to 6", None)
    listed = call.integers("axes", NUMERIC) if "axes" in call else ()
    axes = distinct_axes(call, listed)
    if call.iargs == (ALL_AXES,):
        call.require(len(axes) == call["x"].ndim, "with iargs [INT_MAX], axes must be empty or name every axis", listed)
    else:
        call.require(listed or "axes" not in call, "axes may be empty only with iargs [INT_MAX]", f"iargs {call.iargs}")
    return _run(call, axes, call.flag(0), op=call.op_num, old_format=not call.flag(1, default=True))


def _scan(call: Call) -> list[Array]:
    call.require(len(call.iargs) >= 2, "iargs must begin with the flags exclusive and reverse", call.iargs)
    axes = distinct_axes(call, call.integers("axes") if "axes" in call else call.iargs[2:])
    outputs = call.like_x(call.run(call["x"], axis=axes, exclusive=call.iargs[0] == 1, reverse=call.iargs[1] == 1))
    if call.is_bp and "axes" in call:
        outputs.append(jnp.ones(call["axes"].shape, outputs[0].dtype))
    return outputs


def _softmax(call: Call) -> list[Array]:
    return call.run(call["x"], axis=call.iargs[0] if call.iargs else -1)


def _entries(
    functions: Sequence[Callable[..., Array]],
    decode: Callable[[Call], list[Array]],
    arguments: str,
    dtypes: Dtypes | None = None,
) -> list[Entry]:
    entries = (Entry(f.__name__, f, decode, "x, [axes]", arguments, dtypes=dtypes) for f in functions)
    return [entry for forward in entries for entry in forward.with_bp("x, grad, [axes]")]


_ANY = [
    reduce.reduce_sum,
    reduce.reduce_prod,
    reduce.reduce_max,
    reduce.reduce_min,
    magnitude.reduce_asum,
    magnitude.reduce_amax,
    magnitude.reduce_amin,
]
_FLOAT = [
    reduce.reduce_mean,
    magnitude.reduce_norm1,
    magnitude.reduce_norm2,
    magnitude.reduce_norm_max,
    magnitude.reduce_sqnorm,
]
_ARGUMENTS = "iargs: [axes...]; bargs, or else targs: [keepDims]"

ENTRIES = (
    *_entries(_ANY, _reduction, _ARGUMENTS),
    *_entries(_FLOAT, _reduction, _ARGUMENTS, FLOAT),
    *_entries([magnitude.reduce_variance, magnitude.reduce_stdev], _deviation, f"{_ARGUMENTS}, [biasCorrected]"),
    *_entries([magnitude.reduce_norm], _norm, "iargs: [axes...]; targs: [p = 2]; bargs: [keepDims]"),
    *_entries([reduce.reduce_logsumexp], _logsumexp, "iargs: [axes...]; targs: [keepDims]"),
    *_entries([reduce.reduce_same], _reduce_same, "op_num: 0 to 6; iargs: [INT_MAX]; bargs: [keepDims], [newFormat]"),
    *(
        Entry(f.__name__, f, _position, "x, [axes]", "iargs: [axes...]; bargs: [keepDims]", dtypes=NUMERIC)
        for f in (arg_extreme.argmax, arg_extreme.argmin, arg_extreme.argamax, arg_extreme.argamin)
    ),
    *Entry("softmax", softmax.softmax, _softmax, "x", "iargs: [axis]").with_bp(),
    *Entry("log_softmax", softmax.log_softmax, _softmax, "x", "iargs: [axis]").with_bp(),
    *(
        entry
        for f, dtypes in ((scan.cumsum, NUMERIC), (scan.cumprod, None))
        for entry in Entry(
            f.__name__, f, _scan, "x, [axes]", "iargs: exclusive, reverse, [axes...]", dtypes=dtypes
        ).with_bp()
    ),
)
