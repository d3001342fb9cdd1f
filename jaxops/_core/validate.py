"""Checks of arrays, dtypes, axes, shapes and indices.

Every check takes the op's name and the argument's name first, so that its error can say where the fault is, what was
expected and what arrived.
"""

import contextlib
import operator
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

ArrayLike = jax.typing.ArrayLike | Sequence[Any]
Axes = int | Sequence[int] | np.ndarray | Array | None
Shape = int | Sequence[int] | np.ndarray | Array


class Dtypes(NamedTuple):
    """The dtypes that an argument may have, and how an error describes them."""

    description: str
    members: frozenset[np.dtype]


FLOAT = Dtypes(
    "a float dtype (float16, bfloat16, float32 or float64)",
    frozenset(map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64))),
)
INTEGER = Dtypes("an integer dtype", frozenset(np.dtype(kind + size) for kind in "iu" for size in "1248"))
NUMERIC = Dtypes("an integer or float dtype of 8 to 64 bits", FLOAT.members | INTEGER.members)
ANY = Dtypes("a bool, integer or float dtype (no complex, float8 or int4)", NUMERIC.members | {np.dtype(bool)})


def is_traced(*values: Any) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(values))


def check_dtype(op: str, name: str, dtype: Any, allowed: Dtypes) -> None:
    if dtype not in allowed.members:
        raise TypeError(f"{op}: {name} must have {allowed.description}, got {dtype}")


def check_rank(op: str, name: str, x: Any, at_least: int) -> None:
    if x.ndim < at_least:
        raise ValueError(f"{op}: {name} must have rank {at_least} or more, got shape {x.shape}")


def check_shape(op: str, name: str, x: Any, expected: tuple[int, ...], reason: str) -> None:
    if x.shape != expected:
        raise ValueError(f"{op}: {name} must have shape {expected} ({reason}), got {x.shape}")


def check_convertible(op: str, name: str, value: Any, x: Any) -> None:
    """Refuse to cut floats down to the integers, or numbers to the bools, of `x`."""
    for kind in (FLOAT, NUMERIC):
        if value.dtype in kind.members and x.dtype not in kind.members and value.size:
            raise TypeError(f"{op}: {name} must be convertible to x's dtype {x.dtype}, got {value.dtype}")


def tuple_length(op: str, indices: Any, shape: tuple[int, ...]) -> int:
    """Return the size of the last axis of `indices`, which holds tuples that address the leading axes of `shape`."""
    check_rank(op, "indices", indices, 1)
    if indices.shape[-1] > len(shape):
        raise ValueError(
            f"{op}: indices must have a last axis of at most {len(shape)} to address shape {shape}, "
            f"got shape {indices.shape}"
        )
    return indices.shape[-1]


def _from_python(op: str, name: str, value: Any) -> Any:
    """Stack a literal on the host, where its integers still have 64 bits, unless it holds JAX arrays."""
    holds_arrays = any(isinstance(leaf, Array) for leaf in jax.tree.leaves(value))
    try:
        array = jnp.asarray(value) if holds_arrays else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{op}: {name} must be an array or a rectangular list of numbers: {error}") from None
    if array.dtype.kind in "OSU":
        raise TypeError(f"{op}: {name} must be an array or a list of numbers of up to 64 bits, got {value!r:.60}")
    return array


def _narrowed_limits(x: Any) -> np.iinfo | None:
    """The range that JAX will wrap a host integer array into, if some of its values lie outside it."""
    if isinstance(x, np.ndarray) and x.dtype.kind in "iu" and x.dtype.itemsize == 8 and x.size:
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(x.dtype))
        if limits.bits < 64 and (x.min() < limits.min or x.max() > limits.max):
            return limits
    return None


def as_array(op: str, name: str, value: Any, allowed: Dtypes = ANY) -> Any:
    """Return `value` as a NumPy or JAX array with an allowed dtype, without moving it to a device.

    Python integers have no dtype of their own, so they become floats where only floats are allowed.
    """
    if not isinstance(value, Array):
        literal = not hasattr(value, "dtype")
        value = _from_python(op, name, value) if literal else np.asarray(value)
        if literal and allowed is FLOAT and value.dtype in INTEGER.members:
            value = value.astype(float)
        if limits := _narrowed_limits(value):
            raise ValueError(
                f"{op}: {name} must fit {limits.dtype} unless jax_enable_x64 is set, "
                f"got values from {value.min()} to {value.max()}"
            )
    check_dtype(op, name, value.dtype, allowed)
    return value


