"""Scatters, gathers, segments and sparse matrices."""

import math
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.case import Case, near_one, normal, op
from benchmarks.libraries import peer_reduce

WIDTH = 32  # of a row
_DEGREE = 32  # of a sparse matrix's graph


def _rows(rng, elements, fill=normal):
    """A table, and updates with ids that send ten of them to each of its rows, on average."""
    n = elements // WIDTH // 10
    return (normal(rng, n, WIDTH), rng.integers(0, n, 10 * n, np.int32), fill(rng, 10 * n, WIDTH)), {}


def _cells(rng, elements):
    """The same for a grid and pairs of indices."""
    (table, ids, updates), _ = _rows(rng, elements)
    grid = normal(rng, len(table) // 16, 16, WIDTH)
    return (grid, np.stack([ids % len(grid), rng.integers(0, 16, len(ids), np.int32)], 1), updates), {}


def _scatters() -> Iterator[Case]:
    def rows(name, method, peer, fill=normal, **more):
        return op(name, partial(_rows, fill=fill), lambda x, i, u: getattr(x.at[i], method)(u), peer, **more)

    def cells(name, method, peer):
        return op(name, _cells, lambda x, i, u: getattr(x.at[*i.T], method)(u), peer)

    def divided(x, i, u):
        return x / peer_reduce(x.new_ones(x.shape), i, u, "prod")

    def into_zeros(rng, elements):
        (grid, *arrays), _ = _cells(rng, elements)
        return arrays, {"shape": grid.shape}

    yield rows("scatter_add", "add", lambda x, i, u: x.index_add(0, i, u))
    yield rows("scatter_sub", "subtract", lambda x, i, u: x.index_add(0, i, u, alpha=-1))
    yield rows("scatter_mul", "mul", partial(peer_reduce, how="prod"), near_one, autodiff=False)
    yield rows("scatter_div", "divide", divided, near_one, autodiff=False)
    yield rows("scatter_max", "max", partial(peer_reduce, how="amax"))
    yield rows("scatter_min", "min", partial(peer_reduce, how="amin"))
    yield rows("scatter_upd", "set", lambda x, i, u: x.index_copy(0, i, u))
    yield cells("scatter_nd_add", "add", lambda x, i, u: x.index_put(tuple(i.T), u, True))
    yield cells("scatter_nd_sub", "subtract", lambda x, i, u: x.index_put(tuple(i.T), -u, True))
    yield cells("scatter_nd_update", "set", lambda x, i, u: x.index_put(tuple(i.T), u))
    yield op(
        "scatter_nd",
        into_zeros,
        lambda i, u, shape: jnp.zeros(shape).at[*i.T].add(u),
        lambda i, u, shape: u.new_zeros(shape).index_put(tuple(i.T), u, True),
    )


def _gathers() -> Iterator[Case]:
    def without_updates(inputs):
        return lambda rng, elements: (inputs(rng, elements)[0][:2], {})

    def shuffled_rows(rng, elements):
        side = math.isqrt(elements)
        return [normal(rng, side, side), rng.integers(0, side, (side, side), np.int32)], {"axis": 1}

    yield op("gather", without_updates(_rows), lambda x, i: x[i], lambda x, i: x.index_select(0, i))
    yield op("gather_nd", without_updates(_cells), lambda x, i: x[*i.T], lambda x, i: x[*i.T])
    yield op("take_along_axis", shuffled_rows, jnp.take_along_axis, lambda x, i, axis: x.gather(axis, i))


def _plain_mean(x, i, num_segments, power=1):
    total, sizes = (jax.ops.segment_sum(part, i, num_segments) for part in (x, jnp.ones((len(i), 1))))
    return total / jnp.maximum(sizes, 1) ** power


def _plain_deviation(x, i, num_segments, power):
    return _plain_mean((x - _plain_mean(x, i, num_segments)[i]) ** 2, i, num_segments) ** power


def _plain_exponentials(x, i, num_segments, softmax):
    peak = jax.ops.segment_max(jax.lax.stop_gradient(x), i, num_segments)
    terms = jnp.exp(x - peak[i])
    total = jax.ops.segment_sum(terms, i, num_segments)
    return terms / total[i] if softmax else peak + jnp.log(total)


def _peer_sum(x, i, num_segments):
    return x.new_zeros(num_segments, x.shape[1]).index_add(0, i, x)


def _peer_mean(x, i, num_segments, power=1):
    return _peer_sum(x, i, num_segments) / _peer_sum(x.new_ones(len(i), 1), i, num_segments).clamp(min=1) ** power


def _peer_deviation(x, i, num_segments, power):
    return _peer_mean((x - _peer_mean(x, i, num_segments).index_select(0, i)) ** 2, i, num_segments) ** power


def _peer_reduce(x, i, num_segments, how):
    return peer_reduce(x.new_full((num_segments, x.shape[1]), float(how == "prod")), i, x, how, how == "prod")


def _peer_exponentials(x, i, num_segments, softmax):
    peak = _peer_reduce(x.detach(), i, num_segments, "amax")
    terms = (x - peak.index_select(0, i)).exp()
    total = _peer_sum(terms, i, num_segments)
    return terms / total.index_select(0, i) if softmax else peak + total.log()


def _segments() -> Iterator[Case]:
    def segment(name, plain, peer, fill=normal, autodiff=True, **both):
        def inputs(rng, elements):
            (table, ids, data), _ = _rows(rng, elements, fill)
            return [data, ids], {"num_segments": len(table)}

        return op(f"segment_{name}", inputs, partial(plain, **both), partial(peer, **both), autodiff=autodiff)

    yield segment("sum", jax.ops.segment_sum, _peer_sum)
    yield segment("mean", _plain_mean, _peer_mean)
    yield segment("sqrt_n", _plain_mean, _peer_mean, power=0.5)
    yield segment("variance", _plain_deviation, _peer_deviation, power=1)
    yield segment("stdev", _plain_deviation, _peer_deviation, power=0.5)
    yield segment("prod", jax.ops.segment_prod, partial(_peer_reduce, how="prod"), near_one, autodiff=False)
    yield segment("max", jax.ops.segment_max, partial(_peer_reduce, how="amax"))
    yield segment("min", jax.ops.segment_min, partial(_peer_reduce, how="amin"))
    yield segment("logsumexp", _plain_exponentials, _peer_exponentials, softmax=False)
    yield segment("softmax", _plain_exponentials, _peer_exponentials, softmax=True)


def _plain_edge_forces(row_p, col_p, val_p, y):
    rows = jnp.repeat(jnp.arange(len(y)), jnp.diff(row_p), total_repeat_length=len(col_p))
    offsets = y[rows] - y[col_p]
    return jax.ops.segment_sum(offsets * (val_p / (1 + (offsets**2).sum(1)))[:, None], rows, len(y))


def _sparse() -> Iterator[Case]:
    def graph(count, sized=False):
        def inputs(rng, elements):
            n = elements // _DEGREE // 4  # each entry costs several passes
            structure = np.arange(n + 1, dtype=np.int32) * _DEGREE, rng.integers(0, n, n * _DEGREE, np.int32)
            arrays = [*structure, normal(rng, n * _DEGREE), normal(rng, n, 2)]
            return arrays[:count], {"size": 2 * n * _DEGREE} if sized else {}

        return inputs

    def three(rng, elements):
        return [*normal(rng, 3, elements)], {}

    def gains(gains, grad, step):
        return jnp.maximum(jnp.where(jnp.sign(grad) != jnp.sign(step), gains + 0.2, gains * 0.8), 0.01)

    def contains(center, half_width, point):
        return (abs(point - center) <= half_width).all()

    yield op("barnes_symmetrized", graph(3, sized=True), None, None, output=2)
    yield op("barnes_row_count", graph(2), None, None)
    yield op("barnes_edge_forces", graph(4), _plain_edge_forces, None)
    yield op("barnes_gains", three, gains, None)
    yield op("cell_contains", three, contains, contains)


def cases() -> Iterator[Case]:
    yield from (*_scatters(), *_gathers(), *_segments(), *_sparse())
