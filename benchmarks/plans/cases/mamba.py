"""Mamba's selective scan and its causal convolution, at the sizes of its models of 130M and 2.8B parameters."""

from collections.abc import Iterator
from functools import partial

from benchmarks.case import times
from benchmarks.cases import mamba
from benchmarks.plain import mamba as plain
from benchmarks.plans.case import Budget, Like, Planned
from benchmarks.plans.plan import Assumptions

_SCANS = {
    "associative": plain.associative,
    "associative chunks": partial(plain.associative, chunk=128),
    "unrolled steps": partial(plain.stepwise, chunk=32, unroll=8),
}
_SUMS = {"slices": plain.conv_by_slices, "shifts": plain.conv_by_shifts}
_FLOAT32_SUMS = (
    "the taps' gradients are summed in float32, which takes a second kernel; plain JAX sums them in bfloat16"
)


def _scan(batch: int, length: int, channels: int, *, documents: bool = False, **more) -> Planned:
    x, b = Like((batch, length, channels), batch=0), Like((batch, length, 16), batch=0)
    arrays = [x, x, Like((channels, 16), "float32"), b, b] + [Like((batch, length), "int32", batch=0)] * documents
    title = f"selective_scan, {times(*x.shape, 16)}" + ", documents" * documents
    more |= {"budget": Budget(memory=1), "assumed": Assumptions(trips=0)}
    return Planned(title, "selective_scan", arrays, mamba.scan, _SCANS, **more)


def _conv(*shape: int, dtype: str = "bfloat16", documents: bool = False) -> Planned:
    arrays = [Like(shape, dtype, batch=0), Like((4, shape[-1]), dtype), Like(shape[-1:], dtype)]
    arrays += [Like(shape[:-1], "int32", batch=0)] * documents
    title = f"causal_conv, {times(*shape)}, {dtype}" + ", documents" * documents
    rivals = _SUMS if documents else _SUMS | {"lax.conv": plain.conv_by_lax}
    budget = Budget(memory=1) if dtype == "float32" else Budget(1.55, _FLOAT32_SUMS, memory=1)
    return Planned(title, "causal_conv", arrays, mamba.conv, rivals, budget=budget)


def cases() -> Iterator[Planned]:
    yield from (_scan(8, 2048, 5120), _scan(1, 8192, 1536, documents=True, devices=(1,)))
    yield from (_conv(8, 2048, 5120), _conv(8, 2048, 5120, documents=True), _conv(8, 2048, 5120, dtype="float32"))
