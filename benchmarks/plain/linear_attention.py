"""Linear attention and the delta rule in plain JAX, under autodiff. Each form takes the arrays of jaxops' op.

They are written for one head, and `jax.vmap` gives them the batch and the groups. Products have the dtype of the keys.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax


def _mapped(function, axis, shared=0):
    """`jax.vmap` over all but the first few arrays. XLA's CPU backend sums slowly beside an axis of size 1."""

    def mapped(*arrays):
        if arrays[2].shape[axis] > 1:
            return jax.vmap(function, (None,) * shared + (axis,) * (len(arrays) - shared), axis)(*arrays)
        squeezed = jax.tree.map(lambda x: x.squeeze(axis), arrays[shared:])
        return jnp.expand_dims(function(*arrays[:shared], *squeezed), axis)

    return mapped


def _of_heads(one_head):
    @functools.wraps(one_head)
    def form(query, key, *rest, **options):
        value, *beta, log_decay = (x.reshape(*query.shape[:3], -1, *x.shape[3:]) for x in rest)
        function = _mapped(_mapped(_mapped(functools.partial(one_head, **options), 1, shared=2), 1), 0)
        out = function(query, key, value, beta[0] if beta else None, log_decay)
        return (out * query.shape[-1] ** -0.5).reshape(rest[0].shape).astype(value.dtype)

    return form


def one_token(state, query, key, value, beta, log_decay):
    """The definition, for any batch and heads."""
    state = jnp.exp(log_decay).reshape(*key.shape[:-1], -1, 1) * state
    update = value if beta is None else beta[..., None] * (value - (key[..., None] * state).sum(-2))
    state += key[..., None] * update[..., None, :]
    return state, (query[..., None] * state).sum(-2)


def _empty(key, value):
    return jnp.zeros((key.shape[-1], value.shape[-1]), jnp.promote_types(key.dtype, jnp.float32))


@_of_heads
def recurrent(*arrays):
    return lax.scan(lambda state, step: one_token(state, *step), _empty(*arrays[1:3]), arrays)[1]


def _pairs(x, key, sums):
    """The decay is masked before its exponential, and a decay for each feature goes pair by pair: neither overflows."""
    seen = jnp.tri(len(x), dtype=bool)
    if sums.ndim == 1:
        return x @ key.T * jnp.exp(jnp.where(seen, sums[:, None] - sums, -jnp.inf))
    return (x[:, None] * (key * jnp.exp(jnp.where(seen[..., None], sums[:, None] - sums, -jnp.inf)))).sum(-1)


def _factor(logarithms):
    return jnp.exp(logarithms).reshape(len(logarithms), -1)


def _read(x, sums, state):
    state = state.astype(x.dtype)
    return _factor(sums) * (x @ state) if sums.ndim == 1 else (x * _factor(sums)).astype(x.dtype) @ state


def _written(key, sums, update):
    rest = _factor(sums[-1] - sums)
    return key.T @ (rest * update).astype(key.dtype) if sums.ndim == 1 else (key * rest).astype(key.dtype).T @ update


def _decayed(state, total):
    return jnp.exp(total)[..., None] * state


def _solved(key, beta, sums, right, solver=True):
    """Without the solver it sums a power series, which is fast, but wrong where keys repeat."""
    system, right = beta[:, None] * _pairs(key, key, sums), beta[:, None] * right
    if solver:
        return jax.scipy.linalg.solve_triangular(system, right, lower=True, unit_diagonal=True).astype(key.dtype)
    power = -jnp.tril(system, -1)
    inverse = jnp.eye(len(key)) + power
    for _ in range(len(key).bit_length() - 2):
        power @= power
        inverse += inverse @ power
    return (inverse @ right).astype(key.dtype)


def _outputs(query, key, update, sums, state):
    return (_read(query, sums, state) + _pairs(query, key, sums).astype(key.dtype) @ update).astype(key.dtype)


def _cut(arrays, chunk):
    return jax.tree.map(lambda x: x.reshape(-1, chunk, *x.shape[1:]), arrays)


@_of_heads
def by_chunks(*arrays, chunk, checkpointed=False, solver=False):
    """A chunk at a time, which stays in a CPU's cache. There, LAPACK's `solver` may deadlock under `jax.grad`."""

    def step(state, own):
        query, key, update, beta, log_decay = own
        sums = log_decay.cumsum(0)
        if beta is not None:
            update = _solved(key, beta, sums, update - _read(key, sums, state), solver)
        return _decayed(state, sums[-1]) + _written(key, sums, update), _outputs(query, key, update, sums, state)

    step = jax.checkpoint(step, prevent_cse=False) if checkpointed else step
    return lax.collapse(lax.scan(step, _empty(*arrays[1:3]), _cut(arrays, chunk))[1], 0, 2)


@_of_heads
def at_once(*arrays, chunk):
    """The published form: all the chunks together, and a scan for their states alone."""
    query, key, update, beta, log_decay = _cut(arrays, chunk)
    sums, narrow = log_decay.cumsum(1), key.dtype

    def adding(state, own):
        return _decayed(state, own[0]) + own[1], state.astype(narrow)

    def correcting(state, own):
        total, key, reader, update = own
        update -= reader @ state.astype(narrow)
        return _decayed(state, total) + key.T @ update, (state.astype(narrow), update)

    if beta is None:
        states = lax.scan(adding, _empty(key, update), (sums[:, -1], jax.vmap(_written)(key, sums, update)))[1]
    else:
        since_start, until_end = (key * jax.vmap(_factor)(x) for x in (sums, sums[:, -1:] - sums))
        solved = jax.vmap(_solved)(key, beta, sums, jnp.concatenate([since_start, update], -1))
        each = sums[:, -1], until_end.astype(narrow), *jnp.split(solved, [key.shape[-1]], -1)
        states, update = lax.scan(correcting, _empty(key, update), each)[1]
    return lax.collapse(jax.vmap(_outputs)(query, key, update, sums, states), 0, 2)


def for_the_backend(*arrays):
    if jax.default_backend() == "cpu":
        return by_chunks(*arrays, chunk=32, checkpointed=True)
    return at_once(*arrays, chunk=32)
