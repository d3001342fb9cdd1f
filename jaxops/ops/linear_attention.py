"""Linear attention and the delta rule.

Attention whose memory of the past is one matrix for each head.
"""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core import check, sharding
from jaxops._core.backend import ByBackend
from jaxops._core.convert import ArrayLike
from jaxops._core.dtypes import FLOAT
from jaxops._core.op import op
from jaxops._core.roles import Values
from jaxops._numerics.spans import Cell, Inputs
from jaxops.backward import linear_attention as backward
from jaxops.forward import linear_attention as forward
from jaxops.forward.linear_attention import Form, Steps
from jaxops.forward.sequence import Recurrence
from jaxops.ops import _sequence

_FLOATS = Values(FLOAT)


def _state(inputs: Inputs) -> tuple[int, ...]:
    steps = Steps(*inputs.steps)
    return steps.value.shape[-2], steps.key.shape[-1], steps.value.shape[-1]


def _spread(name: str, x: Array, shape: tuple[int, ...]) -> Array:
    check.broadcasts(name, x, shape)
    return jnp.broadcast_to(x, shape)


def _checked(steps: Steps) -> Steps:
    """With `beta` and `log_decay` in their full shapes."""
    value, query, key, beta, log_decay = steps
    check.rank("query", query, 3)
    check.shape("key", key, query.shape, "that of query")
    if value.shape[:-2] != query.shape[:-2] or value.ndim != query.ndim:
        raise ValueError(f"value must have the batch and the length of query, {query.shape[:-2]}, got {value.shape}")
    groups, heads = query.shape[-2], value.shape[-2]
    if heads != groups and (groups == 0 or heads % groups):
        raise ValueError(f"value must have a multiple of the {groups} heads of query, got shape {value.shape}")
    if log_decay is not None:
        by_feature = log_decay.ndim >= value.ndim
        log_decay = _spread("log_decay", log_decay, value.shape[:-1] + key.shape[-1:] * by_feature)
    return steps._replace(beta=beta if beta is None else _spread("beta", beta, value.shape[:-1]), log_decay=log_decay)


def _attend(
    steps: Steps,
    scale: object,
    precision: object,
    initial: Array | None,
    segment_ids: Array | None,
    initial_id: Array | None,
) -> tuple[Array, Array]:
    steps, factor = _checked(steps), check.scale(scale, steps.query)
    forms = forward.forms(steps, sharding.devices(sharding.mesh_of(steps[:3])))

    def cell(form: Form) -> Cell:
        form = form._replace(scale=factor, precision=check.precision(precision))
        advance, retreat = partial(forward.advance, form=form), partial(backward.retreat, form=form)
        return Cell(form.chunk * form.chunks, advance, retreat, unit=form.chunk, letters="_h__")

    recurrence = Recurrence(
        partial(forward.step, scale=factor),
        ByBackend(cell(forms.cpu), cell(forms.accelerator)),
        _state,
        _sequence.state_dtype(steps, initial),
        Inputs(("hv", "gk", "gk", "h", "hk" if steps.by_feature else "h")),
        state_letters="hkv",
        split="hg",
    )
    return _sequence.scan(
        recurrence, Inputs(tuple(steps)), initial, segment_ids, initial_id, jnp.result_type(*steps[:3])
    )


