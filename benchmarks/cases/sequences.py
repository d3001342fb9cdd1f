"""Attention, the losses of language and speech models, and the linear recurrence."""

import math
from collections.abc import Iterator
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxops
from benchmarks import tuned
from benchmarks.case import Case, fixed, matrix, normal, op, times
from benchmarks.libraries import functional, optax, peer_attention, peer_losses, plain_losses, tokamax, torch

# It allows for bfloat16, and for what Optax's CTC loses over 4,000 frames.
_fixed = partial(fixed, tolerance=5e-2)


def _plain_attention(query, key, value, *, is_causal):
    """`jax.nn`'s. A CPU refuses that in float16, so there its steps are written out, with the same roundings."""
    if query.dtype != np.float16:
        return jax.nn.dot_product_attention(query, key, value, is_causal=is_causal)
    scores = jnp.einsum("btnh,bsnh->bnts", query, key, preferred_element_type=np.float32) * query.shape[-1] ** -0.5
    weights = jax.nn.softmax(scores, where=np.tri(*scores.shape[2:], dtype=bool) if is_causal else None)
    return jnp.einsum("bnts,bsnh->btnh", weights.astype(value.dtype), value)


def _plain_ctc(*arrays):
    return optax().ctc_loss(*arrays)


def _peer_ctc(logits, logit_paddings, labels, label_paddings):
    lengths = ((~paddings).sum(1) for paddings in (logit_paddings, label_paddings))
    return functional().ctc_loss(logits.log_softmax(2).transpose(0, 1), labels, *lengths, reduction="none")


def _utterances(rng, batch, frames, classes, length):
    labels = rng.integers(1, classes, (batch, length), np.int32)
    return normal(rng, batch, frames, classes), np.zeros((batch, frames), bool), labels, labels < 0


def by_scan(a, b, initial):
    return lax.scan(lambda state, step: (step[0] * state + step[1],) * 2, initial, (a, b))[1]


def _associative(a, b, axis=0):
    return lax.associative_scan(lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), (a, b), axis=axis)


def _plain_recurrence(a, b, initial):
    """The faster form for the backend. On a GPU each step of a loop costs several launches."""
    if jax.default_backend() == "cpu":
        return by_scan(a, b, initial)
    gates, terms = _associative(a, b)
    return gates * initial + terms


