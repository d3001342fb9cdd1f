"""Choices by backend. Each stands beside the code that it steers.

A CPU wants loops over blocks that fit its cache; an accelerator wants few, large kernels.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Generic, Literal, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

from jaxops._core.context import Setting
from jaxops._core.sealed import seal
from jaxops._core.sharding import vary_like

T = TypeVar("T")
R = TypeVar("R")
Kind = Literal["cpu", "accelerator"]

_forced = Setting[Kind | None](None)


def forced(kind: Kind | None) -> contextlib.AbstractContextManager[None]:
    """Make the choices of one kind of backend on every backend in a block, to test or time them there."""
    return _forced(kind)


def kind() -> Kind | None:
    """The one that is forced, if any."""
    return _forced.value


@dataclasses.dataclass(frozen=True)
class ByBackend(Generic[T]):
    """A block size, a flag or a formulation for each kind of backend. Both give the same results, up to rounding."""

    cpu: T
    accelerator: T

    def apply(self, function: Callable[[T], R]) -> R:
        """Call `function` with the choice of the platform that the program is lowered or exported for."""
        if _forced.value is not None:
            return function(getattr(self, _forced.value))
        return lax.platform_dependent(cpu=lambda: function(self.cpu), default=lambda: function(self.accelerator))

    def now(self) -> T:
        """The choice of the default device, for one that sets shapes or steers the host and so cannot wait."""
        device = jax.default_device.value
        platform = getattr(device, "platform", device) or jax.default_backend()
        return self.cpu if (_forced.value or platform) == "cpu" else self.accelerator


# On an accelerator a branch waits for the host, while a careful reduction costs little more than its loads.
_BRANCHES = ByBackend(cpu=True, accelerator=False)


def shortcut(safe: Array, plain: Callable[[], T], careful: Callable[[], T], *, costly: bool = False) -> T:
    """Return `careful()`; or, where a branch pays and `safe` holds everywhere, the equal but cheaper `plain()`.

    A branch pays on every backend if the careful form is `costly`, as several scatters are.
    """
    # Where branching is not allowed the predicate is a constant, and XLA keeps only the careful form.
    allowed = _BRANCHES.apply(lambda branches: jnp.asarray(costly or branches))
    return lax.cond(allowed & _everywhere(safe), plain, careful)


def apart(function: Callable[[Array], Array], x: Array) -> Array:
    """Return `function(x)`. On a CPU, `x` and the result are stored, and nothing between is shared with other code.

    XLA's CPU backend would repeat a long elementwise expression for each of its uses, and store the parts that it has
    in common with another. A barrier is gone by the time that it fuses, but it never looks through a branch.
    """
    traced = jax.jit(function)

    def never(x: Array) -> Array:
        result = traced.eval_shape(x)
        return vary_like(jnp.zeros(result.shape, result.dtype), x)

    return _BRANCHES.apply(lambda cpu: lax.cond(lax.optimization_barrier(True), traced, never, x) if cpu else traced(x))


def in_order(x: Array) -> Array:
    """`x`, for a loop that reads some slices of it. For a product, XLA's GPU backend would transpose it all first."""

    def constrained(x: Array) -> list[Array]:
        layout = Layout(tuple(range(x.ndim)))
        return [lax.platform_dependent(x, cuda=lambda x: with_layout_constraint(x, layout), default=lambda x: x)]

    return seal("in_order", constrained, [x], [True], lambda x: [x]).exported_as(lambda x: [x])(x)[0]


@jax.custom_batching.custom_vmap
def _everywhere(mask: Array) -> Array:
    """`mask.all()`, over the batch of a vmap too: on a batched predicate, `cond` would run both branches."""
    return jnp.all(mask)


_everywhere.def_vmap(lambda size, batched, mask: (_everywhere(mask), False))
