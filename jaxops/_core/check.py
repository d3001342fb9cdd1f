"""Checks of shapes and options, for the bodies of ops.

An error says which argument is at fault, what was expected and what arrived. `named` puts the op's name before it.
"""

import contextlib
import math
import operator
import reprlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core import frame
from jaxops._core.checking import Bounds
from jaxops._core.convert import Data, as_static
from jaxops._core.dtypes import BOOL, FLOAT, INTEGER, NUMERIC, Dtypes

# XLA aborts the process on an array whose bytes overflow 63 bits. This leaves room for 8-byte elements and temporaries.
MAX_ELEMENTS = 2**58


def put_name(op: str, error: Exception) -> None:
    """Begin the message with the name of the op. An error of a special class keeps its own words."""
    if type(error) in (IndexError, TypeError, ValueError) and not str(error).startswith(f"{op}: "):
        error.args = (f"{op}: {error}",)


@contextlib.contextmanager
def named(op: str) -> Iterator[None]:
    """`put_name` for the errors of a block."""
    try:
        yield
    except Exception as error:
        put_name(op, error)
        raise


def in_range(**bounds: Bounds) -> None:
    """Give the bounds of the op's indices, by their names. They are checked only if the caller asks for it."""
    frame.current().bounds.update(bounds)


def rank(name: str, x: Data, at_least: int) -> None:
    if x.ndim < at_least:
        raise ValueError(f"{name} must have rank {at_least} or more, got shape {x.shape}")


def shape(name: str, x: Data, expected: tuple[int, ...], reason: str) -> None:
    if x.shape != expected:
        raise ValueError(f"{name} must have shape {expected} ({reason}), got {x.shape}")


def broadcasts(name: str, x: Data | None, shape: tuple[int, ...]) -> None:
    own = () if x is None else x.shape
    if len(own) > len(shape) or any(a not in (1, b) for a, b in zip(own[::-1], shape[::-1], strict=False)):
        raise ValueError(f"{name} must broadcast to shape {shape}, got shape {own}")


def classes(name: str, x: Data, axis: int) -> int:
    """Return the size of the axis of classes."""
    if not x.ndim or x.shape[axis] == 0:
        raise ValueError(f"{name} must have an axis of 1 or more classes, got shape {x.shape}")
    return x.shape[axis]


def convertible(name: str, value: Data, x: Data) -> None:
    """Refuse to cut floats down to the integers, or numbers to the bools, of `x`."""
    for kind in (FLOAT, NUMERIC):
        if value.dtype in kind.members and x.dtype not in kind.members and value.size:
            raise TypeError(f"{name} must be convertible to x's dtype {x.dtype}, got {value.dtype}")


def tuple_length(indices: Data, shape: tuple[int, ...]) -> int:
    """Return the size of the last axis of `indices`, which holds tuples that address the leading axes of `shape`."""
    rank("indices", indices, 1)
    if indices.shape[-1] > len(shape):
        raise ValueError(
            f"indices must have a last axis of at most {len(shape)} to address shape {shape}, got shape {indices.shape}"
        )
    return indices.shape[-1]


def fits(name: str, shape: tuple[int, ...]) -> None:
    if math.prod(max(size, 1) for size in shape if isinstance(size, int)) > MAX_ELEMENTS:
        raise ValueError(f"{name} must have at most 2**58 elements, got shape {shape}")


