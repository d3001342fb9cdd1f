"""Decides when to search for culprits, and keeps a fault in that search from costing the verdict."""

import contextlib
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax

from jaxops.gradcheck._blame._model import Model, floats_in
from jaxops.gradcheck._blame._search import Search
from jaxops.gradcheck._report import GradientReport, count
from jaxops.gradcheck._run import Options

# Finite differences copy all the elements in float64 some dozens of times for each leaf, and as often again as for
# `_OVERHEAD` leaves. Beyond `_LARGE` elements times leaves, that takes minutes, and a search first adds little to it.
_LARGE, _OVERHEAD = 2**27, 12
_FIXED = 1 / 8  # the cost of an element that is held fixed, and so is read but not copied
_BYTES = 24 * 8  # for each element, at least: to measure the noise, 12 points in float64 are held twice


def with_culprits(
    check: Callable[[], GradientReport],
    f: Callable[..., Any],
    args: Any,
    paths: Sequence[str],
    chosen: Sequence[bool],
    options: Options,
    show: Callable[[str], None],
    *,
    has_reference: bool,
) -> GradientReport:
    """The report of `check`, with culprits if it fails. A large model is searched first, which may settle it."""

    def search() -> Search:
        show("tracing")
        return Search(Model(f, args, paths, chosen), options, show)

    sizes = list(map(floats_in, jax.tree.leaves(args)))
    moving = [size for size, is_chosen in zip(sizes, chosen, strict=True) if is_chosen and size]
    cost = (sum(moving) + _FIXED * (sum(sizes) - sum(moving))) * (len(moving) + _OVERHEAD)
    if moving and cost > _LARGE and options.mode == "reverse" and not has_reference:
        needed, obstacle = _BYTES * sum(moving), None
        if needed > _memory():
            obstacle = f"finite differences of all its leaves need over {needed / 1e9:.0f} GB; pick some with wrt"
        with contextlib.suppress(Exception):  # The check itself raises what belongs to the caller.
            if (early := search().before(obstacle)) is not None:
                return early
    show(f"finite differences of {count(sum(moving), 'element')}")
    report = check()
    if all(failure.check == "value" for failure in report.failures):
        return report
    try:
        return search().after(report, has_reference=has_reference)
    except jax.errors.JAXTypeError:
        why = "f cannot be traced"
    except Exception as error:
        why = f"the search raised {type(error).__name__}"
    return replace(report, notes=(*report.notes, f"no custom rule was examined singly, because {why}"))


def _memory() -> float:
    """The bytes that the host has, where the system says."""
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return math.inf
