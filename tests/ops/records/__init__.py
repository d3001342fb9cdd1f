"""A record of each public op, in a file for its family. The generic tests and the benchmarks run over all of them.

Nothing here imports pytest or, until it is timed, PyTorch or Optax.
"""

from tests.ops.records import (
    activation,
    arg_extreme,
    attention,
    conv,
    ctc,
    distance,
    gather,
    graph,
    linalg,
    loss,
    magnitude,
    matrix,
    normalise,
    pool,
    reduce,
    scan,
    scatter,
    segment,
    softmax,
    sparse,
    tile,
)

_FAMILIES = (tile, matrix, reduce, magnitude, arg_extreme, scan, scatter, gather, segment, sparse)
_FAMILIES += (softmax, activation, normalise, attention, loss, ctc, pool, conv, graph, distance, linalg)
RECORDS = tuple(record for family in _FAMILIES for record in family.RECORDS)
BY_NAME = {record.title: record for record in RECORDS}
