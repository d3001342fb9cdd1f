"""Arithmetic, comparisons and merges, element by element."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core import check
from jaxops._core.convert import Data
from jaxops._core.dtypes import NUMERIC, is_float, widen
from jaxops._numerics import means
from jaxops.libnd4j._composite import Composite
from jaxops.libnd4j._entry import Call


def is_scalar(x: Data) -> bool:
    return x.size == 1 and x.ndim <= 2


def broadcast(call: Call, *names: str) -> list[Array]:
    """The inputs in one shape. A scalar adds no axes to a larger array."""
    larger = any(call[name].size > 1 for name in names)
    arrays = [call[name].reshape(()) if larger and is_scalar(call[name]) else call[name] for name in names]
    try:
        return jnp.broadcast_arrays(*arrays)
    except ValueError:
        shapes = " and ".join(str(call[name].shape) for name in names)
        raise ValueError(f"{call.entry.name}: {' and '.join(names)} must broadcast, got shapes {shapes}") from None


def pointwise(
    name: str, value: str, function: Callable[..., Array], inputs: str, *synonyms: str, **fields: Any
) -> Composite:
    """The row of a function of inputs that broadcast."""
    names, fields = inputs.split(", "), {"dtypes": NUMERIC} | fields
    return Composite(
        name, f"Return {value}.", lambda call: function(*broadcast(call, *names)), inputs, "", synonyms, **fields
    )


def clip(x: Data, low: float, high: float) -> Array:
    """`jnp.clip`, with slope 1 at both bounds."""
    return jnp.where(x < low, low, jnp.where(x > high, high, x))


@jax.custom_jvp
def _power(x: Array, y: Array) -> Array:
    return x**y


@_power.defjvp
def _power_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """JAX's rule is NaN along x at 0 ** 0, and along y for a negative x."""
    (x, y), (dx, dy) = primals, tangents
    along_x = y * _power(jnp.where((x == 0) & (y == 0), 1, x), y - 1)
    positive = jnp.where(x > 0, x, 1)
    return _power(x, y), along_x * dx + _power(positive, y) * jnp.log(positive) * dy


def _truncated_quotient(x: Array, y: Array) -> Array:
    return jnp.trunc(lax.stop_gradient(x / y)) if is_float(x) else lax.div(x, y)


def _quotient_or_zero(x: Array, y: Array) -> Array:
    return jnp.where(y == 0, 0, x / jnp.where(y == 0, 1, y))


def _axpy(call: Call) -> Array:
    x, y = broadcast(call, "x", "y")
    return call.targ(0, "a", 1.0) * x + y


def _clip_by_value(call: Call) -> Array:
    low, high = call.targ(0, "low"), call.targ(1, "high")
    call.require(low <= high, "low must not exceed high", call.targs[:2])
    return clip(call["x"], low, high)


def _select(call: Call) -> Array:
    condition, (x, y) = call["condition"], broadcast(call, "x", "y")
    if condition.shape != x.shape:
        rows = condition.size == 1 or (condition.size,) == x.shape[:1]
        call.require(rows, f"condition must have shape {x.shape}, or an entry for each row", condition.shape)
        condition = condition.reshape(condition.size, *[1] * x.ndim)[..., 0]
    return jnp.where(condition.astype(bool), x, y)


def alike(call: Call, slot: str = "x") -> list[Data]:
    """The arrays of a slot, which must have one shape."""
    arrays = call.group(slot)
    for i, x in enumerate(arrays):
        check.shape(f"{slot}[{i}]", x, arrays[0].shape, f"that of {slot}[0]")
    return arrays


def _total(call: Call) -> Data:
    return functools.reduce(jnp.add, alike(call))


def _average(call: Call) -> Array:
    terms = [widen(jnp.asarray(x)) for x in alike(call)]
    total, small = (functools.reduce(jnp.add, some) for some in (terms, map(means.shrunk, terms)))
    return means.either(total, small, jnp.asarray(len(terms), total.dtype)).astype(jnp.result_type(*alike(call)))


def _largest(call: Call) -> tuple[Data, Array]:
    """The maximum of the inputs, and the first input that holds it. NaN is the largest."""
    best, *others = alike(call)
    holder = jnp.zeros(best.shape, jnp.int32)
    for i, x in enumerate(others, 1):
        stays = (best >= x) | jnp.isnan(best)
        best, holder = jnp.where(stays, best, x), jnp.where(stays, holder, i)
    return best, holder


