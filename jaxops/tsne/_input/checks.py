"""Checks of single values, and the warning that points at the user's line."""

import math
import numbers
import os
import sys
import warnings
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import jax

from jaxops._core import check, convert
from jaxops._core.backend import ByBackend
from jaxops._numerics.basics import MAX_INT32
from jaxops.tsne._types import Dense

# The least memory that an edge takes while the graph is built. On a CPU, running out of it ends in swapping or a kill.
_EDGE_BYTES = ByBackend(cpu=64, accelerator=0)


def warn(message: str) -> None:
    """Warn, pointing at the caller's line outside this package."""
    package, frame, level = str(Path(__file__).parents[1]), sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)


def count(op: str, name: str, value: object, minimum: int) -> int:
    value = check.integer(f"{op}: {name}", value)
    if value < minimum:
        raise ValueError(f"{op}: {name} must be {minimum} or more, got {value}")
    return value


def number(
    op: str, name: str, value: object, *, above: float | None = None, within: tuple[float, float] = (0, math.inf)
) -> float:
    """A finite real number, either greater than `above` or in the closed range `within`."""
    value = convert.as_static(f"{op}: {name}", value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{op}: {name} must be a number, got {value!r}")
    result, (low, high) = float(value), within
    if not (math.isfinite(result) and (low <= result <= high if above is None else result > above)):
        bounds = f"{low} or more" if high == math.inf else f"from {low} to {high}"
        raise ValueError(
            f"{op}: {name} must be finite and {bounds if above is None else f'above {above}'}, got {value}"
        )
    return result


def choice(op: str, name: str, value: object, allowed: Collection[str]) -> str:
    if not (isinstance(value, str) and value in allowed):
        raise ValueError(f"{op}: {name} must be one of {', '.join(map(repr, allowed))}, got {value!r:.60}")
    return value


def edge_count(op: str, rows: int, k: int, devices: int = 1) -> None:
    """Both directions of every edge are numbered in int32, and a device of a mesh also receives others' edges."""
    limit = MAX_INT32 // (2 if devices == 1 else 4) * devices
    if rows * k > limit:
        raise ValueError(
            f"{op}: {rows:,} rows with {k} neighbours each are {rows * k:,} edges, and int32 positions allow {limit:,} "
            f"on {devices} device(s); use fewer neighbours (a lower perplexity) or more devices"
        )


def memory_for_edges(op: str, rows: int, k: int) -> None:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf
    if (needed := rows * k * _EDGE_BYTES.now()) > memory:
        raise ValueError(
            f"{op}: {rows:,} rows with {k} neighbours each need over {needed / 1e9:.0f} GB, and this machine has "
            f"{memory / 1e9:.0f}; use fewer neighbours (a lower perplexity)"
        )


def listed(items: Iterable[object], most: int = 5) -> str:
    shown = [f"{item!r:.40}" for item in items]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most:,} more" if len(shown) > most else "")


def first_row(bad: Dense) -> int | None:
    return None if convert.is_traced(bad) or not bad.any() else int(bad.argmax())


def unwrapped(x: object) -> Any:
    """The array inside a wrapper such as Flax's `nnx.Param`, or else `x`."""
    return x.__jax_array__() if hasattr(x, "__jax_array__") and not isinstance(x, jax.Array) else x


def eager(op: str, *values: object) -> None:
    if convert.is_traced([unwrapped(leaf) for leaf in jax.tree.leaves(values)]):
        raise TypeError(
            f"{op} reads sizes from the data, so it cannot run under jit, vmap or grad; "
            "affinities(x, neighbors=...), kl_divergence and optimize can"
        )
