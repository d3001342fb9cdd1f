"""Keeps pickles loading. A pickle names each class by its module, and those of release 0.1.0 name these too.

They also name `_neighbors.Neighbors`, `_affinities.Affinities`, `_descent.Schedule`, `_descent.State`,
`_shards.Shards`, `_result.Result` and `_estimator.TSNE`, which must stay importable.
"""

import sys

from jaxops._numerics import chunking
from jaxops.tsne._descent import repulsion, run
from jaxops.tsne._input import space

for _name, _module in {"_chunks": chunking, "_repulsion": repulsion, "_run": run, "_space": space}.items():
    sys.modules[f"jaxops.tsne.{_name}"] = _module
