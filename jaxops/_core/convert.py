"""Turns what a caller passes into arrays and hashable options, without moving anything to a device."""

import math
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.dtypes import ANY, CACHE, FLOAT, INTEGER, Dtypes, standard_promotion


class HoldsArray(Protocol):
    """An object that stands for an array, as a parameter of Flax NNX does."""

    def __jax_array__(self) -> Array: ...


# What a caller may pass. The body of an op receives an `Array`, and a type checker holds it to that.
if TYPE_CHECKING:
    ArrayLike = Array | Any
else:
    ArrayLike = jax.typing.ArrayLike | HoldsArray | Sequence[Any]
Shape = int | Sequence[int] | np.ndarray | Array
Axes = Shape | None
# A checked array, which may still be on the host.
Data = Array | np.ndarray
# Arrays, perhaps in tuples or other containers, where None is an array that is absent.
Tree = Any


def is_traced(*values: object) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(values))


def _converted(name: str, value: object) -> Data:
    if _is_literal(value):
        value = _stacked(name, value)
    if not isinstance(value, np.ndarray):
        if isinstance(value, Array):
            return value
        if hasattr(value, "__jax_array__"):
            return _converted(name, value.__jax_array__())
    array = np.asarray(value)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _stacked(name: str, value: object) -> Data:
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
        raise ValueError(f"{name} must be an array or a rectangular list of numbers: {error}") from None
    if stacked.dtype.kind in "OSU":
        raise TypeError(f"{name} must be an array or a list of numbers of up to 64 bits, got {value!r:.60}")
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


def as_array(name: str, value: object, allowed: Dtypes = ANY) -> Data:
    """Return `value` as a NumPy or JAX array with an allowed dtype, without moving it to a device.

    Python integers have no dtype of their own, so they become floats where only floats are allowed.
    """
    array = _converted(name, value)
    if allowed in (FLOAT, CACHE) and array.dtype in INTEGER.members and _is_literal(value):
        array = array.astype(float)
    if limits := _narrowed_limits(array):
        raise ValueError(
            f"{name} must fit {limits.dtype} unless jax_enable_x64 is set, "
            f"got values from {array.min()} to {array.max()}"
        )
    allowed.check(name, array.dtype)
    return array


def as_numbers(name: str, value: object) -> Data:
    """Return `value` as an array that may turn out to hold indices: an empty list is integer, and none is narrowed."""
    array = _converted(name, value)
    return array.astype(np.int32) if _is_literal(value) and not array.size else array


def as_indices(name: str, value: object) -> Data:
    """Return `value` as an integer array. Host arrays keep their 64 bits until `narrow_indices`."""
    indices = as_numbers(name, value)
    INTEGER.check(name, indices.dtype)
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


def as_static(name: str, value: object) -> Hashable:
    """Return an option as a hashable Python value; lists and concrete arrays become tuples."""
    if type(value) in PLAIN_OPTIONS:
        return value
    if type(value) is float and not math.isnan(value):
        return value
    if type(value) is tuple and PLAIN_OPTIONS.issuperset(map(type, value)):
        return value
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} must be static, got a traced {value.dtype} array; "
            "pass Python numbers, or list it in jit's static_argnames"
        )
    if isinstance(value, np.ndarray | np.generic | Array):
        value = value.tolist()
    if isinstance(value, float) and math.isnan(value):
        return math.nan  # NaN equals nothing, but a tuple that holds this one object equals another
    if isinstance(value, list | tuple | range):
        return tuple([as_static(name, item) for item in value])
    try:
        hash(value)
    except TypeError:
        raise TypeError(f"{name} must be a number or a sequence of numbers, got {value!r:.60}") from None
    return value
