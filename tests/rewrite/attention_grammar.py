"""Draws attention from a grammar of layouts, spellings and near misses."""

import dataclasses
import random

import jax
import jax.ad_checkpoint
import jax.numpy as jnp
import numpy as np
from jax import lax

BATCH, HEADS, FEATURES = 2, 4, 3
CHOICES = {
    "layout": ["einsum", "matmul", "flat", "keys first", "vmap", "repeat", "tile", "groups", "merged", "two products"],
    "lengths": [(7, 7), (7, 7), (5, 9), (9, 6)],
    "scale": [None, "query", "scores", "divided", "negative", "traced", "heads", "keys"],
    "bend": [None, None, None, "cap", "cap over bias", "floor", "squared"],
    "bias": [None, None, "learnt", "alibi", "keys", "late", "mask"],
    "mask": [None, "causal", "numpy", "window", "padding", "both padded", "segments", "array", "prefix", "strict"],
    "masking": [
        "where",
        "mirror",
        "added",
        "complement",
        "product",
        "twice",
        "floats",
        "softmax",
        "exponentials",
        "again",
    ],
    "fill": ["-inf", "min", -1e30, -1e9, -1e4, -3.0],
    "offset": [0, 0, 0, -1e4],
    "softmax": ["nn", "plain", "unshifted", "log_softmax", "logsumexp", "reciprocal", "deferred", "custom_jvp"],
    "sink": [None, None, None, None, "last", "first", "total"],
    "after": [None, None, "dropout", "multiplied", "broadcast", "rbg", "heads", "keys", "named"],
    "miss": [None] * 24 + ["axis", "frozen", "epsilon", "squared", "returned", "top", "talking", "other total", "rule"],
}

_DEEP = "complement", "product"


def draw(seed, **fixed):
    rng = random.Random(seed)
    return Program(**{name: rng.choice(options) for name, options in CHOICES.items()} | fixed)


@jax.custom_jvp
def _doubled_slope(x):
    return x


_doubled_slope.defjvps(lambda t, _, x: 2 * t)