def as_numbers(op: str, name: str, value: Any) -> Any:
    """Return `value` as an array that may turn out to hold indices: an empty list is integer, and none is narrowed."""
    if isinstance(value, Array):
        return value
    if hasattr(value, "dtype"):
        return np.asarray(value)
    array = _from_python(op, name, value)
    return array if array.size else array.astype(np.int32)


def as_indices(op: str, name: str, value: Any) -> Any:
    """Return `value` as an integer array. Host arrays keep their 64 bits until `narrow_indices`."""
    indices = as_numbers(op, name, value)
    check_dtype(op, name, indices.dtype, INTEGER)
    return indices


def narrow_indices(indices: Any) -> Any:
    """Cut 64-bit host indices to 32 bits, unless x64 is on and they need more. What does not fit becomes padding.

    Left to JAX, 2**32 + 1 would become 1, and an array first used with x64 on would fail once it is off.
    """
    if not (isinstance(indices, np.ndarray) and indices.dtype.itemsize == 8):
        return indices
    if indices.min(initial=0) >= -(2**31) and indices.max(initial=0) < 2**31:
        return indices.astype(np.int32)
    if _narrowed_limits(indices):
        return np.where((indices >= 0) & (indices < 2**31), indices.astype(np.int32), np.int32(-1))
    return indices


PLAIN_OPTIONS = frozenset({type(None), bool, int, float, str})  # hashable as they are


def as_static(op: str, name: str, value: Any) -> Any:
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
    if isinstance(value, list | tuple | range):
        return tuple([as_static(op, name, item) for item in value])
    try:
        hash(value)
    except TypeError:
        raise TypeError(f"{op}: {name} must be a number or a sequence of numbers, got {value!r:.60}") from None
    return value


