"""Mamba's selective scan, and the causal convolution."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import jaxops
from benchmarks.case import Case, fixed, normal, op, times
from benchmarks.libraries import torch
from benchmarks.plain import mamba as plain

_TAPS = 4
_DOCUMENT = 100  # the mean length of one


def scan(x, dt, a, b, c, segment_ids=None):
    return jaxops.selective_scan(x, dt, a, b, c, segment_ids=segment_ids)[0]


def conv(x, kernel, bias, segment_ids=None):
    return jaxops.causal_conv(x, kernel, bias, segment_ids=segment_ids)[0]


def _scan_arrays(rng, *shape: int) -> list[np.ndarray]:
    """Step sizes and rates as Mamba initialises them."""
    *steps, channels, states = shape
    dt = np.exp(-2.3 - 4.6 * rng.random((*steps, channels), np.float32))
    a = -np.tile(np.arange(1, states + 1, dtype=np.float32), (channels, 1))
    return [normal(rng, *steps, channels), dt, a, normal(rng, *steps, states), normal(rng, *steps, states)]


def _conv_arrays(rng, *shape: int) -> list[np.ndarray]:
    return [normal(rng, *shape), normal(rng, _TAPS, shape[-1]), normal(rng, shape[-1])]


def _peer_scan(x, dt, a, b, c, initial):
    state, out = initial, []
    for x_t, dt_t, b_t, c_t in zip(*(y.unbind(-2) for y in (x, dt, b, c)), strict=True):
        state = (dt_t[..., None] * a).exp() * state + (dt_t * x_t)[..., None] * b_t[..., None, :]
        out.append((state @ c_t[..., None])[..., 0])
    return torch().stack(out, -2)


def _peer_conv(x, kernel, bias, initial):
    return torch().nn.functional.conv1d(torch().cat([initial, x], -2).mT, kernel.T[:, None], bias, groups=len(bias)).mT


def _ops() -> Iterator[Case]:
    def scanned(rng, elements):
        """The states of all steps have that many elements."""
        batch = elements // 1024 // (length := min(512, elements // 2048))
        return [*_scan_arrays(rng, batch, length, 64, 16), normal(rng, batch, 64, 16)], {}

    def convolved(rng, elements):
        batch = elements // 512 // (length := min(512, elements // 1024))
        return [*_conv_arrays(rng, batch, length, 512), normal(rng, batch, _TAPS - 1, 512)], {}

    def plain_scan(x, dt, a, b, c, initial):
        return plain.usual(x, dt, a, b, c, initial=initial)

    def plain_conv(x, kernel, bias, initial):
        return plain.conv_continued(x, kernel, bias, initial)[0]

    yield op("selective_scan", scanned, plain_scan, _peer_scan, last="initial", output=0)
    yield op("causal_conv", convolved, plain_conv, _peer_conv, last="initial", output=0)


def _packed(arrays: Callable, shape: tuple[int, ...], documents: bool) -> Callable:
    def with_ids(rng):
        given = arrays(rng, *shape)
        return given + [(rng.random(given[0].shape[:-1]) < 1 / _DOCUMENT).cumsum(-1, np.int32)] * documents

    return with_ids


def _scan(*shape: int, documents: bool = False, usual: bool = True) -> Case:
    title = f"selective_scan, {times(*shape)}" + ", documents" * documents
    tuned = [partial(plain.stepwise, chunk=32), *[plain.stepwise] * usual]
    arrays = _packed(_scan_arrays, shape, documents)
    return fixed(title, "mamba", arrays, scan, plain.usual if usual else None, tuned=tuned)


def _conv(*shape: int, documents: bool = False) -> Case:
    title = f"causal_conv, {times(*shape)}" + ", documents" * documents
    arrays, sums = _packed(_conv_arrays, shape, documents), [plain.conv_by_slices, plain.conv_by_shifts]
    return fixed(title, "mamba", arrays, conv, sums[0] if documents else plain.conv_by_lax, tuned=sums)


def _one_token(batch: int, channels: int = 1536, states: int = 16) -> Iterator[Case]:
    def continued(function):
        return lambda *arrays: function(*arrays[:-1], initial=arrays[-1])

    yield fixed(
        f"selective_scan, {times(batch, channels, states)}",
        "one-token",
        lambda rng: [*_scan_arrays(rng, batch, 1, channels, states), normal(rng, batch, channels, states)],
        continued(jaxops.selective_scan),
        [plain.one_step, partial(plain.one_step, product=True)],
    )
    yield fixed(
        f"causal_conv, {times(batch, channels)}",
        "one-token",
        lambda rng: [*_conv_arrays(rng, batch, 1, channels), normal(rng, batch, _TAPS - 1, channels)],
        continued(jaxops.causal_conv),
        plain.conv_continued,
    )


def cases() -> Iterator[Case]:
    yield from _ops()
    yield from (_scan(2048, 512, 16), _scan(20_480, 512, 16, usual=False), _scan(2048, 512, 16, documents=True))
    yield _scan(4, 256, 1536, 16)
    yield from (_conv(4, 512, 1536), _conv(4, 512, 1536, documents=True))
    yield from (*_one_token(1), *_one_token(16))