class _Steps:
    """The steps between the two products, on scores of shape (batch, heads, queries, keys)."""

    def seen(self, a):
        i, j = jnp.arange(self.lengths[0])[:, None], jnp.arange(self.lengths[1])
        padding = (j < a["lengths"][:, None])[:, None, None]
        return {
            None: lambda: jnp.ones(self.lengths, bool),
            "causal": lambda: jnp.tril(jnp.ones(self.lengths)) > 0,
            "numpy": lambda: np.tril(np.ones(self.lengths, bool), 1)[None, None],
            "window": lambda: (i >= j) & (i - j < 4),
            "padding": lambda: ~((j > i) | ~padding),
            "both padded": lambda: padding & (i < a["lengths"][:, None, None, None]),
            "segments": lambda: (
                a["ids"][:, None, : self.lengths[0], None] == a["ids"][:, None, None, : self.lengths[1]]
            ),
            "array": lambda: a["mask"],
            "prefix": lambda: (j <= i) | (j < 3),
            "strict": lambda: j < i,
        }[self.mask]()

    def biased(self, s, a):
        i, j = jnp.arange(self.lengths[0])[:, None], jnp.arange(self.lengths[1])
        return {
            "learnt": lambda: a["bias"] + s,
            "alibi": lambda: s - a["heads"][:, None, None] * abs(i - j),
            "keys": lambda: s + a["keys"],
            "mask": lambda: s + a["additive"],
        }.get(self.bias, lambda: s)()

    def scores(self, s, a):
        s = {
            "scores": lambda: 0.3 * s,
            "divided": lambda: s / jnp.sqrt(FEATURES),
            "negative": lambda: -s,
            "traced": lambda: s / (2 + jnp.tanh(a["heads"][0])),
            "heads": lambda: s * a["heads"][:, None, None],
            "keys": lambda: a["keys"] * s,
        }.get(self.scale, lambda: s)()
        if self.bend == "cap over bias":
            return jnp.tanh(self.biased(s, a) / 2) * 2
        bends = {
            "cap": lambda: 2 * jnp.tanh(s / 2),
            "floor": lambda: jnp.maximum(s, -1),
            "squared": lambda: s * jnp.sin(s),
        }
        return self.biased(bends.get(self.bend, lambda: s)(), a)

    def masked(self, s, seen):
        fill = {"-inf": -jnp.inf, "min": jnp.finfo(s.dtype).min}.get(self.fill, self.fill)
        if self.mask is None or self.masking in ("softmax", "exponentials"):
            return s
        return {
            "mirror": lambda: jnp.where(jnp.asarray(seen, jnp.int32) == 0, fill, s),
            "added": lambda: jnp.where(seen, 0, fill) + s,
            "complement": lambda: s + (1 - jnp.asarray(seen, s.dtype)) * max(fill, -1e9),
            "product": lambda: s * seen + max(fill, -1e9) * ~seen,
            "twice": lambda: jnp.where(jnp.arange(s.shape[-1]) != 2, jnp.where(seen, s, fill), -1e5),
            "floats": lambda: lax.select(
                jnp.broadcast_to(seen * jnp.ones(s.shape[-1]) > 0, s.shape), s, jnp.full_like(s, fill)
            ),
        }.get(self.masking, lambda: jnp.where(seen, s, fill))()

    def normalised(self, s, seen, a):
        """The weights, and what still has to divide the result."""
        where = seen if self.masking == "softmax" else None
        peak = s.max(-1, keepdims=True)
        if self.miss == "axis":
            return jax.nn.softmax(s, -2), None
        if self.sink in ("last", "first") and not self.miss:
            sink = jnp.broadcast_to(a["heads"][:, None, None], (*s.shape[:-1], 1))
            p = jax.nn.softmax(jnp.concatenate([s, sink][:: 1 if self.sink == "last" else -1], -1))
            return p[..., :-1] if self.sink == "last" else p[..., 1:], None
        if not (self.miss or self.sink or self.masking == "exponentials"):
            if self.softmax in ("nn", "custom_jvp"):
                with jax.softmax_custom_jvp(self.softmax == "custom_jvp"):
                    return jax.nn.softmax(s, where=where), None
            if self.softmax == "log_softmax":
                return jnp.exp(jax.nn.log_softmax(s, where=where)), None
            # Beside a lower fill it rounds the logarithm away, and the weights of a query that sees nothing are all 1.
            if self.softmax == "logsumexp" and self.fill in ("-inf", -1e4, -3.0) and self.masking not in _DEEP:
                return jnp.exp(s - jax.nn.logsumexp(s, -1, keepdims=True)), None
        shift = 0 if self.softmax == "unshifted" and not (self.offset or self.miss) and self.bias != "mask" else peak
        e = jnp.exp(s - shift) * seen if self.masking == "exponentials" else jnp.exp(s - shift)
        total = (jnp.exp(2 * (s - peak)) if self.miss == "other total" else e).sum(-1, keepdims=True)
        total = total + jnp.exp(a["heads"][:, None, None] - shift) if self.sink == "total" else total
        total = {"frozen": lax.stop_gradient, "epsilon": lambda x: x + 0.1}.get(self.miss, lambda x: x)(total)
        if self.softmax == "deferred" and not self.miss:
            return e, total
        return e * jnp.reciprocal(total) if self.softmax == "reciprocal" else e / total, None

    def weights(self, s, a):
        seen = self.seen(a)
        s = self.masked(self.scores(s, a), seen)
        s = s + a["bias"] if self.bias == "late" else s
        s = {
            "top": lambda: jnp.where(s >= s.mean(-1, keepdims=True), s, -1e9),
            "talking": lambda: s + s[:, ::-1],
            "rule": lambda: _doubled_slope(s),
        }.get(self.miss, lambda: s)()
        p, total = self.normalised(s, seen, a)
        p = p * seen if self.masking == "again" else p
        key = jax.random.key(a["lengths"][0], impl="rbg" if self.after == "rbg" else None)
        p = {
            "dropout": lambda: jnp.where(jax.random.bernoulli(key, 0.7, p.shape), p / 0.7, 0),
            "rbg": lambda: jnp.where(jax.random.uniform(key, p.shape) < 0.3, 0, p),
            "multiplied": lambda: (
                p * jax.vmap(lambda k: jax.random.bernoulli(k, 0.5, p.shape[1:]))(jax.random.split(key)) * 2
            ),
            "broadcast": lambda: p * (jax.random.bernoulli(key, 0.7, (1, 1, *p.shape[2:])).astype(p.dtype) / 0.7),
            "heads": lambda: jnp.einsum("...hqk,h->...hqk", p, a["heads"]),
            "keys": lambda: p * a["keys"],
            "named": lambda: jax.ad_checkpoint.checkpoint_name(p, "weights"),
        }.get(self.after, lambda: p)()
        return p * jnp.tanh(p) if self.miss == "squared" else p, total


