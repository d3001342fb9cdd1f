"""Mamba's selective scan and causal convolution in plain JAX. Each takes the op's arrays.

Only `one_step` and `conv_continued` give a state. The documents have no padding. A scan's state is float32, with
the channels last.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax


def _by_time(x, dt, b, c, segment_ids):
    """The arrays with their steps first, and where each document opens."""
    opens = None if segment_ids is None else jnp.diff(segment_ids, prepend=segment_ids[..., :1])[..., None] != 0
    return jax.tree.map(lambda y: jnp.moveaxis(y, -2, 0), (x, dt, b, c, opens))


def _terms(a, steps):
    """The decays and the additions of (..., states, channels), and the vectors that read the states."""
    (x, dt, b, c), opens = (y.astype(jnp.promote_types(y.dtype, jnp.float32)) for y in steps[:4]), steps[4]
    decay = jnp.exp(dt[..., None, :] * a.T)
    return decay if opens is None else jnp.where(opens[..., None], 0, decay), (dt * x)[..., None, :] * b[..., None], c


def _read(c, states):
    return jnp.einsum("...n,...nd->...d", c, states)


def _zeros(x, a):
    return jnp.zeros((*x.shape[:-2], *a.T.shape), jnp.promote_types(x.dtype, jnp.float32))


def _in_chunks(run, x, a, steps, chunk):
    """`run(state, steps)` on all the steps, or on checkpointed chunks that divide them."""
    if chunk is None or chunk >= x.shape[-2]:
        return jnp.moveaxis(run(_zeros(x, a), steps)[1], 0, -2)
    chunks = jax.tree.map(lambda y: y.reshape(-1, chunk, *y.shape[1:]), steps)
    return jnp.moveaxis(lax.collapse(lax.scan(jax.checkpoint(run), _zeros(x, a), chunks)[1], 0, 2), 0, -2)


def usual(x, dt, a, b, c, segment_ids=None, initial=None):
    """As the reference code has it: all decays and additions first, and then a scan."""

    def step(state, terms):
        state = terms[0] * state + terms[1]
        return state, _read(terms[2], state).astype(x.dtype)

    start = _zeros(x, a) if initial is None else _zeros(x, a) + initial.mT
    return jnp.moveaxis(lax.scan(step, start, _terms(a, _by_time(x, dt, b, c, segment_ids)))[1], 0, -2)


def stepwise(x, dt, a, b, c, segment_ids=None, *, chunk=None, unroll=1):
    """A scan whose checkpointed step computes its own terms."""

    def step(state, own):
        decay, added, c = _terms(a, own)
        state = decay * state + added
        return state, _read(c, state).astype(x.dtype)

    run = partial(lax.scan, jax.checkpoint(step, prevent_cse=False), unroll=unroll)
    return _in_chunks(run, x, a, _by_time(x, dt, b, c, segment_ids), chunk)


def associative(x, dt, a, b, c, segment_ids=None, *, chunk=None):
    def run(state, steps):
        *terms, c = _terms(a, steps)
        decay, added = lax.associative_scan(lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), tuple(terms))
        states = decay * state + added
        return states[-1], _read(c, states).astype(x.dtype)

    return _in_chunks(run, x, a, _by_time(x, dt, b, c, segment_ids), chunk)


def one_step(x, dt, a, b, c, initial, *, product=False):
    """The output and the next state, for a length of 1."""
    state = jnp.exp(dt.mT * a) * initial + (dt * x).mT * b
    out = jnp.einsum("...dn,...n->...d", state, c[..., 0, :]) if product else (state * c).sum(-1)
    return out[..., None, :], state


def _padded(x, before, after):
    return lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0)] * (x.ndim - 2) + [(before, after, 0), (0, 0, 0)])


def _summed(delayed, x, kernel, bias, segment_ids):
    out = x * kernel[-1] + bias
    for lag in range(1, len(kernel)):
        seen = delayed(x, lag)
        if segment_ids is not None:
            seen = jnp.where(delayed(segment_ids[..., None], lag) == segment_ids[..., None], seen, 0)
        out += seen * kernel[-1 - lag]
    return out


def conv_by_slices(x, kernel, bias, segment_ids=None):
    """Slices of one padded array."""
    most = len(kernel) - 1
    return _summed(
        lambda y, lag: _padded(y, most, 0)[..., most - lag :, :][..., : x.shape[-2], :], x, kernel, bias, segment_ids
    )


def conv_by_shifts(x, kernel, bias, segment_ids=None):
    """Each tap shifts the array itself."""
    return _summed(lambda y, lag: _padded(y, lag, -lag), x, kernel, bias, segment_ids)


def conv_by_lax(x, kernel, bias):
    layout, pads = ("NWC", "WIO", "NWC"), [(len(kernel) - 1, 0)]
    options = {"dimension_numbers": layout, "feature_group_count": x.shape[-1]}
    return lax.conv_general_dilated(x, kernel[:, None], (1,), pads, **options) + bias


def conv_continued(x, kernel, bias, initial):
    seen, length = jnp.concatenate([initial, x], -2), x.shape[-2]
    return sum(seen[..., i : i + length, :] * weight for i, weight in enumerate(kernel)) + bias, seen[..., length:, :]
