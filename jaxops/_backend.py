"""The one place where the ops choose between formulations and block sizes, by backend.

The choice is made when a program is lowered, so an exported program is tuned for the platform it is exported for.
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
)

_forced = jax.make_user_context(None)


def forced(tuning: Tuning) -> contextlib.AbstractContextManager[None]:
    """Use `tuning` on every backend in a block, to test or time it there."""
    return _forced(tuning)


def tuned(function: Callable[[Tuning], T]) -> T:
    """Call `function` with the tuning of the backend that the program turns out to run on."""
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
