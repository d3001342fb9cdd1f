"""Attention and the head, at the sizes of real language models."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks.case import times
from benchmarks.cases.attention import alibi, by_einsum
from benchmarks.libraries import plain_losses
from benchmarks.plans import draws, h100
from benchmarks.plans.case import Budget, Like, Planned
from benchmarks.plans.plan import Assumptions

_LARGE, _SMALL = (8, 4096, 32, 128), (32, 1024, 12, 64)
_CLEANING = "cuDNN promises nothing for NaN, so its inputs are cleaned and its results restored"
_SHORT = "the tiles compute the scores twice, and at this length can skip none"
_FLOAT16 = "the gradients of the weights stay float32, where plain JAX's can overflow or vanish"
_SPLIT = "the logits are float32, and each run of rows waits for the other devices"
_PADDED = "the classes are padded, and a plan does not show that this doubles the speed of the products"
_FOURTH = "a loss for each row needs a fourth product"


def _heads(shape: tuple[int, ...], dtype: str = "bfloat16", key_heads: int = 0, queries: int = 0) -> list[Like]:
    batch, length, heads, features = shape
    keys = Like((batch, length, key_heads or heads, features), dtype, batch=0)
    return [Like((batch, queries or length, heads, features), dtype, batch=0), keys, keys]


def _attention(label: str, arrays: list[Like], ours: str | None, theirs: str, options: dict, **more) -> Planned:
    def form(function, implementation, query, key, value, *lengths):
        padding = dict(zip(("query_seq_lengths", "key_value_seq_lengths"), lengths * 2, strict=False))
        return function(query, key, value, implementation=implementation, **options, **padding)

    rival = {{"cudnn": "cuDNN", "xla": "plain"}[theirs]: partial(form, jax.nn.dot_product_attention, theirs)}
    title = f"attention, {label}, {times(*arrays[0].shape)}"
    return Planned(
        title, "dot_product_attention", arrays, partial(form, jaxops.dot_product_attention, ours), rival, **more
    )


def _layer(attend, x, w, out):
    """Attention between its projections, whose passes over the arrays can do the cleaning too."""
    query, key, value = jnp.split((x @ w).reshape(*x.shape[:2], -1, _SMALL[-1]), 3, 2)
    return attend(query, key, value, is_causal=True).reshape(x.shape) @ out


def _by_default() -> Iterator[Planned]:
    causal, budget = {"is_causal": True}, Budget(1.5, _CLEANING)
    yield _attention("causal", _heads(_LARGE), None, "cudnn", causal, budget=budget)
    yield _attention("8 key heads", _heads(_LARGE, key_heads=8), None, "cudnn", causal, budget=budget)
    lengths = Like((8,), "int32", batch=0, draw=draws.between(2048, 4096))
    yield _attention("padded", [*_heads(_LARGE), lengths], None, "cudnn", {}, budget=budget)
    window = causal | {"local_window_size": (4095, 0)}
    yield _attention("window of 4,096", _heads((2, 16_384, 32, 128), "float16"), None, "cudnn", window, budget=budget)
    yield _attention("causal", _heads(_SMALL), None, "cudnn", causal, budget=Budget(2.3, _CLEANING))
    yield Planned(
        "attention, an odd length, 128 x 197 x 12 x 64",
        "dot_product_attention",
        _heads((128, 197, 12, 64)),
        jaxops.dot_product_attention,
        {"plain": jax.nn.dot_product_attention},
        budget=Budget(0.7),
    )
    width = _SMALL[2] * _SMALL[3]
    yield Planned(
        f"attention with its projections, {times(*_SMALL)}",
        "flax_attention",
        [Like((*_SMALL[:2], width), batch=0), *(Like((width, n * width), draw=draws.scaled(width)) for n in (3, 1))],
        partial(_layer, jaxops.flax_attention),
        {"cuDNN": partial(_layer, partial(jax.nn.dot_product_attention, implementation="cudnn"))},
        budget=budget,
    )


def _masked() -> Iterator[Planned]:
    def form(function, query, key, value, extra, **options):
        return function(query, key, value, **{"mask" if extra.dtype == bool else "bias": extra}, **options)

    batch, length, heads, _ = _SMALL
    for label, extra, options in [
        (
            "causal, with a mask of keys",
            Like((batch, 1, 1, length), "bool", batch=0, draw=draws.given(np.arange(length) < 900)),
            {"is_causal": True},
        ),
        ("learnt bias", Like((1, heads, length, length)), {}),
    ]:
        yield Planned(
            f"attention, {label}, {times(*_SMALL)}",
            "dot_product_attention",
            [*_heads(_SMALL), extra],
            partial(form, jaxops.dot_product_attention, **options),
            {"plain": partial(form, jax.nn.dot_product_attention, **options)},
            budget=Budget(0.4, memory=0.3),
        )


def _tiles() -> Iterator[Planned]:
    # A causal tile of queries meets, on average, this many tiles of keys.
    for label, shape, dtype, options, trips in [
        ("causal", _LARGE, "bfloat16", {"is_causal": True}, 2.5),
        ("causal", _SMALL, "bfloat16", {"is_causal": True}, 1),
        ("no mask", _LARGE, "bfloat16", {}, 1),
        ("no mask", _SMALL, "bfloat16", {}, 1),
        ("causal, float16", _LARGE, "float16", {"is_causal": True}, 2.5),
        ("causal, float32", _LARGE, "float32", {"is_causal": True}, 2.5),
    ]:
        reason = _SHORT if shape == _SMALL else _FLOAT16 if dtype == "float16" else ""
        budget = Budget(1.3, reason, memory=0.2) if reason else Budget(memory=0.2)
        more = {
            "budget": budget,
            "assumed": Assumptions(trips=trips),
        }
        yield _attention(f"tiles, {label}", _heads(shape, dtype), "xla", "xla", options, **more)
    for label, key_heads in [("decoding", 32), ("decoding, 8 key heads", 8)]:
        arrays = [*_heads(_LARGE, key_heads=key_heads, queries=1)]
        yield _attention(f"{label} over 4,096 keys", arrays, None, "xla", {}, gradients=())


def _patterns() -> Iterator[Planned]:
    """Plain JAX takes a function as a whole mask or bias."""
    attend, plain = jaxops.dot_product_attention, jax.nn.dot_product_attention

    def places(x):
        return 0, jnp.arange(x.shape[2])[:, None, None], jnp.arange(x.shape[1])[:, None], jnp.arange(x.shape[1])

    def prefix(batch, head, query, key):
        return (key <= query) | (key < 512)

    def ring(*arrays):
        split, mesh = jax.P(None, h100.AXIS), jax.typeof(arrays[0]).sharding.mesh
        return jax.shard_map(partial(attend, axis_name=h100.AXIS), mesh=mesh, in_specs=split, out_specs=split)(*arrays)

    def case(label, arrays, ours, theirs, **more):
        title = f"attention, {label}, {times(*arrays[0].shape)}"
        return Planned(title, "dot_product_attention", arrays, ours, {"plain": theirs}, **{"devices": (1,)} | more)

    arrays, lean = _heads(_LARGE), Budget(memory=0.2)
    forms = partial(attend, mask_mod=prefix), lambda *xs: plain(*xs, mask=prefix(*places(xs[0])))
    yield case("prefix LM", arrays, *forms, budget=lean, assumed=Assumptions(trips=2.5))
    forms = partial(attend, score_mod=alibi), lambda *xs: plain(*xs, alibi(0, *places(xs[0])))
    yield case("ALiBi", arrays, *forms, budget=lean)
    arrays = [Like((1, 4096, 32, 128), batch=1)] * 3
    yield case("ring", arrays, ring, plain, budget=Budget(memory=0.2, depth=1), devices=(8,))


def _caches() -> Iterator[Planned]:
    def ours(query, key, value, offset):
        return jaxops.dot_product_attention(query, key, value, is_causal=True, query_offset=offset)

    for label, key_heads, dtype, filled in [
        ("full", 8, "bfloat16", 8192),
        ("full", 32, "bfloat16", 8192),
        ("a quarter full", 8, "bfloat16", 2048),
        ("float8", 8, "float8_e4m3fn", 8192),
    ]:
        cache = Like((16, 8192, key_heads, 128), dtype, batch=0)
        yield Planned(
            f"attention, decoding at an offset, {label}, {times(*cache.shape)}",
            "dot_product_attention",
            [Like((16, 1, 32, 128), batch=0), cache, cache, Like((), "int32", draw=draws.given(filled - 1))],
            ours,
            {"einsum": by_einsum},
            gradients=(),
            devices=(1, 8) if label == "full" else (1,),
            budget={1: Budget(0.5, memory=0.5) if key_heads == 8 else Budget(memory=1.05)},
            assumed=Assumptions(trips=4, branch=min),  # the tiles run only to skip half the cache, or after a NaN
        )


def _head(
    label: str, reduce: str | None, dtype: str = "bfloat16", split: int | None = None, sizes=(4096, 131_072), **more
) -> Planned:
    def plain(x, w, labels):
        losses = plain_losses(x @ w, labels).astype(jnp.float32)
        return losses.mean() if reduce else losses

    (batch, length), (width, words) = _LARGE[:2], sizes
    by_rows = None if split == 1 else 0
    arrays = [
        Like((batch, length, width), dtype, batch=by_rows),
        Like((width, words), dtype, split=split, draw=draws.scaled(width)),
        Like((batch, length), "int32", batch=by_rows, draw=draws.between(0, words)),
    ]
    ours = partial(jaxops.linear_cross_entropy, reduce=reduce)
    title = f"linear_cross_entropy, {label}, {times(batch * length, width, words)}"
    return Planned(title, "linear_cross_entropy", arrays, ours, {"plain": plain}, **more)


def _heads_of_models() -> Iterator[Planned]:
    yield _head("mean", "mean", sizes=(768, 50_304), budget=Budget(memory=0.6))
    yield _head("mean", "mean", sizes=(768, 50_257), budget=Budget(1.25, _PADDED, memory=0.6))
    for label, reduce, budget in [("mean", "mean", Budget(1.1, memory=0.6)), ("each row", None, Budget(1.55, _FOURTH))]:
        yield _head(label, reduce, budget=budget)
        yield _head(f"{label}, float16", reduce, "float16", budget=budget, devices=(1,))
        yield _head(f"{label}, frozen weight", reduce, gradients=[0])
        yield _head(f"{label}, features split", reduce, split=0, budget=budget, devices=(8,))
        by_classes = Budget(1.2, _SPLIT, memory=0.7) if reduce else budget
        yield _head(f"{label}, classes split", reduce, split=1, budget=by_classes, devices=(8,))
        yield _head(
            f"{label}, frozen and split", reduce, split=1, gradients=[0], budget=Budget(1.2, _SPLIT), devices=(8,)
        )


def cases() -> Iterator[Planned]:
    yield from (*_by_default(), *_masked(), *_tiles(), *_patterns(), *_caches(), *_heads_of_models())