@op(query=_FLOATS, key=_FLOATS, value=_FLOATS, log_decay=_FLOATS, **_sequence.ROLES)
def linear_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    log_decay: ArrayLike | None = None,
    *,
    scale: float | None = None,
    initial: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    initial_id: ArrayLike | None = None,
    precision: lax.PrecisionLike = None,
) -> tuple[Array, Array]:
    """Attend through a state that decays and sums the outer products of keys and values (Katharopoulos et al., 2020).

    Each step of each head is `S = exp(log_decay) * S + outer(key, value)` and then `y = scale * query @ S`. With a
    decay for each head this is Mamba-2 (Dao and Gu, 2024) or RetNet (Sun et al., 2023), and with one for each of the
    key's features it is gated linear attention (Yang et al., 2024). Any log decay down to -inf is exact. `delta_rule`
    also takes out what a key already recalls.

    Args:
        query, key: Floats of shape (..., length, groups, key features).
        value: Floats of shape (..., length, heads, value features). Each group serves `heads // groups` heads in a row.
        log_decay: Floats, usually 0 or less, that broadcast to (..., length, heads). With as many axes as `value`, they
            broadcast to (..., length, heads, key features). By default nothing decays.
        scale: A factor of the outputs; by default `key features ** -0.5`.
        initial: The state before the first step, of shape (..., heads, key features, value features); by default 0.
        segment_ids: Integers that broadcast to (..., length). The state starts from 0 where the id differs from the
            last real one. A negative id is padding: the state passes it unchanged, and its output is 0.
        initial_id: The id of the document to which `initial` belongs, for each sequence. By default, or if it is
            negative, that is the first document.
        precision: That of the matrix products, as in `jnp.dot`. A single step has none.

    Returns:
        The outputs, with the shape of `value` and the common dtype of `query`, `key` and `value`; and the final state,
        in float32 or wider. As the next call's `initial`, that continues the sequence.

    Gradient:
        Return the gradients of `query`, `key`, `value`, `log_decay` and `initial`, as far as they are given.

        `grad` is that of the outputs, or a pair for both results.

    Kinks:
        A log decay whose exponential is 0 has the gradient 0.

    Examples:
        >>> ones = jnp.ones((3, 1, 1))
        >>> y, final = linear_attention(ones, ones, ones, jnp.log(0.5))
        >>> y.ravel().round(4).tolist(), final.shape
        ([1.0, 1.5, 1.75], (1, 1, 1))
        >>> linear_attention_bp(ones, ones, ones, None, ones)[2].ravel().tolist()
        [3.0, 2.0, 1.0]
    """
    return _attend(Steps(value, query, key, None, log_decay), scale, precision, initial, segment_ids, initial_id)


@op(query=_FLOATS, key=_FLOATS, value=_FLOATS, beta=_FLOATS, log_decay=_FLOATS, **_sequence.ROLES)
def delta_rule(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    beta: ArrayLike,
    log_decay: ArrayLike | None = None,
    *,
    scale: float | None = None,
    initial: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    initial_id: ArrayLike | None = None,
    precision: lax.PrecisionLike = None,
) -> tuple[Array, Array]:
    """Attend through a state in which each key's value replaces what that key recalled (Schlag et al., 2021).

    Each step of each head is `S = exp(log_decay) * S`, `S += outer(key, beta * (value - key @ S))` and then
    `y = scale * query @ S`. With a decay for each head this is the gated delta rule of Qwen3-Next (Yang et al., 2025),
    and with one for each of the key's features it is that of Kimi Linear. It is otherwise like `linear_attention`.

    Args:
        query, key, value, log_decay, scale, initial, segment_ids, initial_id, precision: As in `linear_attention`.
        beta: Floats that broadcast to (..., length, heads). The state stays bounded while `beta` times the key's
            squared length is from 0 to 2, so models pass their keys through `l2_normalize`.

    Returns:
        The outputs and the final state, as in `linear_attention`.

    Gradient:
        Return the gradients of `query`, `key`, `value`, `beta`, `log_decay` and `initial`, as far as they are given.

        `grad` is that of the outputs, or a pair for both results.

    Kinks:
        A log decay whose exponential is 0 has the gradient 0.

    Examples:
        >>> ones, value = jnp.ones((3, 1, 1)), jnp.array([4.0, 2.0, 6.0]).reshape(3, 1, 1)
        >>> delta_rule(ones, ones, value, 0.5)[0].ravel().tolist()
        [2.0, 2.0, 4.0]
        >>> delta_rule_bp(ones, ones, value, 0.5, None, ones)[2].ravel().tolist()
        [0.875, 0.75, 0.5]
    """
    return _attend(Steps(value, query, key, beta, log_decay), scale, precision, initial, segment_ids, initial_id)
