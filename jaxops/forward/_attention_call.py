"""What the kernels and the rules of attention are given."""

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from jax import Array, lax

from jaxops._core.closure import Closure
from jaxops._core.convert import Tree


class Inputs(NamedTuple):
    """The arrays of a call, with any number of batch axes. `bias` and the masks have as many axes as `query`.

    Attributes:
        dropout_key: For the tiles it becomes random bits: a pair, for the queries and for the keys.
        segment_ids: Likewise a pair.
        offset: Where the first query of each sequence stands. It has the batch axes, each of which may have size 1.
        left, right: The sides of a traced window.
        dropout_mask, dropout_mod: The weights that the caller keeps, as an array or as a function.
        starts: In a ring, the numbers of the first query and of the first key in the whole sequence.
    """

    query: Array
    key: Array
    value: Array
    bias: Array | None = None
    mask: Array | None = None
    dropout_key: Tree = None
    query_lengths: Array | None = None
    key_lengths: Array | None = None
    segment_ids: Tree = None
    scale: Array | None = None
    offset: Array | None = None
    left: Array | None = None
    right: Array | None = None
    score_mod: Closure | None = None
    mask_mod: Closure | None = None
    dropout_mask: Array | None = None
    dropout_mod: Closure | None = None
    starts: tuple[Array, Array] | None = None

    def floats(self) -> "Floats":
        score_mod = self.score_mod and dataclasses.replace(self.score_mod, others=[])
        return Floats(self.query, self.key, self.value, self.bias, self.scale, score_mod)

    def has_dropout(self) -> bool:
        return any(x is not None for x in (self.dropout_key, self.dropout_mask, self.dropout_mod))

    def is_empty(self) -> bool:
        """Whether there are no scores."""
        return 0 in (*self.query.shape[:-1], self.key.shape[-3])


class Floats(NamedTuple):
    """A gradient or a tangent for each float of the `Inputs`, where None is a zero."""

    query: Tree = None
    key: Tree = None
    value: Tree = None
    bias: Tree = None
    scale: Tree = None
    score_mod: Closure | None = None


@dataclasses.dataclass(frozen=True)
class Options:
    """The options of a call. A query sees at most `left` keys before its own place, and `right` after it.

    A traced scale or window is among the `Inputs` instead.

    Attributes:
        members: How many devices the ring has, if there is an `axis_name`.
    """

    dtype: np.dtype
    scale: float
    cap: float | None
    dropout_rate: float
    broadcast_dropout: bool
    precision: lax.PrecisionLike
    with_logsumexp: bool
    left: int | None = None
    right: int | None = None
    axis_name: Hashable | None = None
    members: int = 1
