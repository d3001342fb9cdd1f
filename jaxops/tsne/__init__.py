"""t-SNE in JAX: `embed` does it all, and each stage also stands alone."""

from typing import TYPE_CHECKING, Any

from jaxops.tsne import barnes as barnes
from jaxops.tsne._affinities import Affinities, affinities
from jaxops.tsne._descent import Schedule
from jaxops.tsne._embed import embed
from jaxops.tsne._functional import kl_divergence, optimize
from jaxops.tsne._neighbors import Neighbors, nearest_neighbors
from jaxops.tsne._result import Result, load

if TYPE_CHECKING:
    from jaxops.tsne._estimator import TSNE as TSNE

# TSNE is left out, so that `import *` works without scikit-learn.
__all__ = [
    "Affinities",
    "Neighbors",
    "Result",
    "Schedule",
    "affinities",
    "embed",
    "kl_divergence",
    "load",
    "nearest_neighbors",
    "optimize",
]


def __getattr__(name: str) -> Any:
    if name != "TSNE":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from jaxops.tsne._estimator import TSNE

    return TSNE
