"""The block sizes and formulations of t-SNE, for each kind of backend."""

import contextlib
from typing import NamedTuple

import jax


class Tuning(NamedTuple):
    """A CPU wants loops over blocks that fit its cache; an accelerator wants few, large kernels.

    Attributes:
        tile: Elements in the largest temporary of an element-wise loop body.
        distance_tile: Elements in one block of distances of the neighbour search.
        fft_tile: Elements in one FFT call. From 2**15 on, XLA's CPU FFT uses a number of threads that varies between
            runs, and its rounding varies with it.
        step_work: Roughly how many edges or pairs one compiled call handles before the host has its turn.
        exact_search_rows: Up to here, building an index costs more than it saves.
        exact_repulsion_rows: Up to here, summing over all pairs beats approximating.
        tree_lanes: Groups of points that walk the Barnes-Hut tree in lockstep.
        top_k_group: Distances are first cut down by the minimum of this many, where `top_k` amounts to a full sort.
        doubling_scan_size: Up to here, a running sum is a loop of shifted sums, which compiles far faster than XLA's.
        sorts_fast: Whether to rank by sorting. XLA's CPU sort is slower than a sequential counting pass.
        host_threads: Whether to issue independent calls from several threads. XLA's CPU `top_k` uses one core.
    """

    tile: int
    distance_tile: int
    fft_tile: int
    step_work: int
    exact_search_rows: int
    exact_repulsion_rows: int
    tree_lanes: int
    top_k_group: int
    doubling_scan_size: int
    sorts_fast: bool
    host_threads: bool


CPU = Tuning(
    tile=2**17,
    distance_tile=2**21,
    fft_tile=2**15 - 1,
    step_work=2**26,
    exact_search_rows=20_000,
    exact_repulsion_rows=2_000,
    tree_lanes=2**9,
    top_k_group=1,
    doubling_scan_size=2**20,
    sorts_fast=False,
    host_threads=True,
)
ACCELERATOR = Tuning(
    tile=2**28,
    distance_tile=2**27,
    fft_tile=2**28,
    step_work=2**32,
    exact_search_rows=30_000,
    exact_repulsion_rows=10_000,
    tree_lanes=2**20,
    top_k_group=8,
    doubling_scan_size=0,
    sorts_fast=True,
    host_threads=False,
)

# A user context is part of jit's cache key, so programs compiled under one tuning are not reused under another.
_chosen = jax.make_user_context(None)


def current() -> Tuning:
    device = jax.default_device.value
    platform = getattr(device, "platform", device) or jax.default_backend()
    return _chosen.value or (CPU if platform == "cpu" else ACCELERATOR)


def using(tuning: Tuning) -> contextlib.AbstractContextManager[None]:
    return _chosen(tuning)
