"""Linear attention and the delta rule."""

from collections.abc import Iterator
from functools import partial

import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks.case import Case, fixed, normal, op, times
from benchmarks.plain import linear_attention as plain

# For each kind: its op, whether the decay is for each feature, and the chunks with which plain JAX is fastest on a CPU.
KINDS = {
    "decay for each head": (jaxops.linear_attention, False, (32, 64)),
    "decay for each feature": (jaxops.linear_attention, True, (8, 16)),
    "delta rule": (jaxops.delta_rule, False, (16, 32)),
    "delta rule, decay for each feature": (jaxops.delta_rule, True, (8, 16)),
}


def outputs(function):
    return lambda *arrays, **options: function(*arrays, **options)[0]


def _arrays(rng, kind: str, shape: tuple[int, ...], groups: int | None = None, decay: float = 0.1) -> list[np.ndarray]:
    """The keys have about the length 1, and the log decays the mean `-decay`."""
    function, by_feature, _ = KINDS[kind]
    query, key = normal(rng, 2, *shape[:2], groups or shape[2], shape[3]) / np.float32(shape[3] ** 0.5)
    beta = [rng.random(shape[:3], np.float32)] * (function is jaxops.delta_rule)
    return [query, key, normal(rng, *shape), *beta, rng.random(shape[: 3 + by_feature], np.float32) * (-2 * decay)]


def _training(kind: str, *shape: int, label: str = "", **more) -> Case:
    function, _, chunks = KINDS[kind]
    return fixed(
        f"{kind}, {times(*shape)}{label}",
        "linear-attention",
        partial(_arrays, kind=kind, shape=shape, **more),
        outputs(function),
        plain.recurrent if np.prod(shape) <= 2**20 else None,
        tuned=[partial(plain.by_chunks, chunk=chunk, checkpointed=True) for chunk in chunks],
    )


def _one_token(kind: str, *shape: int) -> Case:
    function = KINDS[kind][0]

    def ours(state, *arrays):
        out, state = function(*arrays, initial=state)
        return out[:, 0], state

    def formula(state, *arrays):
        query, key, value, *beta, log_decay = (x[:, 0] for x in arrays)
        state, out = plain.one_token(state, query, key, value, beta[0] if beta else None, log_decay)
        return out / jnp.sqrt(key.shape[-1]), state

    def arrays(rng):
        return [normal(rng, *shape, shape[-1]), *_arrays(rng, kind, (shape[0], 1, *shape[1:]))]

    return fixed(f"{kind}, {times(*shape)}", "one-token", arrays, ours, formula)


def _op(kind: str) -> Case:
    def inputs(rng, elements):
        length = min(512, elements // 256 // 32 * 32 or 32)
        return _arrays(rng, kind, (max(elements // 256 // length, 1), length, 4, 64)), {}

    return op(KINDS[kind][0].__name__, inputs, plain.for_the_backend, None, output=0)


def cases() -> Iterator[Case]:
    yield from map(_op, ["decay for each head", "delta rule"])
    for kind in KINDS:
        yield _training(kind, 1, 2048, 4, 64)
    yield _training("decay for each feature", 1, 2048, 4, 64, label=", strong decay", decay=5)
    yield _training("decay for each head", 2, 1024, 24, 64, label=", in one group", groups=1)
    yield _training("delta rule", 1, 2048, 4, 64, label=", in two groups", groups=2)
    for kind in list(KINDS)[:3]:
        yield _training(kind, 1, 20_480, 4, 64)
    yield from (_one_token("decay for each head", 1, 4, 64), _one_token("delta rule", 1, 4, 64))
    yield _one_token("delta rule, decay for each feature", 8, 16, 128)