def _ops() -> Iterator[Case]:
    def causal(rng, elements):
        length = min(512, elements // 256)
        return list(normal(rng, 3, elements // 256 // length, length, 4, 64)), {"is_causal": True}

    def head(rng, elements):
        """There are as many logits as elements."""
        n = math.isqrt(elements)
        return [normal(rng, n, 64), normal(rng, 64, n) / 8, rng.integers(0, n, n, np.int32), normal(rng, n)], {}

    def speech(rng, elements):
        frames = min(400, elements // 128)
        return _utterances(rng, max(elements // frames // 512, 1), frames, 64, frames // 5), {}

    def steps(rng, elements):
        return [rng.random((elements // 256, 256), np.float32), normal(rng, elements // 256, 256), normal(rng, 256)], {}

    yield op("linear_recurrence", steps, _plain_recurrence, None, last="initial")
    yield op("dot_product_attention", causal, _plain_attention, peer_attention)
    yield op("flax_attention", causal, _plain_attention, peer_attention)
    yield op(
        "linear_cross_entropy",
        head,
        lambda x, w, labels, bias: plain_losses(x @ w + bias, labels),
        lambda x, w, labels, bias: peer_losses(x @ w + bias, labels),
        last="bias",
    )
    yield op("ctc_loss", speech, _plain_ctc, _peer_ctc)


def _attention(label: str, shape: tuple[int, ...], dtype: str = "float32", **options) -> Case:
    """The others take the documents of a packed sequence as a mask, and PyTorch a window too."""

    def seen():
        i, j = np.ogrid[: shape[1], : shape[1]]
        ids = options.get("segment_ids")
        return (j <= i) & (i - options["local_window_size"] <= j if ids is None else ids[0, i] == ids[0, j])

    def theirs():
        return {"is_causal": True} | ({"mask": seen()} if "segment_ids" in options else options)

    mask = cache(lambda device: torch().from_numpy(seen()).to(device))

    def peer(*arrays):
        return peer_attention(*arrays, **{"attn_mask": mask(arrays[0].device)} if options else {"is_causal": True})

    def in_tokamax(form, *arrays):
        return tokamax().dot_product_attention(*arrays, implementation=form, **theirs())

    fits = shape[1] <= 8192  # or the whole matrix of scores, a few times over, would not
    return _fixed(
        f"attention, {label}, {times(*shape)}" + ("" if dtype == "float32" else f", {dtype}"),
        "attention",
        lambda rng: normal(rng, 3, *shape).astype(jnp.dtype(dtype)),
        partial(jaxops.dot_product_attention, is_causal=True, **options),
        (lambda *arrays: jax.nn.dot_product_attention(*arrays, **theirs())) if fits else None,
        peer,
        tuned=None if options else tuned.attention,
        tokamax=[partial(in_tokamax, form) for form in ("xla", "xla_chunked") if fits],
    )


def _head(rows: int, width: int, words: int, dtype: str = "float32", reduce: str | None = "mean") -> Case:
    def arrays(rng):
        x, w = normal(rng, rows, width), matrix(rng, width, words)
        return x.astype(jnp.dtype(dtype)), w.astype(jnp.dtype(dtype)), rng.integers(0, words, rows, np.int32)

    def in_tokamax(x, w, labels):
        loss = tokamax().linear_softmax_cross_entropy_loss(x, labels, w, reduction="mean", implementation="xla")
        return loss.astype(jnp.float32)

    fits = rows * words <= 2**28
    return _fixed(
        f"linear_cross_entropy, {times(rows, width, words)}"
        + f", {dtype}" * (dtype != "float32")
        + ", each row" * (not reduce),
        "loss",
        arrays,
        lambda *arrays: jaxops.linear_cross_entropy(*arrays, reduce=reduce).mean(),
        (lambda x, w, labels: plain_losses(x @ w, labels).mean(dtype=jnp.float32)) if fits else None,
        (lambda x, w, labels: peer_losses(x @ w, labels).float().mean()) if fits else None,
        tuned=tuned.head_loss,
        tokamax=in_tokamax if fits else None,
    )


def _ctc(batch: int, frames: int, classes: int, length: int) -> Case:
    title = f"ctc_loss, {batch} x {frames:,} frames x {classes:,} classes, {length} labels"
    arrays = partial(_utterances, batch=batch, frames=frames, classes=classes, length=length)
    return _fixed(title, "loss", arrays, jaxops.ctc_loss, _plain_ctc, _peer_ctc)


def _recurrence(*shape: int) -> Case:
    def sequential(a, b):
        return by_scan(a.swapaxes(0, 1), b.swapaxes(0, 1), jnp.zeros_like(b[:, 0])).swapaxes(0, 1)

    return _fixed(
        f"linear_recurrence, {times(*shape)}",
        "layer",
        lambda rng: [rng.random(shape, np.float32), normal(rng, *shape)],
        partial(jaxops.linear_recurrence, axis=1),
        [sequential, lambda a, b: _associative(a, b, 1)[1]],
    )


def cases() -> Iterator[Case]:
    yield from _ops()
    for shape in [(1, 2048, 4, 64), (1, 3001, 4, 64), (1, 8192, 2, 64), (1, 32768, 2, 64), (1, 128, 4, 64)]:
        yield _attention("causal", shape)
    yield _attention("causal", (1, 2048, 4, 64), "bfloat16")
    yield _attention("window of 256", (1, 4096, 4, 64), local_window_size=256)
    documents = np.sort(np.random.default_rng(0).integers(0, 8, (1, 4096)))
    yield _attention("8 documents", (1, 4096, 4, 64), segment_ids=documents)
    for sizes in [
        (2048, 256, 16_384),
        (1024, 768, 32_000),
        (2048, 768, 50_257),
        (8192, 256, 128_000),
        (128, 256, 1000),
    ]:
        yield _head(*sizes)
    yield _head(2048, 256, 16_384, "bfloat16")
    yield from (_head(2048, 256, 16_384, reduce=None), _head(1024, 768, 32_000, reduce=None))
    yield from (_ctc(16, 400, 64, 80), _ctc(4, 4000, 30, 400), _ctc(8, 128, 1000, 20))
    yield from (_recurrence(4, 1024, 1024), _recurrence(1, 128, 256))
