"""Draws a linear layer with its loss from a grammar of layouts, spellings and near misses."""

import dataclasses
import random

import jax
import jax.ad_checkpoint
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

BATCH, LENGTH, FEATURES, CLASSES = 2, 5, 3, 11
CHOICES = {
    "layout": ["matmul", "tied", "flat", "einsum", "classes first", "members", "padded"],
    "bias": [False, True],
    "logits": [None, None, "cap", "temperature", "traced", "hidden", "filled", "blank", "named"],
    "rows": [None, "shifted", "flattened", "both"],
    "pick": [
        *("optax", "optax one-hot", "safe", "one-hot", "einsum", "where", "take", "indexed", "clipped", "zero"),
        *("logsumexp", "shifted", "probability", "keras", "smoothed", "confidence", "vmap"),
    ],
    "labels": ["valid", "valid", "ignored", "wrapped", "past"],
    "z_loss": [None, None, "row", "mean"],
    "total": ["mean", "sum", "masked", "where", "by sequence", "weighted", "dot", "rows", "focal", "log"],
    "aux": [None, "accuracy", "rows", "entropy"],
    "miss": [None] * 20 + ["soft", "returned", "top", "row bias", "frozen", "other logits", "own labels"],
}


def draw(seed, **fixed):
    rng = random.Random(seed)
    return Program(**{name: rng.choice(options) for name, options in CHOICES.items()} | fixed)


def _taken(x, y, **options):
    return jnp.take_along_axis(x, y[..., None], -1, **options)[..., 0]


def _indexed(x, y):
    return x[(*jnp.indices(y.shape, sparse=True), y)]


def _keras(z, hot):
    p = jax.nn.softmax(z)
    return -(hot * jnp.log(jnp.clip(p / p.sum(-1, keepdims=True), 0.02, 0.9))).sum(-1)


def _shifted(z, y):
    z -= z.max(-1, keepdims=True)
    return jnp.log(jnp.exp(z).sum(-1)) - _taken(z, y)


def _each_row(z, y):
    rows = jax.vmap(lambda z, y: -jax.nn.log_softmax(z)[y])(z.reshape(-1, CLASSES), y.ravel())
    return rows.reshape(y.shape)


_LOSSES = {
    "optax": lambda z, y, hot: optax.softmax_cross_entropy_with_integer_labels(z, y),
    "optax one-hot": lambda z, y, hot: optax.softmax_cross_entropy(z, hot),
    "safe": lambda z, y, hot: optax.losses.safe_softmax_cross_entropy(z, hot),
    "one-hot": lambda z, y, hot: jnp.sum(-jax.nn.log_softmax(z) * hot, -1),
    "einsum": lambda z, y, hot: -jnp.einsum("...c,...c->...", hot, jax.nn.log_softmax(z)),
    "where": lambda z, y, hot: -jnp.where(y[..., None] != jnp.arange(CLASSES), 0, jax.nn.log_softmax(z)).sum(-1),
    "take": lambda z, y, hot: _taken(-jax.nn.log_softmax(z), y),
    "indexed": lambda z, y, hot: -_indexed(jax.nn.log_softmax(z), y),
    "clipped": lambda z, y, hot: -_taken(jax.nn.log_softmax(z), y, mode="clip"),
    "zero": lambda z, y, hot: jax.nn.logsumexp(z, -1) - _taken(z, y, mode="fill", fill_value=0.5),
    "logsumexp": lambda z, y, hot: jax.nn.logsumexp(z, -1) - (z * hot).sum(-1),
    "shifted": lambda z, y, hot: _shifted(z, y),
    "probability": lambda z, y, hot: -jnp.log(_taken(jax.nn.softmax(z), y, mode="clip")),
    "keras": lambda z, y, hot: _keras(z, hot),
    "smoothed": lambda z, y, hot: optax.softmax_cross_entropy(z, optax.smooth_labels(hot, 0.1)),
    "confidence": lambda z, y, hot: -(jnp.where(hot > 0, 0.8, 0.02) * jax.nn.log_softmax(z)).sum(-1) - 0.3,
    "vmap": lambda z, y, hot: _each_row(z, y),
}


