"""What the two signatures of attention share: the checks of a call, and the methods that it goes to."""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core import check, convert, pointwise, sharding
from jaxops._core.closure import Closure
from jaxops._core.dtypes import INTEGER, is_float, wide_dtype
from jaxops._core.method import Method
from jaxops._core.op import Call
from jaxops._core.shapes import Batch, Joins, Output, Reshaped
from jaxops.backward import attention as backward
from jaxops.backward.sinks import with_sinks_bp
from jaxops.forward import attention as forward
from jaxops.forward._attention_call import Inputs, Options
from jaxops.forward._sight import WIDEST, Places, reads
from jaxops.forward.sinks import with_sinks
from jaxops.ops import _cudnn
from jaxops.tangent import attention as tangent

_UNDER_VMAP = {
    **dict.fromkeys(("query", "key", "value"), Joins.MAPPED),
    **dict.fromkeys(("bias", "mask", "dropout_mask", "offset"), Joins.BROADCAST),
    **dict.fromkeys(("query_lengths", "key_lengths", "segment_ids"), Joins.REPEATED),
}
_TILED = Method(
    forward.attention,
    backward.attention_bp,
    tangent=tangent.attention,
    residuals=forward.exponentials,
    uses_output=True,
    selective=True,
    precision="own",
    by_shard=True,
    batch=Batch((Inputs._make(_UNDER_VMAP.get(field, Joins.FIXED) for field in Inputs._fields),)),
)
_SINKS = Method(with_sinks, with_sinks_bp, argnums=(0, 1, 2))


def open_options(call: Call) -> None:
    """Turn into arrays of the call those options that hold any: a traced window, and what the functions close over."""
    arrays, options = call.arrays, call.options
    if convert.is_traced(size := options["local_window_size"]):
        sides = size if isinstance(size, tuple | list) else [size] if size.ndim != 1 else list(size)
        arrays["local_window_size"] = [jnp.asarray(x if convert.is_traced(x) else _side(x)) for x in sides]
        del options["local_window_size"]
    places = dict.fromkeys(Places._fields, np.int32)
    for name in ("score_mod", "mask_mod", "dropout_mask"):
        if options.get(name) is not None:
            score = score_dtype(call)
            parameters, result = ({"score": score} | places, score) if name == "score_mod" else (places, bool)
            arrays[name] = pointwise.opened(name, options[name], parameters, result, arrays["query"])
            options[name] = arrays[name].function


def score_dtype(call: Call) -> np.dtype:
    dtype = call.options.get("dtype") or jnp.result_type(call.arrays["query"])
    return wide_dtype(jax.dtypes.canonicalize_dtype(dtype))


def _side(size: object) -> int:
    return min(check.size("local_window_size", convert.as_static("local_window_size", size)), WIDEST)


def _window(size: Any) -> tuple[Any, Any]:
    """Its two sides. A list holds traced ones."""
    if size is None:
        return None, None
    sides: list[Any] = (
        size if isinstance(size, list) else [min(x, WIDEST) for x in check.sizes("local_window_size", size)]
    )
    if len(sides) not in ((2,) if isinstance(size, tuple) else (1, 2)):
        raise ValueError(f"local_window_size must be one size or a pair (left, right), got {len(sides)} sizes")
    for side in sides if isinstance(size, list) else ():
        check.shape("each side of local_window_size", side, (), "one number")
        INTEGER.check("local_window_size", side.dtype)
    return sides[0], sides[-1]


def for_each_sequence(name: str, x: Array | None, query: Array, *, repeated: bool = True) -> Any:
    """A number for each sequence, which may be given once for all."""
    batch = query.shape[:-3]
    if x is None:
        return None
    if x.shape != () and (batch or x.shape != (1,)):
        check.shape(name, x, batch, "one for each sequence, unless it is a scalar")
        return x
    return jnp.broadcast_to(x.reshape(()), batch if repeated else (1,) * len(batch))


class Shared(NamedTuple):
    """The arguments that both signatures have under these names, as their bodies receive them."""

    is_causal: Any
    query_offset: Any
    local_window_size: Any
    segment_ids: Any
    sinks: Any
    score_mod: Any
    mask_mod: Any
    axis_name: Hashable | None
    implementation: object


def check_shapes(query: Array, key: Array, value: Array) -> None:
    check.rank("query", query, 3)
    *batch, _, heads, features = query.shape
    if key.ndim != query.ndim or key.shape[:-3] != query.shape[:-3] or key.shape[-1] != features:
        expected = ", ".join(map(str, (*batch, "keys", "heads", features)))
        raise ValueError(f"key must have shape ({expected}) for query's shape {query.shape}, got {key.shape}")
    check.shape("value", value, key.shape[:-1] + value.shape[-1:], "that of key, but for the features")
    if heads != (key_heads := key.shape[-2]) and (key_heads == 0 or heads % key_heads != 0):
        raise ValueError(f"key must have a number of heads that divides query's {heads}, got {key_heads}")


