"""Decoders of attention."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxops._core import check, convert
from jaxops._core.dtypes import FLOAT, widen
from jaxops.libnd4j._composite import Composite
from jaxops.libnd4j._entry import Call, Entry
from jaxops.ops import attention
from jaxops.ops.softmax import softmax


def _attention(call: Call) -> list[Array]:
    """libnd4j has the features before the places, and may have no axis of heads."""
    _name, query = call.entry.name, call["query"]
    call.require(len(call.iargs) >= 2 - call.is_bp, "iargs must begin with the flags scale and withWeights", call.iargs)
    for key in call.inputs.keys() - {"mask"}:
        call.require(call[key].ndim == query.ndim in (3, 4), f"{key} must have query's rank, 3 or 4", call[key].shape)

    def ours(x: convert.Data) -> Array:
        return jnp.moveaxis(x if x.ndim == 4 else x[:, None], -1, 1)

    def theirs(x: Array) -> Array:
        return jnp.moveaxis(x, 1, -1) if query.ndim == 4 else x[:, :, 0].mT

    arrays, mask = [ours(call[key]) for key in ("query", "key", "value")], None
    if "mask" in call:
        check.shape("mask", call["mask"], arrays[1].shape[:2], "one for each key")
        mask = call["mask"][:, None, None].astype(bool)
    scale = max(query.shape[-2], 1) ** -0.5 if call.iargs[0] else 1.0
    results = call.run(*arrays, None, mask, grad=ours(call["grad"]) if call.is_bp else None, scale=scale)
    if call.is_bp or not call.iargs[1]:
        return [theirs(x) for x in results]
    scores = jnp.einsum("bqhf,bkhf->bhkq", *map(widen, arrays[:2])) * scale
    weights = softmax(scores, -2, None if mask is None else mask.mT).astype(results[0].dtype)
    return [theirs(results[0]), weights if query.ndim == 4 else weights[:, 0]]


def _flax_attention(call: Call) -> list[Array]:
    return call.run(call["query"], call["key"], call["value"], None, call.inputs.get("mask"))


def _multi_head(call: Call) -> list[Array]:
    sizes = call.sizes(query="batch q queries", key="batch k keys", value="batch v keys", mask="batch keys")
    sizes = call.sizes(
        sizes, wq="heads projected q", wk="heads projected k", wv="heads values v", wo="heads*values out"
    )
    flags = call.choice(0, "scale", default=None), 0 if call.is_bp else call.choice(1, "withWeights", default=None)
    inputs = {name: x for name, x in call.inputs.items() if name == "mask"}
    for name, weights in (("query", "wq"), ("key", "wk"), ("value", "wv")):
        inputs[name] = jnp.einsum("hpf,bft->bhpt", call[weights], call[name])
    heads, *shares = _attention(dataclasses.replace(call, entry=_DOT_PRODUCT, inputs=inputs, iargs=flags))
    wo = call["wo"].reshape(sizes["heads"], sizes["values"], sizes["out"])
    return [jnp.einsum("hpo,bhpt->bot", wo, heads), *shares]


_DOT_PRODUCT = Entry(
    "dot_product_attention",
    attention.dot_product_attention,
    _attention,
    "query, key, value, [mask]",
    "iargs: scale, withWeights",
    dtypes=FLOAT,
    differences="The shapes are (batch, [heads], features, places), and the mask is (batch, keys).",
)

ENTRIES = (
    *_DOT_PRODUCT.with_bp("query, key, value, grad, [mask]"),
    *Entry("flax_attention", attention.flax_attention, _flax_attention, "query, key, value, [mask]").with_bp(),
    *Composite(
        "multi_head_dot_product_attention",
        "Project (batch, features, places) by (heads, projected, features), attend, and join the heads through wo.",
        _multi_head,
        "query, key, value, wq, wk, wv, wo, [mask]",
        "iargs: scale, withWeights",
        floats=True,
        discrete=("mask",),
    ).with_vjp("query, key, value, wq, wk, wv, wo, grad, [mask]", arguments="iargs: scale"),
)
