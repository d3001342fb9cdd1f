"""Estimates of the time that a replacement gains or loses.

The CPU's rates were timed on two cores, and the accelerator's on an H100.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from jaxops._core.backend import ByBackend
from jaxops.forward._logits import padding
from jaxops.rewrite._attend import Attention
from jaxops.rewrite._graph import Node
from jaxops.rewrite._views import size

# Seconds for a multiplication and an addition in a matrix product.
_STEP = ByBackend(cpu=15e-12, accelerator=2.5e-15)

# With fewer queries or keys, the scores are hardly larger than the other arrays, and even cuDNN gains no time.
_FEWEST_PLACES = 128
# From this length a CPU's tiles are level with stored scores, and cuDNN has most of its lead.
_LONG = 512
# From these lengths, the tiles that a window skips make up for the others' cost, or more.
_SKIPPING = ByBackend(cpu=1024, accelerator=8192)
# The seconds for each score that the tiles lose or, on a CPU, gain by skipping; and those that cuDNN gains.
_TILES = ByBackend(cpu=3e-9, accelerator=9e-12)
_CUDNN_SHORT, _CUDNN_LONG = 2e-12, 5e-12
# The seconds that an accelerator spends on the further launches around cuDNN, or on those of a head, at any size.
_LAUNCHES = 100e-6

# With fewer classes the tiles are as large as the logits.
_FEWEST_CLASSES, _FEWEST_LOGITS = 2048, 2**20
# The seconds for each logit that a CPU is spared by not storing it.
_STORING = 2e-9
# Those that an accelerator's tiles lose, and what a cap or smoothing adds to that.
_PASSES, _EXTRAS = 2e-12, 3e-12
# The time of so many products, at least, is spared by padding the classes of a head in half precision.
_UNALIGNED = 2


class Price(NamedTuple):
    """As in a `Match`, for each kind of backend: why a replacement does not pay by itself, and its seconds."""

    unpaid: ByBackend[str | None]
    cost: ByBackend[float]

    @staticmethod
    def of(cpu: tuple[str, float | None], accelerator: tuple[str, float | None]) -> "Price":
        """From a reason and a cost for each. The reason counts if the cost is above 0, or None for a refusal."""
        reasons = (reason if cost is None or cost > 0 else None for reason, cost in (cpu, accelerator))
        return Price(ByBackend(*reasons), ByBackend(cpu[1] or 0.0, accelerator[1] or 0.0))


def of_products(nodes: Iterable[Node]) -> ByBackend[float]:
    """The seconds that these matrix products take, with their gradients."""
    steps = 3 * sum(node.size * _features(node) * runs(node) for node in nodes if node.op == "dot_general")
    return ByBackend(steps * _STEP.cpu, steps * _STEP.accelerator)


def runs(node: Node) -> int:
    """How often the scans around a node run it."""
    return math.prod(x.params["length"] for x in node.scope.calls if isinstance(x.params.get("length"), int))


def _features(product: Node) -> int:
    summed = product.params["dimension_numbers"][0][0]
    return math.prod(product.inputs[0].shape[axis] for axis in summed)


def attention(found: Attention) -> Price:
    layout = found.layout
    queries, keys, scores = size(layout.queries), size(layout.keys), math.prod(map(size, layout.scores))
    skips, shorter = (found.hard & found.filled).has_window, min(queries, keys)
    cpu = _TILES.cpu if shorter < _LONG else -_TILES.cpu if skips and shorter >= _SKIPPING.cpu else 0
    if found.suits_cudnn:
        gain = scores * (_CUDNN_SHORT if shorter < _LONG else _CUDNN_LONG)
        accelerator = "it would be slower with so few scores", _LAUNCHES - gain
    else:
        is_level = skips and shorter >= _SKIPPING.accelerator
        accelerator = "it would be slower without cuDNN", 0 if is_level else scores * _TILES.accelerator
    short = f"{queries} queries and {keys} keys are too few to gain", None
    return Price.of(
        short if shorter < _FEWEST_PLACES else ("it would be slower on so short a sequence", scores * cpu),
        short if shorter < _FEWEST_PLACES else accelerator,
    )


def head(product: Node, classes: int, products: int, *, is_reduced: bool, is_plain: bool) -> Price:
    """Its calls take so many `products` where plain JAX takes three. It `is_plain` without a cap or smoothing."""
    if classes < _FEWEST_CLASSES or product.size < _FEWEST_LOGITS:
        small = f"{product.size // classes} rows of {classes} classes are too few to gain", None
        return Price.of(small, small)
    # A weighted sum keeps the gradient of the weights for the backward pass, and a scan keeps one for each step.
    callers = {equation.primitive.name for equation in product.scope.calls}
    if is_reduced and runs(product) > 1 and "remat2" not in callers and product.size < classes * _features(product):
        few = "a step of the scan has fewer rows than features, so its logits are smaller than its gradient", None
        return Price.of(few, few)
    steps, is_half = max(products - 3, 0) * _features(product), product.dtype.itemsize == 2
    # For a few rows of half precision, a CPU takes a fourth product even for a weighted sum.
    widened = _features(product) * (is_reduced and is_half and product.size < 4 * classes * _features(product))
    why = "its logits are used in several ways" if is_reduced else "its rows do not end in one weighted sum"
    passes = _PASSES + (0 if is_plain else _EXTRAS)
    spared = _UNALIGNED * _features(product) * (is_half and padding(classes) > 0)
    slower = f"it would be slower, since {why}" if steps else "it would be slower"
    return Price.of(
        (slower, product.size * max((steps + widened) * _STEP.cpu - _STORING, 0)),
        (slower, product.size * ((steps - spared) * _STEP.accelerator + passes) + _LAUNCHES),
    )
