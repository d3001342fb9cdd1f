"""Holds one call of a rule against finite differences, with the whole checker."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.gradcheck._blame._names import operand_names
from jaxops.gradcheck._blame._screen import Look
from jaxops.gradcheck._blame._visits import Visit, as_function
from jaxops.gradcheck._function import FlatFunction
from jaxops.gradcheck._report import Failure, GradientReport, count
from jaxops.gradcheck._run import Options, Run

_WHOLE = 2**17  # elements of a call; above it, float64 copies cost seconds, so only a window of them is checked
_HEAVY = 2**23  # elements; above it, one run takes tenths of a second, so a window has one element of each operand
_INPUTS = 3  # elements of each operand in a window: enough to tell a constant factor from a coincidence
_OUTPUTS = 512  # elements of each result in a window: those that the inputs move most
_NUDGE = 0.1  # a relative move that even bfloat16 shows
_ELEMENTWISE = 64  # A larger call is projected, which finds the same faults sooner.
# The patterns that one element can show, and those that need a few.
_OF_ONE, _OF_SEVERAL = ("nonlinear", "nan", "precision", "error"), ("factor", "sign", "zero")


def confirm(visit: Visit, look: Look, options: Options) -> GradientReport:
    function, arrays = as_function(visit.equation, visit.operands, visit.moving), visit.arrays
    names = [operand_names(visit.equation)[i] for i in visit.moving]
    options = replace(options, max_elements=min(options.max_elements, _ELEMENTWISE))
    if (size := sum(x.size for x in (*arrays, *visit.types))) <= _WHOLE:
        return Run(options).report(FlatFunction(_unpacked(function), arrays, names, [True] * len(names)), [])

    rng, others = np.random.default_rng(options.seed), 0 if size > _HEAVY else _INPUTS - 1
    places = {i: np.unique([worst, *rng.integers(arrays[i].size, size=others)]) for i, worst in look.inputs.items()}
    start = [arrays[i].ravel()[positions] for i, positions in places.items()]

    def placed(*values: jax.Array) -> list[jax.Array]:
        whole = jax.lax.optimization_barrier(arrays)  # XLA would take seconds to fold such constants.
        given = zip(places, values, strict=True)
        changed = {i: whole[i].astype(x.dtype).ravel().at[places[i]].set(x) for i, x in given}
        results = function(*(changed[i].reshape(x.shape) if i in changed else x for i, x in enumerate(whole)))
        return [y.ravel() for y in results]

    moved = placed(*(x + _NUDGE * jnp.where(x == 0, 1, x) for x in start))
    changes = [
        np.nan_to_num(np.asarray(jnp.abs(a - b), np.float32)) for a, b in zip(moved, placed(*start), strict=True)
    ]
    seen = [np.unique([worst, *_top(change)]) for change, worst in zip(changes, look.outputs, strict=True)]

    def window(*values: jax.Array) -> list[jax.Array]:
        return [y[positions] for y, positions in zip(placed(*values), seen, strict=True)]

    def in_full(failure: Failure) -> Failure:
        if failure.path is None or not failure.index:
            return replace(failure, output=None, actual=None, expected=None, error=None)
        i = names.index(failure.path)
        index = tuple(map(int, np.unravel_index(places[i][failure.index[0]], arrays[i].shape)))
        where = f"in a sample of {count(places[i].size, 'element')} of {failure.path}, which has {arrays[i].size:,}"
        if failure.pattern not in _OF_ONE + _OF_SEVERAL * (places[i].size > 1):
            failure = replace(failure, pattern=None, message="the rule disagrees with finite differences")
        output = "(one element of the output)" if failure.output else None
        return replace(failure, index=index, output=output, where=failure.where or where, point="")

    report = Run(options).report(FlatFunction(window, start, [names[i] for i in places], [True] * len(places)), [])
    return replace(report, failures=tuple(map(in_full, report.failures)))


def _top(values: np.ndarray) -> np.ndarray:
    kept = min(_OUTPUTS, values.size)
    return np.argpartition(values, -kept)[-kept:]


def _unpacked(function: Callable[..., list[jax.Array]]) -> Callable[..., object]:
    """So that a lone result is called `output`, and not `output[0]`."""
    return lambda *arrays: results[0] if len(results := function(*arrays)) == 1 else results
