"""Conversions and checks of arrays and options.

Every check takes the op's name and the argument's name first, so that its error can say where the fault is, what was
expected and what arrived.
"""

import math
import operator
import reprlib
from collections.abc import Hashable, Sequence
from typing import Any, Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.dtypes import ANY, BOOL, FLOAT, INTEGER, NUMERIC, Dtypes, standard_promotion


class HoldsArray(Protocol):
    """An object that stands for an array, as a parameter of Flax NNX does."""

    def __jax_array__(self) -> Array: ...


# What a caller may pass.
ArrayLike = jax.typing.ArrayLike | HoldsArray | Sequence[Any]
Shape = int | Sequence[int] | np.ndarray | Array
Axes = Shape | None
# A checked array, which may still be on the host.
Data = Array | np.ndarray

# XLA aborts the process on an array whose bytes overflow 63 bits. This leaves room for 8-byte elements and temporaries.
MAX_ELEMENTS = 2**58


def is_traced(*values: object) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(values))


def check_dtype(op: str, name: str, dtype: np.dtype, allowed: Dtypes) -> None:
    if dtype not in allowed.members:
        raise TypeError(f"{op}: {name} must have {allowed.description}, got {dtype}")


def check_rank(op: str, name: str, x: Data, at_least: int) -> None:
    if x.ndim < at_least:
        raise ValueError(f"{op}: {name} must have rank {at_least} or more, got shape {x.shape}")


def check_shape(op: str, name: str, x: Data, expected: tuple[int, ...], reason: str) -> None:
    if x.shape != expected:
        raise ValueError(f"{op}: {name} must have shape {expected} ({reason}), got {x.shape}")


def check_broadcasts(op: str, name: str, x: Data | None, shape: tuple[int, ...]) -> None:
    sizes = () if x is None else x.shape
    if len(sizes) > len(shape) or any(a not in (1, b) for a, b in zip(sizes[::-1], shape[::-1], strict=False)):
        raise ValueError(f"{op}: {name} must broadcast to shape {shape}, got shape {sizes}")


def check_classes(op: str, name: str, x: Data, axis: int) -> int:
    """Return the size of the axis of classes."""
    if not x.ndim or x.shape[axis] == 0:
        raise ValueError(f"{op}: {name} must have an axis of 1 or more classes, got shape {x.shape}")
    return x.shape[axis]


def check_convertible(op: str, name: str, value: Data, x: Data) -> None:
    """Refuse to cut floats down to the integers, or numbers to the bools, of `x`."""
    for kind in (FLOAT, NUMERIC):
        if value.dtype in kind.members and x.dtype not in kind.members and value.size:
            raise TypeError(f"{op}: {name} must be convertible to x's dtype {x.dtype}, got {value.dtype}")


def tuple_length(op: str, indices: Data, shape: tuple[int, ...]) -> int:
    """Return the size of the last axis of `indices`, which holds tuples that address the leading axes of `shape`."""
    check_rank(op, "indices", indices, 1)
    if indices.shape[-1] > len(shape):
        raise ValueError(
            f"{op}: indices must have a last axis of at most {len(shape)} to address shape {shape}, "
            f"got shape {indices.shape}"
        )
    return indices.shape[-1]


def check_size(op: str, name: str, shape: tuple[int, ...]) -> None:
    if math.prod(max(size, 1) for size in shape if isinstance(size, int)) > MAX_ELEMENTS:
        raise ValueError(f"{op}: {name} must have at most 2**58 elements, got shape {shape}")


def _converted(op: str, name: str, value: object) -> Data:
    if _is_literal(value):
        value = _stacked(op, name, value)
    if not isinstance(value, np.ndarray):
        if isinstance(value, Array):
            return value
        if hasattr(value, "__jax_array__"):
            return _converted(op, name, value.__jax_array__())
    array = np.asarray(value)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _stacked(op: str, name: str, value: object) -> Data:
    """A literal is stacked on the host, where its integers still have 64 bits, unless it holds JAX's arrays."""
    others = (leaf for leaf in jax.tree.leaves(value) if not isinstance(leaf, (int, float)))
    stacked: Data
    try:
        if any(isinstance(leaf, Array) or hasattr(leaf, "__jax_array__") for leaf in others):
            with standard_promotion():
                stacked = jnp.asarray(value)
        else:
            stacked = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{op}: {name} must be an array or a rectangular list of numbers: {error}") from None
    if stacked.dtype.kind in "OSU":
        raise TypeError(f"{op}: {name} must be an array or a list of numbers of up to 64 bits, got {value!r:.60}")
    return stacked


