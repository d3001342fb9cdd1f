"""Mamba's selective scan and its causal convolution, at the sizes of its models of 130M and 2.8B parameters."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from benchmarks.case import times
from benchmarks.cases import mamba
from benchmarks.plain import mamba as plain
from benchmarks.plans import draws
from benchmarks.plans.case import Budget, Like, Planned
from benchmarks.plans.plan import Assumptions

_SCANS = {
    "associative": plain.associative,
    "associative chunks": partial(plain.associative, chunk=128),
    "unrolled steps": partial(plain.stepwise, chunk=32, unroll=8),
}
_SUMS = {"slices": plain.conv_by_slices, "shifts": plain.conv_by_shifts}
_FLOAT32_SUMS = (
    "the taps' gradients are summed in float32, and plain JAX's in bfloat16; one kernel for all taps plans better, but "
    "is slower on the card"
)


def _documents(*shape: int) -> Like:
    return Like(shape, "int32", batch=0, draw=draws.places(700))


def _scan(batch: int, length: int, channels: int, *, documents: bool = False, **more) -> Planned:
    x, b = Like((batch, length, channels), batch=0), Like((batch, length, 16), batch=0)
    dt, a = replace(x, draw=draws.between(0.001, 0.1)), Like((channels, 16), "float32", draw=draws.between(-16.0, -1.0))
    arrays = [x, dt, a, b, b] + [_documents(batch, length)] * documents
    title = f"selective_scan, {times(*x.shape, 16)}" + ", documents" * documents
    more |= {"budget": Budget(memory=1), "assumed": Assumptions(trips=0)}
    return Planned(title, "selective_scan", arrays, mamba.scan, _SCANS, **more)


def _conv(*shape: int, dtype: str = "bfloat16", documents: bool = False) -> Planned:
    arrays = [Like(shape, dtype, batch=0), Like((4, shape[-1]), dtype), Like(shape[-1:], dtype)]
    arrays += [_documents(*shape[:-1])] * documents
    title = f"causal_conv, {times(*shape)}, {dtype}" + ", documents" * documents
    rivals = _SUMS if documents else _SUMS | {"lax.conv": plain.conv_by_lax}
    budget = Budget(memory=1) if dtype == "float32" else Budget(2.05, _FLOAT32_SUMS, memory=1)
    return Planned(title, "causal_conv", arrays, mamba.conv, rivals, budget=budget)


def cases() -> Iterator[Planned]:
    yield from (_scan(8, 2048, 5120), _scan(1, 8192, 1536, documents=True, devices=(1,)))
    yield from (_conv(8, 2048, 5120), _conv(8, 2048, 5120, documents=True), _conv(8, 2048, 5120, dtype="float32"))