@dataclasses.dataclass(frozen=True)
class Program(_Steps):
    layout: str
    lengths: tuple
    scale: object
    bend: object
    bias: object
    mask: object
    masking: str
    fill: object
    offset: float
    softmax: str
    sink: object
    after: object
    miss: object

    def arrays(self, dtype):
        rng, (queries, keys) = np.random.default_rng(0), self.lengths
        shared = HEADS // 2 if self.layout in ("repeat", "tile", "groups", "merged") else HEADS
        shapes = {
            "q": (BATCH, queries, HEADS, FEATURES),
            "k": (BATCH, keys, shared, FEATURES),
            "v": (BATCH, keys, shared, 2),
            "bias": (HEADS, queries, keys),
            "heads": (HEADS,),
            "keys": (keys,),
        }
        a = {name: rng.normal(size=shape) for name, shape in shapes.items()}
        if self.offset and self.scale in (None, "query") and not self.bend:  # the scores lie around a fill of -1e4
            a["q"][..., 0], a["k"][..., 0] = -100, 100 + a["k"][..., 0] / 100
        mask = rng.random((BATCH, 1, queries, keys)) < 0.6
        mask[0, 0, 1] = self.fill == "-inf"  # a query that sees nothing, unless that makes everything NaN
        a["additive"] = np.where(rng.random(mask.shape) < 0.5, 0, -1e4)
        ints = {"mask": mask, "lengths": np.array([4, 6]), "ids": np.array([[0] * 3 + [1] * 6, [0] * 5 + [1, 2, 2, 2]])}
        return {name: jnp.asarray(x, dtype) for name, x in a.items()} | jax.tree.map(jnp.asarray, ints)

    def __call__(self, a):
        q, k, v, (queries, keys) = a["q"] * 1.0 if self.scale == "query" else a["q"], a["k"], a["v"], self.lengths
        if self.layout in ("repeat", "tile"):
            k, v = (jnp.repeat(x, 2, 2) if self.layout == "repeat" else jnp.tile(x, (1, 1, 2, 1)) for x in (k, v))
        by_head = [x.transpose(0, 2, 1, 3) for x in (q, k, v)]
        grouped = q.reshape(BATCH, queries, 2, 2, FEATURES)
        s = {
            "matmul": lambda: by_head[0] @ by_head[1].mT,
            "flat": lambda: lax.collapse(by_head[0], 0, 2) @ lax.collapse(by_head[1], 0, 2).mT,
            "keys first": lambda: jnp.einsum("bshd,bthd->hbst", k, q).transpose(1, 0, 3, 2),
            "vmap": lambda: jax.vmap(jax.vmap(lambda q, k: q @ k.T, 1))(q, k),
            "groups": lambda: jnp.einsum("btkgd,bskd->bkgts", grouped, k),
            "merged": lambda: by_head[0].reshape(BATCH, 2, 2 * queries, FEATURES) @ by_head[1].mT,
            "two products": lambda: (
                by_head[0] @ by_head[1].mT + 0.5 * jnp.einsum("bthd,bsd->bhts", q, jnp.sin(k[:, :, 0]))
            ),
        }.get(self.layout, lambda: jnp.einsum("bthd,bshd->bhts", q, k))()
        p, total = self.weights(s.reshape(BATCH, HEADS, queries, keys), a)
        out = {
            "matmul": lambda: p @ by_head[2],
            "flat": lambda: lax.collapse(p, 0, 2) @ lax.collapse(by_head[2], 0, 2),
            "keys first": lambda: (by_head[2].mT @ p.mT).mT,
            "vmap": lambda: jax.vmap(jax.vmap(jnp.dot, (0, 1)))(p, v),
            "groups": lambda: jnp.einsum("bkgts,bskd->bkgtd", p.reshape(BATCH, 2, 2, queries, keys), v),
            "merged": lambda: p.reshape(BATCH, 2, 2 * queries, keys) @ by_head[2],
        }.get(self.layout, lambda: jnp.einsum("bhts,bshd->bhtd", p, v))()
        out = out.reshape(BATCH, HEADS, queries, 2)
        out = out if total is None else out / total
        return (out, p) if self.miss == "returned" else out

    @property
    def is_attention(self):
        """Whether it must be replaced. The op takes one function of the scores, and so of one product."""
        is_function = (
            self.bend in ("floor", "squared")
            or self.scale == "keys"
            or (self.bend == "cap over bias" and self.bias not in (None, "late"))
        )
        return not self.miss and not (is_function and self.layout == "two products")
