"""How each backend cuts the slots of a mixture into tiles. A slot is one pair of a token and an expert.

- A CPU loops over tiles of several heights, so that an expert's last tile has few empty rows.
- An accelerator first gives every expert one tile of the same capacity, all in one batched product, as in GShard
  (Lepikhin et al., 2020). It then loops over the rows that did not fit, where GShard drops them.
- A few slots, as in decoding, are not sorted. Each gathers its own matrices.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from jaxops._core.backend import ByBackend
from jaxops._numerics.basics import ceil_div
from jaxops._numerics.blocks import is_known

# The heights of tiles are multiples of this.
_UNIT = 16
# On a CPU, a taller tile is no faster for each row.
_TALLEST = 512
# Each height is compiled apart. Many heights pay from this many multiplications in a product over all the slots.
_WORTH_COMPILING = 2**27
# Up to this many slots gather their matrices on a CPU.
_FEW = 8
# On an accelerator, a tile of fewer rows than the first takes as long as reading its matrices does. With the second,
# its products outweigh the launches, the copies of the matrices and the additions to their gradients.
_FREE, _AMPLE = 128, 2048
# There, a row costs about this many times as much in a loop as in the batched product.
_IN_A_LOOP = 1.5
# The height of the tiles when a size is symbolic.
_ANY = 128


class Schedule(NamedTuple):
    """The tiles. With no heights, each slot is a tile of its own, and all of those run at once.

    Attributes:
        heights: Those of the tiles that are looped over, in ascending order.
        capacity: The height of the tile that each expert gets before the loops, or 0 for none.
        widens: Whether half precision is multiplied in float32.
    """

    heights: tuple[int, ...] = ()
    capacity: int = 0
    widens: bool = True

    def pays(self, sizes: Array) -> Array:
        """Whether the batched product spares the loop enough tiles, given each expert's number of slots."""
        height, rest = self.heights[-1], (sizes - self.capacity).clip(0)
        spared = (ceil_div(sizes, height) - ceil_div(rest, height)).sum()
        return spared >= math.ceil(len(sizes) * self.capacity / (_IN_A_LOOP * height))


def _rounded(rows: int, unit: int = _UNIT) -> int:
    return unit * max(ceil_div(rows, unit), 1)


def capacity(slots: int, experts: int) -> int:
    """An even share and an eighth. Together, the capacities also hold all the slots and one more tile of a CPU."""
    return _rounded(ceil_div(slots + slots // 8 + min(_rounded(slots), _TALLEST), max(experts, 1)))


def _for_a_cpu(slots: int, experts: int, size: int) -> Schedule:
    if not is_known(slots, experts, size):
        return Schedule((_ANY,))
    if slots <= _FEW:
        return Schedule()
    mean = min(slots // max(experts, 1), _TALLEST)
    eighths = (2, 4, 6, 8, 9, 12) if slots * size >= _WORTH_COMPILING else (4, 9)
    unit = _UNIT if mean < _UNIT else 2 * _UNIT
    return Schedule(tuple(sorted({min(_rounded(mean * n // 8, unit), _rounded(slots), _TALLEST) for n in eighths})))


def _for_an_accelerator(slots: int, experts: int, size: int) -> Schedule:
    """However skewed the routing, the loop has at most five trips for each expert."""
    if not is_known(slots, experts):
        return Schedule((_ANY,), widens=False)
    if slots <= experts:
        return Schedule(widens=False)
    room = capacity(slots, experts)
    height = max(min(slots, _FREE), min(room, _AMPLE), room // 4)
    return Schedule((_rounded(height),), room, widens=False)


def without_loops(slots: int, experts: int, size: int) -> Schedule:
    """The one schedule that JAX can transpose."""
    return Schedule()


# Takes the numbers of slots, of experts, and of elements in one matrix.
Scheduler = Callable[[int, int, int], Schedule]
SCHEDULER = ByBackend[Scheduler](cpu=_for_a_cpu, accelerator=_for_an_accelerator)
