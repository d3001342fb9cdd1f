"""Principal axes of dense or sparse points, by subspace iteration (Halko, Martinsson and Tropp, 2011)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core import convert
from jaxops._numerics import chunking
from jaxops._numerics.basics import PRECISE, add_at, ceil_div, take_clamped
from jaxops.tsne import _host
from jaxops.tsne._types import Dense, Table, is_sparse, namespace

_SAMPLE = 20_000
_EXTRA_AXES = 10
_ITERATIONS = 7
# Points have a typical size of 1. Outliers count as if they lay here, or one of them would take an axis for itself.
_MAX_RADIUS = 100.0

_matmul = partial(jnp.matmul, precision=PRECISE)


def axes(points: Table, count: int, centers_rows: bool = False) -> Array:
    """Shape (columns, count). Axes beyond the number of columns are zero."""
    rows, columns = points.shape
    guess = np.random.default_rng(0).standard_normal((columns, min(count + _EXTRA_AXES, columns)), np.float32)
    if not is_sparse(points) and not convert.is_traced(points) and _host.takes(rows):
        return jax.device_put(_small_axes(np.asarray(points, np.float32), guess, count))
    sample = points[:: ceil_div(rows, _SAMPLE)]
    return _axes(_operand(sample), guess, sample.shape[0], count, centers_rows)


def project(points: Table, axes: Array, *, clip: bool = False) -> Array:
    return _project(_operand(points), axes, points.shape[0], clip)


def _operand(points: Table) -> Dense | chunking.Chunks:
    return chunking.from_scipy(points, 1024) if is_sparse(points) else points


def _times(points: Array | chunking.Chunks, rows: int, matrix: Array) -> Array:
    if not isinstance(points, chunking.Chunks):
        return _matmul(points.astype(jnp.float32), matrix)
    sums = lax.map(lambda block: (block.values[..., None] * take_clamped(matrix, block.columns)).sum(0), points)
    return add_at(rows, points.rows, sums)


def _shrinkage(points: Dense | chunking.Chunks, rows: int) -> Any:
    if isinstance(points, chunking.Chunks):
        sizes = jnp.zeros(rows, jnp.float32).at[points.rows].max(jnp.abs(points.values).max(1))
    else:
        sizes = namespace(points).abs(points).max(1).astype(np.float32)
    return 1 / namespace(sizes).maximum(sizes / _MAX_RADIUS, 1)[:, None]


@partial(jax.jit, static_argnums=(2, 3))
def _project(points: Array | chunking.Chunks, axes: Array, rows: int, clip: bool) -> Array:
    return _times(points, rows, axes) * (_shrinkage(points, rows) if clip else 1)


@partial(jax.jit, static_argnums=(2, 3, 4))
def _axes(points: Array | chunking.Chunks, guess: Array, rows: int, count: int, centers_rows: bool) -> Array:
    shrinkage = _shrinkage(points, rows)

    def scores(basis: Array) -> Array:
        projected = shrinkage * _times(points, rows, basis - basis.mean(0) if centers_rows else basis)
        return projected - projected.mean(0)

    def covariance(basis: Array) -> Array:
        projected, transpose = jax.vjp(scores, basis)
        return transpose(projected)[0]

    return _leading(covariance, guess, count, centers_rows)


def _small_axes(points: np.ndarray, guess: np.ndarray, count: int) -> np.ndarray:
    shrinkage = _shrinkage(points, len(points))

    def covariance(basis: np.ndarray) -> np.ndarray:
        projected = shrinkage * (points @ basis)
        return points.T @ (shrinkage * (projected - projected.mean(0)))

    return _leading(covariance, guess, count, False)


def _leading(times: Callable[[Any], Any], guess: Any, count: int, centered: bool) -> Any:
    """The first eigenvectors of the symmetric matrix that `times` multiplies by."""
    xp = namespace(guess)
    matmul = np.matmul if xp is np else _matmul

    def refine(state: tuple[Any, ...]) -> tuple[Any, ...]:
        basis = xp.linalg.qr(state[2])[0]
        return state[0] + 1, basis, times(basis)

    _, basis, image = _host.while_loop(lambda state: state[0] < _ITERATIONS, refine, (0, guess, guess))
    found = matmul(basis, xp.linalg.eigh(matmul(basis.T, image))[1][:, ::-1][:, :count])
    found = found - found.mean(0) if centered else found
    found = xp.where(found.max(0) < -found.min(0), -found, found)
    return xp.pad(found, ((0, 0), (0, count - found.shape[1])))
