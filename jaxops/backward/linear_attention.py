"""The rule of linear attention and the delta rule, for all the chunks of a span at once.

The delta rule reads the state with `beta * key`, just as a query does. So once the triangular system is solved in
reverse, the same code gives the gradients of both readings.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.convert import Tree
from jaxops._numerics.decays import lower
from jaxops._numerics.documents import Marks
from jaxops._numerics.spans import Inputs
from jaxops.forward.linear_attention import Chunks, Form, Kept, Steps, updates


def _through_states(span: Chunks, of_state: Array, inverse: Array | None, grad: Array, scale: float) -> Tree:
    """The gradients of the span's first state, of the state after each chunk, and of the values.

    In the delta rule, the last is that of `beta * value`.
    """
    decay, dot = span.decay, span.dot
    by_outputs = dot.operand(dot.write(span.query, scale * decay.since_start, grad))
    of_update = scale * dot("ij,iv->jv", dot.operand(decay.pairs(span.query, span.key)), grad)

    def adding(of_state: Array, each: Tree) -> tuple[Array, Array]:
        whole, by_outputs = each
        return whole * of_state + by_outputs, of_state.astype(dot.dtype)

    def correcting(of_state: Array, each: Tree) -> tuple[Array, tuple[Array, Array]]:
        key, beta, inverse, of_update, since_start, until_end, whole, by_outputs = each
        of_right = dot("ij,iv->jv", inverse, of_update + dot.read(key, until_end, of_state))
        before = whole * of_state + by_outputs - dot.write(key, since_start, beta * of_right)
        return before, (of_state.astype(dot.dtype), of_right.astype(dot.dtype))

    if inverse is None:
        of_state, of_after = span.scan(adding, of_state, (decay.whole, by_outputs), reverse=True)
        return of_state, of_after, of_update + dot.read(span.key, decay.until_end, of_after)
    each = span.key, span.beta, inverse, of_update, decay.since_start, decay.until_end, decay.whole, by_outputs
    of_state, (of_after, of_right) = span.scan(correcting, of_state, each, reverse=True)
    return of_state, of_after, of_right


def _of_log_decay(span: Chunks, marks: Marks, of_sums: Array, of_rest: Array, of_whole: Array) -> Array:
    """Each is in the running sums from its step on, in the decays of earlier steps until the end, and in the whole.

    The terms of the sums of a later document cancel, and would only add their rounding.
    """
    later = lower(span.size).T
    if marks.fresh is not None:
        document = span.cut(marks.fresh[..., None])[:, :, 0, 0, :, 0].cumsum(2)
        later &= document[..., None] == document[..., None, :]
    found = span.summed(later, of_sums) + span.summed(lower(span.size, -1), of_rest) + of_whole
    return jnp.where(jnp.exp(span.log_decay) == 0, 0, span.joined(found).reshape(span.log_decay.shape))


def retreat(
    of_state: Array, inputs: Inputs, marks: Marks, kept: Kept, grad: Array, wanted: Inputs, *, form: Form
) -> tuple[Array, Inputs]:
    span, wide = Chunks(form, Steps(*inputs.steps), marks, of_state.dtype), of_state.dtype
    key, beta, decay, dot = span.key, span.beta, span.decay, span.dot
    before, inverse = jax.tree.map(lambda x: span.grouped(x.swapaxes(0, 1)), kept)
    update = span.value if beta is None else updates(dot, before, inverse, key, span.value, beta, decay.since_start)
    grad = span.cut(grad).astype(dot.dtype)

    def reading(x: Array, factor: float, grad: Array, seen: Array) -> tuple[Array, Array, Array]:
        """The gradients of what reads the state, of the keys that it meets, and of the running sums."""
        of_x, of_key, of_sums = decay.pairs_bp(x, key, jnp.where(seen, factor * dot("iv,jv->ij", grad, update), 0))
        by_state, of_start = dot.read_bp(x, factor * decay.since_start, before, grad)
        return dot.pooled(of_x, x) + by_state, dot.pooled(of_key, key), of_sums + of_start

    of_state, of_after, of_value = _through_states(span, of_state, inverse, grad, form.scale)
    of_query, of_key, of_sums = reading(span.query, form.scale, grad, lower(span.size))
    by_state, of_rest = dot.read_bp(key, decay.until_end, of_after, update)
    of_key += by_state
    of_whole = decay.whole.mT * dot.shared(dot.totals(of_after.astype(wide) * before).mT, decay.until_end)
    of_beta = None
    if beta is not None:
        of_reader, of_met, of_more = reading(beta * key, 1, of_value, lower(span.size, -1))
        of_beta = span.joined(dot.totals(of_value.astype(wide) * span.value) - dot.totals(key * of_reader))[..., 0]
        of_key -= of_met + dot.pooled(beta * of_reader, key)
        of_value, of_sums = beta * of_value, of_sums - of_more
    of_log_decay = _of_log_decay(span, marks, of_sums, of_rest, of_whole) if Steps(*wanted.steps).log_decay else None
    return of_state, Inputs((*map(span.joined, (of_value, of_query, of_key)), of_beta, of_log_decay))
