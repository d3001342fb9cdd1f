"""Which element of which operand makes one element of a result NaN or infinite."""

import bisect
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.gradcheck._origin.program import Step

Index = tuple[int, ...]
# The elements of an operand that one element of a result reads: an int or a whole slice for each axis.
Region = tuple[int | slice, ...]
Number = float | complex

_ALL = slice(None)
_ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp complex conj
    convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt igamma igammac imag
    integer_pow is_finite le lgamma log log1p logistic lt max min mul name ne neg nextafter not one_minus_square or
    polygamma pow real reduce_precision rem reshard round rsqrt select_n sharding_constraint sign sin sinh sqrt square
    stop_gradient sub tan tanh zeta""".split()  # noqa: SIM905
)
_REDUCTIONS = {"reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "reduce_or", "reduce_and"}
# Any element of a matrix may reach any result, and no number can safely stand in for one in an experiment.
_FACTORIZATIONS = {"cholesky", "eig", "eigh", "geqrf", "geqp3", "lu", "qr", "schur", "svd", "triangular_solve"}


class Place(NamedTuple):
    """An element of the array at some position among operands or results."""

    position: int
    element: Index


def on_host(array: Any) -> np.ndarray | None:
    """The numbers in an array, or None for keys, tokens and references."""
    dtype = getattr(array, "dtype", None)
    if isinstance(array, jax.Ref) or (dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.extended)):
        return None
    found = np.asarray(array, dtype)
    return None if found.dtype in (object, jax.float0) else found


def is_float(array: np.ndarray | None) -> bool:
    return array is not None and bool(jnp.issubdtype(array.dtype, jnp.inexact))


def first_fault(array: Any) -> Index | None:
    """The first NaN in an array, or else its first infinity."""
    values = on_host(array)
    if values is None or not is_float(values) or np.isfinite(values).all():
        return None
    return _first(np.isnan(values) if np.isnan(values).any() else np.isinf(values))


def regions(step: Step, operands: Sequence[Any], index: Index) -> list[Region] | None:
    """What the element at `index` reads of each operand, or None if there is no rule for the primitive."""
    name, options, shapes = step.name, step.equation.params, [np.shape(x) for x in operands]
    if name in _ELEMENTWISE:
        return [tuple(i if size > 1 else 0 for i, size in zip(index, shape, strict=False)) for shape in shapes]
    if name in _REDUCTIONS:
        return [_merged(len(shapes[0]), options["axes"], {}, index)]
    if name in _FACTORIZATIONS:
        return [(*index[: len(shape) - 2], _ALL, _ALL) for shape in shapes]
    if name == "io_callback":  # which must not be called with made-up numbers
        return [(_ALL,) * len(shape) for shape in shapes]
    if name == "dot_general":
        summed, batch = options["dimension_numbers"]
        middle = len(shapes[0]) - len(summed[0])
        free = index[len(batch[0]) : middle], index[middle:]
        return [_merged(len(shapes[i]), summed[i], dict(zip(batch[i], index, strict=False)), free[i]) for i in (0, 1)]
    if name == "broadcast_in_dim":
        return [tuple(index[i] % size for i, size in zip(options["broadcast_dimensions"], shapes[0], strict=True))]
    if name == "transpose":
        return [tuple(index[i] for i in np.argsort(options["permutation"]))]
    if name == "squeeze" or (name == "reshape" and options["dimensions"] is None):
        shape: Any = step.equation.outvars[0].aval
        return [_unravelled(int(np.ravel_multi_index(index, shape.shape)) if index else 0, shapes[0])]
    if name == "slice":
        strides = options["strides"] or [1] * len(index)
        return [tuple(a + i * k for a, i, k in zip(options["start_indices"], index, strides, strict=True))]
    return None


def largest(part: np.ndarray | None) -> Number | None:
    """The element of the largest magnitude, if there is any."""
    if part is None or part.size == 0:
        return None
    return as_number(part.flat[np.argmax(np.abs(part)) if part.size > 1 else 0])


def as_number(element: Any) -> Number:
    return element.item() if element.dtype.kind in "biuc" else float(element)


def cause_in(parts: Sequence[Region], operands: Sequence[Any], order: Sequence[int], result: Any) -> Place | None:
    """The element in these regions that best explains `result`. Among equals, the operand first in `order` has it."""
    views = {i: np.asarray(operands[i][parts[i]]) for i in order if operands[i] is not None}
    floats = {i: view for i, view in views.items() if is_float(view)}
    # An infinity of the result's own sign is the one that a maximum took. One of -inf is most often a harmless mask.
    tests = [(floats, test) for test in (np.isnan, lambda x: np.isinf(x) & (x == result), _is_plus_inf, np.isinf)]
    if result.dtype == bool:
        flags = {i: view for i, view in views.items() if view.dtype == bool}
        tests += [(flags, lambda x: x == result), (flags, lambda x: x != result)]
    for candidates, test in tests:
        for i, view in candidates.items():
            if (found := np.asarray(test(view))).any():
                inner = iter(_first(found))
                return Place(i, tuple(next(inner) if isinstance(at, slice) else at for at in parts[i]))
    return None


def cause_by_experiment(step: Step, operands: Sequence[Any], order: Sequence[int], result: Place) -> Place | None:
    """The same for any primitive, even an opaque one. It is None if the result is not finite without any such element.

    All NaN and infinities are replaced by ordinary numbers, and put back one after another until the result is spoilt.
    """
    arrays = {i: x for i in order if (x := on_host(operands[i])) is not None and first_fault(x) is not None}
    tests = (np.isnan, _is_plus_inf, lambda x: np.isinf(x) & ~_is_plus_inf(x))
    groups = [(i, np.flatnonzero(test(x))) for test in tests for i, x in arrays.items()]
    starts = np.cumsum([0, *(len(places) for _, places in groups)]).tolist()

    def is_spoilt(count: int) -> bool:
        healed = {i: x.copy(order="C") for i, x in arrays.items()}
        for start, (i, places) in zip(starts, groups, strict=False):
            rest = places[max(count - start, 0) :]
            # They differ, as a variance or a distance of 0 would make a NaN of its own.
            healed[i].reshape(-1)[rest] = 0.5 + rest * math.e % 0.5
        placed = {i: jax.device_put(x, getattr(operands[i], "sharding", None)) for i, x in healed.items()}
        found = step(*(placed.get(i, x) for i, x in enumerate(operands)))[result.position]
        return not np.isfinite(np.asarray(found)[result.element])

    if not arrays or is_spoilt(0):
        return None
    # The culprit is often among the first, so look for a bound before bisecting.
    low, high = 0, 1
    while high < starts[-1] and not is_spoilt(high):
        low, high = high, high * 64
    last = bisect.bisect_left(range(starts[-1]), True, low + 1, min(high, starts[-1]), key=is_spoilt) - 1
    group = bisect.bisect_right(starts, last) - 1
    i, places = groups[group]
    return Place(i, _unravelled(places[last - starts[group]], arrays[i].shape))


def _is_plus_inf(x: np.ndarray) -> np.ndarray:
    return np.isinf(x) & (x.real > 0)


def _merged(rank: int, whole: Sequence[int], given: dict[int, int], others: Index) -> Region:
    rest = iter(others)
    return tuple(_ALL if axis in whole else given[axis] if axis in given else next(rest) for axis in range(rank))


def _first(flags: np.ndarray) -> Index:
    return _unravelled(int(np.argmax(flags)), flags.shape)


def _unravelled(position: int, shape: Sequence[int]) -> Index:
    return tuple(map(int, np.unravel_index(position, shape)))
