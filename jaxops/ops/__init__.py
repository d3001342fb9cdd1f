"""The public ops, a module for each family: their signatures, their docstrings and their plans.

Importing a family declares its ops, which is what gives them their names in `jaxops`.
"""

from jaxops.ops import gather, matrix, norm, normalise, position, reduce, scan, scatter, segment, softmax, sparse, tile

__all__ = [
    "gather",
    "matrix",
    "norm",
    "normalise",
    "position",
    "reduce",
    "scan",
    "scatter",
    "segment",
    "softmax",
    "sparse",
    "tile",
]
