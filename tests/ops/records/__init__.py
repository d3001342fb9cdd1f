"""A record of each public op, in a file for its family. The generic tests run over all of them."""

from benchmarks.cases import tagged
from tests.ops.records import (
    activation,
    arg_extreme,
    attention,
    conv,
    ctc,
    distance,
    divergence,
    experts,
    gather,
    graph,
    linalg,
    linear_attention,
    log_probs,
    loss,
    magnitude,
    mamba,
    matrix,
    normalise,
    pool,
    reduce,
    rope,
    scan,
    scatter,
    segment,
    softmax,
    sparse,
    tile,
)

_FAMILIES = (tile, matrix, reduce, magnitude, arg_extreme, scan, scatter, gather, segment, sparse)
_FAMILIES += (softmax, activation, normalise, attention, loss, ctc, pool, conv, graph, distance, linalg)
_FAMILIES += (rope, log_probs, divergence, experts, mamba, linear_attention)
RECORDS = tuple(record for family in _FAMILIES for record in family.RECORDS)
BY_NAME = {record.title: record for record in RECORDS}


def record_of(case):
    """The record that judges an op's timed case: the one with the case's label, or else the op's first."""
    return BY_NAME.get(case.title.replace(", ", " ")) or next(record for record in RECORDS if record.name == case.op)


def timed(record):
    """The record's first timed case in the benchmarks, which is a large call beside plain JAX, or None."""
    return next((case for case in tagged("op") if case.op == record.name and record_of(case) is record), None)
