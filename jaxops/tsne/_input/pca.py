"""Principal axes of dense or sparse points, by subspace iteration (Halko, Martinsson and Tropp, 2011)."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._numerics import chunking
from jaxops._numerics.basics import PRECISE, add_at, ceil_div, take_clamped
from jaxops.tsne._types import Dense, Table, is_sparse

_SAMPLE = 20_000
_EXTRA_AXES = 10
_ITERATIONS = 7
# Points have a typical size of 1. Outliers count as if they lay here, or one of them would take an axis for itself.
_MAX_RADIUS = 100.0

_matmul = partial(jnp.matmul, precision=PRECISE)


def axes(points: Table, count: int, centers_rows: bool = False) -> Array:
    """Shape (columns, count). Axes beyond the number of columns are zero."""
    sample, columns = points[:: ceil_div(points.shape[0], _SAMPLE)], points.shape[1]
    guess = np.random.default_rng(0).standard_normal((columns, min(count + _EXTRA_AXES, columns)), np.float32)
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


def _shrinkage(points: Array | chunking.Chunks, rows: int) -> Array:
    if isinstance(points, chunking.Chunks):
        sizes = jnp.zeros(rows, jnp.float32).at[points.rows].max(jnp.abs(points.values).max(1))
    else:
        sizes = jnp.abs(points).max(1).astype(jnp.float32)
    return 1 / jnp.maximum(sizes / _MAX_RADIUS, 1)[:, None]


@partial(jax.jit, static_argnums=(2, 3))
def _project(points: Array | chunking.Chunks, axes: Array, rows: int, clip: bool) -> Array:
    return _times(points, rows, axes) * (_shrinkage(points, rows) if clip else 1)


@partial(jax.jit, static_argnums=(2, 3, 4))
def _axes(points: Array | chunking.Chunks, guess: Array, rows: int, count: int, centers_rows: bool) -> Array:
    shrinkage = _shrinkage(points, rows)

    def scores(basis: Array) -> Array:
        projected = shrinkage * _times(points, rows, basis - basis.mean(0) if centers_rows else basis)
        return projected - projected.mean(0)

    def refine(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        basis = jnp.linalg.qr(state[1])[0]
        projected, transpose = jax.vjp(scores, basis)
        return basis, transpose(projected)[0]

    basis, image = lax.fori_loop(0, _ITERATIONS, refine, (guess, guess))
    found = _matmul(basis, jnp.linalg.eigh(_matmul(basis.T, image))[1][:, ::-1][:, :count])
    found = found - found.mean(0) if centers_rows else found
    signs = jnp.where(found.max(0) < -found.min(0), -1, 1)
    return jnp.pad(found * signs, ((0, 0), (0, count - found.shape[1])))
