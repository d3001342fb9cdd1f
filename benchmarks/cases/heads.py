"""The heads that tune a language model after its training, and the rotary position embedding."""

import math
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxops
from benchmarks import tuned
from benchmarks.case import Case, fixed, matrix, normal, op, times
from benchmarks.libraries import plain_losses, torch

_BONUS = 0.01  # the weight of the entropy


def _frequencies(x):
    return np.float32(1e4 ** -np.linspace(0, 1, x.shape[-1] // 2, endpoint=False))


def _rotated(x, cos, sin):
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def plain_rope(x, positions):
    angles = positions[..., None, None] * _frequencies(x)
    return _rotated(x, jnp.cos(angles), jnp.sin(angles))


def rope_by_table(x, positions):
    """The cosines and the sines are looked up in a table, which has a row for each position."""
    angles = np.arange(x.shape[-3])[:, None, None] * _frequencies(x)
    return _rotated(x, *(jnp.asarray(f(angles), jnp.float32)[positions] for f in (np.cos, np.sin)))


def _peer_rope(x, positions):
    angles = positions[..., None, None] * torch().from_numpy(_frequencies(x)).to(x.device)
    (a, b), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch().cat([a * cos - b * sin, b * cos + a * sin], -1)


def _logits(x, w):
    return (x @ w).astype(jnp.promote_types(x.dtype, jnp.float32))


def _by_log_softmax(x, w, labels):
    logs = jax.nn.log_softmax(_logits(x, w))
    return jnp.take_along_axis(logs, labels[..., None], -1)[..., 0], -(jnp.exp(logs) * logs).sum(-1)


def _by_logsumexp(x, w, labels):
    logits = _logits(x, w)
    return -plain_losses(logits, labels), jax.nn.logsumexp(logits, -1) - (jax.nn.softmax(logits) * logits).sum(-1)


# Each gives the log-probabilities and the entropy.
PLAIN_LOG_PROBS = {"log_softmax": _by_log_softmax, "logsumexp": _by_logsumexp}


def _peer_log_probs(x, w, labels):
    logs = (x @ w).log_softmax(-1)
    return logs.gather(-1, labels.long()[..., None])[..., 0], -(logs.exp() * logs).sum(-1)


def objective(form, x, w, labels, *, entropy):
    """The log-probabilities, perhaps with a share of the entropy."""
    found = form(x, w, labels)
    return found[0] + _BONUS * found[1] if entropy else found[0]


def plain_divergence(x, w, teacher_x, teacher_w, kind="kl"):
    q, p = jax.nn.log_softmax(_logits(x, w)), jax.nn.log_softmax(_logits(teacher_x, teacher_w))
    if kind != "js":
        return (jnp.exp(p) * (p - q) if kind == "kl" else jnp.exp(q) * (q - p)).sum(-1)
    mean = jnp.logaddexp(p, q) - math.log(2)
    return (jnp.exp(p) * (p - mean) + jnp.exp(q) * (q - mean)).sum(-1) / 2


def _peer_divergence(x, w, teacher_x, teacher_w, kind="kl"):
    q, p = (x @ w).log_softmax(-1), (teacher_x @ teacher_w).log_softmax(-1)
    if kind != "js":
        return (p.exp() * (p - q) if kind == "kl" else q.exp() * (q - p)).sum(-1)
    mean = p.logaddexp(q) - math.log(2)
    return (p.exp() * (p - mean) + q.exp() * (q - mean)).sum(-1) / 2


def _sequences(rng, batch, length, heads, features=64):
    return [normal(rng, batch, length, heads, features), rng.integers(0, length, (batch, length), np.int32)]


def _ops() -> Iterator[Case]:
    def sequences(rng, elements):
        length = min(512, elements // 512)
        return _sequences(rng, elements // 512 // length, length, 8), {}

    def labelled(rng, elements):
        """There are as many logits as elements."""
        n = math.isqrt(elements)
        return [normal(rng, n, 64), matrix(rng, 64, n), rng.integers(0, n, n, np.int32), normal(rng, n)], {}

    def taught(rng, elements):
        n = math.isqrt(elements)
        layers = [x for width in (64, 96) for x in (normal(rng, n, width), matrix(rng, width, n))]
        return [*layers, rng.random(n) < 0.9], {}

    yield op("rope", sequences, plain_rope, _peer_rope)
    yield op(
        "linear_log_probs",
        labelled,
        lambda x, w, labels, bias: -plain_losses(x @ w + bias, labels),
        lambda x, w, labels, bias: (x @ w + bias).log_softmax(-1).gather(-1, labels.long()[:, None])[:, 0],
        last="bias",
        output=0,
    )
    yield op(
        "linear_divergence",
        taught,
        lambda x, w, teacher_x, teacher_w, where: jnp.where(where, plain_divergence(x, w, teacher_x, teacher_w), 0),
        lambda x, w, teacher_x, teacher_w, where: _peer_divergence(x, w, teacher_x, teacher_w) * where,
        last="where",
    )


def _log_probs(rows: int, width: int, words: int, *, entropy: bool) -> Case:
    def arrays(rng):
        return normal(rng, rows, width), matrix(rng, width, words), rng.integers(0, words, rows, np.int32)

    def in_runs(form, x, w, labels):
        return tuned.by_rows(lambda x, labels: form(x, w, labels), x, labels)

    title = f"linear_log_probs, {times(rows, width, words)}" + ", with entropy" * entropy
    forms = jaxops.linear_log_probs, _peer_log_probs, *PLAIN_LOG_PROBS.values()
    ours, peer, *plain = (partial(objective, form, entropy=entropy) for form in forms)
    return fixed(title, "heads", arrays, ours, plain, peer, tuned=[partial(in_runs, form) for form in plain])


def _divergence(rows: int, width: int, words: int, kind: str = "kl", reduce: str | None = "mean") -> Case:
    """The teacher is frozen."""

    def arrays(rng):
        return [x for _ in range(2) for x in (normal(rng, rows, width), matrix(rng, width, words))]

    def frozen(form, stop=lax.stop_gradient):
        return lambda x, w, *teacher: form(x, w, *map(stop, teacher), kind=kind).mean()

    def in_runs(x, w, teacher_x, teacher_w, kind):
        return tuned.by_rows(lambda x, teacher_x: plain_divergence(x, w, teacher_x, teacher_w, kind), x, teacher_x)

    return fixed(
        f"linear_divergence, {kind}, {times(rows, width, words)}" + ", each row" * (not reduce),
        "heads",
        arrays,
        frozen(partial(jaxops.linear_divergence, reduce=reduce)),
        frozen(plain_divergence),
        frozen(_peer_divergence, lambda x: x.detach()),
        tuned=frozen(in_runs),
    )


def _rope(*shape: int) -> Case:
    def arrays(rng):
        return _sequences(rng, *shape)

    return fixed(f"rope, {times(*shape)}", "heads", arrays, jaxops.rope, plain_rope, _peer_rope, tuned=rope_by_table)


def cases() -> Iterator[Case]:
    yield from _ops()
    for sizes in [(1024, 768, 32_000), (2048, 256, 16_384)]:
        yield from (_log_probs(*sizes, entropy=entropy) for entropy in (False, True))
        yield _divergence(*sizes)
    yield from (_divergence(1024, 768, 32_000, "js"), _divergence(1024, 768, 32_000, reduce=None))
    yield from (_rope(1, 1024, 9, 64), _rope(4, 2048, 8, 128))
