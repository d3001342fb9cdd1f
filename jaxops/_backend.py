"""The one place where formulations and block sizes are chosen by backend.

A CPU wants loops over blocks that fit its cache; an accelerator wants few, large kernels.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Tuning:
    """How the kernels are written for one kind of backend. Every choice computes the same values, up to rounding.

    Attributes:
        branch_reductions: Try the plain form of a reduction and repeat it carefully only if it left the float range.
            On an accelerator a branch waits for the host, while the careful form costs little more than its loads.
        scales_side_by_side: Sum squares at every scale in one pass, rather than again at the one that is needed.
        subtract_by_adding: Scatter the negated updates; a GPU has an atomic addition but no atomic subtraction.
        max_drops_nan: XLA's CPU library loses NaN in the maximum of a large array, so it has to be looked for.
        fuse_counts: Count along the last axis with a variadic reduce, the only long reduction that XLA's CPU compiler
            fuses with the comparison before it.
        two_pass_argmax: Along any axis but the last, find the extreme and then its position; one pass is slow on a CPU.
        unrolled_copies: Up to how many tiles are added one by one; XLA's CPU library sums a few large ones slowly.
        product_block: How many mantissas are multiplied between renormalisations; 128 of them cannot overflow.
        scan_block: How many steps of a scan are unrolled into one elementwise pass.
        sequential_carries: Pass a running product from block to block in a loop, rather than through a tree.
        scalar_loops: Count and rank in loops over single elements, which XLA compiles to native code on a CPU, rather
            than by sorting, which it does slowly there.

    Attributes for t-SNE:
        tile: Elements in the largest temporary of an element-wise loop body.
        distance_tile: Elements in one block of distances of the neighbour search.
        fft_tile: Elements in one FFT call. From 2**15 on, XLA's CPU FFT uses a number of threads that varies between
            runs, and its rounding varies with it.
        step_work: Roughly how many edges or pairs one compiled call handles before the host has its turn.
        exact_search_rows: Up to here, building an index costs more than it saves.
        exact_repulsion_rows: Up to here, summing over all pairs beats approximating.
        tree_lanes: Groups of points that walk the Barnes-Hut tree in lockstep.
        top_k_group: Distances are first cut down by the minimum of this many, where `top_k` amounts to a full sort.
        host_threads: Whether to issue independent calls from several threads. XLA's CPU `top_k` uses one core.
    """

    branch_reductions: bool
    scales_side_by_side: bool
    subtract_by_adding: bool
    max_drops_nan: bool
    fuse_counts: bool
    two_pass_argmax: bool
    unrolled_copies: int
    product_block: int
    scan_block: int
    sequential_carries: bool
    scalar_loops: bool
    tile: int
    distance_tile: int
    fft_tile: int
    step_work: int
    exact_search_rows: int
    exact_repulsion_rows: int
    tree_lanes: int
    top_k_group: int
    host_threads: bool


CPU = Tuning(
    branch_reductions=True,
    scales_side_by_side=False,
    subtract_by_adding=False,
    max_drops_nan=True,
    fuse_counts=True,
    two_pass_argmax=True,
    unrolled_copies=32,
    product_block=32,
    scan_block=8,
    sequential_carries=True,
    scalar_loops=True,
    tile=2**17,
    distance_tile=2**21,
    fft_tile=2**15 - 1,
    step_work=2**26,
    exact_search_rows=20_000,
    exact_repulsion_rows=2_000,
    tree_lanes=2**9,
    top_k_group=1,
    host_threads=True,
)
ACCELERATOR = Tuning(
    branch_reductions=False,
    scales_side_by_side=True,
    subtract_by_adding=True,
    max_drops_nan=False,
    fuse_counts=False,
    two_pass_argmax=False,
    unrolled_copies=0,
    product_block=128,
    scan_block=8,
    sequential_carries=False,
    scalar_loops=False,
    tile=2**28,
    distance_tile=2**27,
    fft_tile=2**28,
    step_work=2**32,
    exact_search_rows=30_000,
    exact_repulsion_rows=10_000,
    tree_lanes=2**20,
    top_k_group=8,
    host_threads=False,
)

# A user context is part of jit's cache key, so programs compiled under one tuning are not reused under another.
_forced = jax.make_user_context(None)


def forced(tuning: Tuning) -> contextlib.AbstractContextManager[None]:
    """Use `tuning` on every backend in a block, to test or time it there."""
    return _forced(tuning)


def current() -> Tuning:
    """The tuning of the default device, for choices that set shapes or steer the host and so cannot wait."""
    device = jax.default_device.value
    platform = getattr(device, "platform", device) or jax.default_backend()
    return _forced.value or (CPU if platform == "cpu" else ACCELERATOR)


def tuned(function: Callable[[Tuning], T]) -> T:
    """Call `function` with the tuning of the platform that the program is lowered or exported for."""
    if _forced.value is not None:
        return function(_forced.value)

    return lax.platform_dependent(cpu=lambda: function(CPU), default=lambda: function(ACCELERATOR))


def shortcut(safe: Array, plain: Callable[[], T], careful: Callable[[], T], *, scatters: bool = False) -> T:
    """Return `careful()`; or, where a branch pays and `safe` holds everywhere, the equal but cheaper `plain()`.

    A branch pays on every backend if the careful form takes several `scatters`.
    """

    def allowed(tuning: Tuning) -> Array:
        return jnp.asarray(scatters or tuning.branch_reductions)

    # Where branching is not allowed the predicate is a constant, and XLA keeps only the careful form.
    return lax.cond(tuned(allowed) & _everywhere(safe), plain, careful)


@jax.custom_batching.custom_vmap
def _everywhere(mask: Array) -> Array:
    """`mask.all()`, over the batch of a vmap too: on a batched predicate, `cond` would run both branches."""
    return jnp.all(mask)


_everywhere.def_vmap(lambda size, batched, mask: (_everywhere(mask), False))