def as_scores(name: str, x: Array | None, query: Array, key: Array, members: int = 1) -> Any:
    """A bias or a mask, with all the axes of the scores."""
    if x is None:
        return None
    *batch, queries, heads, _ = query.shape
    # Without a batch axis, jax.nn still takes one of size 1 here.
    own = x.shape[1:] if not batch and x.ndim == 4 and x.shape[0] == 1 else x.shape
    name = name if members == 1 else f"{name}, which in a ring has this device's queries and the keys of all devices,"
    check.broadcasts(name, x.reshape(own), (*batch, heads, queries, members * key.shape[-3]))
    return Reshaped(x, (1,) * (query.ndim - len(own)) + own)


def _ids(ids: Any, query: Array, key: Array) -> tuple[Array, Array] | None:
    if ids is None:
        return None
    if isinstance(ids, tuple) and ids[0].shape == ids[1].shape and (2, *ids[0].shape) == query.shape[:-2]:
        ids = jnp.stack(ids)  # the rows of a batch of two
    pair = ids if isinstance(ids, tuple) else (ids, ids)
    for name, own, x in zip(("query", "key"), pair, (query, key), strict=True):
        reason = f"one for each {name}" + "; a tuple of two gives the queries and the keys their own" * (own is ids)
        check.shape("segment_ids", own, x.shape[:-2], reason)
    return pair


def _fixed(function: Closure | None) -> Closure | None:
    """A function that gives bools has no gradient for its arrays."""
    return jax.tree.map(lambda x: lax.stop_gradient(x) if is_float(x) else x, function)


def _completed(inputs: Inputs, options: Options, shared: Shared) -> tuple[Inputs, Options]:
    query, key, axis_name = inputs.query, inputs.key, check.axis_name(shared.axis_name)
    members = 1 if axis_name is None else lax.axis_size(axis_name)
    left, right = _window(shared.local_window_size)
    sides = {"left": left, "right": 0 if check.flag("is_causal", shared.is_causal) else right}
    traced = {name: side for name, side in sides.items() if isinstance(side, Array)}
    inputs = inputs._replace(
        query=query if axis_name is None else sharding.member_of(axis_name, query),
        bias=as_scores("bias", inputs.bias, query, key, members),
        mask=as_scores("mask", inputs.mask, query, key, members),
        dropout_key=inputs.dropout_key if options.dropout_rate else None,
        dropout_mask=as_scores("dropout_mask", inputs.dropout_mask, query, key, members),
        dropout_mod=_fixed(inputs.dropout_mod),
        segment_ids=_ids(shared.segment_ids, query, key),
        offset=for_each_sequence("query_offset", shared.query_offset, query, repeated=False),
        score_mod=shared.score_mod,
        mask_mod=_fixed(shared.mask_mod),
        left=traced.get("left"),
        right=traced.get("right"),
    )
    static: dict[str, Any] = {name: None if name in traced else side for name, side in sides.items()}
    return inputs, dataclasses.replace(options, **static, axis_name=axis_name, members=members)


def attend(inputs: Inputs, options: Options, shared: Shared) -> Any:
    inputs, options = _completed(inputs, options, shared)
    query, wide = inputs.query, wide_dtype(options.dtype)
    axes = sharding.mesh_axes(query)[:-1]
    out = Output((*query.shape[:-1], inputs.value.shape[-1]), (*axes, None), dtype=options.dtype)
    logsumexp = Output(out.shape[:-1], axes, dtype=wide)
    method, by_batch = _TILED, any(reads(f, "batch") for f in (inputs.score_mod, inputs.mask_mod, inputs.dropout_mod))
    # Unlike those of a batch, the members of a vmap drop the same weights, each count from 0, and may be the ring.
    if inputs.dropout_key is not None or by_batch or options.axis_name is not None:
        method = method.but(batch=None)
    own = options if shared.sinks is None else dataclasses.replace(options, with_logsumexp=True)
    method = method.but(implementations=_cudnn.implementations(shared.implementation, inputs, own))
    if shared.sinks is None:
        return method(inputs, options=own, out=(out, logsumexp) if options.with_logsumexp else out)
    check.shape("sinks", shared.sinks, query.shape[-2:-1], "one for each head")
    without = method(inputs, options=own, out=(dataclasses.replace(out, dtype=wide), logsumexp))
    results = _SINKS(*without, shared.sinks, out=(out, logsumexp))
    return results if options.with_logsumexp else results[0]
