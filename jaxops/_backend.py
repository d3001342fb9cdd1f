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
        branch_scatters: The same for products by index, whose careful form is several scatters.
        max_drops_nan: XLA's CPU library loses NaN in the maximum of a large array, so it has to be looked for.
        fuse_counts: Count along the last axis with a variadic reduce, the only long reduction that XLA's CPU compiler
            fuses with the comparison before it.
        two_pass_argmax: Find the extreme and then its position; the one-pass form does not vectorise on a CPU.
        product_block: How many mantissas are multiplied between renormalisations; 128 of them cannot overflow.
        blocked_cumsum: Add up blocks as `cumprod` multiplies them, rather than by XLA's own scan.
        sequential_carries: Pass a running product from block to block in a loop, rather than through a tree.
    """

    branch_reductions: bool
    branch_scatters: bool
    max_drops_nan: bool
    fuse_counts: bool
    two_pass_argmax: bool
    product_block: int
    scan_block: int
    blocked_cumsum: bool
    sequential_carries: bool


CPU = Tuning(
    branch_reductions=True,
    branch_scatters=True,
    max_drops_nan=True,
    fuse_counts=True,
    two_pass_argmax=True,
    product_block=32,
    scan_block=16,
    blocked_cumsum=True,
    sequential_carries=True,
)
ACCELERATOR = Tuning(
    branch_reductions=False,
    branch_scatters=True,
    max_drops_nan=False,
    fuse_counts=False,
    two_pass_argmax=False,
    product_block=128,
    scan_block=8,
    blocked_cumsum=False,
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

    def on(tuning: Tuning) -> Callable[[], T]:
        def branch() -> T:
            with forced(tuning):  # so that nested choices are not traced for both backends again
                return function(tuning)

        return branch

    return lax.platform_dependent(cpu=on(CPU), default=on(ACCELERATOR))


def shortcut(safe: Array, plain: Callable[[], T], careful: Callable[[], T], *, scatters: bool = False) -> T:
    """Return `careful()`; or, where a branch pays and `safe` holds everywhere, the equal but cheaper `plain()`."""

    def run(tuning: Tuning) -> T:
        if tuning.branch_scatters if scatters else tuning.branch_reductions:
            return lax.cond(_everywhere(safe), plain, careful)
        return careful()

    return tuned(run)


@jax.custom_batching.custom_vmap
def _everywhere(mask: Array) -> Array:
    """`mask.all()`, over the batch of a vmap too: on a batched predicate, `cond` would run both branches."""
    return jnp.all(mask)


_everywhere.def_vmap(lambda size, batched, mask: (_everywhere(mask), False))
