"""Turns an index out of range from padding into an error, on request."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import SupportsInt

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.context import Setting
from jaxops._core.convert import Data, is_traced, narrow_labels


@dataclasses.dataclass(frozen=True)
class Classes:
    """The bounds of class labels, among which a negative one is padding and so no error.

    Attributes:
        blank: A class that no label may name.
        paddings: The name of an array that is True where a label is absent, whatever it holds.
    """

    count: int
    blank: int | None = None
    paddings: str | None = None


Bounds = int | tuple[int, ...] | Classes

_checking = Setting(False)
_INDEX_ERROR = re.compile(r"IndexError: (\w+: .* out of range.*)")


def is_checking() -> bool:
    return _checking.value


@contextlib.contextmanager
def checking(enabled: bool = True) -> Iterator[None]:
    """Make every op in the block raise IndexError on an index that it would otherwise treat as padding.

    The losses raise it on a class label that would give NaN. A negative label is padding on purpose, and passes.

    Functions that are already compiled are compiled again with the checks. JAX wraps an error from compiled code in
    one of its own; the block unwraps it as it passes. Checks on traced indices call back to the host when they fail,
    so a function that holds them cannot be exported. A check in a branch of `lax.cond` also runs when the branch is
    not taken if a vmap maps the predicate, since JAX then runs both branches.

    Args:
        enabled: False turns the checks off again, for code that pads on purpose.

    Yields:
        Nothing. Use it in a `with` statement.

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


def check_arrays(op: str, arrays: Mapping[str, Data | None], bounds: Mapping[str, Bounds]) -> None:
    """Check those of a call's arrays that have bounds."""
    for name, indices in arrays.items():
        if indices is not None and (own := bounds.get(name)) is not None:
            padded = arrays[own.paddings] if isinstance(own, Classes) and own.paddings else None
            check_indices(op, name, indices, own, padded)


def check_indices(op: str, name: str, indices: Data, bounds: Bounds, padded: Data | None = None) -> None:
    """Raise IndexError unless every index is in `[0, bounds)`; a tuple bounds each entry along the last axis.

    Concrete indices are checked at once and traced ones when the compiled program runs. Call it outside derivative
    rules, which drop what the gradient does not need.
    """
    if not indices.size:
        return
    fail = partial(_raise_out_of_range, op, name, indices.shape, bounds)
    if isinstance(indices, np.ndarray) and not isinstance(padded, Array):
        bad = _out_of_range(indices, bounds, padded)
        if bad.any():
            fail(bad.sum(), bad.argmax(), indices[bad][0])
    elif is_traced(indices, padded):
        count, *first = _over_batch(*_find_out_of_range(narrow_labels(indices), bounds, padded))
        lax.cond(count > 0, lambda: jax.debug.callback(fail, count, *first), lambda: None)
    else:
        with jax.ensure_compile_time_eval():
            count, *first = _find_out_of_range(narrow_labels(indices), bounds, padded)
        if int(count):
            fail(count, *first)


def _out_of_range(indices: Data, bounds: Bounds, padded: Data | None = None) -> Data:
    if padded is not None:
        return ~padded & _out_of_range(indices, bounds)
    if isinstance(bounds, Classes):
        bad = _out_of_range(indices, bounds.count) & (indices >= 0)
        can_be_blank = bounds.blank is not None and bounds.blank <= np.iinfo(indices.dtype).max
        return bad | (indices == bounds.blank) if can_be_blank else bad
    # A bound may not fit a narrow index dtype; the last valid index, capped at that dtype's largest value, does.
    last = np.minimum(np.asarray(bounds, np.int64) - 1, min(np.iinfo(indices.dtype).max, 2**63 - 1))
    return (indices < 0) | (indices > np.maximum(last, 0).astype(indices.dtype)) | (last < 0)


@partial(jax.jit, static_argnums=1)
def _find_out_of_range(indices: Array, bounds: Bounds, padded: Array | None) -> tuple[Array, Array, Array]:
    """The number of bad indices, and the flat position and value of the first. Reductions only, so nothing gathers."""
    bad = _out_of_range(indices, bounds, padded)
    positions = jnp.arange(indices.size).reshape(indices.shape)
    first = jnp.where(bad, positions, indices.size).min()
    return bad.sum(), first, jnp.where(positions == first, indices, 0).sum()


@jax.custom_batching.custom_vmap
def _over_batch(count: Array, position: Array, value: Array) -> tuple[Array, Array, Array]:
    """Merge the findings of a vmap into one, or it would call the host once for every member, good or bad."""
    return count, position, value


@_over_batch.def_vmap
def _merge_findings(size: int, batched: list[bool], *findings: Array) -> tuple[tuple[Array, ...], tuple[bool, ...]]:
    count, position, value = (x if b else jnp.broadcast_to(x, (size,)) for x, b in zip(findings, batched, strict=True))
    first = jnp.arange(size) == jnp.where(count > 0, jnp.arange(size), size).min(initial=size)
    return _over_batch(count.sum(), jnp.where(first, position, 0).sum(), jnp.where(first, value, 0).sum()), (False,) * 3


def _raise_out_of_range(
    op: str,
    name: str,
    shape: tuple[int, ...],
    bounds: Bounds,
    count: SupportsInt,
    first: SupportsInt,
    value: SupportsInt,
) -> None:
    position = tuple(int(i) for i in np.unravel_index(int(first), shape))
    if isinstance(bounds, Classes):
        expected = f"[0, {bounds.count})" + ("" if bounds.blank is None else f" without the blank, {bounds.blank}")
    else:
        expected = f"[0, {bounds[position[-1]] if isinstance(bounds, tuple) else bounds})"
    raise IndexError(
        f"{op}: {int(count)} of {name} out of range {expected}; the first is {int(value)}, at position {position}"
    )
