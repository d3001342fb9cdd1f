"""t-SNE in JAX: `embed` does it all, and each stage also stands alone.

Data flow down these stages, and each imports only from those before it:

    _input        arguments -> checked values          Neighbors, Schedule
    _neighbors    points -> each row's nearest rows    nearest_neighbors
    _affinities   neighbours -> the matrix P           affinities, Affinities
    _start        P, points or a seed -> the first map
    _descent      P and a map -> a better map

On top of them, in the same order:

    _divergence   the loss as an op, with its gradient rule
    _functional   the loss and the descent under jit   kl_divergence, optimize
    _storage      a run <-> a file
    _result       a run, as users hold it              Result, load
    _embed        all the stages in one call           embed
    _estimator    the same for scikit-learn            TSNE

Every public function begins by handing its arguments to `_input`. What comes after takes checked values.
For a small table, `_host` has NumPy run the stages before the descent.
"""

from typing import TYPE_CHECKING

from jaxops.tsne import _moved as _moved
from jaxops.tsne import barnes as barnes
from jaxops.tsne._affinities import Affinities, affinities
from jaxops.tsne._embed import embed
from jaxops.tsne._functional import kl_divergence, optimize
from jaxops.tsne._input.graph import Neighbors
from jaxops.tsne._input.schedule import Schedule
from jaxops.tsne._neighbors import nearest_neighbors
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


def __getattr__(name: str) -> type:
    if name != "TSNE":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from jaxops.tsne._estimator import TSNE

    return TSNE
