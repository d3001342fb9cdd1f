"""Random programs with many NaN, most of them harmless. Putting them in one at a time tells which are not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from jaxops import locate_nan

SIDE, DEPTH, PLANTED = 4, 5, 12
ROWS = np.array([2, 2, 0, 3])
TRIANGLE = np.tri(SIDE, dtype=bool)

# Each maps a square to a square, and moves, spreads or discards some of its elements.
STEPS = [
    lambda x: x.T,
    lambda x: x[::-1],
    lambda x: jnp.roll(x, 1, 1),
    lambda x: x[ROWS],
    lambda x: jnp.zeros_like(x).at[ROWS].add(x),
    lambda x: x.at[1].set(0.0),
    lambda x: jnp.where(TRIANGLE, x, 0),
    lambda x: jnp.pad(x[1:, ::2], ((1, 0), (0, 2))),
    lambda x: jnp.tile(x[:2, 1:3], (2, 2)),
    lambda x: x.reshape(2, 2, SIDE).transpose(2, 0, 1).reshape(x.shape),
    lambda x: jnp.broadcast_to(x[:, :2].sum(1, keepdims=True), x.shape),
    lambda x: jnp.broadcast_to(x[2:].max(0), x.shape),
    lambda x: jnp.einsum("ai,aj->aij", x[:, :2], x[:, 2:]).reshape(x.shape),
    lambda x: x[:, :1] @ x[3:],
    lambda x: jnp.cumsum(x, 1),
    lambda x: jnp.sort(x, 1),
    lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 2), (1, 1), "SAME"),
    lambda x: lax.dynamic_update_slice(x, lax.dynamic_slice(x, (ROWS[0], 0), (2, 2)), (0, ROWS[0])),
    lambda x: lax.scan(lambda h, row: (row, h), x[3], x)[1],
    lambda x: lax.scan(lambda h, row: (jnp.where(TRIANGLE[1], h, row), h), x[0], x, reverse=True)[1],
    lambda x: lax.fori_loop(0, 3, lambda i, x: jnp.roll(x, 1, 0).at[i, i].set(0.0), x),
    lambda x: lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1].T.at[0].set(1.0)), (0, x))[1],
    lambda x: lax.cond(ROWS[0] > 0, lambda: jnp.triu(x), lambda: x),
    lambda x: jax.vmap(lambda row, keep: lax.cond(keep, jnp.flip, jnp.zeros_like, row))(x, TRIANGLE[2]),
    jax.checkpoint(lambda x: jnp.tanh(x).T),
    lambda x: jaxops.softmax(x, where=TRIANGLE),
    lambda x: jaxops.cumsum(x, axis=0),
    lambda x: jaxops.segment_sum(x, np.array([0, 0, -1, 2]), num_segments=SIDE),
]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 40))])
def test_the_nan_that_is_named_is_one_that_reaches_the_result(seed):
    rng = np.random.default_rng(seed)
    steps, weights = rng.choice(len(STEPS), DEPTH), rng.uniform(size=(SIDE, SIDE)) < 0.15

    def f(x, sites):
        for step, site in zip(steps, sites, strict=True):
            x = STEPS[step](x + jnp.log(site))
        return jnp.where(weights, x, 0).sum()

    x, shape = rng.uniform(size=(SIDE, SIDE)).astype(np.float32), (DEPTH, SIDE, SIDE)
    places = rng.choice(np.prod(shape), PLANTED, replace=False)

    def planted(places):
        """The operand of each bad logarithm tells its place."""
        sites = np.ones(shape, np.float32)
        sites.flat[places] = -1 - places
        return sites

    alone = jax.jit(f)
    harmful = [place for place in places if np.isnan(alone(x, planted(np.array([place]))))]
    origin = locate_nan(f, x, planted(places), argnums=())
    if origin is None:
        assert harmful == []
        return
    place = int(-1 - origin.operands[0])
    assert (origin.primitive, origin.index) == ("log", np.unravel_index(place, shape)[1:])
    # A sort moves each NaN to the end, so that one which is harmless alone may push another into view.
    assert place in harmful or not np.isnan(alone(x, planted(np.setdiff1d(places, place))))