_XY, _MERGE = "x, y", "x..."
_FORWARD = (
    pointwise("add", "x + y", jnp.add, _XY),
    pointwise("subtract", "x - y", jnp.subtract, _XY, "Sub", "sub"),
    pointwise("multiply", "x * y", jnp.multiply, _XY, "Mul", dtypes=None),
    pointwise("divide", "x / y", jnp.divide, _XY, "Div", floats=True),
    pointwise("realdiv", "x / y", jnp.divide, _XY, "RealDiv", floats=True),
    pointwise("reversesubtract", "y - x", lambda x, y: y - x, _XY, "RSub"),
    pointwise("reversedivide", "y / x", lambda x, y: y / x, _XY, "RDiv", floats=True),
    pointwise("squaredsubtract", "(x - y) ** 2", lambda x, y: (x - y) ** 2, _XY, "squareddifference"),
    pointwise("maximum", "the larger of x and y; in a tie they share the gradient", jnp.maximum, _XY),
    pointwise("minimum", "the smaller of x and y; in a tie they share the gradient", jnp.minimum, _XY),
    pointwise("mod", "x - y * floor(x / y)", jnp.mod, _XY),
    pointwise("floormod", "x - y * floor(x / y)", jnp.mod, _XY),
    pointwise("reversemod", "y - x * floor(y / x)", lambda x, y: y % x, _XY),
    pointwise("floordiv", "floor(x / y)", lambda x, y: lax.stop_gradient(x // y), _XY),
    pointwise("Pow", "x ** y, whose slope along y is 0 unless x is positive", _power, _XY, floats=True),
    pointwise("assign", "y, broadcast against x", lambda x, y: y, _XY, "set", "copy", dtypes=None),
    Composite(
        "mergeadd",
        "Return the sum of arrays of one shape.",
        _total,
        _MERGE,
        synonyms=("mergesum", "add_n", "addn", "accumulaten", "accumulate_n"),
        dtypes=NUMERIC,
    ),
    Composite(
        "mergeavg",
        "Return the mean of arrays of one shape.",
        _average,
        _MERGE,
        floats=True,
    ),
    Composite(
        "mergemax",
        "Return the maximum of arrays of one shape; in a tie the first takes the gradient.",
        lambda call: _largest(call)[0],
        _MERGE,
        synonyms=("MergeMax",),
    ),
)

ENTRIES = (
    *(entry for forward in _FORWARD for entry in forward.with_vjp()),
    Composite(
        "mergemaxindex",
        "Return which of some arrays of one shape is the first to hold their maximum.",
        lambda call: _largest(call)[1],
        _MERGE,
        synonyms=("MergeMaxIndex",),
    ),
    pointwise("truncatediv", "x / y, rounded towards 0", _truncated_quotient, _XY),
    pointwise("divide_no_nan", "x / y, and 0 where y is 0", _quotient_or_zero, _XY, floats=True),
    pointwise("tf_atan2", "the angle of the point (x, y)", jnp.arctan2, "y, x", floats=True),
    pointwise("equals", "x == y", jnp.equal, _XY, "equal", dtypes=None),
    pointwise("not_equals", "x != y", jnp.not_equal, _XY, dtypes=None),
    pointwise("less", "x < y", jnp.less, _XY, dtypes=None),
    pointwise("less_equal", "x <= y", jnp.less_equal, _XY, dtypes=None),
    pointwise("greater", "x > y", jnp.greater, _XY, dtypes=None),
    pointwise("greater_equal", "x >= y", jnp.greater_equal, _XY, dtypes=None),
    pointwise("square", "x ** 2", jnp.square, "x"),
    pointwise("Floor", "x, rounded down", jnp.floor, "x", "floor"),
    pointwise("rint", "the nearest whole number, and the even one in a tie", jnp.round, "x"),
    pointwise("stop_gradient", "x, with gradient 0", lax.stop_gradient, "x", "StopGradient", dtypes=None),
    Composite("axpy", "Return a * x + y.", _axpy, _XY, "targs: [a = 1]", floats=True),
    Composite(
        "clipbyvalue", "Keep x within bounds.", _clip_by_value, "x", "targs: low, high", ("ClipByValue",), floats=True
    ),
    Composite(
        "select",
        "Return x where the condition holds, and y elsewhere. It has their shape, or an entry for each row.",
        _select,
        "condition, x, y",
        discrete=("condition",),
    ),
)
