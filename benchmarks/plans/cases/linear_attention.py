"""Linear attention and the delta rule, at the sizes of real models."""

from collections.abc import Iterator
from functools import partial

import jaxops
from benchmarks.case import times
from benchmarks.cases.linear_attention import KINDS, outputs
from benchmarks.plain import linear_attention as plain
from benchmarks.plans import draws
from benchmarks.plans.case import Budget, Like, Planned
from benchmarks.plans.plan import Assumptions


def _layer(kind: str, shape: tuple[int, ...], groups: int, features: int, devices: tuple[int, ...] = (1,)) -> Planned:
    """`shape` is that of the values, and `features` are those of the keys. The gates are float32."""
    function, by_feature, _ = KINDS[kind]
    key = Like((*shape[:2], groups, features), batch=0, draw=draws.scaled(features))
    beta = [Like(shape[:3], "float32", batch=0, draw=draws.between(0.0, 1.0))] * (function is jaxops.delta_rule)
    log_decay = Like(shape[:3] + (features,) * by_feature, "float32", batch=0, draw=draws.between(-0.1, 0.0))
    chunks = (32, 64) if by_feature else (128, 256)
    return Planned(
        f"{kind}, {times(*shape)}, keys of {times(groups, features)}",
        function.__name__,
        [key, key, Like(shape, batch=0), *beta, log_decay],
        outputs(function),
        {f"chunks of {chunk}": partial(plain.at_once, chunk=chunk) for chunk in chunks},
        devices=devices,
        budget=Budget(memory=1),
        assumed=Assumptions(trips=0),
    )


def cases() -> Iterator[Planned]:
    yield _layer("decay for each head", (8, 4096, 64, 64), 1, 128, (1, 8))
    yield _layer("decay for each head", (8, 4096, 16, 128), 16, 128)
    yield _layer("decay for each head", (1, 32_768, 4, 64), 4, 64)
    yield _layer("decay for each feature", (8, 4096, 8, 256), 8, 128)
    yield _layer("delta rule", (8, 4096, 32, 128), 16, 128, (1, 8))
    yield _layer("delta rule", (1, 32_768, 4, 128), 4, 128)
    yield _layer("delta rule, decay for each feature", (4, 4096, 32, 128), 32, 128)
