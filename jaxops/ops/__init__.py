"""The public ops, a module for each family: their signatures, their docstrings and their plans.

Importing a family declares its ops, which is what gives them their names in `jaxops`.
"""

from jaxops.ops import (  # noqa: F401
    activation,
    arg_extreme,
    attention,
    clip,
    conv,
    ctc,
    distance,
    gather,
    graph,
    linalg,
    linear_loss,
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
