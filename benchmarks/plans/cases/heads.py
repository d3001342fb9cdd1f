"""The heads of post-training and the rotary embedding, at the sizes of real language models."""

from collections.abc import Iterator
from functools import partial

import jaxops
from benchmarks.case import times
from benchmarks.cases import heads
from benchmarks.plans import draws
from benchmarks.plans.case import Budget, Like, Planned

_ROWS, _WIDTH, _WORDS = (8, 4096), 4096, 131_072
_FOURTH = "a loss for each row needs a fourth product"
_FLOAT32 = "the logits of both layers are float32, where plain JAX's are bfloat16"
_TWICE = "a divergence for each row computes the logits of both layers twice"


def _layer(rows: tuple[int, int], width: int, split: bool) -> list[Like]:
    """Either the rows grow with the devices, or the classes are `split` among them."""
    return [
        Like((*rows, width), batch=None if split else 0),
        Like((width, _WORDS), split=1 if split else None, draw=draws.scaled(width)),
    ]


def _log_probs(label: str, *, entropy: bool, split: bool = False, **more) -> Planned:
    def used(form):
        return partial(heads.objective, form, entropy=entropy)

    arrays = [
        *_layer(_ROWS, _WIDTH, split),
        Like(_ROWS, "int32", batch=None if split else 0, draw=draws.between(0, _WORDS)),
    ]
    title = f"linear_log_probs, {label}, {times(_ROWS[0] * _ROWS[1], _WIDTH, _WORDS)}"
    rivals = {name: used(form) for name, form in heads.PLAIN_LOG_PROBS.items()}
    return Planned(title, "linear_log_probs", arrays, used(jaxops.linear_log_probs), rivals, **more)


def _divergence(label: str, kind: str = "kl", *, reduce: str | None = "mean", split: bool = False, **more) -> Planned:
    """The teacher is frozen, and twice as wide as the student."""

    def plain(*arrays):
        rows = heads.plain_divergence(*arrays, kind)
        return rows.mean() if reduce else rows

    arrays = [*_layer(_ROWS, _WIDTH // 2, split), *_layer(_ROWS, _WIDTH, split)]
    title = f"linear_divergence, {label}, {times(_ROWS[0] * _ROWS[1], _WIDTH // 2, _WORDS)}"
    ours = partial(jaxops.linear_divergence, kind=kind, reduce=reduce)
    return Planned(title, "linear_divergence", arrays, ours, {"plain": plain}, **{"gradients": (0, 1)} | more)


def cases() -> Iterator[Planned]:
    arrays, rivals = (
        [Like((*_ROWS, 32, 128), batch=0), Like(_ROWS, "int32", batch=0, draw=draws.places())],
        {"plain": heads.plain_rope},
    )
    yield Planned(
        f"rope, {times(*arrays[0].shape)}", "rope", arrays, jaxops.rope, rivals | {"table": heads.rope_by_table}
    )
    yield _log_probs("frozen weight", entropy=False, gradients=[0], budget=Budget(memory=0.2))
    yield _log_probs("with entropy", entropy=True, budget=Budget(1.3, _FOURTH, memory=0.2))
    yield _log_probs("with entropy, classes split", entropy=True, split=True, devices=(8,), budget=Budget(1.3, _FOURTH))
    yield _divergence("mean", budget=Budget(memory=0.25))
    yield _divergence("mean of js", "js", devices=(1,), budget=Budget(memory=0.25))
    yield _divergence("mean of reverse_kl", "reverse_kl", devices=(1,), budget=Budget(1.25, _FLOAT32, memory=0.25))
    yield _divergence("mean, classes split", split=True, devices=(8,), budget=Budget(1.25, _FLOAT32))
    yield _divergence("each row", reduce=None, devices=(1,), budget=Budget(1.8, _TWICE, memory=0.25))
