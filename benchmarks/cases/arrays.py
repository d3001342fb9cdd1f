"""Tiles, matrices, reductions and cumulative ops."""

import math
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks.case import Case, fixed, near_one, normal, op
from benchmarks.libraries import torch

_SIDE = 64  # of the matrices in a stack
_DIAGONAL = np.arange(_SIDE)


def square(fill=normal, **options):
    """The inputs of an op along the rows of a square matrix."""
    return lambda rng, elements: ([fill(rng, *[math.isqrt(elements)] * 2)], {"axis": 1, **options})


def _tiles() -> Iterator[Case]:
    def quarter(**options):
        return lambda rng, elements: ([normal(rng, *[math.isqrt(elements) // 2] * 2)], options)

    def doubled(rng, elements):
        return quarter(shape=(math.isqrt(elements) // 2 * 2,) * 2)(rng, elements)

    def row(rng, elements):
        return [normal(rng, math.isqrt(elements))], {"shape": (math.isqrt(elements),) * 2}

    yield op("tile_to_shape", doubled, lambda x, shape: jnp.tile(x, (2, 2)), lambda x, shape: x.repeat(2, 2))
    yield op("tile", quarter(reps=(4, 1)), jnp.tile, lambda x, reps: x.repeat(*reps))
    yield op("broadcast_to", row, jnp.broadcast_to, lambda x, shape: x.expand(*shape).clone())
    yield op(
        "repeat", quarter(repeats=4, axis=0), jnp.repeat, lambda x, repeats, axis: x.repeat_interleave(repeats, axis)
    )


def _matrices() -> Iterator[Case]:
    def one(rank):
        return lambda rng, elements: ([normal(rng, *[math.isqrt(elements)] * rank)], {})

    def stacks(*ranks, **options):
        return lambda rng, elements: ([normal(rng, elements // _SIDE**2, *[_SIDE] * rank) for rank in ranks], options)

    def rows(rng, elements):
        return [], {"rows": math.isqrt(elements)}

    last = {"axis1": 1, "axis2": 2}
    yield op("eye", rows, lambda rows: jnp.eye(rows), lambda rows: torch().eye(rows))
    yield op("diag", one(1), jnp.diag, lambda x: x.diag())
    yield op("diag_part", one(2), jnp.diag, lambda x: x.diag())
    yield op("matrix_diag", stacks(1), jax.vmap(jnp.diag), lambda x: x.diag_embed())
    yield op("matrix_diag_part", stacks(2), partial(jnp.diagonal, **last), lambda x: x.diagonal(0, 1, 2).clone())
    yield op(
        "matrix_set_diag",
        stacks(2, 1),
        lambda x, d: x.at[:, _DIAGONAL, _DIAGONAL].set(d),
        lambda x, d: x.diagonal_scatter(d, 0, 1, 2),
    )
    yield op(
        "matrix_band_part",
        stacks(2, lower=3, upper=5),
        lambda x, lower, upper: jnp.tril(jnp.triu(x, -lower), upper),
        lambda x, lower, upper: x.triu(-lower).tril(upper),
    )
    yield op("trace", stacks(2), partial(jnp.trace, **last), lambda x: x.diagonal(0, 1, 2).sum(-1))


def _along_rows() -> Iterator[Case]:
    def rows(title, plain, method, fill=normal, **more):
        return op(title, square(fill), plain, lambda x, axis: getattr(x, method)(axis, **more))

    def norm(name, order, **options):
        return op(
            name,
            square(**options),
            lambda x, axis, **_: jnp.linalg.norm(x, order, axis),
            lambda x, axis, **_: torch().linalg.vector_norm(x, order, axis),
        )

    def alike(name, function, **options):
        return op(name, square(**options), function, function)

    yield rows("reduce_sum", jnp.sum, "sum")
    yield rows("reduce_mean", jnp.mean, "mean")
    yield rows("reduce_prod", jnp.prod, "prod", near_one)
    yield rows("reduce_prod, underflowing", jnp.prod, "prod")
    yield rows("reduce_max", jnp.max, "amax")
    yield rows("reduce_min", jnp.min, "amin")
    yield rows("reduce_logsumexp", jax.nn.logsumexp, "logsumexp")
    yield alike("reduce_same", lambda x, axis, op: x.sum(axis), op="sum")
    orders = {"asum": 1, "amax": math.inf, "amin": -math.inf, "norm1": 1, "norm_max": math.inf, "norm2": 2}
    yield from (norm(f"reduce_{name}", order) for name, order in orders.items())
    yield norm("reduce_norm", 3, p=3)
    yield op("reduce_sqnorm", square(), lambda x, axis: jnp.square(x).sum(axis), lambda x, axis: x.square().sum(axis))
    yield rows("reduce_variance", jnp.var, "var", correction=0)
    yield rows("reduce_stdev", jnp.std, "std", correction=0)
    yield alike("argmax", lambda x, axis: x.argmax(axis))
    yield alike("argmin", lambda x, axis: x.argmin(axis))
    yield alike("argamax", lambda x, axis: abs(x).argmax(axis))
    yield alike("argamin", lambda x, axis: abs(x).argmin(axis))
    yield rows("cumsum", jnp.cumsum, "cumsum")
    yield rows("cumprod", jnp.cumprod, "cumprod", near_one)


def _eager() -> Iterator[Case]:
    calls = {
        "reduce_sum": (lambda x, i: jaxops.reduce_sum(x), lambda x, i: jnp.sum(x)),
        "reduce_stdev": (lambda x, i: jaxops.reduce_stdev(x, 0), lambda x, i: jnp.std(x, 0)),
        "tile_to_shape": (lambda x, i: jaxops.tile_to_shape(x, (2, 4)), lambda x, i: jnp.tile(x, (2, 1))),
        "scatter_add": (lambda x, i: jaxops.scatter_add(x, i, x), lambda x, i: x.at[i].add(x)),
        "segment_sum": (lambda x, i: jaxops.segment_sum(x, i, 4), lambda x, i: jax.ops.segment_sum(x, i, 4)),
    }
    for name, forms in calls.items():
        yield fixed(f"{name}, 4 elements", "eager", lambda rng: [normal(rng, 4), np.arange(4, dtype=np.int32)], *forms)


def cases() -> Iterator[Case]:
    yield from (*_tiles(), *_matrices(), *_along_rows(), *_eager())