def _is_literal(value: object) -> bool:
    return not (hasattr(value, "dtype") or hasattr(value, "__jax_array__"))


def with_shape(x: Data | float) -> Data:
    """An accepted array in a form that has a shape and a dtype, which a Python number lacks."""
    return np.asarray(x) if isinstance(x, int | float) else x


def _narrowed_limits(x: Data) -> np.iinfo | None:
    """The range that JAX will wrap a host integer array into, if some of its values lie outside it."""
    if isinstance(x, np.ndarray) and x.dtype.kind in "iu" and x.dtype.itemsize == 8 and x.size:
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(x.dtype))
        if limits.bits < 64 and (x.min() < limits.min or x.max() > limits.max):
            return limits
    return None


def as_array(op: str, name: str, value: object, allowed: Dtypes = ANY) -> Data:
    """Return `value` as a NumPy or JAX array with an allowed dtype, without moving it to a device.

    Python integers have no dtype of their own, so they become floats where only floats are allowed.
    """
    array = _converted(op, name, value)
    if allowed is FLOAT and array.dtype in INTEGER.members and _is_literal(value):
        array = array.astype(float)
    if limits := _narrowed_limits(array):
        raise ValueError(
            f"{op}: {name} must fit {limits.dtype} unless jax_enable_x64 is set, "
            f"got values from {array.min()} to {array.max()}"
        )
    check_dtype(op, name, array.dtype, allowed)
    return array


def as_numbers(op: str, name: str, value: object) -> Data:
    """Return `value` as an array that may turn out to hold indices: an empty list is integer, and none is narrowed."""
    array = _converted(op, name, value)
    return array.astype(np.int32) if _is_literal(value) and not array.size else array


def as_indices(op: str, name: str, value: object) -> Data:
    """Return `value` as an integer array. Host arrays keep their 64 bits until `narrow_indices`."""
    indices = as_numbers(op, name, value)
    check_dtype(op, name, indices.dtype, INTEGER)
    return indices


def narrow_indices(indices: Data, /) -> Data:
    """Cut 64-bit host indices to 32 bits, unless x64 is on and they need more. What does not fit becomes padding.

    Left to JAX, 2**32 + 1 would become 1, and an array first used with x64 on would fail once it is off.
    """
    if not (isinstance(indices, np.ndarray) and indices.dtype.kind in "iu" and indices.dtype.itemsize == 8):
        return indices
    narrow = indices.astype(np.int32)
    if not np.count_nonzero(changed := narrow != indices):
        return narrow
    return np.where(changed, np.int32(-1), narrow) if _narrowed_limits(indices) else indices


def narrow_labels(labels: Data, /) -> Data:
    """Cut 64-bit host labels to 32 bits. A negative one stays negative, and one that is too large stays too large."""
    if not (isinstance(labels, np.ndarray) and labels.dtype.kind in "iu" and labels.dtype.itemsize == 8):
        return labels
    return np.where(labels < 0, np.int32(-1), np.minimum(labels, labels.dtype.type(2**31 - 1)).astype(np.int32))


PLAIN_OPTIONS = frozenset({type(None), bool, int, str})  # hashable as they are, and equal to themselves


def as_static(op: str, name: str, value: object) -> Hashable:
    """Return an option as a hashable Python value; lists and concrete arrays become tuples."""
    if type(value) in PLAIN_OPTIONS:
        return value
    if type(value) is tuple and PLAIN_OPTIONS.issuperset(map(type, value)):
        return value
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{op}: {name} must be static, got a traced {value.dtype} array; "
            "pass Python numbers, or list it in jit's static_argnames"
        )
    if isinstance(value, np.ndarray | np.generic | Array):
        value = value.tolist()
    if isinstance(value, float) and math.isnan(value):
        return math.nan  # NaN equals nothing, but a tuple that holds this one object equals another
    if isinstance(value, list | tuple | range):
        return tuple([as_static(op, name, item) for item in value])
    try:
        hash(value)
    except TypeError:
        raise TypeError(f"{op}: {name} must be a number or a sequence of numbers, got {value!r:.60}") from None
    return value


