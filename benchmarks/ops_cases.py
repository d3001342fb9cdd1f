"""The cases of the op benchmark: each op as jaxops, plain JAX and PyTorch would write it."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jaxops

WIDTH = 32  # of the rows that are scattered, gathered and segmented


class Case(NamedTuple):
    """Three functions of `arrays`. Gradients are taken of every float array.

    Attributes:
        arithmetic: Whether the op counts towards the geometric mean of rules that do arithmetic.
        autodiff: False where JAX cannot differentiate the plain form.
    """

    name: str
    arrays: tuple[np.ndarray, ...]
    ours: Callable
    plain: Callable
    peer: Callable
    arithmetic: bool = False
    autodiff: bool = True


def _case(name, arrays, plain, peer, *options, arithmetic=False, autodiff=True, **keywords) -> Case:
    op = getattr(jaxops, name.partition(" ")[0])
    return Case(name, arrays, lambda *xs: op(*xs, *options, **keywords), plain, peer, arithmetic, autodiff)


def _normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def _near_one(rng, *shape):
    """Factors whose products stay in range."""
    return np.exp(0.05 * _normal(rng, *shape))


def tile(rng, elements) -> Iterator[Case]:
    n = math.isqrt(elements) // 2 * 2
    x, row = (_normal(rng, n // 2, n // 2),), (_normal(rng, n),)
    yield _case("tile_to_shape", x, lambda x: jnp.tile(x, (2, 2)), lambda x: x.repeat(2, 2), (n, n))
    yield _case("tile", x, lambda x: jnp.tile(x, (4, 1)), lambda x: x.repeat(4, 1), (4, 1))
    yield _case("broadcast_to", row, lambda x: jnp.broadcast_to(x, (n, n)), lambda x: x.expand(n, n).clone(), (n, n))
    yield _case("repeat", x, lambda x: jnp.repeat(x, 4, 0), lambda x: x.repeat_interleave(4, 0), 4, 0)


def matrix(rng, elements) -> Iterator[Case]:
    n, batch = math.isqrt(elements), elements // 64**2
    stack, diagonals, i = _normal(rng, batch, 64, 64), _normal(rng, batch, 64), np.arange(64)
    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    yield _case("eye", (), lambda: jnp.eye(n), lambda: torch.eye(n, device=device), n)
    yield _case("diag", (_normal(rng, n),), jnp.diag, torch.diag)
    yield _case("diag_part", (_normal(rng, n, n),), jnp.diag, torch.diag)
    yield _case("matrix_diag", (diagonals,), jax.vmap(jnp.diag), torch.diag_embed)
    yield _case(
        "matrix_diag_part", (stack,), partial(jnp.diagonal, axis1=1, axis2=2), lambda x: x.diagonal(0, 1, 2).clone()
    )
    yield _case(
        "matrix_set_diag",
        (stack, diagonals),
        lambda x, d: x.at[:, i, i].set(d),
        lambda x, d: x.diagonal_scatter(d, 0, 1, 2),
    )
    yield _case(
        "matrix_band_part", (stack,), lambda x: jnp.tril(jnp.triu(x, -3), 5), lambda x: x.triu(-3).tril(5), 3, 5
    )
    yield _case("trace", (stack,), partial(jnp.trace, axis1=1, axis2=2), lambda x: x.diagonal(0, 1, 2).sum(-1))


def reduce(rng, elements) -> Iterator[Case]:
    n = math.isqrt(elements)
    x, norm = (_normal(rng, n, n),), torch.linalg.vector_norm
    case = partial(_case, axis=1)
    yield case("reduce_sum", x, lambda x: x.sum(1), lambda x: x.sum(1))
    yield case("reduce_mean", x, lambda x: x.mean(1), lambda x: x.mean(1))
    for name, plain, peer in (("argmax", jnp.argmax, torch.argmax), ("argmin", jnp.argmin, torch.argmin)):
        yield case(name, x, lambda x, f=plain: f(x, 1), lambda x, f=peer: f(x, 1))
        yield case(f"arga{name[3:]}", x, lambda x, f=plain: f(abs(x), 1), lambda x, f=peer: f(x.abs(), 1))
    case = partial(case, arithmetic=True)
    yield case("reduce_prod", (_near_one(rng, n, n),), lambda x: x.prod(1), lambda x: x.prod(1))
    yield case("reduce_prod underflow", x, lambda x: x.prod(1), lambda x: x.prod(1), arithmetic=False)
    yield case("reduce_max", x, lambda x: x.max(1), lambda x: x.amax(1))
    yield case("reduce_min", x, lambda x: x.min(1), lambda x: x.amin(1))
    yield case("reduce_amin", x, lambda x: abs(x).min(1), lambda x: norm(x, -math.inf, 1), arithmetic=False)
    yield case("reduce_norm_max", x, lambda x: abs(x).max(1), lambda x: norm(x, math.inf, 1))
    yield case("reduce_norm1", x, lambda x: abs(x).sum(1), lambda x: norm(x, 1, 1))
    yield case("reduce_norm2", x, lambda x: jnp.linalg.norm(x, axis=1), lambda x: norm(x, 2, 1))
    yield case("reduce_sqnorm", x, lambda x: jnp.square(x).sum(1), lambda x: x.square().sum(1))
    yield case("reduce_variance", x, lambda x: x.var(1), lambda x: x.var(1, correction=0))
    yield case("reduce_stdev", x, lambda x: x.std(1), lambda x: x.std(1, correction=0))
    yield case("reduce_logsumexp", x, lambda x: jax.nn.logsumexp(x, 1), lambda x: x.logsumexp(1))


def scan(rng, elements) -> Iterator[Case]:
    n = math.isqrt(elements)
    x, factors = (_normal(rng, n, n),), (_near_one(rng, n, n),)
    yield _case("cumsum", x, lambda x: x.cumsum(1), lambda x: x.cumsum(1), 1)
    yield _case("cumprod", factors, lambda x: x.cumprod(1), lambda x: x.cumprod(1), 1, arithmetic=True)


def _rows(rng, elements):
    """Rows, and ids that send ten of them to each of n slots, on average."""
    n = elements // WIDTH // 10
    return _normal(rng, 10 * n, WIDTH), rng.integers(0, n, 10 * n, np.int32), n


def _spread(index, like):
    return index[:, None].expand_as(like)


def _peer_reduce(x, index, updates, how, include_self=True):
    return x.scatter_reduce(0, _spread(index, updates), updates, how, include_self=include_self)


def scatter(rng, elements) -> Iterator[Case]:
    updates, i, n = _rows(rng, elements)
    x = _normal(rng, n, WIDTH)
    rows, factors = (x, i, updates), (x, i, _near_one(rng, *updates.shape))
    yield _case("scatter_add", rows, lambda x, i, u: x.at[i].add(u), lambda x, i, u: x.index_add(0, i, u))
    yield _case(
        "scatter_sub", rows, lambda x, i, u: x.at[i].subtract(u), lambda x, i, u: x.index_add(0, i, u, alpha=-1)
    )
    yield _case(
        "scatter_mul", factors, lambda x, i, u: x.at[i].mul(u), partial(_peer_reduce, how="prod"), autodiff=False
    )
    yield _case(
        "scatter_div",
        factors,
        lambda x, i, u: x.at[i].divide(u),
        lambda x, i, u: x / _peer_reduce(torch.ones_like(x), i, u, "prod"),
        autodiff=False,
    )
    yield _case("scatter_max", rows, lambda x, i, u: x.at[i].max(u), partial(_peer_reduce, how="amax"))
    yield _case("scatter_min", rows, lambda x, i, u: x.at[i].min(u), partial(_peer_reduce, how="amin"))
    yield _case("scatter_upd", rows, lambda x, i, u: x.at[i].set(u), lambda x, i, u: x.index_copy(0, i, u))

    grid = _normal(rng, n // 16, 16, WIDTH)
    pairs = np.stack([i % len(grid), rng.integers(0, 16, len(i), np.int32)], 1)
    slices = (grid, pairs, updates)
    yield _case(
        "scatter_nd_add", slices, lambda x, i, u: x.at[*i.T].add(u), lambda x, i, u: x.index_put(tuple(i.T), u, True)
    )
    yield _case(
        "scatter_nd_sub",
        slices,
        lambda x, i, u: x.at[*i.T].subtract(u),
        lambda x, i, u: x.index_put(tuple(i.T), -u, True),
    )
    yield _case(
        "scatter_nd_update", slices, lambda x, i, u: x.at[*i.T].set(u), lambda x, i, u: x.index_put(tuple(i.T), u)
    )
    yield _case(
        "scatter_nd",
        slices[1:],
        lambda i, u: jnp.zeros(grid.shape).at[*i.T].add(u),
        lambda i, u: u.new_zeros(grid.shape).index_put(tuple(i.T), u, True),
        grid.shape,
    )
    yield _case("gather", (x, i), lambda x, i: x[i], lambda x, i: x.index_select(0, i))
    yield _case("gather_nd", slices[:2], lambda x, i: x[*i.T], lambda x, i: x[*i.T])


def segment(rng, elements) -> Iterator[Case]:
    data, ids, n = _rows(rng, elements)
    rows = (data, ids)
    total, largest, least, product = (
        partial(getattr(jax.ops, f"segment_{kind}"), num_segments=n) for kind in ("sum", "max", "min", "prod")
    )

    def sizes(i):
        return jnp.maximum(total(jnp.ones(len(i)), i), 1)[:, None]

    def exponentials(x, i):
        peak = largest(jax.lax.stop_gradient(x), i)
        terms = jnp.exp(x - peak[i])
        return peak, terms, total(terms, i)

    def peer_total(x, i):
        return x.new_zeros(n, x.shape[1]).index_add(0, i, x)

    def peer_sizes(x, i):
        return peer_total(x.new_ones(len(i), 1), i).clamp(min=1)

    def peer(how):
        return lambda x, i: _peer_reduce(x.new_full((n, WIDTH), float(how == "prod")), i, x, how, how == "prod")

    def peer_exponentials(x, i):
        peak = peer("amax")(x.detach(), i)
        terms = (x - peak.index_select(0, i)).exp()
        return peak, terms, peer_total(terms, i)

    def logsumexp(parts, log):
        return parts[0] + log(parts[2])

    def softmax(parts, i):
        return parts[1] / (parts[2].index_select(0, i) if torch.is_tensor(i) else parts[2][i])

    yield _case("segment_sum", rows, total, peer_total, n)
    yield _case(
        "segment_mean", rows, lambda x, i: total(x, i) / sizes(i), lambda x, i: peer_total(x, i) / peer_sizes(x, i), n
    )
    yield _case(
        "segment_sqrt_n",
        rows,
        lambda x, i: total(x, i) / jnp.sqrt(sizes(i)),
        lambda x, i: peer_total(x, i) / peer_sizes(x, i).sqrt(),
        n,
    )
    yield _case("segment_prod", (_near_one(rng, *data.shape), ids), product, peer("prod"), n, autodiff=False)
    case = partial(_case, arithmetic=True)
    yield case("segment_max", rows, largest, peer("amax"), n)
    yield case("segment_min", rows, least, peer("amin"), n)
    yield case(
        "segment_logsumexp",
        rows,
        lambda x, i: logsumexp(exponentials(x, i), jnp.log),
        lambda x, i: logsumexp(peer_exponentials(x, i), torch.log),
        n,
    )
    yield case(
        "segment_softmax",
        rows,
        lambda x, i: softmax(exponentials(x, i), i),
        lambda x, i: softmax(peer_exponentials(x, i), i),
        n,
    )


def cases(elements: int) -> Iterator[Case]:
    """Every op but the aliases (`reduce_asum`, `reduce_amax`, `reduce_same`), on about `elements` elements."""
    for family in (tile, matrix, reduce, scan, scatter, segment):
        yield from family(np.random.default_rng(0), elements)