def as_int(op: str, name: str, value: Any) -> int:
    if jax.export.is_symbolic_dim(value):
        return cast(int, value)
    value = as_static(op, name, value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{op}: {name} must be an integer, got {value!r}")
    return operator.index(value)


def as_size(op: str, name: str, value: Any) -> int:
    size = as_int(op, name, value)
    if isinstance(size, int) and size < 0:
        raise ValueError(f"{op}: {name} must be 0 or more, got {size}")
    return size


def as_shape(op: str, name: str, value: Any) -> tuple[int, ...]:
    """Return one size, or a sequence of sizes, as a tuple."""
    value = as_static(op, name, value)
    if not isinstance(value, tuple):
        return (as_size(op, name, value),)
    return tuple(as_size(op, f"each entry of {name} {value}", size) for size in value)


def as_scalar(op: str, name: str, value: Any, dtype: np.dtype) -> Any:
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


def as_flag(op: str, name: str, value: Any) -> bool:
    if value not in (False, True):
        raise TypeError(f"{op}: {name} must be True or False, got {value!r}")
    return bool(value)


def as_axis(op: str, axis: Any, shape: tuple[int, ...]) -> int:
    """Return an axis of an array of `shape`, counted from the front."""
    axis, rank = as_int(op, "axis", axis), len(shape)
    if not -rank <= axis < rank:
        raise ValueError(f"{op}: axis must be in [{-rank}, {rank}) for shape {shape}, got {axis}")
    return axis % rank


def as_axes(op: str, axis: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return distinct axes in ascending order. None stands for all of them."""
    if axis is None:
        return tuple(range(len(shape)))
    axes = sorted(as_axis(op, one, shape) for one in (axis if isinstance(axis, tuple) else (axis,)))
    if len(set(axes)) < len(axes):
        raise ValueError(f"{op}: axis must name each axis of shape {shape} at most once, got {axis}")
    return tuple(axes)


# A user context is part of jit's cache key, so a function compiled without checks is traced again with them.
_checking = jax.make_user_context(False)
_INDEX_ERROR = re.compile(r"IndexError: (\w+: .* out of range.*)")


def is_checking() -> bool:
    return _checking.value


@contextlib.contextmanager
def checking(enabled: bool = True) -> Iterator[None]:
    """Make every op in the block raise IndexError on an index that it would otherwise treat as padding.

    Functions that are already compiled are compiled again with the checks. JAX wraps an error from compiled code in
    one of its own; the block unwraps it as it passes. Checks on traced indices call back to the host when they fail,
    so a function that holds them cannot be exported.

    Args:
        enabled: False turns the checks off again, for code that pads on purpose.

    Examples:
        >>> import jaxops
        >>> with jaxops.checking():
        ...     jaxops.gather([10, 20, 30], [0, 5, -1])
        Traceback (most recent call last):
        IndexError: gather: 2 of indices out of range [0, 3); the first is 5, at position (1,)
    """
    try:
        with _checking(bool(enabled)):
            yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if found := _INDEX_ERROR.search(str(error)):
            raise IndexError(found[1]) from error
        raise


def check_indices(op: str, name: str, indices: Any, bounds: int | tuple[int, ...]) -> None:
    """Raise IndexError unless every index is in `[0, bounds)`; a tuple bounds each entry along the last axis.

    Concrete indices are checked at once and traced ones when the compiled program runs. Call it outside derivative
    rules, which drop what the gradient does not need.
    """
    if not indices.size:
        return
    fail = partial(_raise_out_of_range, op, name, indices.shape, bounds)
    if isinstance(indices, np.ndarray):
        bad = _out_of_range(indices, bounds)
        if bad.any():
            fail(bad.sum(), bad.argmax(), indices.flat[bad.argmax()])
    elif isinstance(indices, jax.core.Tracer):
        count, *first = _over_batch(*_find_out_of_range(indices, bounds))
        lax.cond(count > 0, lambda: jax.debug.callback(fail, count, *first), lambda: None)
    else:
        with jax.ensure_compile_time_eval():
            count, *first = _find_out_of_range(indices, bounds)
        if int(count):
            fail(count, *first)


def _out_of_range(indices: Any, bounds: int | tuple[int, ...]) -> Any:
    # A bound may not fit a narrow index dtype; the last valid index, capped at that dtype's largest value, does.
    last = np.minimum(np.asarray(bounds, np.int64) - 1, min(np.iinfo(indices.dtype).max, 2**63 - 1))
    return (indices < 0) | (indices > np.maximum(last, 0).astype(indices.dtype)) | (last < 0)


@partial(jax.jit, static_argnums=1)
def _find_out_of_range(indices: Array, bounds: int | tuple[int, ...]) -> tuple[Array, Array, Array]:
    """The number of bad indices, and the flat position and value of the first. Reductions only, so nothing gathers."""
    bad = _out_of_range(indices, bounds)
    positions = jnp.arange(indices.size).reshape(indices.shape)
    first = jnp.where(bad, positions, indices.size).min()
    return bad.sum(), first, jnp.where(positions == first, indices, 0).sum()


@jax.custom_batching.custom_vmap
def _over_batch(count: Array, position: Array, value: Array) -> tuple[Array, Array, Array]:
    """Merge the findings of a vmap into one, or it would call the host once for every member, good or bad."""
    return count, position, value


@_over_batch.def_vmap
def _merge_findings(size: int, batched: list[bool], *findings: Array) -> tuple[Any, Any]:
    count, position, value = (x if b else jnp.broadcast_to(x, (size,)) for x, b in zip(findings, batched, strict=True))
    first = jnp.arange(size) == jnp.where(count > 0, jnp.arange(size), size).min(initial=size)
    return _over_batch(count.sum(), jnp.where(first, position, 0).sum(), jnp.where(first, value, 0).sum()), (False,) * 3


def _raise_out_of_range(
    op: str, name: str, shape: tuple[int, ...], bounds: int | tuple[int, ...], count: Any, first: Any, value: Any
) -> None:
    position = tuple(int(i) for i in np.unravel_index(int(first), shape))
    bound = bounds[position[-1]] if isinstance(bounds, tuple) else bounds
    raise IndexError(
        f"{op}: {int(count)} of {name} out of range [0, {bound}); the first is {int(value)}, at position {position}"
    )
