"""The repulsion between the points of a map, and the choice of a method for it.

Every method returns Z, the sum of w over all pairs, and the force on each point, which is -1/4 of Z's gradient.
"""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from jaxops._core.backend import ByBackend
from jaxops.tsne._descent.repulsion import exact, grid, tree
from jaxops.tsne._input.options import Forces
from jaxops.tsne._shards import Shards

# Up to here, summing over all pairs beats approximating.
_EXACT_ROWS = ByBackend(cpu=2_000, accelerator=10_000)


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

    def for_usual_maps(self, n: int) -> "Repulsion":
        """A version that compiles faster, by leaving out the tree and the grids that a map of n points seldom needs."""
        reach = max(100 + 0.6 * math.sqrt(n), 200)
        return dataclasses.replace(self, reach=reach) if self.method == "fft" else self

    def _grids(self, y: Array) -> tuple[grid.Grid, ...]:
        return grid.ladder(y.shape[1], self.dof, self.reach)

    def _fits(self, y: Array) -> Array:
        return grid.level(y, self._grids(y)) < len(self._grids(y))

    def handles(self, y: Array) -> Array:
        return self._fits(y) if self.reach < math.inf else jnp.bool_(True)

    def __call__(self, y: Array, shards: Shards) -> tuple[Array, Array]:
        def on_grid(y: Array) -> tuple[Array, Array]:
            return grid.repulsion(y, self.dof, shards, self._grids(y))

        def in_tree(y: Array) -> tuple[Array, Array]:
            return tree.repulsion(y, self.dof, shards, self.angle)

        if self.method == "exact":
            return exact.repulsion(y, self.dof, shards)
        if self.method == "barnes_hut":
            return in_tree(y)
        if self.reach < math.inf:
            return on_grid(y)
        # Plain vmap would run every branch, the largest grid and the tree included, for every member of the batch.
        return sequential_vmap(lambda y: lax.cond(self._fits(y), on_grid, in_tree, y))(y)
