"""Keeps pickles loading. A pickle names each class by its module, so this supplies the names that are gone.

Pickles also name these classes, which must stay importable. A field that is added to one needs a default.

    jaxops._numerics.chunking   Chunks
    _input                      graph.Neighbors, options.Recipe, schedule.Schedule, space.Space
    _neighbors                  Neighbors
    _affinities                 Affinities
    _descent                    Schedule, State, repulsion.Repulsion, run.Run
    _shards, _result            Shards, Result
    _estimator                  TSNE
"""

import sys

from jaxops._numerics import chunking
from jaxops.tsne import _descent
from jaxops.tsne._descent import repulsion, run
from jaxops.tsne._input import space


class _Unused(tuple[object, ...]):
    """Stands in for the course of a pickled run, a named tuple that `Run` discards and derives anew."""

    def __new__(cls, *fields: object) -> "_Unused":
        return super().__new__(cls)


# Pickles from the time of format 1.
for _name, _module in {"_chunks": chunking, "_repulsion": repulsion, "_run": run, "_space": space}.items():
    sys.modules[f"jaxops.tsne.{_name}"] = _module

# Pickles from the time of format 2.
vars(_descent)["Course"] = _Unused
