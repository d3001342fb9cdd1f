"""Linear attention and the delta rule in plain JAX, under autodiff. Each form takes the arrays of jaxops' op.

They are written for one head, and `jax.vmap` gives them the batch and the groups. Products have the dtype of the keys.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax


def _of_heads(one_head):
    @functools.wraps(one_head)
    def form(query, key, value, *gates, **options):
        *beta, log_decay = (x.reshape(*query.shape[:3], -1, *x.shape[3:]) for x in gates)
        function = functools.partial(one_head, **options)
        function = jax.vmap(function, (None, None, 1, 1, 1), 1)
        function = jax.vmap(jax.vmap(function, 1, 1))
        grouped = value.reshape(*query.shape[:3], -1, value.shape[-1])
        log_decay = log_decay if log_decay.ndim == 5 else log_decay[..., None]
        out = function(query, key, grouped, beta[0][..., None] if beta else None, log_decay)
        return (out * query.shape[-1] ** -0.5).reshape(value.shape).astype(value.dtype)

    return form


def one_token(state, query, key, value, beta, log_decay):
    """The definition. A query, a key and a value have only their features, and `beta` has one."""
    state = jnp.exp(log_decay)[..., None] * state
    update = value if beta is None else beta * (value - (key[..., None] * state).sum(-2))
    state += key[..., None] * update[..., None, :]
    return state, (query[..., None] * state).sum(-2)


def _empty(key, value):
    return jnp.zeros((key.shape[-1], value.shape[-1]), jnp.promote_types(key.dtype, jnp.float32))


@_of_heads
def recurrent(*arrays):
    return lax.scan(lambda state, step: one_token(state, *step), _empty(*arrays[1:3]), arrays)[1]


def _pairs(x, key, sums):
    """The decay is masked before its exponential, and a decay for each feature goes pair by pair: neither overflows."""
    seen = jnp.tri(x.shape[-2], dtype=bool)
    if sums.shape[-1] == 1:
        return x @ key.mT * jnp.exp(jnp.where(seen, sums - sums.mT, -jnp.inf))
    gaps = jnp.where(seen[..., None], sums[..., None, :] - sums[..., None, :, :], -jnp.inf)
    return (x[..., None, :] * (key[..., None, :, :] * jnp.exp(gaps))).sum(-1)


def _read(x, factor, state):
    state = state.astype(x.dtype)
    return factor * (x @ state) if factor.shape[-1] == 1 else (x * factor).astype(x.dtype) @ state


def _write(x, factor, y):
    return x.mT @ (factor * y).astype(x.dtype) if factor.shape[-1] == 1 else (x * factor).astype(x.dtype).mT @ y


def _solved(key, beta, sums, right):
    system = beta * _pairs(key, key, sums)
    return jax.scipy.linalg.solve_triangular(system, beta * right, lower=True, unit_diagonal=True).astype(key.dtype)


def _cut(arrays, chunk):
    return jax.tree.map(lambda x: x.reshape(-1, chunk, x.shape[-1]), arrays)


@_of_heads
def by_chunks(*arrays, chunk, checkpointed=False):
    """A chunk at a time, which stays in a CPU's cache."""

    def step(state, own):
        query, key, update, beta, log_decay = own
        sums = log_decay.cumsum(0)
        if beta is not None:
            update = _solved(key, beta, sums, update - _read(key, jnp.exp(sums), state))
        out = _read(query, jnp.exp(sums), state) + _pairs(query, key, sums).astype(key.dtype) @ update
        return jnp.exp(sums[-1:]).T * state + _write(key, jnp.exp(sums[-1:] - sums), update), out.astype(key.dtype)

    step = jax.checkpoint(step, prevent_cse=False) if checkpointed else step
    return lax.collapse(lax.scan(step, _empty(*arrays[1:3]), _cut(arrays, chunk))[1], 0, 2)


@_of_heads
def at_once(*arrays, chunk):
    """The published form: all the chunks together, and a scan for their states alone."""
    query, key, update, beta, log_decay = _cut(arrays, chunk)
    sums, narrow = log_decay.cumsum(1), key.dtype
    whole, rest = jnp.exp(sums[:, -1:]).mT, jnp.exp(sums[:, -1:] - sums)

    def adding(state, own):
        return own[0] * state + own[1], state.astype(narrow)

    def correcting(state, own):
        whole, key, reader, update = own
        update -= reader @ state.astype(narrow)
        return whole * state + key.mT @ update, (state.astype(narrow), update)

    if beta is None:
        states = lax.scan(adding, _empty(key, update), (whole, _write(key, rest, update)))[1]
    else:
        solved = _solved(key, beta, sums, jnp.concatenate([key * jnp.exp(sums), update], -1))
        each = whole, (key * rest).astype(narrow), *jnp.split(solved, [key.shape[-1]], -1)
        states, update = lax.scan(correcting, _empty(key, update), each)[1]
    return lax.collapse(_read(query, jnp.exp(sums), states) + _pairs(query, key, sums).astype(narrow) @ update, 0, 2)
