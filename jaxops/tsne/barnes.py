"""The Barnes-Hut ops under the name of the algorithm that they serve. They are the functions of `jaxops`."""

from jaxops.ops._bp import barnes_edge_forces_bp, barnes_symmetrized_bp
from jaxops.ops.sparse import (
    barnes_edge_forces,
    barnes_gains,
    barnes_row_count,
    barnes_symmetrized,
    cell_contains,
)

__all__ = [
    "barnes_edge_forces",
    "barnes_edge_forces_bp",
    "barnes_gains",
    "barnes_row_count",
    "barnes_symmetrized",
    "barnes_symmetrized_bp",
    "cell_contains",
]
