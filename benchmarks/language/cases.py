"""The work that the benchmark times, each piece in every library that has it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen

import jaxops
from benchmarks.language import transformer
from benchmarks.language.transformer import OURS, PLAIN, flax
from tests.ops.records import BY_NAME, attention, ctc, scan
from tests.ops.records._record import normal, torch


class Case(NamedTuple):
    """Functions of the same arguments. Of several from one library, the fastest counts.

    Attributes:
        arguments: Makes them, from a random generator.
        plain: In `jax.nn`, Flax and Optax. There is none where it would not fit in memory.
    """

    title: str
    arguments: Callable[[np.random.Generator], Sequence]
    ours: Callable
    plain: Sequence[Callable] = ()
    peer: Callable | None = None
    tokamax: Sequence[Callable] = ()


def _tokamax(name: str, *arrays, **options):
    return getattr(import_module("tokamax"), name)(*arrays, **options)


def _step(batch: int, length: int, words: int, depth: int) -> Case:
    return Case(
        f"step, {batch} x {length:,} tokens, {words:,} words, {depth} layers",
        lambda rng: transformer.arguments(batch, length, words, depth),
        partial(transformer.loss, OURS),
        [partial(transformer.loss, PLAIN)],
        lambda *arguments: transformer.loss(transformer.pytorch(), *arguments),
    )


def _attention(label: str, shape: tuple[int, ...], dtype: str = "float32", **options) -> Case:
    """The others take the documents of a packed sequence as a mask, and PyTorch a window too."""
    theirs, (i, j), mask = dict(options, is_causal=True), np.ogrid[: shape[1], : shape[1]], None
    if (ids := theirs.pop("segment_ids", None)) is not None:
        mask = theirs["mask"] = (ids[0, i] == ids[0, j]) & (j <= i)
    if "local_window_size" in options:
        mask = (i - options["local_window_size"] <= j) & (j <= i)

    def peer(*arrays):
        masked = {"is_causal": True} if mask is None else {"attn_mask": torch().from_numpy(mask).to(arrays[0].device)}
        return attention.peer(*arrays, **masked)

    # The whole matrix of scores, a few times over, would not fit in memory.
    forms = ["xla", "xla_chunked"] if shape[1] <= 8192 else []
    return Case(
        f"attention, {label}, {' x '.join(f'{n:,}' for n in shape)}" + ("" if dtype == "float32" else f", {dtype}"),
        lambda rng: normal(rng, 3, *shape).astype(jnp.dtype(dtype)),
        partial(jaxops.dot_product_attention, is_causal=True, **options),
        [partial(jax.nn.dot_product_attention, **theirs)] if forms else [],
        peer,
        [partial(_tokamax, "dot_product_attention", implementation=form, **theirs) for form in forms],
    )


def _head(rows: int, width: int, words: int, dtype: str = "float32") -> Case:
    def arguments(rng):
        x, w = normal(rng, rows, width), normal(rng, width, words) / np.float32(width**0.5)
        return x.astype(jnp.dtype(dtype)), w.astype(jnp.dtype(dtype)), rng.integers(0, words, rows, np.int32)

    def tokamax(x, w, labels):
        return _tokamax("linear_softmax_cross_entropy_loss", x, labels, w, reduction="mean", implementation="xla")

    fits = rows * words <= 2**28
    return Case(
        f"linear_cross_entropy, {rows:,} x {width} x {words:,}" + ("" if dtype == "float32" else f", {dtype}"),
        arguments,
        lambda *arrays: OURS.losses(*arrays).mean(),
        [lambda *arrays: PLAIN.losses(*arrays).mean(dtype=jnp.float32)] * fits,
        (lambda *arrays: transformer.pytorch().losses(*arrays).float().mean()) if fits else None,
        [lambda *arrays: tokamax(*arrays).astype(jnp.float32)] * fits,
    )


def _ctc(batch: int, frames: int, classes: int, length: int) -> Case:
    def arguments(rng):
        labels = rng.integers(1, classes, (batch, length), np.int32)
        return normal(rng, batch, frames, classes), np.zeros((batch, frames), bool), labels, labels < 0

    title = f"ctc_loss, {batch} x {frames:,} frames x {classes:,} classes, {length} labels"
    return Case(title, arguments, jaxops.ctc_loss, [optax.ctc_loss], ctc.peer)


def _layers(*shape: int) -> Iterator[Case]:
    """The ops that have one pass or a few over their input, of shape (batch, length, width)."""
    size, functional = " x ".join(f"{n:,}" for n in shape), lambda: torch().nn.functional

    def case(name: str, vectors: int, plain: Callable, peer: Callable | None = None, **options) -> Case:
        return Case(
            f"{name}, {size}",
            lambda rng: [normal(rng, *shape), *normal(rng, vectors, shape[-1])],
            partial(getattr(jaxops, name), **options),
            [plain],
            peer or partial(BY_NAME[name].timed[0].peer, **options),
        )

    yield case("layer_norm", 2, flax(linen.LayerNorm()))
    yield case("rms_norm", 1, flax(linen.RMSNorm()))
    yield case("group_norm", 2, flax(linen.GroupNorm(32)), groups=32)
    yield case("l2_normalize", 0, BY_NAME["l2_normalize"].timed[0].plain)
    for name in ("gelu", "silu", "softplus", "log_sigmoid", "mish"):
        yield case(name, 0, getattr(jax.nn, name))
    for name in ("softmax", "log_softmax"):
        yield case(name, 0, getattr(jax.nn, name), lambda x, name=name: getattr(functional(), name)(x, -1))
    yield Case(
        f"cross_entropy, {size}",
        lambda rng: [
            normal(rng, *shape).reshape(-1, shape[-1]),
            rng.integers(0, shape[-1], shape[0] * shape[1], np.int32),
        ],
        jaxops.cross_entropy,
        [optax.softmax_cross_entropy_with_integer_labels],
        BY_NAME["cross_entropy"].timed[0].peer,
    )

    def sequential(a, b):
        return scan.by_scan(a.swapaxes(0, 1), b.swapaxes(0, 1), jnp.zeros_like(b[:, 0])).swapaxes(0, 1)

    def associative(a, b):
        return jax.lax.associative_scan(lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), (a, b), axis=1)[1]

    yield Case(
        f"linear_recurrence, {size}",
        lambda rng: [rng.random(shape, np.float32), normal(rng, *shape)],
        partial(jaxops.linear_recurrence, axis=1),
        [sequential, associative],
    )


def cases() -> Iterator[Case]:
    for sizes in [(1, 2048, 10_000, 4), (1, 2048, 50_000, 4), (1, 4096, 10_000, 4), (1, 4096, 50_000, 4)]:
        yield _step(*sizes)
    yield from (_step(1, 2048, 50_000, 2), _step(4, 512, 32_000, 4), _step(1, 128, 1000, 4))
    for shape in [(1, 2048, 4, 64), (1, 3001, 4, 64), (1, 8192, 2, 64), (1, 32768, 2, 64), (1, 128, 4, 64)]:
        yield _attention("causal", shape)
    yield _attention("causal", (1, 2048, 4, 64), "bfloat16")
    yield _attention("window of 256", (1, 4096, 4, 64), local_window_size=256)
    yield _attention(
        "8 documents", (1, 4096, 4, 64), segment_ids=np.sort(np.random.default_rng(0).integers(0, 8, (1, 4096)))
    )
    for sizes in [(2048, 256, 16_384), (2048, 768, 50_257), (8192, 256, 128_000), (128, 256, 1000)]:
        yield _head(*sizes)
    yield _head(2048, 768, 50_257, "bfloat16")
    yield from (_ctc(16, 400, 64, 80), _ctc(4, 4000, 30, 400), _ctc(8, 128, 1000, 20))
    yield from (*_layers(4, 1024, 1024), *_layers(1, 128, 256))