def as_int(op: str, name: str, value: object) -> int:
    if jax.export.is_symbolic_dim(cast(int, value)):
        return cast(int, value)
    value = as_static(op, name, value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{op}: {name} must be an integer, got {value!r}")
    return operator.index(value)


def as_size(op: str, name: str, value: object) -> int:
    size = as_int(op, name, value)
    if isinstance(size, int) and size < 0:
        raise ValueError(f"{op}: {name} must be 0 or more, got {size}")
    return size


def as_shape(op: str, name: str, value: object) -> tuple[int, ...]:
    """Return one size, or a sequence of sizes, as a tuple."""
    value = as_static(op, name, value)
    if not isinstance(value, tuple):
        return (as_size(op, name, value),)
    entries = f"each entry of {name} {reprlib.repr(value)}"
    return tuple(as_size(op, entries, size) for size in value)


def as_scalar(op: str, name: str, value: object, dtype: np.dtype) -> np.generic:
    """Return a number as a scalar of `dtype`. Floats are rounded; anything else must be exact."""
    if not isinstance(value, int | float):
        raise TypeError(f"{op}: {name} must be a number, got {value!r}")
    if dtype in FLOAT.members:
        with np.errstate(over="ignore"):
            return dtype.type(float(value))
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype in INTEGER.members else (0, 1)
    if not low <= value <= high or value % 1:
        raise ValueError(f"{op}: {name} must be a whole number in [{low}, {high}] for dtype {dtype}, got {value}")
    return dtype.type(value)


def as_tolerance(op: str, name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{op}: {name} must be a number, got {value!r}")
    if not 0 <= value < math.inf:
        raise ValueError(f"{op}: {name} must be finite and 0 or more, got {value}")
    return float(value)


def as_fraction(op: str, name: str, value: object) -> float:
    if isinstance(value, int | float) and not 0 <= value <= 1:
        raise ValueError(f"{op}: {name} must be from 0 to 1, got {value}")
    return as_tolerance(op, name, value)


def as_cap(op: str, name: str, value: object) -> float | None:
    """Return a bound on magnitudes, or None for none."""
    if isinstance(value, int | float) and not 0 < value < math.inf:
        raise ValueError(f"{op}: {name} must be finite and above 0, or None, got {value}")
    return None if value is None else as_tolerance(op, name, value)


def as_dtype(op: str, name: str, value: Any, allowed: Dtypes) -> np.dtype:
    """Return the dtype that JAX makes of `value`, which without x64 has at most 32 bits."""
    try:
        check_dtype(op, name, jnp.dtype(value), allowed)
    except TypeError:
        raise TypeError(f"{op}: {name} must be {allowed.description}, got {value!r}") from None
    return jnp.zeros((), value).dtype


def as_accumulator(op: str, x: Array, dtype: object, *, widens: bool) -> np.dtype:
    """Return the dtype in which `x` is summed or multiplied: `dtype`, which for floats is a float one, or a default.

    By default bools become integers. Narrow integers stay so, as in `jnp.cumsum`, unless the op `widens` them as
    `jnp.sum` does.
    """
    if dtype is not None:
        return as_dtype(op, "dtype", dtype, FLOAT if x.dtype in FLOAT.members else NUMERIC)
    if x.dtype in BOOL.members or (widens and x.dtype in INTEGER.members):
        return jax.dtypes.canonicalize_dtype(np.uint64 if x.dtype.kind == "u" else np.int64)
    return x.dtype


def as_precision(op: str, precision: Any) -> jax.lax.PrecisionLike:
    try:
        jax.eval_shape(lambda x: jnp.dot(x, x, precision=precision), jax.ShapeDtypeStruct((1,), "float32"))
    except ValueError:
        raise ValueError(f"{op}: precision must be one that jnp.dot takes, got {precision!r}") from None
    return precision


def as_axis_name(op: str, name: Hashable | None) -> Hashable | None:
    """Return the name of an axis, or a tuple of names, that the caller is mapped over; or None."""
    if name is None or name == ():
        return None
    try:
        jax.lax.axis_size(name)
    except NameError:
        raise ValueError(f"{op}: axis_name must name an axis of an enclosing vmap or shard_map, got {name!r}") from None
    return name


def as_flag(op: str, name: str, value: object) -> bool:
    if value not in (False, True):
        raise TypeError(f"{op}: {name} must be True or False, got {value!r}")
    return bool(value)


def as_axis(op: str, axis: object, shape: tuple[int, ...]) -> int:
    """Return an axis of an array of `shape`, counted from the front."""
    axis, rank = as_int(op, "axis", axis), len(shape)
    if not -rank <= axis < rank:
        raise ValueError(f"{op}: axis must be in [{-rank}, {rank}) for shape {shape}, got {axis}")
    return axis % rank


def as_axes(op: str, axis: object, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return distinct axes in ascending order. None stands for all of them."""
    if axis is None:
        return tuple(range(len(shape)))
    axes = sorted(as_axis(op, one, shape) for one in (axis if isinstance(axis, tuple) else (axis,)))
    if len(set(axes)) < len(axes):
        raise ValueError(f"{op}: axis must name each axis of shape {shape} at most once, got {axis}")
    return tuple(axes)