@dataclasses.dataclass(frozen=True)
class Program:
    layout: str
    bias: bool
    logits: object
    rows: object
    pick: str
    labels: str
    z_loss: object
    total: str
    aux: object
    miss: object

    @property
    def has_tangents(self):
        """Past the end, plain indexing has a tangent that is not the transpose of its gradient."""
        return self.pick not in ("indexed", "vmap") or self.labels not in ("ignored", "past")

    def arrays(self, dtype):
        rng = np.random.default_rng(0)
        shapes = {"x": (BATCH, LENGTH, FEATURES), "w": (BATCH, FEATURES, CLASSES + 2), "b": (CLASSES + 2,)}
        shapes |= {"weights": (BATCH, LENGTH), "temperature": (), "soft": (CLASSES,)}
        y = rng.integers(0, CLASSES - 2, (BATCH, LENGTH))
        y[0, 2] = y[1, 4] = {"ignored": -100, "wrapped": -4, "past": CLASSES}.get(self.labels, 3)
        return {name: jnp.asarray(rng.normal(size=shape), dtype) for name, shape in shapes.items()} | {
            "y": jnp.asarray(y)
        }

    def _logits(self, a):
        classes = CLASSES + 2 if self.layout == "padded" else CLASSES
        x, ws = a["x"], a["w"][..., :classes]
        z = {
            "tied": lambda: x @ jnp.sin(ws[0].T).T,
            "flat": lambda: (x.reshape(-1, FEATURES) @ ws[0]).reshape(BATCH, LENGTH, -1),
            "einsum": lambda: jnp.einsum("tbd,dc->btc", x.swapaxes(0, 1), ws[0]),
            "classes first": lambda: jax.vmap(jax.vmap(lambda x: ws[0].T @ x))(x),
            "members": lambda: jax.vmap(jnp.dot)(x, ws),
        }.get(self.layout, lambda: x @ ws[0])()
        z = (z + a["b"][:classes] if self.bias else z)[..., :CLASSES]
        z = z + a["weights"][..., None] * a["soft"] if self.miss == "row bias" else z
        is_summed = self.pick in ("smoothed", "confidence") or self.aux == "entropy"
        return {
            "cap": lambda: 3 * jnp.tanh(z / 3) / 0.7,
            "temperature": lambda: z / 0.7,
            "traced": lambda: z * jnp.exp(a["temperature"]),
            "hidden": lambda: jnp.where(jnp.arange(CLASSES) != CLASSES - 2, z, -30 if is_summed else -jnp.inf),
            "filled": lambda: jnp.where(a["soft"] > -0.5, z, -2.0),
            "blank": lambda: jnp.where(a["weights"][..., None] > 0, z, 0.5),
            "named": lambda: jax.ad_checkpoint.checkpoint_name(z, "logits"),
        }.get(self.logits, lambda: z)()

    def __call__(self, a):
        z, y, weights = self._logits(a), a["y"], a["weights"]
        if self.rows in ("shifted", "both"):
            z, y, weights = z[:, :-1], y[:, 1:], weights[:, 1:]
        if self.rows in ("flattened", "both"):
            z, y, weights = z.reshape(-1, CLASSES), y.ravel(), weights.ravel()
        y = z.argmax(-1) if self.miss == "own labels" else y
        hot, counts = jax.nn.one_hot(y, CLASSES, dtype=z.dtype), (y >= 0) & (y < CLASSES)
        rows = {
            "soft": lambda: optax.softmax_cross_entropy(z, jnp.broadcast_to(jax.nn.softmax(a["soft"]), z.shape)),
            "frozen": lambda: jax.nn.logsumexp(lax.stop_gradient(z), -1) - (z * hot).sum(-1),
            "other logits": lambda: jax.nn.logsumexp(z, -1) - (jnp.cumsum(z, -1) * hot).sum(-1),
        }.get(self.miss, lambda: _LOSSES[self.pick](z, y, hot))()
        rows = rows + 0.1 * jax.nn.logsumexp(z, -1) ** 2 if self.z_loss == "row" else rows
        total = {
            "mean": rows.mean,
            "sum": rows.sum,
            "masked": lambda: (rows * counts).sum() / counts.sum(),
            "where": lambda: jnp.mean(rows, where=counts),
            "by sequence": lambda: (jnp.where(counts, rows, 0).sum(-1) / counts.sum(-1)).mean(),
            "weighted": lambda: jnp.average(rows[..., 1:], weights=jnp.exp(weights[..., 1:])),
            "dot": lambda: jnp.vdot(rows, weights) + a["temperature"],
            "rows": lambda: rows,
            "focal": lambda: (rows * (1 - jnp.exp(-rows)) ** 2).mean(),
            "log": lambda: jnp.log(jnp.where(counts, rows, 0).sum()),
        }[self.total]()
        total = total + 0.1 * jnp.square(jax.nn.logsumexp(z, -1)).mean() if self.z_loss == "mean" else total
        aux = {
            "accuracy": lambda: (z.argmax(-1) == y).mean(),
            "rows": lambda: rows,
            "entropy": lambda: -(jax.nn.softmax(z) * jax.nn.log_softmax(z)).sum(-1).mean(),
            "returned": lambda: z,
            "top": lambda: lax.top_k(z, 2)[1],
        }
        return total, aux.get(self.miss, aux.get(self.aux, lambda: None))()
