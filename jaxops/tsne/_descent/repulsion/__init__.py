"""The repulsion between the points of a map, and the choice of a method for it.

Every method returns Z, the sum of w over all pairs, and the force on each point, which is -1/4 of Z's gradient.
"""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from jaxops._core.backend import ByBackend
from jaxops._numerics.basics import iota
from jaxops.tsne._descent.repulsion import exact, grid, tree
from jaxops.tsne._input.options import Forces
from jaxops.tsne._shards import Shards

# Up to here, summing over all pairs beats approximating.
_EXACT_ROWS = ByBackend(cpu=2_304, accelerator=10_000)
# The map of a curve or a strip may be this many times as long as a round one is wide.
_LONG = 2.5


def usual_extent(n: Any, dimensions: int) -> Any:
    """The extent that a map of n points seldom exceeds. `n` may be traced."""
    return (150 + 0.53 * n**0.5) * (4 if dimensions == 1 else 1)


@dataclasses.dataclass(frozen=True)
class Repulsion:
    """A method and its settings, static under jit.

    Attributes:
        reach: For "fft", the largest extent to compile for. If it is finite, the caller must check `handles`.
            Otherwise a map too large for every grid goes to the tree.
    """

    method: str
    dof: float
    angle: float
    reach: float = math.inf

    @classmethod
    def choose(cls, forces: Forces, shape: tuple[int, ...]) -> "Repulsion":
        (n, dimensions), method = shape, forces.method
        if method == "auto":
            # The tree costs more than the grid, so it takes over later.
            few = n <= _EXACT_ROWS.now() * (1 if dimensions < 3 else 3)
            method = "exact" if few or dimensions > 3 else "fft" if dimensions < 3 else "barnes_hut"
        return cls(method, forces.dof, forces.angle)

    def work(self, n: int) -> int:
        """Roughly the cost of one evaluation, counted in pairs of the exact sum."""
        return {"exact": n * n, "fft": 50 * n + 2**21, "barnes_hut": 2000 * n}[self.method]

    def tiers(self, shape: tuple[int, ...]) -> tuple["Repulsion", ...]:
        """Versions for ever larger maps. The first compile and run faster, since they have small grids and no tree."""
        reaches = (usual_extent(*shape), _LONG * usual_extent(*shape)) if self.method == "fft" else ()
        return *(dataclasses.replace(self, reach=reach) for reach in reaches), self

    def _grids(self, y: Array) -> tuple[grid.Grid, ...]:
        return grid.ladder(y.shape[1], self.dof, self.reach)

    def _fits(self, y: Array) -> Array:
        # NaN passes, so that it reaches the gradient at once.
        return ~(grid.bounds(y)[1].max() > self._grids(y)[-1].reach)

    def handles(self, y: Array) -> Array:
        return self._fits(y) if self.reach < math.inf else jnp.bool_(True)

    def __call__(self, y: Array, shards: Shards, count: Array | None = None) -> tuple[Array, Array]:
        """Rows from `count` on are padding. They must lie within the map, and their forces mean nothing."""
        rows = len(y) if count is None else count
        real = iota(len(y)) < rows

        def on_grid(y: Array, real: Array) -> tuple[Array, Array]:
            return grid.repulsion(y, real, self.dof, shards, self._grids(y))

        def in_tree(y: Array, real: Array) -> tuple[Array, Array]:
            return tree.repulsion(y, real, self.dof, shards, self.angle)

        if self.method == "exact":
            return exact.repulsion(y, rows, self.dof, shards)
        if self.method == "barnes_hut":
            return in_tree(y, real)
        if self.reach < math.inf:
            return on_grid(y, real)
        # Plain vmap would run every branch, the largest grid and the tree included, for every member of the batch.
        return sequential_vmap(lambda y, real: lax.cond(self._fits(y), on_grid, in_tree, y, real))(y, real)