def integer(name: str, value: object) -> int:
    if jax.export.is_symbolic_dim(cast(int, value)):
        return cast(int, value)
    value = as_static(name, value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    return operator.index(value)


def size(name: str, value: object) -> int:
    count = integer(name, value)
    if isinstance(count, int) and count < 0:
        raise ValueError(f"{name} must be 0 or more, got {count}")
    return count


def sizes(name: str, value: object) -> tuple[int, ...]:
    """Return one size, or a sequence of sizes, as a tuple."""
    value = as_static(name, value)
    if not isinstance(value, tuple):
        return (size(name, value),)
    entries = f"each entry of {name} {reprlib.repr(value)}"
    return tuple(size(entries, one) for one in value)


def scalar(name: str, value: object, dtype: np.dtype) -> np.generic:
    """Return a number as a scalar of `dtype`. Floats are rounded; anything else must be exact."""
    if not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if dtype in FLOAT.members:
        with np.errstate(over="ignore"):
            return dtype.type(float(value))
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype in INTEGER.members else (0, 1)
    if not low <= value <= high or value % 1:
        raise ValueError(f"{name} must be a whole number in [{low}, {high}] for dtype {dtype}, got {value}")
    return dtype.type(value)


def tolerance(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and 0 or more, got {value}")
    return float(value)


def scale(value: object, query: Array) -> float:
    """Return the factor of a query's products, which by default is one over the root of its features."""
    if value is None:
        return 1 / math.sqrt(max(query.shape[-1], 1)) if query.ndim else 1.0
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError(f"scale must be a finite number or None, got {value!r}")
    return float(value)


def fraction(name: str, value: object) -> float:
    if isinstance(value, int | float) and not 0 <= value <= 1:
        raise ValueError(f"{name} must be from 0 to 1, got {value}")
    return tolerance(name, value)


def cap(name: str, value: object) -> float | None:
    """Return a bound on magnitudes, or None for none."""
    if isinstance(value, int | float) and not 0 < value < math.inf:
        raise ValueError(f"{name} must be finite and above 0, or None, got {value}")
    return None if value is None else tolerance(name, value)


def dtype(name: str, value: Any, allowed: Dtypes) -> np.dtype:
    """Return the dtype that JAX makes of `value`, which without x64 has at most 32 bits."""
    try:
        allowed.check(name, jnp.dtype(value))
    except TypeError:
        raise TypeError(f"{name} must be {allowed.description}, got {value!r}") from None
    return jnp.zeros((), value).dtype


def accumulator(x: Array, wanted: object, *, widens: bool) -> np.dtype:
    """Return the dtype in which `x` is summed or multiplied: the `wanted` one, a float one for floats, or a default.

    By default bools become integers. Narrow integers stay so, as in `jnp.cumsum`, unless the op `widens` them as
    `jnp.sum` does.
    """
    if wanted is not None:
        return dtype("dtype", wanted, FLOAT if x.dtype in FLOAT.members else NUMERIC)
    if x.dtype in BOOL.members or (widens and x.dtype in INTEGER.members):
        return jax.dtypes.canonicalize_dtype(np.uint64 if x.dtype.kind == "u" else np.int64)
    return x.dtype


def precision(value: Any) -> jax.lax.PrecisionLike:
    try:
        jax.eval_shape(lambda x: jnp.dot(x, x, precision=value), jax.ShapeDtypeStruct((1,), "float32"))
    except ValueError:
        raise ValueError(f"precision must be one that jnp.dot takes, got {value!r}") from None
    return value


def axis_name(name: Hashable | None) -> Hashable | None:
    """Return the name of an axis, or a tuple of names, that the caller is mapped over; or None."""
    if name is None or name == ():
        return None
    try:
        jax.lax.axis_size(name)
    except NameError:
        raise ValueError(f"axis_name must name an axis of an enclosing vmap or shard_map, got {name!r}") from None
    return name


def choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def flag(name: str, value: object) -> bool:
    if value not in (False, True):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def axis(value: object, shape: tuple[int, ...]) -> int:
    """Return an axis of an array of `shape`, counted from the front."""
    given, count = integer("axis", value), len(shape)
    if not -count <= given < count:
        raise ValueError(f"axis must be in [{-count}, {count}) for shape {shape}, got {given}")
    return given % count


def axes(value: object, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return distinct axes in ascending order. None stands for all of them."""
    if value is None:
        return tuple(range(len(shape)))
    given = sorted(axis(one, shape) for one in (value if isinstance(value, tuple) else (value,)))
    if len(set(given)) < len(given):
        raise ValueError(f"axis must name each axis of shape {shape} at most once, got {value}")
    return tuple(given)
